"""The public tables with text columns, and their fixed training and test splits.

The tables are not part of the repository. docs/quality.md lists their sources.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

_TEST_FRACTION = 0.2
#: The label of the out-of-scope queries in the test split of hint3_curekart.
_OUT_OF_SCOPE_LABEL = "NO_NODES_DETECTED"


@dataclass(frozen=True)
class TextDataset:
    """One table, stored as NAME.csv and, if it has a published test split, NAME_test.csv."""

    name: str
    target: str
    text_columns: tuple[str, ...]
    task: Literal["classification", "regression"] = "classification"
    #: The column by which the rows are sorted. The latest rows are then the test rows.
    date_column: str | None = None
    #: A string that marks a missing value in a numeric column.
    sentinel: str | None = None

    @property
    def is_classification(self) -> bool:
        return self.task == "classification"

    def load_split(self, data_directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the training and test rows, indexed by their row numbers in the files."""
        path = data_directory / f"{self.name}.csv"
        dates = [self.date_column] if self.date_column else None
        frame = pd.read_csv(path, parse_dates=dates, na_values=self.sentinel)
        if self.is_classification:
            # knnserve collapses the whitespace in a label, and predictions are compared as strings.
            frame[self.target] = frame[self.target].str.split().str.join(" ")
        test_path = data_directory / f"{self.name}_test.csv"
        if test_path.exists():
            test = pd.read_csv(test_path)
            return frame, test[test[self.target] != _OUT_OF_SCOPE_LABEL]
        if not self.date_column:
            frame = frame.sample(frac=1, random_state=0)
        train_count = round(len(frame) * (1 - _TEST_FRACTION))
        return frame[:train_count], frame[train_count:]


DEVELOPMENT_DATASETS = [
    TextDataset("banking77", "category", ("text",)),
    TextDataset("clinc150", "intent", ("text",)),
    TextDataset("hint3_curekart", "label", ("sentence",)),
    TextDataset("stackoverflow_titles", "tag", ("title",)),
    TextDataset("eclipse_bugs", "component", ("summary",), date_column="opened"),
    TextDataset(
        "repair_cafe", "repaired", ("defect_found", "kind_of_product"), date_column="repair_date"
    ),
    TextDataset(
        "employee_salaries",
        "current_annual_salary",
        ("employee_position_title", "division"),
        "regression",
    ),
    TextDataset("ikea", "price", ("short_description", "name"), "regression"),
]
#: These tables were not used to design or tune the learner.
HOLDOUT_DATASETS = [
    TextDataset("hwu64", "intent", ("text",)),
    TextDataset("card_transactions", "category", ("merchant",), date_column="date"),
    TextDataset(
        "wine_vivino", "log_price", ("Name", "Region", "Winery"), "regression", sentinel="N.V."
    ),
    TextDataset("chocolate", "rating", ("most_memorable_characteristics",), "regression"),
]
DATASETS_BY_NAME = {dataset.name: dataset for dataset in DEVELOPMENT_DATASETS + HOLDOUT_DATASETS}
