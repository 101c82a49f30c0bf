"""The form control for a vector feature."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app.web.browser_actions import get_form_field, submit_prediction_form, wait_for_state
from tests.support import start_server
from tests.vector_support import build_model_pair, make_vector_table

VECTOR = [0.5, -0.25, 1e-05, 0, 1, -0.75]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pair = build_model_pair(make_vector_table(), tmp_path_factory.mktemp("vectors"))
    with start_server(pair.path, "--expose-rows") as server:
        yield server


def test_pasted_vector_is_sent_as_an_array(server, open_page):
    page = wait_for_state(open_page(server.url + "/"))
    expect(page.locator("#features")).to_contain_text("A vector of length 6")
    for text in json.dumps(VECTOR), str(np.array(VECTOR)):
        with page.expect_request("**/neighbors") as request:
            submit_prediction_form(page, {"embedding": text})
        assert request.value.post_data_json["embedding"] == VECTOR
    expect(page.locator("#neighbors .selected")).to_contain_text("[0.5, -0.25, …]")

    row_link = page.locator("#neighbors tbody button").first
    expected = make_vector_table()["embedding"][int(row_link.text_content())]
    row_link.click()
    assert json.loads(get_form_field(page, "embedding").input_value()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1, 2]", "found an array of 2 values"), ("[1 ... 2]", "NumPy truncated")],
)
def test_invalid_vector_is_explained_next_to_its_field(server, open_page, text, message):
    page = open_page(server.url + "/", expected_statuses=[422])
    submit_prediction_form(page, {"embedding": text}, "rejected")
    expect(page.locator('[data-status="error"] .message')).to_contain_text(message)
