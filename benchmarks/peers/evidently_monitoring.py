"""Run Evidently's default data drift preset. Arguments: the pickled job and the JSON output."""

import json
import pickle
import sys
import warnings
from pathlib import Path

import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset


def find_drifted_columns(reference: pd.DataFrame, batch: pd.DataFrame) -> list[str]:
    snapshot = Report([DataDriftPreset()], include_tests=True).run(batch, reference)
    return [
        test["metric_config"]["params"]["column"]
        for test in snapshot.dict()["tests"]
        if "column" in test["metric_config"]["params"] and test["status"] == "FAIL"
    ]


warnings.simplefilter("ignore")
job = pickle.loads(Path(sys.argv[1]).read_bytes())
reference = pd.DataFrame(job["reference"])
columns = [find_drifted_columns(reference, pd.DataFrame(batch)) for batch in job["batches"]]
Path(sys.argv[2]).write_text(json.dumps(columns))
