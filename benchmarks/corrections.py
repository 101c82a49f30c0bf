"""What a text model learns from posted rows, beside a linear model that is retrained with them.

python -m benchmarks.corrections DATA_DIRECTORY [TABLE ...] [--text-encoder NAME]

The directory has banking77.csv and banking77_test.csv (PolyAI, Casanueva et al. 2020), and
card_transactions.csv (Birmingham City Council) in date order. Each has the target "category".
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder
from sklearn.svm import LinearSVC

import knnserve
from benchmarks.measurement import print_header, print_row
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows

TARGET = "category"
TEXT_COLUMN_BY_TABLE = {"banking77": "text", "card_transactions": "merchant"}
NEW_CLASS_COUNT, NEW_CLASS_ROW_COUNT = 7, 10

#: Takes the posted rows and the test rows, and returns whether each test row is predicted right.
Learner = Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]


def read_split(directory: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the published split or, without one, the first 80% of the rows and the rest."""
    table, test_path = pd.read_csv(directory / f"{name}.csv"), directory / f"{name}_test.csv"
    if test_path.exists():
        return table, pd.read_csv(test_path)
    return table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]


def create_live_learner(train: pd.DataFrame, text_column: str, text_encoder: str | None) -> Learner:
    options = {"text": [text_column], "text_encoder": text_encoder, "all_rows": True}
    model = knnserve.train(train, TARGET, **options).model.tolerating("all")

    def post_and_score(posted: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        rows = LiveRows(model)
        writes = enumerate(rows.prepare_rows(posted.to_dict("records")), 1)
        snapshot = rows.apply_changes(RowChange(revision, *write) for revision, write in writes)
        return snapshot.predict(test) == test[TARGET].to_numpy()

    return post_and_score


def create_linear_learner(train: pd.DataFrame, text_column: str) -> Learner:
    transformers = [
        (TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), text_column),
        (TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True), text_column),
    ]
    if "amount" in train:
        transformers += [
            (OneHotEncoder(handle_unknown="ignore"), ["directorate"]),
            (KBinsDiscretizer(20, strategy="kmeans"), ["amount"]),
        ]
    pipeline = make_pipeline(make_column_transformer(*transformers), LinearSVC(random_state=0))

    def retrain_and_score(posted: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        table = pd.concat([train, posted])
        return pipeline.fit(table, table[TARGET]).predict(test) == test[TARGET].to_numpy()

    return retrain_and_score


def measure_corrections(learner: Learner, test: pd.DataFrame) -> list[str]:
    """Post the learner's errors in a random half of `test`, and return the cells of a table row."""
    is_reviewed = np.random.default_rng(0).permutation(len(test)) < len(test) // 2
    was_right = learner(test[:0], test)
    is_posted = is_reviewed & ~was_right
    is_right = learner(test[is_posted], test)
    return [
        f"{is_posted.sum():,}",
        f"{is_right[is_posted].mean():.1%}",
        *(
            f"{was_right[half].mean():.1%} to {is_right[half].mean():.1%}"
            for half in (is_reviewed, ~is_reviewed)
        ),
    ]


def select_new_classes(train: pd.DataFrame) -> np.ndarray:
    return np.random.default_rng(0).choice(sorted(set(train[TARGET])), NEW_CLASS_COUNT, False)


def measure_new_classes(learner: Learner, withheld: pd.DataFrame, test: pd.DataFrame) -> list[str]:
    """Post a few rows of each class in `withheld`, and return the cells of a table row."""
    posted = withheld.groupby(TARGET).sample(NEW_CLASS_ROW_COUNT, random_state=0)
    is_new = test[TARGET].isin(withheld[TARGET]).to_numpy()
    was_right, is_right = learner(posted[:0], test), learner(posted, test)
    recalls = pd.Series(is_right[is_new]).groupby(test[TARGET].to_numpy()[is_new]).mean()
    return [
        f"{recalls.mean():.1%}",
        f"{recalls.min():.1%}",
        f"{was_right[~is_new].mean():.1%} to {is_right[~is_new].mean():.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("tables", nargs="*", default=[*TEXT_COLUMN_BY_TABLE, "new_classes"])
    parser.add_argument("--text-encoder", default="minishlab/potion-base-8M")
    arguments = parser.parse_args()

    for name in filter(TEXT_COLUMN_BY_TABLE.__contains__, arguments.tables):
        train, test = read_split(arguments.data_directory, name)
        text_column = TEXT_COLUMN_BY_TABLE[name]
        print_header(name, "Corrections", "Then right", "Reviewed half", "Other half")
        learner = create_live_learner(train, text_column, None)
        print_row("knnserve, posted", *measure_corrections(learner, test))
        learner = create_linear_learner(train, text_column)
        print_row("Linear SVM, retrained", *measure_corrections(learner, test))

    if "new_classes" in arguments.tables:
        train, test = read_split(arguments.data_directory, "banking77")
        is_withheld = train[TARGET].isin(select_new_classes(train))
        train, withheld = train[~is_withheld], train[is_withheld]
        print_header("banking77, new classes", "Mean recall", "Lowest recall", "Other classes")
        learner = create_live_learner(train, "text", arguments.text_encoder)
        print_row("knnserve, posted", *measure_new_classes(learner, withheld, test))
        learner = create_linear_learner(train, "text")
        print_row("Linear SVM, retrained", *measure_new_classes(learner, withheld, test))


if __name__ == "__main__":
    main()
