"""Hot reload of the model while its page is open."""

import pytest
from playwright.sync_api import expect

import knnserve
from tests.app.web import datasets
from tests.app.web.browser_actions import (
    MOBILE_CONTEXT_OPTIONS,
    get_form_field,
    get_texts,
    is_within_viewport_width,
    submit_prediction_form,
    wait_for_state,
)
from tests.support import make_mixed_table, start_server, wait_until


def train_quick_model(frame, **options):
    return knnserve.train(frame, target="kind", search="quick", **options)


@pytest.fixture(scope="module")
def reloading_server(tmp_path_factory):
    """Yield a server's URL and a function that replaces its model and waits for the reload."""
    path = tmp_path_factory.mktemp("watched") / "model.joblib"
    train_quick_model(make_mixed_table()).save(path)
    with start_server(path, "--watch", "--expose-rows") as server:

        def replace_model(trained):
            trained.save(path)
            version = trained.card["version"]
            wait_until(lambda: server.client.get("/model").json()["version"] == version)

        yield f"{server.url}/", replace_model


def test_reload_with_reset_fields_requires_resubmission(open_page, reloading_server):
    (url, replace_model), frame = reloading_server, make_mixed_table()
    replace_model(train_quick_model(frame))
    page = wait_for_state(open_page(url, expected_statuses=[422]))
    get_form_field(page, "schema").select_option("east")
    get_form_field(page, "model_config").fill("5,25")
    get_form_field(page, "grade").fill("2")
    modified_frame = frame.rename(columns={"gappy": "mass"}).replace({"east": "west"})
    replace_model(
        train_quick_model(
            modified_frame.assign(ripe=frame["酸度"] * frame["grade"]), categorical=["grade"]
        )
    )

    page.keyboard.press("Enter")
    wait_for_state(page, "reset")
    page.keyboard.press("Enter")
    assert get_texts(page, "#reset .chip") == ["schema", "ripe", "mass"]
    assert get_texts(page, "#dropped .chip") == ["gappy"]
    assert get_texts(page, "[data-status=reset] .message")[0] == "Reset. It was east."
    assert page.locator("#prediction, #neighbors").count() == 0
    expect(page.locator("#reset")).to_be_in_viewport()

    with page.expect_request("**/proba") as request_info:
        page.get_by_role("button", name="Predict").click()
    assert request_info.value.post_data_json.items() >= {"model_config": 5.25, "grade": 2}.items()
    assert wait_for_state(page).locator("#reset, [data-status=reset]").count() == 0


def test_reload_with_compatible_fields_predicts_immediately(open_page, reloading_server):
    (url, replace_model), new_result = reloading_server, train_quick_model(make_mixed_table(seed=1))
    replace_model(train_quick_model(make_mixed_table()))
    page = wait_for_state(open_page(url, **MOBILE_CONTEXT_OPTIONS))
    replace_model(new_result)
    submit_prediction_form(page, {"model_config": 5.25, "gappy": ""})
    expect(page.locator("#reload-notice")).to_contain_text(new_result.card["version"])
    for selector in "#reload-notice", "#prediction":
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert {"5.25", "empty"} <= {*get_texts(page, "#neighbors .selected td")}


def test_page_reloads_model_with_200_features_and_26_classes(open_page, reloading_server):
    url, replace_model = reloading_server
    wide_result = train_quick_model(datasets.make_wide_table(200, 26, 2000))
    page = wait_for_state(open_page(url, expected_statuses=[422], **MOBILE_CONTEXT_OPTIONS))
    replace_model(wide_result)
    submit_prediction_form(page, {}, "reset")
    page.get_by_role("button", name="Predict").click()
    assert wait_for_state(page).locator(".field").count() == 200
    assert page.locator(".confusion:visible tbody td").count() == 26 * 26
    assert page.locator("#embedding-plot .row").count() == 1500
    assert page.locator("#embedding-plot .neighbor").count() == wide_result.model.k
    assert is_within_viewport_width(page)

    page.get_by_label("Search features").fill("_199")
    assert get_texts(page, ".field:visible label") == ["sensor_199"]
    get_form_field(page, "sensor_199").fill("1000")
    page.get_by_label("Search features").fill("_42")
    page.keyboard.press("Enter")
    expect(get_form_field(wait_for_state(page, "rejected"), "sensor_199")).to_be_focused()
