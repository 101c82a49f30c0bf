"""`RowReplica`: one worker's copy of a model's stored rows, applied to the loaded model file."""

from collections.abc import Iterable, Sequence
from threading import Lock

from knnserve.errors import KnnserveError
from knnserve.inference.state import MAX_CHANGED_FRACTION, ModelState
from knnserve.provenance import get_absorbed_revision, get_origin
from knnserve.row_store import RowStore, RowWrite, StorePosition
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from knnserve.validation.json_input import Sample
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.row_status import RowStatus
from knnserve_app.server.row_store.errors import create_deletion_error

#: Retraining is due at this fraction of `max_stored_rows`, well before writes are rejected.
_RETRAINING_CAPACITY_FRACTION = 0.8


class RowReplica:
    """Follows a model's changes in `store`. Its methods block, and may run on any thread.

    The constructor reads every change that the model file does not contain yet.
    """

    def __init__(self, file_model: LoadedModel, store: RowStore) -> None:
        self.name = file_model.name
        self._file_model, self._store = file_model, store
        #: The columns that are stored. A sample's other ignored columns are discarded.
        self.column_names = _list_stored_columns(file_model.model.state)
        self.max_target_magnitude = float(abs(file_model.model.state.targets).max())
        self._lock = Lock()
        self._load_changes()

    def _load_changes(self) -> None:
        model = self._file_model.model
        position = self._store.register_model(self.name, get_origin(model.card))
        absorbed_revision = get_absorbed_revision(model.card, position.store_id)
        if position.revision < absorbed_revision:
            # The store was restored from a backup. A write must not reuse an absorbed revision.
            self._store.skip_to_revision(self.name, absorbed_revision)
        changes, position = self._store.read_changes(self.name, absorbed_revision)
        live_rows = LiveRows(model)
        live_rows.apply_changes(changes)
        if live_rows.needs_compaction:
            live_rows.compact()
        with self._lock:
            self.live_rows, self.position = live_rows, position
            self._upserted_ids: set[str] = set()
            self._track_ids(changes)
            #: The snapshot to serve.
            self.loaded_model = self._file_model
            self._refresh_snapshot()

    def prepare_rows(self, samples: Sequence[Sample]) -> list[tuple[str, Sample]]:
        """Return the ID and the columns to store for each labelled sample, or raise SampleError."""
        return [
            (row_id, {name: sample[name] for name in self.column_names if name in sample})
            for row_id, sample in self.live_rows.prepare_rows(samples)
        ]

    def prepare_deletion(self, public_id: str) -> RowWrite | None:
        """Return the deletion of a served or stored row, or None if `public_id` is unknown."""
        self.synchronize()  # Another worker may just have written the row.
        try:
            stored_id = self.live_rows.prepare_deletion(public_id)
        except KnnserveError as error:
            raise create_deletion_error(str(error)) from None
        # A row that is skipped, or was removed from the model file, must still be erasable.
        if (
            stored_id is None
            and "\0" not in public_id
            and self._store.has_sample(self.name, public_id)
        ):
            stored_id = public_id
        return None if stored_id is None else RowWrite(stored_id, None)

    def synchronize(self) -> None:
        """Read and apply the changes after `position`."""
        previous = self.position
        changes, position = self._store.read_changes(self.name, previous.revision)
        if position.store_id == previous.store_id and position.revision >= previous.revision:
            self._apply_changes(changes, position)
        else:  # The store was recreated or restored.
            self._load_changes()

    def commit_writes(self, writes: Sequence[RowWrite]) -> int:
        """Commit and apply `writes`, and return the revision of the last one."""
        position = self._store.write_changes(self.name, writes)
        preceding = position._replace(revision=position.revision - len(writes))
        if preceding == self.position:
            numbered_writes = enumerate(writes, preceding.revision + 1)
            changes = [RowChange(revision, *write) for revision, write in numbered_writes]
            self._apply_changes(changes, position)
        else:
            self.synchronize()
        return position.revision

    def compact_rows(self) -> None:
        """Rebuild the search index. Changes may be applied meanwhile."""
        self.live_rows.compact()
        with self._lock:
            self._refresh_snapshot()

    def count_new_ids(self, writes: Iterable[RowWrite]) -> int:
        """Return the number of rows that the upserts `writes` would add to the store."""
        return sum(write.row_id not in self._upserted_ids for write in writes)

    @property
    def stored_row_count(self) -> int:
        return len(self._upserted_ids)

    def _apply_changes(self, changes: Sequence[RowChange], position: StorePosition) -> None:
        with self._lock:
            # A call that timed out can finish after a later one.
            if position.revision > self.position.revision:
                changes = [change for change in changes if change.revision > self.position.revision]
                self.live_rows.apply_changes(changes)
                self._track_ids(changes)
                self.position = position
                self._refresh_snapshot()

    def _track_ids(self, changes: Iterable[RowChange]) -> None:
        for change in changes:
            if change.sample is None:
                self._upserted_ids.discard(change.row_id)
            else:
                self._upserted_ids.add(change.row_id)

    def _refresh_snapshot(self) -> None:
        self.status = RowStatus(
            self.position.revision,
            self.stored_row_count,
            len(self.live_rows.skipped_ids),
            self._find_retraining_reasons(),
        )
        loaded_model = self.loaded_model.with_snapshot(self.live_rows.model)
        self.loaded_model = loaded_model.with_row_status(self.status)

    def _find_retraining_reasons(self) -> tuple[str, ...]:
        file_model, live_rows = self._file_model.model, self.live_rows
        written_count = live_rows.written_row_count
        superseded_count = file_model.row_count + written_count - live_rows.model.row_count
        max_stored_rows = self._file_model.settings.max_stored_rows
        conditions = {
            "the stored rows have a class that its embedding was learned without": (
                len(live_rows.model.classes) > len(file_model.classes)
            ),
            f"over {MAX_CHANGED_FRACTION:.0%} of its rows have changed": (
                max(written_count, superseded_count) > MAX_CHANGED_FRACTION * file_model.row_count
            ),
            f"the stored rows are near --max-stored-rows ({max_stored_rows:,})": (
                self.stored_row_count >= _RETRAINING_CAPACITY_FRACTION * max_stored_rows
            ),
        }
        return tuple(reason for reason, applies in conditions.items() if applies)


def _list_stored_columns(state: ModelState) -> list[str]:
    specs = [column.spec for column in state.metadata_columns]
    metadata_names = [spec.name for spec in specs if spec.name and spec.role != "row_id"]
    definition = state.definition
    return [*dict.fromkeys([*definition.schema.names, definition.target.name, *metadata_names])]
