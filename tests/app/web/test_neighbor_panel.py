"""The totals of the vote, the neighbour list and its filters, and the notes on a prediction."""

import pytest
from playwright.sync_api import expect

import knnserve
from tests.app.web.browser_actions import (
    MOBILE_CONTEXT_OPTIONS,
    add_same_filter,
    assert_neighbor_rows,
    get_form_field,
    get_numbers,
    get_texts,
    is_within_viewport_width,
    submit_prediction_form,
    wait_for_state,
)
from tests.app.web.datasets import make_loan_table
from tests.support import start_server

K = 101


@pytest.fixture(scope="module")
def loan_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("loans") / "model.joblib"
    options = {"id": "loan", "search": "quick", "k": K, "weights": "softmax"}
    knnserve.train(make_loan_table(), "status", **options).save(path)
    with start_server(path, "--expose-rows") as server:
        yield server


@pytest.fixture
def page(open_page, loan_server):
    return wait_for_state(open_page(f"{loan_server.url}/", **MOBILE_CONTEXT_OPTIONS))


@pytest.fixture(scope="module")
def default_sample(loan_server):
    features = loan_server.client.get("/page/summary").json()["features"]
    return {feature["name"]: feature["typical"] for feature in features}


def assert_vote_totals(page, result):
    assert_neighbor_rows(page, result)
    votes = sorted(result["votes"].items(), key=lambda item: -item[1]["weight"])
    votes = {label: vote for label, vote in votes if vote["count"]}
    assert get_texts(page, "#votes tbody th") == [*votes]
    for row_number, vote in enumerate(votes.values(), 1):
        listed, total = 100 * vote["listed_weight"], 100 * vote["weight"]
        assert get_numbers(page, f"#votes tbody tr:nth-child({row_number}) td") == pytest.approx(
            [vote["count"], listed, total - listed, total], abs=0.051
        )


def test_totals_precede_rows_and_all_neighbors_can_be_listed(page, loan_server, default_sample):
    def fetch_neighbors(**query):
        return loan_server.client.post("/neighbors", json=default_sample, params=query).json()

    assert_vote_totals(page, fetch_neighbors())
    assert get_numbers(page, "#votes tfoot td")[2] > 0
    assert (
        page.locator("#votes").bounding_box()["y"] < page.locator("#neighbors").bounding_box()["y"]
    )
    page.get_by_role("button", name=f"List all {K} neighbours").click()
    assert_vote_totals(page, fetch_neighbors(k=K))
    assert get_numbers(page, "#votes tfoot td") == [K, 100, 0, 100]
    add_same_filter(page, "SaleType")
    assert_vote_totals(page, fetch_neighbors(k=K, same="SaleType"))
    page.get_by_role("button", name="List only the nearest 64").click()
    assert_vote_totals(page, fetch_neighbors(same="SaleType"))
    assert is_within_viewport_width(page)


def test_keyboard_moves_through_filter_columns_until_enter(open_page, loan_server):
    page = wait_for_state(open_page(f"{loan_server.url}/"))
    select = page.get_by_label("Only rows with the same")
    for key in "ArrowDown", "ArrowDown", "ArrowDown":
        select.press(key)
    expect(select).to_have_value("debt")
    page.keyboard.type("SaleC")
    assert page.locator(".condition").count() == 0
    page.keyboard.press("Enter")
    assert get_texts(page, ".condition > span > .name") == ["SaleCondition"]
    expect(page.locator("#filtered")).to_contain_text("matching rows only")


def test_row_id_and_class_stay_visible_while_table_scrolls(page):
    cells = page.locator("#neighbors tbody tr:first-child > *")
    cells.first.scroll_into_view_if_needed()
    offsets = [cells.nth(index).bounding_box()["x"] for index in range(3)]
    cells.last.scroll_into_view_if_needed()
    assert page.locator("#neighbor-list .scroll").evaluate("(box) => box.scrollLeft") > 0
    boxes = [cells.nth(index).bounding_box() for index in range(3)]
    assert [box["x"] for box in boxes] == pytest.approx(offsets, abs=1)
    assert get_texts(page, "#neighbors thead tr:first-child th")[:3] == ["Row", "Id", "status"]
    assert sum(box["width"] for box in boxes) < 0.65 * page.viewport_size["width"]


def test_notice_states_imputed_number_and_empty_category(page, loan_server, default_sample):
    get_form_field(page, "SaleType").select_option("(empty)")
    get_form_field(page, "income").fill("")
    page.keyboard.press("Enter")
    number_text, category_text = get_texts(wait_for_state(page), "#imputed p")
    assert category_text == "Empty is a category of its own in: SaleType"
    description, _, fill_value = number_text.partition(" = ")
    assert description == "Missing values imputed: income"
    samples = [default_sample | {"income": income} for income in (None, float(fill_value))]
    missing, filled = loan_server.client.post("/proba", json=samples).json()
    assert missing["probabilities"] == pytest.approx(filled["probabilities"])


def test_prediction_set_that_skips_more_probable_class_is_explained(
    page, loan_server, default_sample
):
    samples = [default_sample | {"debt": tenths / 10} for tenths in range(80, 150)]
    debts_by_skipped_labels = {}
    for sample, result in zip(
        samples, loan_server.client.post("/proba", json=samples).json(), strict=True
    ):
        probabilities, members = result["probabilities"], result["prediction_set"]
        minimum = min(map(probabilities.get, members))
        skipped = {label for label, value in probabilities.items() if value > minimum} - {*members}
        debts_by_skipped_labels[frozenset(skipped)] = sample["debt"]
    assert len(debts_by_skipped_labels) > 1
    for skipped, debt in debts_by_skipped_labels.items():
        submit_prediction_form(page, {"debt": debt})
        assert {*get_texts(page, "#skipped-classes .chip")} == skipped
