"""Evidently's data drift report at its defaults, for two CSV files."""

import sys

import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset

reference_path, current_path, report_path = sys.argv[1:]
reference, current = (
    pd.read_csv(path, engine="pyarrow") for path in (reference_path, current_path)
)
Report([DataDriftPreset()]).run(current, reference).save_html(report_path)
