"""Swagger UI at /docs."""

import json

import pytest
from playwright.sync_api import expect

from tests.app.web import datasets
from tests.app.web.browser_actions import (
    build_prefixed_url,
    enter_api_key,
    execute_operation,
    expand_predict_operation,
    run_predict_example,
)
from tests.support import WINE_SAMPLE


def test_swagger_example_returns_prediction(open_page, wine_server):
    sample, result = run_predict_example(open_page(f"{wine_server.url}/docs"))
    assert result == wine_server.client.post("/predict", json=sample).json()


def test_swagger_example_supports_api_key_root_path_and_adversarial_names(
    open_page, authenticated_server
):
    page = open_page(build_prefixed_url(authenticated_server, "docs"), expected_statuses=[401])
    enter_api_key(page)
    sample, result = run_predict_example(page)
    assert [*sample] == [*datasets.ADVERSARIAL_FEATURE_NAMES, "<em>place"]
    assert result["label"] in datasets.ADVERSARIAL_LABELS
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize("button_labels", [["Schema", "Try it out"], ["Try it out", "Schema"]])
def test_swagger_execute_sends_body_after_schema_tab(open_page, wine_server, button_labels):
    page = open_page(f"{wine_server.url}/docs")
    operation = expand_predict_operation(page)
    for label in button_labels:
        operation.locator("button").get_by_text(label, exact=True).first.click()
    sample, result = execute_operation(page, operation)
    assert result == wine_server.client.post("/predict", json=sample).json()


def send_request(page, operation, url_pattern="**/predict*"):
    """Click Execute, check that the status is 200, and return the request."""
    with page.expect_response(url_pattern) as response_info:
        operation.get_by_role("button", name="Execute").click()
    assert response_info.value.status == 200
    return response_info.value.request


# The editor's tab is named "Edit Value" or, in older Swagger UI versions, "Example Value".
@pytest.mark.parametrize("tab_name", ["Schema", "Value"])
def test_each_content_type_keeps_its_own_body(open_page, wine_server, tab_name):
    page = open_page(f"{wine_server.url}/docs")
    operation = expand_predict_operation(page)
    operation.get_by_role("button", name="Try it out").click()
    edited_body = json.dumps(WINE_SAMPLE)
    for content_type, is_edited, expected_prefix in (
        ("text/csv", False, "alcohol,"),
        ("application/json", False, "{\n"),
        ("text/csv", True, "alcohol,"),
        ("application/json", False, edited_body),
    ):
        if is_edited:
            operation.locator("textarea.body-param__text").fill(edited_body)
        operation.get_by_role("tab", name=tab_name).first.click()
        operation.get_by_label("Request content type").select_option(content_type)
        request = send_request(page, operation)
        assert request.headers["content-type"] == content_type
        assert request.post_data.startswith(expected_prefix)


def test_v1_explain_example_returns_documented_response(open_page, wine_server):
    page = open_page(f"{wine_server.url}/docs")
    operation = page.locator("[id$=-v1_explain]")
    operation.locator(".opblock-summary-control").click()
    documented_response = operation.locator("[data-code='200'] pre")
    expect(documented_response).to_contain_text("contributions")
    operation.get_by_role("button", name="Try it out").click()
    response = send_request(page, operation, "**/v1/models/wine:explain*").response()
    assert response.json() == json.loads(documented_response.text_content())


def test_docs_trailing_slash_redirects_without_api_key(authenticated_server):
    url = build_prefixed_url(authenticated_server, "docs/")
    response = authenticated_server.client.get(url, follow_redirects=True)
    assert (response.status_code, response.url) == (200, url.removesuffix("/"))


@pytest.mark.parametrize("example_index", [0, 1], ids=["one", "batch"])
def test_request_example_returns_documented_response(
    open_page, authenticated_server, example_index
):
    page = open_page(build_prefixed_url(authenticated_server, "docs"), expected_statuses=[401])
    enter_api_key(page)
    operation = expand_predict_operation(page)
    documented_response = operation.locator(".responses-table [data-code='200']")
    documented_response.locator(".examples-select-element").select_option(index=example_index)
    operation.get_by_role("button", name="Try it out").click()
    operation.locator(".opblock-section-request-body .examples-select-element").select_option(
        index=example_index
    )
    sample, result = execute_operation(page, operation)
    assert isinstance(sample, list) == bool(example_index)
    assert result == json.loads(documented_response.locator("pre").text_content())
