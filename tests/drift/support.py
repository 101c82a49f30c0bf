import json

import numpy as np
import pandas as pd

from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.io import convert_frame_to_table

FIXED_SEARCH = {"search": "quick", "space": "standard", "k": 25, "weights": "uniform"}


def make_customer_table(row_count, seed=0):
    """Return a binary target, two correlated numbers, a count, two categories and noise."""
    rng = np.random.default_rng(seed)
    tenure = rng.normal(40, 10, row_count)
    contract = rng.choice(["monthly", "annual", "biennial"], row_count, p=[0.5, 0.3, 0.2])
    logits = (40 - tenure) / 5 + 2 * (contract == "monthly") - 2
    return pd.DataFrame(
        {
            "tenure": tenure.round(1),
            "charges": (2 * tenure + rng.normal(0, 15, row_count)).round(2),
            "complaints": rng.poisson(0.2, row_count),
            "contract": contract,
            "region": rng.choice(["north", "south"], row_count),
            "noise": rng.normal(0, 1, row_count),
            "churn": np.where(rng.logistic(size=row_count) < logits, "yes", "no"),
        }
    )


def encode_frame(model, frame):
    """Return the values of `frame`, without rejecting any."""
    columns = {column.name: column for column in convert_frame_to_table(frame).columns}
    return np.column_stack(
        [
            feature.encode_table_column(columns[feature.name], model.schema.sentinels)[0]
            for feature in model.schema.features
        ]
    )


def report_frame(model, frame):
    """Return the report for `frame`, after a round trip through strict JSON."""
    reference, values = DriftReference.from_model(model), encode_frame(model, frame)
    counts = reference.create_counts()
    summary = model.predict_batch(np.where(np.isinf(values), np.nan, values)).summary
    reference.count_batch(counts, values, summary)
    return json.loads(json.dumps(build_report(reference, counts), allow_nan=False))


def get_reasons(report):
    """Return the reason of each drifted feature, worst first."""
    return {entry["name"]: entry["reason"] for entry in report["features"] if entry["drifted"]}


def get_feature(report, name):
    return next(entry for entry in report["features"] if entry["name"] == name)
