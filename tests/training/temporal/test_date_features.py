"""Selection of date components, and equal date parsing in the model and its Pipeline."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.io import Column
from knnserve.io.date_parsing import DateFormat
from knnserve.schema.datetime import parse_date
from knnserve.transforms.embedding import Embedding
from knnserve_training.columns.datetime_columns import DAY_OF_YEAR_COMPONENT
from knnserve_training.export.sklearn_date_parser import build_date_parser
from knnserve_training.temporal.date_components import build_date_transform
from tests.support import make_temporal_table

CELLS = [
    " 2024-2-29 ", "2024-01-02", "2024/01/31 7:05 PM", "2024-01-31T10:30:15.25Z", "",  "NA", "NaT",
    "2024-01-31 10:30:15,250", "2024-01-31T10:30:00+05:30", "20240131T103015Z", "20240131",
    "05JAN2023", "05jan98:13:14:15", "5-Jan-70", "[10/Oct/2000:13:55:36 -0700]", "Jan 3, 99",
    "Fri Jan  3 10:00:00 EST 2020", "Mon, 06 Jan 2020 08:00:00 GMT", "September 3rd, 2021",
    "2024年1月31日", "31.01.2024", "1/31/1999", "02/02/2024", "01/02/2024", "01/02/2024 10:30",
    "01/02/24", "31/01/70", "Apr-20", "1998 Jan", "2021-06", "06/2021", "2021M06", "2021 Q3",
    "2024-01-31 10:30 CET", "2024-01-31 10:30 GMT+2", "2024-01-31 10.30.15", "soon", "2024-13-01",
]  # fmt: skip


def train_model(frame, **options):
    return knnserve.train(frame, "amount", **{"space": "standard", "k": 7} | options)


def get_date_components(trained):
    return {
        feature["name"]: feature["parts"]
        for feature in trained.card["features"]
        if feature["type"] == "date"
    }


@pytest.fixture(scope="module")
def weekly_trained():
    return train_model(make_temporal_table(weekend_effect=3))


@pytest.mark.parametrize(
    "component", ["season", "weekday", "hour", "recency", DAY_OF_YEAR_COMPONENT, None]
)
def test_only_predictive_component_is_selected(component):
    frame = make_temporal_table(2000 if component == DAY_OF_YEAR_COMPONENT else 900, day_count=1100)
    frame["day"] += pd.to_timedelta(frame.index % 24, "h")
    day = frame["day"].dt
    effects = {
        "season": 2 * np.cos(day.day_of_year / 58.1),
        "weekday": 3 * (day.day_of_week == 2),
        "hour": 3 * (day.hour > 17),
        DAY_OF_YEAR_COMPONENT: 9 * (day.day == 25) * (day.month > 8),
        "recency": 2 * day.year,
    }
    trained = train_model(
        frame.assign(amount=frame["amount"] + effects.get(component, 0)), no_time=True
    )
    components = get_date_components(trained).get("day", [])
    # These holidays cluster in four months, so the season may also be selected.
    if component == DAY_OF_YEAR_COMPONENT:
        assert component in components
    else:
        assert components == ([component] if component else [])
    assert bool(trained.card["ignored_columns"]) == (component is None)


def test_date_only_table_uses_date_feature():
    trained = train_model(make_temporal_table(weekend_effect=9)[["day", "amount"]])
    saturday, monday = trained.model.predict([{"day": "2031-05-03"}, {"day": "2031-05-05"}])
    assert saturday > 6 > 3 > monday


def test_model_and_pipeline_predict_equally_for_equivalent_dates(weekly_trained):
    days = ["2031-05-03", "3 May 2031", date(2031, 5, 3), datetime(2031, 5, 3, 23), 20310503]
    days += [pd.Timestamp("2031-05-03 23:30", tz="America/Lima"), np.datetime64("2031-05-03", "ns")]
    samples = [{"size": 0.1, "shop": "north", "day": day} for day in days]
    frames = [pd.DataFrame([sample] * 40) for sample in samples]
    predictions = [*weekly_trained.model.predict(samples)]
    predictions += [
        predictor.predict(frame)[0]
        for frame in frames
        for predictor in (weekly_trained.model, weekly_trained.pipeline)
    ]
    assert predictions == pytest.approx([predictions[0]] * len(predictions))
    assert predictions[0] > 2


def test_omitted_date_is_imputed_and_later_date_is_not_extrapolated(weekly_trained):
    frame = make_temporal_table(50, seed=1).drop(columns="amount")
    later = weekly_trained.model.predict_table(
        frame.assign(day=frame["day"] + pd.Timedelta(weeks=5000))
    )
    assert later["prediction"].tolist() == weekly_trained.model.predict(frame).tolist()
    assert not later["extrapolated"].fillna("").str.contains("day").any()
    omitted = weekly_trained.model.predict_table(frame.drop(columns="day"))
    assert omitted["imputed"].eq("day").all()
    assert (
        omitted["prediction"].tolist()
        == weekly_trained.model.predict(frame.assign(day=pd.NaT)).tolist()
    )


def test_weekday_is_selected_despite_large_category_effects():
    frame, rng = make_temporal_table(1500).drop(columns="size"), np.random.default_rng(0)
    shops = rng.integers(60, size=len(frame))
    weekday_factors = np.where(frame["day"].dt.day_of_week >= 5, 0.8, 1) + rng.normal(
        0, 0.05, len(frame)
    )
    amounts = rng.lognormal(size=60)[shops] * weekday_factors
    frame = frame.assign(shop=[f"s{shop}" for shop in shops], amount=amounts)
    assert "weekday" in get_date_components(train_model(frame))["day"]


def test_evaluate_reports_omitted_date_and_rejects_misspelled_column(weekly_trained):
    frame = make_temporal_table(50, seed=1)
    notes = knnserve.evaluate(weekly_trained, frame.drop(columns="day"))["notes"]
    assert any('"day"' in note for note in notes)
    with pytest.raises(knnserve.SampleError, match='found "dya"'):
        knnserve.evaluate(weekly_trained, frame.rename(columns={"day": "dya"}))


def test_day_month_order_is_fixed_by_training(weekly_trained):
    frame = make_temporal_table(weekend_effect=3)
    sample = {"size": 0.1, "shop": "north", "day": "03/05/2031"}
    for template, is_weekend in ("%d/%m/%Y", True), ("%m/%d/%Y", False):
        trained = train_model(frame.assign(day=frame["day"].dt.strftime(template)))
        predictions = trained.model.predict([sample])
        pipeline_predictions = trained.pipeline.predict(pd.DataFrame([sample]))
        assert predictions == pytest.approx(pipeline_predictions)
        assert (predictions[0] > 2) == is_weekend
    with pytest.raises(knnserve.SampleError, match="expected a date such as 2024-01-31 or 01/31"):
        trained.model.predict([sample | {"day": "31/05/2031"}])
    with pytest.raises(knnserve.SampleError, match="ambiguous day-month order"):
        weekly_trained.model.predict([sample])


@pytest.mark.parametrize(
    "date_format",
    [
        DateFormat(),
        DateFormat(is_local_time=True),
        DateFormat("dmy", is_local_time=True),
        DateFormat("mdy"),
        DateFormat(unit="excel"),
        DateFormat(unit="ms"),
    ],
)
def test_pipeline_parser_matches_native_parser(date_format):
    cells = CELLS + {"excel": ["45322.5"], "ms": ["1700000000250"]}.get(date_format.unit, [])
    expected = date_format.parse_column(Column("day", cells))
    parser = build_date_parser(date_format)

    def parse_with_pipeline(cell):
        try:
            return parser.fit_transform(pd.Series([cell]))[0, 0]
        except ValueError:
            return np.inf

    actual = [parse_with_pipeline(cell) for cell in cells]
    is_close = np.isclose(actual, expected, rtol=0, atol=1e-3, equal_nan=True)
    assert [cell for cell, matches in zip(cells, is_close, strict=True) if not matches] == []
    assert np.array_equal(
        [parse_date(date_format, cell) for cell in cells], expected, equal_nan=True
    )


def test_day_of_year_is_unique_and_matches_sklearn_step():
    days = pd.date_range("1901-03-01", "2099-12-31", freq="5D")
    seconds = np.append(days.astype("M8[s]").astype(np.int64), np.nan)[:, None]
    date_transform = build_date_transform(
        seconds[:999],
        {0: ["season", DAY_OF_YEAR_COMPONENT, "weekday", "recency"]},
        time_feature_index=0,
    )
    components = Embedding((date_transform,)).transform(seconds)
    assert np.allclose(date_transform.to_sklearn().transform(seconds), components, equal_nan=True)
    assert components[:-1, 1].tolist() == days.day_of_week.tolist()
    assert len({*zip(components[:-1, 2], days.strftime("%m%d"), strict=True)}) == 366


def test_estimator_accepts_datetime_column():
    frame = make_temporal_table(weekend_effect=3)
    fitted = knnserve.KNNRegressor(space="standard").fit(frame[["day"]], frame["amount"])
    saturday, monday = fitted.predict(
        pd.DataFrame({"day": pd.to_datetime(["2031-05-03", "2031-05-05"])})
    )
    assert saturday > monday + 1


@pytest.mark.parametrize("unpaid_fraction", [0.05, 0.7])
def test_date_whose_missingness_leaks_target_is_ignored(unpaid_fraction):
    frame = make_temporal_table(300)
    is_paid = frame.index >= unpaid_fraction * len(frame)
    trained = train_model(frame.assign(amount=is_paid, day=frame["day"].where(is_paid)))
    assert get_date_components(trained) == {}
