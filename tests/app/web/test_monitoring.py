"""The page's Monitoring section."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.app.web import datasets
from tests.app.web.browser_actions import (
    API_KEY,
    INJECTED_ELEMENTS_SELECTOR,
    MOBILE_CONTEXT_OPTIONS,
    enter_api_key,
    find_clipped_names,
    get_texts,
    is_within_viewport_width,
    run_predict_example,
    submit_prediction_form,
    wait_for_state,
)
from tests.support import WINE_SAMPLE, make_regression_table, start_server, wait_until


@pytest.fixture(scope="module")
def drifted_server(adversarial_training_result, tmp_path_factory):
    """Serve the adversarial model, which has had a constant category and some invalid numbers."""
    path = tmp_path_factory.mktemp("drifted") / "model.joblib"
    adversarial_training_result.save(path)
    samples = datasets.make_adversarial_table()[datasets.ADVERSARIAL_FEATURE_NAMES]
    samples = samples.assign(**{"<em>place": datasets.ADVERSARIAL_CATEGORIES[0]})
    samples.iloc[:40, [0, 6]] = 1e9
    with start_server(path, env={"KNNSERVE_API_KEY": API_KEY}) as server:
        server.client.headers["Authorization"] = f"Bearer {API_KEY}"
        response = server.client.post("/predict?errors=each", json=samples.to_dict("records"))
        response.raise_for_status()
        yield server


def refresh_report(page):
    page.get_by_role("button", name="Refresh").click()
    section = page.locator("#monitoring")
    expect(section).not_to_have_attribute("aria-busy", "true")
    return section


def test_report_follows_traffic_reloads_and_shutdown(
    open_page, regression_file, wine_file, tmp_path
):
    path = shutil.copy(regression_file, tmp_path / "model.joblib")
    with start_server(path, "--watch", "--drift-window-seconds", 5400) as server:
        run_predict_example(open_page(f"{server.url}/docs"))
        page = open_page(f"{server.url}/", expected_statuses=[422])
        submit_prediction_form(page, {"age": 12})
        submit_prediction_form(page, {"age": 1e9}, "rejected")
        section = refresh_report(page)
        expect(section).to_contain_text("No samples yet")
        expect(section).to_contain_text("in the last 90 minutes")

        samples = make_regression_table(200, seed=1).drop(columns="price").assign(age=10.0)
        server.client.post("/predict", json=samples.to_dict("records")).raise_for_status()
        expect(refresh_report(page)).to_contain_text("Drift detected in 1 of 2 features.")
        expect(section).to_contain_text("Only labels can show")
        expect(section.locator(".tiles dt").first).to_contain_text("Estimated RMSE")
        histogram = section.get_by_label("Histogram of age")
        expect(histogram.locator("tbody tr", has_text="100%")).to_have_count(1)
        section.get_by_text("1 feature without drift").click()
        expect(refresh_report(page).get_by_label("Histogram of area")).to_be_visible()

        shutil.copy(wine_file, path)
        wait_until(lambda: server.client.get("/model").json()["name"] == "wine")
        expect(refresh_report(page)).to_contain_text("No samples yet")
        expect(page.locator("h1")).to_contain_text("wine")

        server.client.post("/predict", json=[WINE_SAMPLE | {"proline": 1e6}] * 40)
        expect(refresh_report(page)).to_contain_text("Drift detected in 1 of 13 features.")
        row_texts = get_texts(page, "#rejections tbody :is(th, td)")
        assert row_texts == ["proline", "100%", "0", "40", "0"]

        # The fixture fails a test that logs a network error, which is expected from here on.
        other_page = page.context.new_page()
        other_page.goto(page.url)
        expect(wait_for_state(other_page).locator("#rejections")).to_be_visible()
    expect(refresh_report(other_page).get_by_role("alert")).to_contain_text(
        "connection to the server failed"
    )
    expect(other_page.locator("#rejections")).to_have_count(0)


@pytest.mark.parametrize("options", [{}, MOBILE_CONTEXT_OPTIONS], ids=["desktop", "mobile"])
def test_report_needs_the_key_and_shows_names_as_text(open_page, drifted_server, options):
    page = open_page(f"{drifted_server.url}/", expected_statuses=[401], **options)
    enter_api_key(page, "wrong")
    expect(page.get_by_text("The API key is invalid.")).to_be_visible()
    expect(page.locator("#monitoring")).to_be_hidden()
    enter_api_key(page)
    wait_for_state(page).locator("#monitoring summary").click()

    assert {
        *datasets.ADVERSARIAL_FEATURE_NAMES,
        *datasets.ADVERSARIAL_CATEGORIES,
        *datasets.ADVERSARIAL_LABELS,
    } <= set(get_texts(page, "#monitoring .name"))
    assert len(get_texts(page, "#rejections .name")) == 2
    expect(page.locator("#monitoring")).to_contain_text(datasets.ADVERSARIAL_CATEGORIES[0])
    expect(page.locator(INJECTED_ELEMENTS_SELECTOR)).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert is_within_viewport_width(page)
    assert find_clipped_names(page) == []

    # The server then receives an invalid key, as after a rotation.
    page.route(
        "**/page/monitoring", lambda route: route.continue_(headers={"Authorization": "x"}), times=1
    )
    page.get_by_role("button", name="Refresh").click()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#monitoring-report")).to_be_empty()
    enter_api_key(page)
    expect(page.locator("#rejections")).to_be_visible()


def test_section_is_hidden_if_monitoring_is_off(open_page, wine_file):
    with start_server(wine_file, "--drift-window-seconds", 0) as server:
        page = wait_for_state(open_page(f"{server.url}/"))
        expect(page.get_by_text("Monitoring").locator("visible=true")).to_have_count(0)
