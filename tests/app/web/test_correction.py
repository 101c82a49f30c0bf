"""Browser tests of "Correct this prediction"."""

import pytest
from playwright.sync_api import expect

from tests.app.web.browser_actions import (
    INJECTED_ELEMENTS_SELECTOR,
    enter_api_key,
    get_form_field,
    wait_for_state,
)
from tests.rows_support import WRITE_KEY, parse_response, start_row_server


@pytest.fixture(scope="module")
def server(mixed_file, regression_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("correction")
    (directory / "mixed.joblib").symlink_to(mixed_file)
    (directory / "prices.joblib").symlink_to(regression_file)
    variables = {"KNNSERVE_API_KEY": "read-key"}
    with start_row_server(directory, directory / "rows.db", env=variables) as server:
        yield server


def open_correction_form(open_page, url, key):
    page = open_page(url, expected_statuses=[401, 403, 422])
    enter_api_key(page, key)
    wait_for_state(page).get_by_text("Correct this prediction").click()
    return page


def save_correction(page, target, expected_outcome):
    wait_for_state(page).locator("#correction-target").fill(target)
    page.get_by_role("button", name="Save correction").click()
    expect(page.locator("#correction-outcome")).to_contain_text(expected_outcome)


def get_saved_row(page, server, model_name):
    row_id = page.locator("#correction-outcome").text_content().split()[-1].rstrip(".")
    return parse_response(server.client.get(f"/models/{model_name}/rows/{row_id}"))


def test_reader_needs_write_key_to_add_new_class(server, open_page):
    page = open_correction_form(open_page, f"{server.url}/models/mixed/", "read-key")
    label = "<em>quince</em>"
    page.get_by_label("Write key").fill("read-key")
    save_correction(page, label, "This is not a write key.")
    page.get_by_label("Write key").fill(WRITE_KEY)
    save_correction(page, label, "Saved as")
    assert get_saved_row(page, server, "mixed")["kind"] == label
    expect(page.locator("#neighbors tbody tr").first).to_contain_text(label)
    expect(page.locator("#probabilities")).to_contain_text(label)
    assert page.locator(INJECTED_ELEMENTS_SELECTOR).count() == 0


def test_probable_mistake_is_saved_only_after_confirmation(server, open_page):
    page = open_correction_form(open_page, f"{server.url}/models/prices/", WRITE_KEY)
    expect(page.get_by_label("Write key")).to_be_hidden()
    save_correction(page, "cheap", "Expected the target, a number")
    expect(page.get_by_role("button", name="Save anyway")).to_be_hidden()
    save_correction(page, "300000", 'select "Save anyway"')
    page.get_by_role("button", name="Save anyway").dblclick()
    expect(page.locator("#correction-outcome")).to_contain_text("Saved as")
    assert get_saved_row(page, server, "prices")["price"] == 300_000
    assert parse_response(server.client.get("/models/prices/rows"))["stored_rows"] == 1

    get_form_field(wait_for_state(page), "area").fill("50")
    expect(page.locator("#correction")).to_be_hidden()


def test_form_is_absent_without_row_store(wine_server, open_page):
    page = wait_for_state(open_page(f"{wine_server.url}/"))
    expect(page.get_by_text("Correct this prediction")).to_be_hidden()
