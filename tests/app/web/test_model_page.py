"""The model page: predictions, authentication, escaping, layout and timeouts."""

import re

import pytest
from playwright.sync_api import expect

import knnserve
from tests.app.web import datasets
from tests.app.web.browser_actions import (
    API_KEY,
    INJECTED_ELEMENTS_SELECTOR,
    MOBILE_CONTEXT_OPTIONS,
    build_prefixed_url,
    enter_api_key,
    extract_pdf_text,
    find_clipped_names,
    get_form_field,
    get_texts,
    is_within_viewport_width,
    submit_prediction_form,
    wait_for_state,
)
from tests.support import WINE_SAMPLE, start_server
from tests.training.support import make_blobs_table, train_quick_model


def test_classification_shows_label_neighbors_and_embedding_plot(open_page, wine_server):
    page = open_page(f"{wine_server.url}/")
    submit_prediction_form(page, WINE_SAMPLE)
    neighbors = wine_server.client.post("/neighbors", json=WINE_SAMPLE).json()["neighbors"]
    assert get_texts(page, "#prediction") == get_texts(page, "#prediction-set") == ["class_0"]
    assert get_texts(page, "#probabilities li") == ["class_0100%", "class_10%", "class_20%"]
    assert get_texts(page, "#neighbors tbody th") == [str(entry["row"]) for entry in neighbors]
    assert page.locator("#embedding-plot .row").count() == 151
    assert page.locator("#embedding-plot .neighbor").count() == 15
    assert page.locator("#outlier").count() == 0
    expect(page.locator("#neighbor-panels")).to_contain_text("Rows are numbered from 0")

    page.locator("#neighbors button").first.click()
    wait_for_state(page)
    assert (
        float(get_form_field(page, "proline").input_value()) == neighbors[0]["features"]["proline"]
    )
    assert get_texts(page, "#neighbors tbody tr:first-child td")[1] == "0.000"


def test_outlier_shows_warning(open_page, wine_server):
    page = open_page(f"{wine_server.url}/")
    submit_prediction_form(page, {"magnesium": 250, "ash": 5})
    expect(page.locator("#outlier")).to_contain_text("This sample is an outlier")
    assert get_texts(page, "#extrapolated .chip") == ["ash", "magnesium"]


def test_form_sends_categories_and_nulls_and_hides_unexposed_rows(open_page, mixed_server):
    page = wait_for_state(open_page(f"{mixed_server.url}/", **MOBILE_CONTEXT_OPTIONS))
    get_form_field(page, "schema").select_option("east")
    get_form_field(page, "ripe").select_option("false")
    get_form_field(page, "grade").select_option("3")
    wait_for_state(page, "edited")
    with page.expect_request("**/proba") as request_info:
        get_form_field(page, "gappy").fill("")
        page.keyboard.press("Enter")
    sample = request_info.value.post_data_json
    assert [sample[name] for name in ("schema", "ripe", "grade", "gappy")] == [
        "east",
        False,
        3,
        None,
    ]
    label = mixed_server.client.post("/predict", json=sample).json()["label"]
    assert get_texts(wait_for_state(page), "#prediction") == [label]
    expect(page.locator("#prediction")).to_be_in_viewport()
    assert get_texts(page, "#imputed .name") == ["gappy"]
    assert get_texts(page, "#neighbors thead th") == ["Row", "kind", "Distance", "Weight"]
    assert page.locator("#embedding-plot").count() == 0
    assert is_within_viewport_width(page)


def test_page_describes_threshold_and_truncated_neighbor_list(open_page, tmp_path):
    options = {"k": 101, "weights": "softmax", "positive": "b", "threshold": 0.2}
    train_quick_model(make_blobs_table([200, 200]), **options).save(tmp_path / "model.joblib")
    with start_server(tmp_path / "model.joblib") as server:
        page = wait_for_state(open_page(f"{server.url}/"))
    assert get_texts(page, "#decision") == [
        "The model predicts b when its probability is at least 20%."
    ]
    expect(page.locator(".lead")).to_contain_text("predicts b when its probability is at least 20%")
    assert get_texts(page, ".tiles dt")[0] == "Test AUC"
    expect(page.locator("#neighbor-panels")).to_contain_text("The model uses 101 neighbours")


def test_regression_shows_prediction_interval(open_page, regression_server):
    page, sample = open_page(f"{regression_server.url}/"), {"area": 150, "age": 20}
    submit_prediction_form(page, sample)
    result = regression_server.client.post("/predict", json=sample).json()
    displayed_values = [
        *get_texts(page, "#prediction"),
        *get_texts(page, "#interval")[0].split(" to "),
    ]
    assert [*map(float, displayed_values)] == pytest.approx(
        [result["prediction"], *result["interval"]], 1e-5
    )
    assert page.locator("#probabilities").count() == 0


def test_api_key_prompt_supports_root_path_and_does_not_store_key(open_page, authenticated_server):
    page = open_page(build_prefixed_url(authenticated_server), expected_statuses=[401])
    enter_api_key(page, "wrong 鍵")
    expect(page.get_by_role("alert")).to_have_text("The API key is invalid.")
    expect(page.locator("main")).to_be_hidden()
    enter_api_key(page)
    expect(wait_for_state(page).locator("#embedding-plot")).to_be_visible()
    assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [
        0,
        0,
        "",
    ]
    assert API_KEY not in page.url + page.content()


def test_rejected_api_key_removes_rows_until_valid_key_is_entered(open_page, authenticated_server):
    page = open_page(
        build_prefixed_url(authenticated_server), expected_statuses=[401], **MOBILE_CONTEXT_OPTIONS
    )
    enter_api_key(page)
    wait_for_state(page)
    # The key is revoked between the prediction and its explanation.
    revoked_headers = {"Authorization": "Bearer revoked", "Content-Type": "application/json"}
    page.route("**/explain", lambda route: route.continue_(headers=revoked_headers), times=1)
    page.get_by_role("button", name="Predict").click()
    for key in "wrong", API_KEY:
        expect(page.get_by_label("API key")).to_have_value("")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        expect(page.locator("main")).to_be_hidden()
        assert page.locator(".result *").count() == 0
        enter_api_key(page, key)
    expect(wait_for_state(page).locator("#neighbors")).to_be_visible()
    expect(page.locator("#contributions")).to_be_visible()


def test_page_escapes_adversarial_names(open_page, authenticated_server):
    page = open_page(
        build_prefixed_url(authenticated_server),
        expected_statuses=[401, 422],
        **MOBILE_CONTEXT_OPTIONS,
    )
    enter_api_key(page)
    submit_prediction_form(page, dict.fromkeys(datasets.ADVERSARIAL_FEATURE_NAMES, 0))
    assert get_texts(page, "#fields label") == [*datasets.ADVERSARIAL_FEATURE_NAMES, "<em>place"]
    assert sorted(get_texts(page, "#fields option")) == sorted(datasets.ADVERSARIAL_CATEGORIES)
    assert sorted(get_texts(page, "#probabilities .name")) == sorted(datasets.ADVERSARIAL_LABELS)
    percentages = [float(text.rstrip("%")) for text in get_texts(page, "#probabilities .numeric")]
    assert sum(percentages) == pytest.approx(100, abs=0.2)
    assert get_texts(page, "#prediction") == datasets.ADVERSARIAL_LABELS[:1]
    assert page.locator(INJECTED_ELEMENTS_SELECTOR).count() == 0
    assert is_within_viewport_width(page)
    submit_prediction_form(page, {"__proto__": "<img src=x>"}, "rejected")
    expect(get_form_field(page, "__proto__")).to_have_accessible_description(
        re.compile("<img src=x>")
    )
    assert page.locator(INJECTED_ELEMENTS_SELECTOR).count() == 0


def test_forbidden_response_shows_configuration_options(open_page, mixed_server):
    proxy_headers = {"X-Forwarded-For": "127.0.0.1"}
    page = open_page(
        f"{mixed_server.url}/", expected_statuses=[403], extra_http_headers=proxy_headers
    )
    expect(page.get_by_role("alert")).to_contain_text(re.compile("KNNSERVE_API_KEY.*--allow-anon"))


def test_long_names_are_not_clipped_on_screen_or_in_print(open_page, tmp_path):
    trained = knnserve.train(datasets.make_long_names_table(3, 90), target="kind", search="quick")
    trained.save(tmp_path / "model.joblib")
    with start_server(tmp_path / "model.joblib", "--expose-rows") as server:
        for device in MOBILE_CONTEXT_OPTIONS, {}:
            page = wait_for_state(open_page(f"{server.url}/", **device))
            assert get_texts(page, "#prediction")[0] in trained.model.labels
            assert find_clipped_names(page) == []
            assert is_within_viewport_width(page)
        column_header = page.get_by_role("columnheader", name="Coverage")
        column_header.evaluate(
            "(cell) => window.scrollBy(0, cell.getBoundingClientRect().top - 50)"
        )
        expect(column_header).to_be_in_viewport(ratio=0.99)
        pdf_text = "".join(extract_pdf_text(page, tmp_path / "page.pdf").split())
        assert all(cell in pdf_text for cell in get_texts(page, "#neighbors td.numeric"))


@pytest.mark.parametrize("blocked_path", ["neighbors", "page/summary"])
def test_unresponsive_server_shows_notice_then_times_out(open_page, wine_server, blocked_path):
    page = wait_for_state(open_page(f"{wine_server.url}/"))
    page.clock.install()
    pending_routes = []
    page.route(f"**/{blocked_path}", lambda route: pending_routes.append(route))
    with page.expect_request(f"**/{blocked_path}"):
        page.reload()
    page.clock.fast_forward(4000)
    expect(page.locator(".slow-notice")).to_contain_text("Still waiting")
    page.clock.fast_forward(30_000)
    expect(page.get_by_role("alert")).to_contain_text("timed out after 30 seconds")
    expect(page.locator(".slow-notice")).to_have_count(0)
    pending_routes[0].abort()
