"""The pages on a phone, behind an nginx that responds with 502, 503 or an HTML page."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.app.web.browser_actions import (
    MOBILE_CONTEXT_OPTIONS,
    get_form_field,
    get_texts,
    submit_prediction_form,
    wait_for_state,
)
from tests.deployment.nginx import requires_nginx, start_proxy
from tests.support import WINE_SAMPLE

pytestmark = requires_nginx

MESSAGES = {
    "stopped": "The server is unavailable (status 502).",
    "maintenance": "The server is unavailable (status 503).",
    "sign-in": "The response is not JSON.",
}
#: A request fails in one of these ways while the file failures/FAILURE/PATH exists.
FAILURE_DIRECTIVES = """
    if (-f $document_root/failures/stopped$uri) { rewrite ^ /stopped last; }
    if (-f $document_root/failures/maintenance$uri) { return 503; }
    if (-f $document_root/failures/sign-in$uri) { rewrite ^ /sign-in last; }
    location /stopped { proxy_pass http://unix:stopped.sock; }
    location /sign-in { default_type text/html; return 200 '<h1 id="sign-in">Sign in</h1>'; }
"""


@pytest.fixture(scope="module")
def proxy_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("nginx")


@pytest.fixture(scope="module")
def proxy_url(wine_server, proxy_directory):
    with start_proxy(wine_server, proxy_directory, extra_directives=FAILURE_DIRECTIVES) as client:
        yield str(client.base_url.join("/knn/"))


@pytest.fixture
def page(open_page, proxy_url):
    return wait_for_state(
        open_page(proxy_url, expected_statuses=[502, 503], **MOBILE_CONTEXT_OPTIONS)
    )


@pytest.fixture
def set_failure(proxy_directory):
    """Return a function that makes only `path` fail. Without arguments, it ends the failure."""

    def replace_failure(failure=None, path=None):
        shutil.rmtree(proxy_directory / "failures", ignore_errors=True)
        if failure:
            marker = proxy_directory / "failures" / failure / "knn" / path
            marker.parent.mkdir(parents=True)
            marker.touch()

    yield replace_failure
    replace_failure()


def test_failed_prediction_is_reported_in_viewport_and_can_be_retried(page, set_failure):
    for failure, message in MESSAGES.items():
        set_failure(failure, "neighbors")
        get_form_field(page, "alcohol").evaluate("(input) => input.scrollIntoView(false)")
        get_form_field(page, "alcohol").press("Enter")
        expect(page.locator("#form-error")).to_contain_text(message)
        expect(page.locator("#form-error")).to_be_in_viewport(ratio=0.99)
        assert page.locator(".result *, #sign-in").count() == 0
    set_failure()
    page.get_by_role("button", name="Predict").click()
    assert get_texts(wait_for_state(page), "#form-error") == [""]
    expect(page.locator("#prediction")).to_be_in_viewport()


def test_failed_secondary_request_keeps_prediction(page, set_failure):
    selectors = {
        "page/map": "#embedding-plot",
        "proba": "#prediction-set",
        "explain": "#contributions",
    }
    for (failure, message), path in zip(MESSAGES.items(), selectors, strict=True):
        set_failure(failure, path)
        submit_prediction_form(page, WINE_SAMPLE)
        assert get_texts(page, "#prediction") == ["class_0"]
        expect(page.locator(".result .notice")).to_contain_text(message)
        assert page.locator("#neighbors tbody tr").count() == 15
        for other_path, selector in selectors.items():
            assert page.locator(selector).count() == (other_path != path)


@pytest.mark.parametrize(
    ("page_path", "data_path"), [("", "page/summary"), ("docs", "openapi.json")]
)
def test_failed_page_load_is_reported_in_viewport(
    page, proxy_url, set_failure, page_path, data_path
):
    for failure, message in MESSAGES.items():
        set_failure(failure, data_path)
        page.goto(proxy_url + page_path)
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=0.99)
