"""The index of a multi-model server, and each model's page and API docs."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.app.web.browser_actions import (
    API_KEY,
    MOBILE_CONTEXT_OPTIONS,
    ROOT_PATH,
    build_prefixed_url,
    enter_api_key,
    get_texts,
    is_within_viewport_width,
    run_predict_example,
    wait_for_state,
)
from tests.support import start_server

MODEL_NAMES = sorted(
    ["prices", "a[1] {%41}", "梨 <b>#1 & 50%", *(f"wine-{index:02}" for index in range(12))]
)


@pytest.fixture(scope="module")
def multi_model_server(wine_file, regression_file, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("models")
    for name in MODEL_NAMES:
        shutil.copy(
            regression_file if name == "prices" else wine_file, model_directory / f"{name}.joblib"
        )
    with start_server(
        model_directory, "--root-path", ROOT_PATH, env={"KNNSERVE_API_KEY": API_KEY}
    ) as server:
        yield server


def test_index_lists_models_after_authentication(open_page, multi_model_server):
    page = open_page(
        build_prefixed_url(multi_model_server), expected_statuses=[401], **MOBILE_CONTEXT_OPTIONS
    )
    expect(page.get_by_label("API key")).to_be_visible()
    assert "prices" not in page.content()
    enter_api_key(page)
    expect(page.locator("#models h2")).to_have_text(MODEL_NAMES)
    assert is_within_viewport_width(page)
    page.get_by_label("Search models").fill("PRI")
    assert get_texts(page, "#models h2") == ["prices"]
    assert get_texts(page, "#models p")[0].startswith("regression")


@pytest.mark.parametrize(
    ("name", "selector"),
    [
        ("prices", "#interval"),
        (MODEL_NAMES[0], "#prediction-set"),
        (MODEL_NAMES[-1], "#prediction-set"),
    ],
)
def test_index_links_to_each_model_page_and_docs(open_page, multi_model_server, name, selector):
    page = open_page(build_prefixed_url(multi_model_server), expected_statuses=[401])
    enter_api_key(page)
    page.get_by_role("link", name=name, exact=True).click()
    enter_api_key(page)
    expect(wait_for_state(page).locator(selector)).to_be_visible()
    assert get_texts(page, "h1") == [name]
    page.get_by_role("link", name="API docs").click()
    enter_api_key(page)
    assert ("interval" in run_predict_example(page)[1]) == (name == "prices")
    assert get_texts(page, ".errors-wrapper") == []
    index_link = page.get_by_role("link", name="All models")
    assert index_link.evaluate("(link) => link.href") == build_prefixed_url(multi_model_server)


def test_model_page_links_to_index_only_with_several_models(
    open_page, multi_model_server, wine_server
):
    page = open_page(build_prefixed_url(multi_model_server), expected_statuses=[401])
    enter_api_key(page)
    page.get_by_role("link", name="prices", exact=True).click()
    enter_api_key(page)
    page.get_by_role("link", name="All models").click()
    expect(page).to_have_title("Models · knnserve")
    single_model_page = wait_for_state(open_page(f"{wine_server.url}/models/wine/"))
    assert single_model_page.get_by_role("link", name="All models").count() == 0


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_index_replaces_cached_single_model_page(multi_model_server, wine_server, path):
    cached_headers = wine_server.client.get(path).headers
    headers = {
        "If-None-Match": cached_headers["etag"],
        "If-Modified-Since": "Fri, 01 Jan 2100 00:00:00 GMT",
    }
    assert "static/index.js" in multi_model_server.client.get(path, headers=headers).text
