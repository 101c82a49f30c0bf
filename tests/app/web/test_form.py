"""Input parsing and validation messages in the prediction form."""

import re

import pytest
from playwright.sync_api import expect

import knnserve
from tests.app.web import datasets
from tests.app.web.browser_actions import (
    get_form_field,
    get_texts,
    submit_prediction_form,
    wait_for_state,
)
from tests.support import WINE_SAMPLE, make_regression_table, make_temporal_table, start_server

LOCALES = ["en-US", "de-DE"]


@pytest.fixture(scope="module")
def money_server(tmp_path_factory):
    """Serve a model whose valid ranges equal its observed ranges."""
    path = tmp_path_factory.mktemp("money") / "model.joblib"
    options = {"search": "quick", "range_margin": 0, "keep": ["income", "stamp"]}
    knnserve.train(datasets.make_financial_table(), target="rate", **options).save(path)
    with start_server(path, "--expose-rows") as server:
        yield server


def submit_and_capture_values(page, values, state="complete"):
    wait_for_state(page)  # Otherwise an earlier submission's request could be captured.
    with page.expect_request("**/neighbors") as request:
        submit_prediction_form(page, values, state)
    return [request.value.post_data_json[name] for name in values]


def get_field_message(page, name):
    return page.locator(f"#{get_form_field(page, name).get_attribute('id')}-message")


@pytest.mark.parametrize("locale", LOCALES)
def test_form_parses_unambiguous_numbers(open_page, wine_server, locale):
    page = wait_for_state(open_page(f"{wine_server.url}/", locale=locale))
    inputs = {"ash": "2,61", "proline": "1 295", "hue": "1,0600", "alcohol": "14.06"}
    assert submit_and_capture_values(page, inputs) == [2.61, 1295, 1.06, 14.06]


def test_parsing_ignores_limits_in_decimal_point_locale(open_page, wine_server):
    """Verify that the text is parsed as 19280, although only 19.28 is within the limits."""
    page = wait_for_state(open_page(f"{wine_server.url}/", expected_statuses=[422], locale="en-US"))
    name = "alcalinity_of_ash"
    assert submit_and_capture_values(page, {name: "19,280"}, "rejected") == [19280]
    expect(get_field_message(page, name)).to_contain_text(re.compile("found 19,?280"))
    expect(get_form_field(page, name)).to_have_accessible_description(re.compile("Parsed as 19280"))


@pytest.mark.parametrize(
    ("name", "text", "expected_hint"),
    [
        ("alcalinity_of_ash", "19,280", "Type 19,2800 or 19280."),
        ("proline", "1.295", "Type 1,2950 or 1295."),
    ],
)
def test_parsing_ignores_limits_in_decimal_comma_locale(
    open_page, wine_server, name, text, expected_hint
):
    page = wait_for_state(open_page(f"{wine_server.url}/", expected_statuses=[422], locale="de-DE"))
    assert submit_and_capture_values(page, {name: text}, "rejected") == [text]
    expect(get_field_message(page, name)).to_contain_text(expected_hint)


def test_parse_number_candidates_returns_all_valid_values(open_page, wine_server):
    cases = {
        "\u22122,5": [-2.5], "\u2013 3": [-3], "1\u202f295,5": [1295.5], "1\u2019295.5": [1295.5],
        "1.234.567": [1234567], "1,234.5": [1234.5], "1.234,5": [1234.5], "12,34,567": [1234567],
        "0,125": [0.125], "1234,567": [1234.567], ",5": [0.5], "1,5e3": [1500],
        "\uff11\uff0e\uff15": [1.5], "\u200e7 ": [7], "1,295": [1295, 1.295],
    }  # fmt: skip
    cases |= dict.fromkeys(["", "-", "1 2", "1,2,3", "1.2.3", "5 kg", "10²", "0x10", "1e999"], ())
    script = """async (inputs) => {
        const { parseNumberCandidates } = await import("./static/numbers.js");
        return inputs.map(parseNumberCandidates);
    }"""
    actual = open_page(f"{wine_server.url}/").evaluate(script, [*cases])
    assert dict(zip(cases, actual, strict=True)) == {
        text: [*values] for text, values in cases.items()
    }


def test_form_rejects_ambiguous_number_in_decimal_comma_locale(open_page, money_server):
    page = wait_for_state(
        open_page(f"{money_server.url}/", expected_statuses=[422], locale="de-DE")
    )
    for text in "1.295", "1,295":
        submit_prediction_form(page, {"balance": text}, "rejected")
        expect(get_field_message(page, "balance")).to_contain_text("Type 1,2950 or 1295.")
        page.get_by_role("button", name="Restore defaults").click()
    assert submit_and_capture_values(page, {"balance": "1,2950", "income": "17 500"}) == [
        1.295,
        17_500,
    ]
    english_page = wait_for_state(open_page(f"{money_server.url}/"))
    assert submit_and_capture_values(
        english_page, {"balance": "1,295"}
    ) + submit_and_capture_values(english_page, {"balance": "1.295"}) == [
        1295,
        1.295,
    ]


@pytest.mark.parametrize("locale", LOCALES)
def test_form_accepts_displayed_range_bounds(open_page, money_server, locale):
    page = wait_for_state(open_page(f"{money_server.url}/", locale=locale))
    hints = dict(zip(get_texts(page, "#fields label"), get_texts(page, ".hint"), strict=True))
    limits = zip(
        get_texts(page, ".features tbody th"),
        get_texts(page, ".features td:nth-child(4)"),
        strict=True,
    )
    for ranges in hints, dict(limits):
        low, high = (
            submit_and_capture_values(
                page, {name: text.split(" to ")[bound_index] for name, text in ranges.items()}
            )
            for bound_index in (0, 1)
        )
        assert len(low) == 3 and all(a < b for a, b in zip(low, high, strict=True))


def test_rounding_preserves_distinct_interval_bounds_and_ticks(open_page, money_server):
    page = wait_for_state(open_page(f"{money_server.url}/"))
    low, high = get_texts(page, "#interval")[0].split(" to ")
    assert len({low, high, *get_texts(page, "#prediction")}) == 3
    ticks = get_texts(page, "#quality text[text-anchor=end]")
    assert len(set(ticks)) == len(ticks) > 1


def test_field_errors_clear_after_keyboard_correction(open_page, wine_server):
    page = open_page(f"{wine_server.url}/", expected_statuses=[422])
    submit_prediction_form(
        page, {"alcohol": "99", "ash": "2.5 g", "hue": "", "proline": "1e999"}, "rejected"
    )
    expect(get_field_message(page, "alcohol")).to_contain_text("found 99")
    expect(get_field_message(page, "ash")).to_contain_text('"2.5 g" is not a number')
    expect(get_field_message(page, "hue")).to_contain_text("cannot be empty")
    assert page.locator("[aria-invalid=true]").count() == 4
    assert page.locator("#prediction").count() == 0

    expect(get_form_field(page, "alcohol")).to_be_focused()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text("14")
    expect(get_field_message(page, "alcohol")).to_be_empty()
    assert page.locator("[aria-invalid=true]").count() == 3
    page.keyboard.press("ControlOrMeta+a")
    for value in WINE_SAMPLE.values():
        page.keyboard.insert_text(str(value))
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert get_texts(wait_for_state(page), "#prediction") == ["class_0"]
    assert page.locator("[aria-invalid=true]").count() == 0


def test_error_messages_replace_null_with_empty_field(open_page, mixed_server):
    page = open_page(f"{mixed_server.url}/", expected_statuses=[422])
    submit_prediction_form(page, {"gappy": "99", "model_config": ""}, "rejected")
    expect(get_field_message(page, "gappy")).to_contain_text("or an empty field, found 99")
    expect(page.locator("#sample")).not_to_contain_text("null")


def test_form_accepts_limits_from_error_message(open_page, money_server):
    page = open_page(f"{money_server.url}/", expected_statuses=[422])
    for bound_index in 1, 2:
        submit_prediction_form(page, {"stamp": 0}, "rejected")
        limit = re.search(r"from (\S+) to (\S+),", get_field_message(page, "stamp").text_content())[
            bound_index
        ]
        get_form_field(page, "stamp").fill(limit)
        page.keyboard.press("Enter")
        wait_for_state(page)


def test_date_field_accepts_text_or_null_and_rejects_ambiguous_date(open_page, tmp_path):
    knnserve.train(make_temporal_table(weekend_effect=3), "amount", search="quick").save(
        tmp_path / "m.joblib"
    )
    with start_server(tmp_path / "m.joblib", "--expose-rows") as server:
        page = wait_for_state(open_page(f"{server.url}/", expected_statuses=[422]))
        expect(get_form_field(page, "day")).to_have_value(re.compile(r"2022-\d\d-\d\d"))
        assert submit_and_capture_values(page, {"day": " 3 May 2031"}) == ["3 May 2031"]
        assert submit_and_capture_values(page, {"day": ""}) == [None]
        submit_prediction_form(page, {"day": "03/05/2031"}, "rejected")
        expect(get_field_message(page, "day")).to_contain_text("Ambiguous day-month order")


def test_mostly_missing_feature_defaults_to_empty(open_page, tmp_path):
    frame = make_regression_table()
    frame.loc[:30, "alley"], frame.loc[:200, "age"] = ["gravel"] * 20 + ["paved"] * 11, None
    knnserve.train(frame, "price", search="quick").save(tmp_path / "m.joblib")
    with start_server(tmp_path / "m.joblib") as server:
        page = wait_for_state(open_page(f"{server.url}/"))
        expect(get_form_field(page, "alley")).to_have_value("(empty)")
        expect(get_form_field(page, "age")).to_have_value("")
        expect(get_form_field(page, "area")).not_to_have_value("")
