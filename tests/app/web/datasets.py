"""Datasets with edge cases for escaping, layout and number formatting."""

import numpy as np
import pandas as pd

ADVERSARIAL_FEATURE_NAMES = [
    "<script>window.ran=1</script>",
    "__proto__",
    "constructor",
    "$ref",
    "\"'><img src=x onerror=window.ran=1>",
    "酸度 {{ 7*7 }}",
    "very long " * 30 + "name",
]
ADVERSARIAL_LABELS = ["<b>bold</b>", "__proto__", "</title></svg><i>\"梨'", "W" * 200]
ADVERSARIAL_CATEGORIES = ["<option>", "null or &amp;", "</select>"]
ADVERSARIAL_TARGET_NAME = "</title><u>kind"
LONG_FEATURE_PREFIX = "mean_nuclear_texture_in_the_worst_region_of_the_stained_slide_"


def make_adversarial_table(row_count=200):
    rng = np.random.default_rng(0)
    class_indices = np.arange(row_count) % len(ADVERSARIAL_LABELS)
    columns = {name: rng.normal(class_indices, 1).round(2) for name in ADVERSARIAL_FEATURE_NAMES}
    columns["<em>place"] = rng.choice(ADVERSARIAL_CATEGORIES, row_count)
    columns["<s>id"] = [f"<a>{row}" for row in range(row_count)]
    return pd.DataFrame(
        columns | {ADVERSARIAL_TARGET_NAME: np.array(ADVERSARIAL_LABELS)[class_indices]}
    )


def make_wide_table(feature_count, class_count, row_count):
    rng = np.random.default_rng(0)
    class_indices = np.arange(row_count) % class_count
    values = rng.normal(0, 0.3, (class_count, feature_count))[class_indices] + rng.normal(
        size=(row_count, feature_count)
    )
    frame = pd.DataFrame(
        values.round(3), columns=[f"sensor_{index}" for index in range(feature_count)]
    )
    return frame.assign(kind=[f"kind {index}" for index in class_indices])


def make_long_names_table(class_count, row_count):
    """Return a table whose long feature names and labels differ only in their suffixes."""
    stem = "Invasive ductal carcinoma of the breast, not otherwise specified, grade"
    frame = make_wide_table(4, class_count, row_count)
    frame["kind"] = frame["kind"].str.replace("kind", stem)
    return frame.rename(columns=lambda name: name.replace("sensor_", LONG_FEATURE_PREFIX))


def make_financial_table(row_count=120):
    """Return ranges that contain both 1,295 and 1.295, with bounds sensitive to rounding."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "income": np.linspace(16_200, 90_000, row_count).round(),
            "balance": rng.uniform(-5000, 5000, row_count),
            "stamp": 1_700_000_000 + rng.uniform(0, 0.5, row_count),
            "rate": 1_000_000 + rng.uniform(0, 0.01, row_count),
        }
    )


def make_loan_table(row_count=600):
    """Return overlapping classes of unequal size, with IDs and missing values."""
    rng = np.random.default_rng(0)
    class_indices = rng.choice(3, row_count, p=[0.7, 0.22, 0.08])
    return pd.DataFrame(
        {
            "loan": [f"loan-2024-{row:06}" for row in range(row_count)],
            "debt": rng.normal(10 + 1.5 * class_indices).round(2),
            "income": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(50, 9, row_count)),
            "SaleType": rng.choice(["new", "used", None], row_count),
            "SaleCondition": rng.choice(["normal", "family"], row_count),
            "status": np.array(["repaid", "late", "written off"])[class_indices],
        }
    ).round(2)
