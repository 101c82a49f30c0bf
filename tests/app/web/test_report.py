"""The standalone HTML report and its chart layout."""

from copy import deepcopy

import numpy as np
import pytest

import knnserve
from knnserve_training.evaluation import formatting
from knnserve_training.report import charts, write_report
from tests.app.web import datasets
from tests.app.web.browser_actions import (
    INJECTED_ELEMENTS_SELECTOR,
    MOBILE_CONTEXT_OPTIONS,
    extract_pdf_text,
    find_clipped_names,
    get_texts,
    is_within_viewport_width,
)
from tests.support import REPOSITORY_ROOT, run_cli
from tests.training.support import make_blobs_table, train_quick_model


@pytest.fixture
def open_report(open_page, tmp_path):
    def write_and_open_report(model, **options):
        write_report(model, tmp_path / "report.html")
        assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
        return open_page((tmp_path / "report.html").as_uri(), **options)

    return write_and_open_report


def test_report_renders_without_javascript(open_report, wine_file):
    page = open_report(knnserve.load(wine_file), java_script_enabled=False)
    accuracy = get_texts(page, "[aria-label='Test metrics'] tbody tr:first-child > *")
    assert accuracy == ["Accuracy", "1.000", "0.875 to 1.000", "0.407"]
    assert get_texts(page, ".confusion tbody td") == ["9", "0", "0", "0", "11", "0", "0", "0", "7"]
    assert get_texts(page, ".features tbody tr:first-child > *")[:4] == [
        "alcohol",
        "0.072",
        "7.7%",
        "11.03 to 14.83",
    ]
    selected_point = page.locator(".selected-point")
    candidate_point = page.locator(".dot.uniform", has_text="K = 15:")
    for axis in "cx", "cy":
        assert selected_point.get_attribute(axis) == candidate_point.get_attribute(axis)
    assert page.locator("script, form, #embedding-plot").count() == 0


def test_imbalanced_report_shows_auc_and_calibration_plot(open_report):
    model = train_quick_model(make_blobs_table([100, 900], class_separation=1.5), k=25).model
    page, test = open_report(model), model.card["test"]
    assert get_texts(page, ".tiles dt")[0] == "Test AUC"
    names = get_texts(page, "[aria-label='Test metrics'] tbody th")
    assert names[4:7] == ["Precision", "Recall", "False-positive rate"]
    assert names[7:] == ["AUC", "Average precision", "Log loss", "Brier score"]
    points = get_texts(page, "#calibration circle title")
    assert [int(text.split()[0]) for text in points] == [
        entry["rows"] for entry in test["calibration"]["bins"]
    ]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_format_1_report_shows_stored_metrics(open_report, task):
    path = REPOSITORY_ROOT / "tests" / "persistence" / "format1" / f"{task}.joblib"
    model = knnserve.load(path)
    page = open_report(model)
    assert len(get_texts(page, "[aria-label='Test metrics'] tbody th")) == len(
        model.card["baseline"]
    )
    assert page.locator("#calibration").count() == 0
    assert "95% interval" in run_cli("info", path).stdout


def test_notes_include_untruncated_class_labels(open_report):
    model = knnserve.train(
        datasets.make_long_names_table(8, 48), target="kind", search="quick"
    ).model
    notes = " ".join(get_texts(open_report(model), "[aria-label=Notes] li"))
    assert all(label in notes for label in model.labels)


def test_report_shows_unenforced_limits_as_unbounded(open_report, wine_file):
    page = open_report(knnserve.load(wine_file).tolerating("limits"))
    assert {*get_texts(page, ".features td:nth-child(5)")} == {"unbounded"}


def test_regression_heatmap_counts_every_test_row(open_report, regression_file):
    model = knnserve.load(regression_file)
    cells = get_texts(open_report(model), "#quality rect title")
    assert sum(int(cell.split()[0]) for cell in cells) == model.card["rows"]["test"]


def test_report_escapes_adversarial_names(open_report, adversarial_training_result):
    page = open_report(adversarial_training_result.model, **MOBILE_CONTEXT_OPTIONS)
    assert sorted(get_texts(page, ".features tbody th")) == sorted(
        [*datasets.ADVERSARIAL_FEATURE_NAMES, "<em>place"]
    )
    assert get_texts(page, ".confusion tbody .name") == adversarial_training_result.model.labels
    assert get_texts(page, "[aria-label='Ignored columns'] tbody th") == ["<s>id"]
    assert page.locator(INJECTED_ELEMENTS_SELECTOR).count() == 0
    assert is_within_viewport_width(page)


def test_report_replaces_large_confusion_matrix_with_error_list(open_report):
    trained = knnserve.train(datasets.make_wide_table(5, 300, 3000), target="kind", search="quick")
    page = open_report(trained.model)
    assert (
        page.locator("table[aria-label='Most frequent misclassifications'] tbody tr").count() == 15
    )
    assert page.locator("table[aria-label='Metrics by class'] tbody tr").count() == 300
    assert page.locator(".confusion").count() == 0


def test_heatmap_maps_actual_to_x_and_predicted_to_y():
    (cell,) = charts.build_heatmap({"edges": [0, 5, 10], "counts": [[0, 0], [3, 0]]}).cells
    assert (cell.x, cell.y, cell.actual_range, cell.predicted_range) == (50, 50, [5, 10], [0, 5])


@pytest.mark.parametrize("scores", [[0, 0], [1, 1], [3e-12, 5e-12], [1e90, 7e99], [0.92, 0.97]])
def test_validation_curve_points_are_within_plot_bounds(scores):
    selected = {"k": 1, "weights": "uniform", "space": "standard"}
    candidates = [selected | {"k": k, "rmse": score} for k, score in enumerate(scores, 1)]
    chart = charts.build_validation_curves(
        {"classes": [], "candidates": candidates, "selected": selected}
    )
    assert all(
        0 <= candidate_point.y <= 100 for candidate_point in chart.curves_by_weights["uniform"]
    )
    assert len({tick.text for tick in chart.y_ticks}) == len(chart.y_ticks) > 1


@pytest.mark.parametrize(
    ("has_long_names", "class_count", "min_count"),
    [(True, 6, 100_000), (True, 30, 10), (False, 32, 100_000)],
)
def test_printed_report_contains_every_name_and_column(
    open_report, tmp_path, has_long_names, class_count, min_count
):
    row_count = 20 * class_count
    frame = (
        datasets.make_long_names_table(class_count, row_count)
        if has_long_names
        else datasets.make_wide_table(4, class_count, row_count)
    )
    model = knnserve.train(frame, target="kind", search="quick").model
    # Unique counts can be identified in the PDF text. `min_count` sets their number of digits.
    confusion = min_count + np.arange(class_count * class_count).reshape(class_count, class_count)
    model.card["test"]["confusion"] = confusion.tolist()
    page = open_report(model)
    assert find_clipped_names(page) == []
    text = extract_pdf_text(page, tmp_path / "report.pdf")
    assert {*map(str, confusion.ravel())} <= {*text.split()}
    pdf_text = "".join(text.split())
    for displayed_text in get_texts(page, "main :is(th, td, .name):not(.confusion td)"):
        assert "".join(displayed_text.split()) in pdf_text
    for label in model.labels:
        assert pdf_text.count("".join(label.split())) >= 2


@pytest.fixture(scope="module")
def blobs_model():
    return train_quick_model(make_blobs_table([30] * 3)).model


@pytest.mark.parametrize(
    ("stem", "class_count", "digit_count"),
    [
        ("North Carolin", 30, 2),
        ("北海道札幌市中央区北一条西二", 32, 2),
        ("北海道札幌市中央区北一条西二丁目" * 2, 32, 3),
        ("WWWWWWWWWWWWWW", 6, 3),
        ("Walking upstairs, carrying a load ", 6, 3),
        ("WWW", 6, 6),
        ("", 32, 2),
    ],
)
def test_printed_confusion_matrix_has_every_column(
    open_report, blobs_model, tmp_path, stem, class_count, digit_count
):
    card, labels = deepcopy(blobs_model.card), [f"{stem}{i:02}" for i in range(class_count)]
    card["classes"] = [card["classes"][0] | {"label": label} for label in labels]
    test = card["test"]
    test["per_class"] = [test["per_class"][0] | {"label": label} for label in labels]
    # Each column has its own count, which differs from the numbers in the labels.
    counts = [10**digit_count - 1 - index for index in range(class_count)]
    test["confusion"] = [counts] * class_count
    text = extract_pdf_text(
        open_report(knnserve.Model(blobs_model.state, card)), tmp_path / "r.pdf"
    )
    words = text.partition("Confusion matrix")[2].partition("Model selection")[0].split()
    assert [words.count(str(count)) for count in counts] == [class_count] * class_count


def test_python_and_javascript_number_formats_match(open_page, wine_server):
    page = open_page(f"{wine_server.url}/")
    script = """async ([functionName, values]) => {
        const numbers = await import("./static/numbers.js");
        return values.map((value) => numbers[functionName](value));
    }"""
    values = [-0.0, 0.123456789, 2024, 12345.5, -1700000123.4]
    expected = ["0", "0.1234568", "2024", "12,345.5", "-1,700,000,123"]
    assert (
        [*map(formatting.format_number, values)]
        == page.evaluate(script, ["formatNumber", values])
        == expected
    )
    fractions, expected = [0, 0.0004, 0.25, 0.9996, 1], ["0%", "<0.1%", "25%", ">99.9%", "100%"]
    assert (
        [*map(formatting.format_percent, fractions)]
        == page.evaluate(script, ["formatPercent", fractions])
        == expected
    )
