"""Playwright actions and queries shared by the browser tests."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

API_KEY = "open-sesame"
ROOT_PATH = "/models/fruit"
MOBILE_CONTEXT_OPTIONS = {"viewport": {"width": 360, "height": 740}, "is_mobile": True}
#: Matches the elements that the adversarial table's text would create if it were parsed as HTML.
INJECTED_ELEMENTS_SELECTOR = "main :is(script, img, u, s, em, a, bdi :not(wbr), option *)"


def build_prefixed_url(server, path=""):
    return f"http://127.0.0.1:{server.port}{ROOT_PATH}/{path}"


def enter_api_key(page, key=API_KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def wait_for_state(page, state="complete"):
    expect(page.locator("#prediction-panel")).to_have_attribute("data-state", state)
    return page


def get_form_field(page, name):
    return page.locator("#fields").get_by_label(name, exact=True)


def submit_prediction_form(page, values, state="complete"):
    wait_for_state(page)
    for name, value in values.items():
        get_form_field(page, name).fill(str(value))
    page.get_by_role("button", name="Predict").click()
    wait_for_state(page, state)


def add_same_filter(page, column):
    page.get_by_label("Only rows with the same").select_option(column)
    page.get_by_role("button", name="Add filter").click()


def assert_neighbor_rows(page, result):
    rows = [str(neighbor["row"]) for neighbor in result["neighbors"]]
    expect(page.locator("#neighbors tbody th")).to_have_text(rows)


def get_numbers(page, selector):
    translation = str.maketrans("−", "-", ",%")
    return [float(text.translate(translation)) for text in get_texts(page, selector)]


def get_texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_text_contents()]


def is_within_viewport_width(page):
    width = page.evaluate("document.documentElement.scrollWidth")
    return width <= page.viewport_size["width"]


def find_clipped_names(page):
    """Return the names whose text overflows an ancestor that has `overflow: hidden`."""
    return page.locator(".name:visible").evaluate_all("""(names) => names.filter((name) => {
        const [range, ancestors] = [document.createRange(), []];
        range.selectNodeContents(name);
        for (let box = name; box; box = box.parentElement) ancestors.push(box);
        const text = range.getBoundingClientRect();
        return ancestors.some((box) => getComputedStyle(box).overflow == "hidden"
            && (text.right > box.getBoundingClientRect().right + 1
                || text.bottom > box.getBoundingClientRect().bottom + 1));
    }).map((name) => name.textContent)""")


def extract_pdf_text(page, path):
    """Print `page` to an A4 PDF at `path`, and return the PDF's text."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext, of poppler-utils, on PATH")
    page.pdf(
        path=path, format="A4", margin=dict.fromkeys(["top", "right", "bottom", "left"], "1cm")
    )
    return subprocess.check_output(["pdftotext", "-raw", path, "-"], text=True)


def expand_predict_operation(page):
    operation = page.locator("#operations-predictions-predict")
    operation.locator(".opblock-summary-control").click()
    return operation


def run_predict_example(page):
    operation = expand_predict_operation(page)
    operation.get_by_role("button", name="Try it out").click()
    return execute_operation(page, operation)


def execute_operation(page, operation):
    """Click Execute, and return the request body and the displayed response body."""
    with page.expect_request("**/predict*") as request_info:
        operation.get_by_role("button", name="Execute").click()
    response_row = operation.locator(".live-responses-table .response")
    expect(response_row.locator(".response-col_status")).to_have_text("200")
    return request_info.value.post_data_json, json.loads(
        response_row.locator("pre").first.text_content()
    )
