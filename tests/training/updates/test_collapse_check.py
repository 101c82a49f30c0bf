"""Constant features that `add` rejects, and those that it must accept."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve import TableError

STORE_SIZES = {"s1": 310.5, "s2": 120.0, "s3": 845.2, "s4": 402.7, "s5": 77.3}


def make_customers(row_count, seed):
    """Return customers whose contract is related to their tenure, and whose store is not."""
    rng = np.random.default_rng(seed)
    tenure, store = rng.uniform(0, 72, row_count), rng.choice(list(STORE_SIZES), row_count)
    is_monthly = tenure + rng.normal(0, 12, row_count) < 36
    return pd.DataFrame(
        {
            "key": [f"c{seed}-{row}" for row in range(row_count)],
            "tenure": tenure.round(2),
            "charges": rng.uniform(20, 120, row_count).round(2),
            "contract": np.where(is_monthly, "monthly", "yearly"),
            "store": store,
            "store_size": pd.Series(store).map(STORE_SIZES),
            "is_staff": rng.random(row_count) < 0.04,
            "churn": np.where(rng.random(row_count) < 0.1 + 0.7 * is_monthly, "yes", "no"),
        }
    )


def make_hourly_sales(first_day, day_count):
    """Return 24 rows a day. The temperature, promotion and month are the same throughout a day."""
    rng = np.random.default_rng(first_day)
    times = pd.date_range("2023-01-01", periods=24 * day_count, freq="h") + pd.Timedelta(
        days=first_day
    )
    temperature = rng.normal(15, 8, day_count).round(2).repeat(24)
    promotion = rng.choice(["none", "flyer", "radio"], day_count).repeat(24)
    visitors = rng.uniform(0, 100, len(times)).round(1)
    sales = visitors + 3 * temperature + 30 * (promotion == "radio") + rng.normal(0, 5, len(times))
    columns = {"temperature": temperature, "promotion": promotion, "visitors": visitors}
    return pd.DataFrame({"time": times, "month": times.month, **columns, "sales": sales.round(2)})


TRAINING_ROWS, NEW_ROWS = make_customers(800, 0), make_customers(600, 1)


@pytest.fixture(scope="module")
def trained():
    return knnserve.train(TRAINING_ROWS, "churn", id="key", search="quick")


def assert_accepted(model, frame, **options):
    assert len(knnserve.add(model, frame, **options).rows) == len(frame)


@pytest.mark.parametrize(
    ("name", "value", "description"),
    [
        ("contract", "monthly", '"monthly"'),
        ("contract", None, "a missing value"),
        ("charges", 70.0, "70"),
        ("tenure", 30.0, "30"),
    ],
)
def test_overwritten_feature_is_rejected_unless_forced(trained, name, value, description):
    frame = NEW_ROWS[:100].assign(**{name: value})
    with pytest.raises(TableError, match=f'column "{name}".*found {description}.* 100 rows.*force'):
        knnserve.add(trained, frame)
    assert_accepted(trained, frame, force=True)


def test_reference_rows_sent_again_with_an_overwritten_feature_are_rejected(trained):
    frame = TRAINING_ROWS.assign(key="new-" + TRAINING_ROWS["key"], contract="monthly")
    with pytest.raises(TableError, match='column "contract"'):
        knnserve.add(trained, frame)


def test_retrain_rejects_overwritten_feature(trained):
    with pytest.raises(TableError, match='column "contract": expected varying values'):
        knnserve.retrain(trained, NEW_ROWS.assign(contract="yearly"))


def test_constant_vector_is_rejected():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(240, 8))
    frame = pd.DataFrame({"v": list(vectors), "x": rng.normal(size=240), "y": vectors[:, 0] > 0})
    model = knnserve.train(frame[:200], "y", vector="v", search="quick")
    with pytest.raises(TableError, match=r'column "v".*found the same value'):
        knnserve.add(model, frame[200:].assign(v=[vectors[0]] * 40))
    assert_accepted(model, frame[200:])


@pytest.mark.parametrize(
    "query",
    [
        "contract == 'monthly'",
        "contract == 'yearly' and churn == 'yes'",
        "store == 's2'",
        "not is_staff",
        "is_staff",
        "churn == 'yes'",
    ],
)
def test_rows_that_really_share_a_value_are_accepted(trained, query):
    frame = NEW_ROWS.query(query)
    assert len(frame) >= 20
    assert_accepted(trained, frame)


def test_nearly_constant_feature_is_accepted(trained):
    assert_accepted(trained, NEW_ROWS.assign(is_staff=False))


def test_new_store_with_new_attributes_is_accepted(trained):
    assert_accepted(trained, NEW_ROWS[:150].assign(store="s6", store_size=500.0))


def test_few_rows_are_accepted(trained):
    assert_accepted(trained, NEW_ROWS[:9].assign(contract="monthly", charges=70.0))


def test_corrections_of_existing_rows_are_accepted(trained):
    rows = TRAINING_ROWS.query("contract == 'monthly' and tenure > 36")[:25]
    corrections = rows.assign(churn=np.where(rows["churn"] == "yes", "no", "yes"))
    assert_accepted(trained, corrections, replace=True)


def test_new_class_with_a_constant_feature_is_accepted(trained):
    assert_accepted(trained, NEW_ROWS[:60].assign(churn="paused", charges=20.0))


@pytest.mark.parametrize("has_time_column", [True, False])
def test_one_day_is_accepted_unless_an_hourly_feature_is_constant(has_time_column):
    history, day = make_hourly_sales(0, 40), make_hourly_sales(70, 1)
    if has_time_column:
        model = knnserve.train(
            history.sample(frac=1, random_state=0), "sales", time="time", search="quick"
        )
    else:
        model = knnserve.train(history.drop(columns="time"), "sales", search="quick")
    assert {"temperature", "month"} < set(model.model.schema.names)
    assert_accepted(model, day)
    with pytest.raises(TableError, match='column "visitors"'):
        knnserve.add(model, day.assign(visitors=np.nan, temperature=np.linspace(10, 20, 24)))


def test_new_value_of_a_daily_feature_is_accepted_without_any_order():
    history = make_hourly_sales(0, 40).drop(columns=["time", "promotion"])
    model = knnserve.train(history.sample(frac=1, random_state=0), "sales", search="quick")
    assert_accepted(model, make_hourly_sales(70, 1).assign(temperature=-20.0))


@pytest.mark.parametrize("value", [70.0, np.nan])
@pytest.mark.parametrize("update", [knnserve.add, knnserve.retrain])
def test_few_rows_may_be_corrected_to_one_value(trained, update, value):
    table = TRAINING_ROWS.copy()
    table.loc[:29, "charges"] = value
    assert update(trained, table, replace=True).model.card["version"] != trained.card["version"]
    with pytest.raises(TableError, match='column "charges"'):
        update(trained, table[:300].assign(charges=value), replace=True)


def make_policies(row_count, seed):
    """Return rows whose `age` is independent of the others, and of which only cars have `doors`."""
    rng = np.random.default_rng(seed)
    age, weight = rng.integers(20, 61, row_count), rng.uniform(100, 2000, row_count)
    return pd.DataFrame(
        {
            "age": age,
            "weight": weight,
            "doors": np.where(weight > 600, rng.integers(2, 6, row_count), np.nan),
            "branch": rng.integers(1, 41, row_count),
            "claims": age + rng.normal(0, 20, row_count),
        }
    )


@pytest.fixture(scope="module")
def policy_model():
    return knnserve.train(make_policies(2000, 0), "claims", search="quick")


def test_large_batch_with_one_frequent_value_is_rejected_only_if_important(policy_model):
    batch = make_policies(300, 1)
    with pytest.raises(TableError, match=r'column "age".*found 40 in all 300 rows'):
        knnserve.add(policy_model, batch.assign(age=40))
    assert_accepted(policy_model, batch.assign(branch=7))


def test_missing_feature_is_accepted_only_in_rows_that_usually_lack_it(policy_model):
    batch = make_policies(300, 1)
    assert_accepted(policy_model, batch.query("weight <= 600"))
    with pytest.raises(TableError, match=r'column "doors".*found a missing value'):
        knnserve.add(policy_model, batch.assign(doors=np.nan))
