"""Run NannyML at its defaults. Arguments: the pickled job and the JSON output.

A job with a `problem_type` estimates each batch's accuracy or RMSE. Any other job finds each
batch's drifted columns. A batch is one chunk.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

import nannyml
import pandas as pd


def find_drifted_columns(reference: pd.DataFrame, batch: pd.DataFrame) -> list[str]:
    # The thresholds come from ten or more reference chunks, if possible of the batch's size.
    chunk_size = min(len(batch), len(reference) // 10)
    if chunk_size not in calculators:
        calculator = nannyml.UnivariateDriftCalculator(list(reference), chunk_size=chunk_size)
        calculators[chunk_size] = calculator.fit(reference)
    calculator = calculators[chunk_size]
    calculator.chunker, calculator.result = nannyml.chunk.CountBasedChunker(1), None
    result = calculator.calculate(batch).to_df().iloc[-1]
    return [name for name in reference if result[name, "jensen_shannon", "alert"]]


def estimate_scores(job: dict[str, Any], reference: pd.DataFrame) -> list[float]:
    batches = [pd.DataFrame(batch) for batch in job["batches"]]
    options = {"y_pred": "y_pred", "y_true": "y_true", "chunk_size": len(batches[0])}
    if job["problem_type"] == "regression":
        metric, features = "rmse", [name for name in reference if not name.startswith("y_")]
        estimator = nannyml.DLE(features, metrics=[metric], **options)
    else:
        metric, columns = "accuracy", job["probability_columns"]
        estimator = nannyml.CBPE(
            [metric], y_pred_proba=columns, problem_type=job["problem_type"], **options
        )
    try:
        estimator.fit(reference)
    except nannyml.exceptions.CalculatorException:
        # CBPE cannot be fitted if a class has only one reference row.
        return [float("nan")] * len(batches)
    result = estimator.estimate(pd.concat(batches, ignore_index=True))
    return result.filter(period="analysis").to_df()[metric, "value"].tolist()


warnings.simplefilter("ignore")
calculators: dict[int, Any] = {}
job = pickle.loads(Path(sys.argv[1]).read_bytes())
reference = pd.DataFrame(job["reference"])
if "problem_type" in job:
    output = estimate_scores(job, reference)
else:
    output = [find_drifted_columns(reference, pd.DataFrame(batch)) for batch in job["batches"]]
Path(sys.argv[2]).write_text(json.dumps(output))
