"""`RowStatus`: a summary of the stored changes that a served model includes."""

from typing import NamedTuple

REVISION_HEADER = "X-Row-Revision"


class RowStatus(NamedTuple):
    revision: int
    #: The rows in the store that `knnserve retrain` has not absorbed into the model file.
    stored_row_count: int
    #: The stored rows that do not fit the model's features, target or row numbers.
    skipped_row_count: int
    #: The reasons why retraining is due, as messages.
    retraining_reasons: tuple[str, ...]

    def list_new_warnings(self, previous: "RowStatus | None") -> list[str]:
        """Return a log message for each problem that `previous` did not have."""
        known_reasons = previous.retraining_reasons if previous else ()
        messages = [
            f"retraining is due, because {reason}. Run `knnserve retrain MODEL --row-store URL`."
            for reason in self.retraining_reasons
            if reason not in known_reasons
        ]
        if self.skipped_row_count > (previous.skipped_row_count if previous else 0):
            messages.append(
                "the row store has rows that do not fit this model's features, target or row "
                f"numbers ({self.skipped_row_count:,}). They are kept, but are not served. "
                "GET /rows lists their IDs."
            )
        return messages
