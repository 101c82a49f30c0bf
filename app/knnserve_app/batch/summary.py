"""The summary that is printed after a bulk run. Its warnings reveal errors such as wrong units."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from rich.table import Table

from knnserve.batch.output_columns import ScoredTable
from knnserve.utils.arrays import IntArray
from knnserve_app.console import stderr_console

_MAX_PRINTED_WARNINGS = 20
#: Above this fraction of exact matches, the input probably contains the training rows.
_MAX_EXACT_MATCH_FRACTION = 0.25


@dataclass
class BatchSummary:
    #: Shape (3, features): the counts of rejected, extrapolated and unknown values.
    feature_flag_counts: IntArray
    row_count: int = 0
    rejected_row_count: int = 0
    outlier_count: int = 0
    #: None if no `max_error` applies.
    abstention_count: int | None = None
    #: The number of rows at distance 0 from a reference row.
    exact_match_count: int = 0
    #: The number of title rows above the header, which `row_count` excludes.
    skipped_row_count: int = 0
    first_error: str | None = None
    #: The table reader's first few warnings. `reader_warning_count` counts all of them.
    reader_warnings: list[str] = field(default_factory=list)
    reader_warning_count: int = 0

    @classmethod
    def create_empty(cls, feature_count: int) -> "BatchSummary":
        return cls(np.zeros((3, feature_count), dtype=np.int64))

    @classmethod
    def from_scores(cls, scores: ScoredTable) -> "BatchSummary":
        table = scores.decoded_table.table
        errors = (
            f"{table.format_location(row)}: {error}" for row, error in scores.row_errors.items()
        )
        flag_counts = np.stack(
            [
                scores.decoded_table.invalid_mask.sum(axis=0),
                scores.extrapolated_counts,
                scores.unknown_counts,
            ]
        )
        return cls(
            flag_counts,
            row_count=len(table),
            rejected_row_count=len(scores.row_errors),
            outlier_count=scores.outlier_count,
            abstention_count=scores.abstention_count,
            exact_match_count=scores.exact_match_count,
            skipped_row_count=table.skipped_row_count,
            first_error=next(errors, None),
            reader_warnings=[f"{table.name}: {warning}" for warning in table.messages],
            reader_warning_count=len(table.messages),
        )

    def add_summary(self, other: "BatchSummary") -> None:
        self.feature_flag_counts += other.feature_flag_counts
        self.row_count += other.row_count
        self.rejected_row_count += other.rejected_row_count
        self.outlier_count += other.outlier_count
        if other.abstention_count is not None:
            self.abstention_count = (self.abstention_count or 0) + other.abstention_count
        self.exact_match_count += other.exact_match_count
        self.skipped_row_count += other.skipped_row_count
        self.first_error = self.first_error or other.first_error
        # Every chunk of a file repeats the warnings about its columns.
        new_warnings = [
            warning for warning in other.reader_warnings if warning not in self.reader_warnings
        ]
        self.reader_warnings = (self.reader_warnings + new_warnings)[:_MAX_PRINTED_WARNINGS]
        self.reader_warning_count += (
            other.reader_warning_count - len(other.reader_warnings) + len(new_warnings)
        )

    def print_report(self, feature_names: Sequence[str]) -> None:
        for warning in self.reader_warnings:
            stderr_console.print(warning)
        if omitted_count := self.reader_warning_count - len(self.reader_warnings):
            stderr_console.print(f"Warnings omitted: {omitted_count:,}.")
        stderr_console.print(
            f"Scored {self.row_count - self.rejected_row_count:,} of {self.row_count:,} rows. "
            f"Rejected: {self.rejected_row_count:,}. Outliers: {self.outlier_count:,}."
            + ("" if self.abstention_count is None else f" Abstained: {self.abstention_count:,}.")
            + (f" Skipped: {self.skipped_row_count:,}." if self.skipped_row_count else "")
        )
        if self.exact_match_count > _MAX_EXACT_MATCH_FRACTION * (
            self.row_count - self.rejected_row_count
        ):
            stderr_console.print(
                f"{self.exact_match_count:,} of these rows match a reference row exactly. "
                "If the model was trained on them, each is its own nearest neighbour, so agreement "
                "with its label is not evidence of accuracy. "
                "To detect label errors, use: knnserve audit TABLE --target COL"
            )
        flagged_indices = [
            index
            for index in np.lexsort(-self.feature_flag_counts[::-1])
            if self.feature_flag_counts[:, index].any()
        ]
        if flagged_indices:
            table = Table("feature", "rejected", "extrapolated", "unknown", box=None)
            for column in table.columns[1:]:
                column.justify = "right"
            for index in flagged_indices:
                table.add_row(
                    feature_names[index],
                    *(f"{count:,}" for count in self.feature_flag_counts[:, index]),
                )
            stderr_console.print(table)
        if self.first_error:
            stderr_console.print(
                f"Each rejected row has an error in the output. First: {self.first_error}"
            )
