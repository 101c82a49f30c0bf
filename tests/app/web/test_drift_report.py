"""The HTML report of `knnserve drift`, in a browser."""

import pandas as pd
import pytest

import knnserve
from tests.app.web import datasets
from tests.app.web.browser_actions import (
    INJECTED_ELEMENTS_SELECTOR,
    MOBILE_CONTEXT_OPTIONS,
    extract_pdf_text,
    find_clipped_names,
    get_numbers,
    get_texts,
    is_within_viewport_width,
)
from tests.support import make_temporal_table


@pytest.fixture(scope="module")
def dated_report(tmp_path_factory):
    """The result and URL for twelve weeks, of which the last four have a constant `shop`."""
    trained = knnserve.train(make_temporal_table(), "amount", time="day", search="quick")
    frame = make_temporal_table(2400, seed=1, day_count=84)
    frame["day"] += pd.Timedelta(weeks=104)
    frame.loc[frame["day"] >= "2024-02-26", "shop"] = "north"
    path = tmp_path_factory.mktemp("drift") / "report.html"
    return knnserve.detect_drift(trained, frame, report=path), path.as_uri()


def test_report_shows_the_result_without_javascript(open_page, dated_report):
    report, url = dated_report
    page = open_page(url, java_script_enabled=False)
    assert get_texts(page, ".tiles dt")[0] == "Estimated RMSE"
    assert get_numbers(page, ".headline-value")[0] == pytest.approx(
        report["estimated_scores"]["rmse"]["value"], abs=1e-3
    )
    assert get_texts(page, "[aria-label='Drifted features'] tbody th") == ["shop"]
    histogram, selector = report["features"][0]["histogram"], "[aria-label='Histogram of shop']"
    assert get_texts(page, f"{selector} tbody th") == histogram["labels"][:2]
    fractions = [histogram[key][index] for index in (0, 1) for key in ("reference", "current")]
    widths = [bar.bounding_box()["width"] for bar in page.locator(f"{selector} rect").all()]
    assert [width / widths[0] for width in widths] == pytest.approx(
        [fraction / fractions[0] for fraction in fractions], abs=0.02
    )
    assert not page.get_by_label("Histogram of size").is_visible()
    page.locator("summary").click()
    assert page.get_by_label("Histogram of size").is_visible()


def test_timeline_marks_the_drifted_periods(open_page, dated_report):
    page = open_page(dated_report[1])
    assert get_texts(page, "#timeline .drift-change") == ["none"] * 8 + ["shop"] * 4
    assert get_texts(page, "#timeline .legend li")[0] == "shop"
    dots = page.get_by_label("Distance by period").locator(".series1 .dot").all()
    heights = [dot.bounding_box()["y"] for dot in dots]
    assert max(heights[8:]) < min(heights[:8])


def test_report_fits_a_phone_and_prints(open_page, dated_report, tmp_path):
    page = open_page(dated_report[1], **MOBILE_CONTEXT_OPTIONS)
    assert is_within_viewport_width(page)
    text = extract_pdf_text(page, tmp_path / "report.pdf")
    assert all(part in text for part in ("Drift detected in 1 of", "Timeline", "2024-03-18"))


def test_names_and_categories_stay_text(open_page, adversarial_training_result, tmp_path):
    frame = datasets.make_adversarial_table()
    frame[datasets.ADVERSARIAL_FEATURE_NAMES] += 5
    knnserve.detect_drift(adversarial_training_result, frame, report=tmp_path / "report.html")
    page = open_page((tmp_path / "report.html").as_uri(), **MOBILE_CONTEXT_OPTIONS)
    page.locator("summary").click()
    assert page.locator(INJECTED_ELEMENTS_SELECTOR).count() == 0
    assert set(get_texts(page, ".histogram .name")) >= {
        *datasets.ADVERSARIAL_FEATURE_NAMES,
        *datasets.ADVERSARIAL_CATEGORIES,
        *datasets.ADVERSARIAL_LABELS,
    }
    assert "(unreliable)" in get_texts(page, ".tiles dt")[0]
    assert (is_within_viewport_width(page), find_clipped_names(page)) == (True, [])
    assert page.locator("#timeline").count() == 0
