"""Feature contributions, unusual features, the contrast row, metadata columns and filters."""

import pytest
from playwright.sync_api import expect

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
from tests.support import WINE_SAMPLE, start_server

HOUSE_SAMPLE = {"area": 150, "age": 20, "rooms": 3}


@pytest.fixture(scope="module")
def sales_server(sales_file):
    with start_server(sales_file, "--expose-rows") as server:
        yield server


def test_contribution_bars_are_sorted_and_sum_to_probability(open_page, wine_server):
    page, sample = open_page(f"{wine_server.url}/"), WINE_SAMPLE | {"alcohol": 11.5}
    submit_prediction_form(page, sample)
    result = wine_server.client.post("/explain", json=sample).json()
    ranked = sorted(result["contributions"].items(), key=lambda pair: -abs(pair[1]))
    contributions = [100 * contribution for _, contribution in ranked]
    contributions[8:] = [sum(contributions[8:])]
    assert get_texts(page, "#contributions .name") == [name for name, _ in ranked[:8]]
    assert get_numbers(page, "#contributions .contribution .numeric") == pytest.approx(
        contributions, abs=0.051
    )
    totals = [100 * result["base"], 100 * result["base"] + sum(contributions)]
    assert get_numbers(page, "#contributions .total .numeric") == pytest.approx(totals, abs=0.051)

    bars = [bar.bounding_box() for bar in page.locator("#contributions rect").all()]
    scale, axis = (
        bars[0]["width"] / abs(contributions[0]),
        page.locator("#contributions line").first,
    )
    origin = axis.evaluate("(line) => line.getBoundingClientRect().x")
    assert min(contributions) < 0 < max(contributions)
    for bar, contribution in zip(bars, contributions, strict=True):
        expected = origin + min(contribution, 0) * scale, abs(contribution) * scale
        assert (bar["x"], bar["width"]) == pytest.approx(expected, abs=1)


def test_explanation_lists_unusual_features_and_selectable_contrast_row(open_page, wine_server):
    page, sample = open_page(f"{wine_server.url}/"), WINE_SAMPLE | {"hue": 2.2, "magnesium": 250}
    expect(wait_for_state(page).locator("#explanation")).to_contain_text(
        "the sample is not an outlier"
    )
    submit_prediction_form(page, sample)
    assert get_texts(page, "#unusual b") == ["magnesium", "hue"]
    contrast = wine_server.client.post("/explain", json=sample).json()["contrast"]
    expect(page.locator("#contrast")).to_contain_text(
        f"Row {contrast['row']} is {contrast['label']}"
    )
    contrast_values = [contrast["features"][name] for name in get_texts(page, "#contrast tbody th")]
    assert get_numbers(page, "#contrast tbody td:last-child") == contrast_values != []
    page.locator("#contrast button").click()
    assert (
        float(get_form_field(wait_for_state(page), "proline").input_value())
        == contrast["features"]["proline"]
    )


def test_neighbor_table_shows_metadata_and_applies_filters(open_page, sales_server):
    def fetch_neighbors(**query):
        sample = HOUSE_SAMPLE | {"district": "east"}
        return sales_server.client.post("/neighbors", json=sample, params=query).json()

    page = wait_for_state(
        open_page(f"{sales_server.url}/", expected_statuses=[422], **MOBILE_CONTEXT_OPTIONS)
    )
    get_form_field(page, "district").select_option("east")
    page.get_by_role("button", name="Predict").click()
    submit_prediction_form(page, HOUSE_SAMPLE)
    assert get_texts(page, "#neighbors thead tr:first-child th")[1:6] == [
        "Id",
        "price",
        "agent",
        "sold",
        "fee",
    ]
    nearest_neighbor, prediction = fetch_neighbors()["neighbors"][0], get_texts(page, "#prediction")
    assert get_texts(page, "#neighbors tbody td")[3] == nearest_neighbor["columns"]["sold"]
    assert page.locator("#contrast").count() == 0

    add_same_filter(page, "district")
    add_same_filter(page, "sold")
    page.keyboard.type(">=2021-09-01\n")
    filtered_result = fetch_neighbors(same="district", where="sold>=2021-09-01")
    assert_neighbor_rows(page, filtered_result)
    assert get_numbers(page, "#filtered b") == pytest.approx(
        [filtered_result["filtered_prediction"]], 1e-5
    )
    assert get_texts(page, "#prediction") == prediction
    assert is_within_viewport_width(page)

    for text, message in ("soon", "soon"), (">2030-01-01", "No reference row matches"):
        page.get_by_label("Value of sold").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#filtered")).to_contain_text(message)
        assert page.locator("#neighbors").count() == 0
    page.get_by_label("Remove the filter on sold").click()
    assert_neighbor_rows(page, fetch_neighbors(same="district"))
    submit_prediction_form(page, {"rooms": 3})
    assert_neighbor_rows(page, fetch_neighbors(same="district"))
    page.get_by_label("Remove the filter on district").click()
    assert_neighbor_rows(page, fetch_neighbors())


def test_explanation_and_filter_hide_unexposed_rows(open_page, mixed_server):
    page = wait_for_state(open_page(f"{mixed_server.url}/"))
    assert page.locator("#contributions .contribution").count() == 6
    expect(page.locator("#contrast")).to_contain_text("at a distance of")
    assert page.locator("#contrast :is(table, button, .chip)").count() == 0
    add_same_filter(page, "grade")
    assert page.locator("#filtered b").text_content() in ("fig", "plum", "梨")
    assert get_texts(page, "#neighbors thead th") == ["Row", "kind", "Distance", "Weight"]


def test_metadata_columns_require_expose_rows(open_page, sales_file):
    with start_server(sales_file) as server:
        page = wait_for_state(open_page(f"{server.url}/"))
    assert sorted(get_texts(page, "#filter-column optgroup option")) == [
        "age",
        "area",
        "district",
        "rooms",
    ]
    assert get_texts(page, "#neighbors thead th") == ["Row", "price", "Distance", "Weight"]


def test_prediction_is_displayed_when_explanation_is_pending_or_fails(open_page, wine_server):
    page = wait_for_state(open_page(f"{wine_server.url}/", expected_statuses=[503]))
    pending_routes = []
    page.route("**/explain", lambda route: pending_routes.append(route))
    with page.expect_request("**/explain"):
        submit_prediction_form(page, WINE_SAMPLE, "explaining")
    assert get_texts(page, "#prediction") == ["class_0"]
    pending_routes[0].fulfill(
        status=503, json={"detail": [{"loc": [], "msg": "the service is busy"}]}
    )
    expect(wait_for_state(page).locator("#explanation")).to_have_text(
        "No explanation. The service is busy."
    )
    assert get_texts(page, "#prediction") == ["class_0"]
