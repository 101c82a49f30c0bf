"""The text box, the highlighted tokens and the neighbours' texts."""

import pytest
from playwright.sync_api import expect

import knnserve
from tests.app.web.browser_actions import (
    INJECTED_ELEMENTS_SELECTOR,
    get_form_field,
    get_texts,
    submit_prediction_form,
    wait_for_state,
)
from tests.support import start_server
from tests.text_support import make_ticket_table

MARKUP_TEXT = "<img src=x> <u>my parcel</u>" + " please help" * 30
FRAME = make_ticket_table()[["message", "team"]]
FRAME.loc[0] = MARKUP_TEXT, "shipping"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.joblib"
    knnserve.train(FRAME, "team", text="message", space="neural").save(path)
    with start_server(path, "--expose-rows") as server:
        yield server


def test_tokens_are_highlighted_by_contribution(server, open_page):
    page, text = open_page(server.url + "/"), "Hello 👋,\nmy password is a problem!"
    submit_prediction_form(page, {"message": text})
    assert page.locator(".tokens").text_content() == text
    assert get_texts(page, ".tokens mark") == [
        "Hello",
        "👋",
        "my",
        "password",
        "is",
        "a",
        "problem",
    ]
    strongest = page.locator('.tokens .supporting[style="--strength: 1;"]')
    expect(strongest).to_have_text("password")
    expect(strongest).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_texts_are_never_parsed_as_markup(server, open_page):
    page = open_page(server.url + "/")
    submit_prediction_form(page, {"message": MARKUP_TEXT})
    nearest_row = page.locator("#neighbors tbody tr").first
    expect(nearest_row).to_contain_text(MARKUP_TEXT[:200] + "…")
    expect(page.locator(INJECTED_ELEMENTS_SELECTOR)).to_have_count(0)
    get_form_field(page, "message").fill("refund")
    nearest_row.get_by_role("button").click()
    expect(get_form_field(page, "message")).to_have_value(MARKUP_TEXT)


def test_blank_text_is_explained_next_to_its_field(server, open_page):
    page = wait_for_state(open_page(server.url + "/", expected_statuses=[422]))
    get_form_field(page, "message").fill(" ")
    page.keyboard.press("Control+Enter")
    expect(page.locator('[data-status="error"] .message')).to_contain_text("cannot be empty")
