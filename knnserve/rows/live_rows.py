"""`LiveRows`: applies row changes to a loaded model, and gives immutable snapshots of it."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from threading import Lock
from time import monotonic
from typing import Any

import numpy as np

from knnserve.errors import KnnserveError, SampleError, format_value
from knnserve.inference.held_out_rows import HeldOutRows
from knnserve.inference.row_ids import RowIds, is_foreign_row_number
from knnserve.inference.state import MIN_ROWS, ModelState
from knnserve.model import Model
from knnserve.provenance import get_next_row_number
from knnserve.rows.changes import RowChange
from knnserve.rows.decoding import DecodedRow, RowDecoder, Sample, restore_sample
from knnserve.rows.id_index import RowIdIndex
from knnserve.rows.preparation import assign_row_ids, check_row_ids, unify_spellings
from knnserve.rows.snapshot import Snapshot
from knnserve.rows.table import RowTable, TableUpdate
from knnserve.schema.validation_policy import TOLERANCES
from knnserve.utils.text_normalization import normalize_text
from knnserve.validation.python_input import to_json_types

_MIN_COMPACTED_CHANGE_COUNT = 32
#: Under continuous writes, pauses keep compaction to a third of one core.
_COMPACTION_PAUSE_FACTOR, _MIN_COMPACTION_PAUSE_SECONDS = 2, 1.0


class LiveRows:
    """A trained model and the changes to its rows. It is thread-safe.

    A snapshot depends only on the trained model and on the latest change of each ID. It does not
    depend on earlier changes, on their batches or on compaction, so all replicas agree.

    Parameters
    ----------
    trained_model : Model
        The model as it was loaded. It is not modified.

    Attributes
    ----------
    model : Model
        The current snapshot, which is `trained_model` until the first change.
    revision : int
        The revision of the last applied change, or 0.
    skipped_ids : set of str
        The stored IDs whose latest sample does not fit the model. They count as deleted.

    Examples
    --------
    >>> import knnserve
    >>> rows = LiveRows(knnserve.train(search="quick").model)
    >>> sample = rows.get_row("0") | {rows.model.target.name: 2}
    >>> [(row_id, sample)] = rows.prepare_rows([sample], ["0"])
    >>> rows.apply_changes([RowChange(1, row_id, sample)]).row_count == rows.trained_model.row_count
    True
    >>> rows.get_row("0")[rows.model.target.name]
    2
    """

    def __init__(self, trained_model: Model) -> None:
        state = trained_model.state
        self.trained_model = self.model = trained_model
        self.revision = 0
        self.skipped_ids: set[str] = set()
        self._trained_ids, self._card = RowIds.from_state(state), trained_model.card
        self._id_index = RowIdIndex(self._trained_ids, state.id_column, self._card)
        self._request_decoder = RowDecoder(state, ("categories",))
        # A stored sample was validated by the model of its time, whose limits may have been wider.
        self._change_decoder = RowDecoder(state, TOLERANCES)
        self._trained_row_count = len(state.row_numbers)
        self._next_row_number = get_next_row_number(trained_model.card)
        self._table = RowTable(
            state, state, trained_model.index, np.arange(self._trained_row_count), 0
        )
        #: The serial number of each written row. A trained row's serial number is its index.
        self._written_serials: dict[str, int] = {}
        #: The indices of the trained rows that were replaced or deleted.
        self._superseded_indices: set[int] = set()
        self._lock, self._compaction_lock = Lock(), Lock()
        #: During a compaction, the updates since it began.
        self._concurrent_updates: list[TableUpdate] | None = None
        self._next_compaction_time = -math.inf

    @property
    def written_row_count(self) -> int:
        """The number of current rows that come from changes."""
        return len(self._written_serials)

    def to_public_id(self, stored_id: str) -> str:
        """Return the ID by which clients know the row with `stored_id`."""
        return self._trained_ids.to_public_id(stored_id, self._card)

    def has_row(self, public_id: str) -> bool:
        """Return whether a current row has `public_id`."""
        with self._lock:
            return self._find_public_serial(public_id) is not None

    def get_row(self, public_id: str) -> dict[str, Any] | None:
        """Return the row with `public_id` as a labelled sample, or None if there is none."""
        with self._lock:
            serial = self._find_public_serial(public_id)
            if serial is None:
                return None
            return restore_sample(self._table.view.state, self._table.find_row(serial))

    def export_rows(self) -> tuple[ModelState, list[str]]:
        """Return a state with only the current rows, and the public ID of each.

        The unchanged trained rows come first, then the written rows in order of revision.
        """
        with self._lock:
            view, written_ids = self._table.view, list(self._written_serials)
        serials = view.serials[view.get_row_mask()]
        trained_indices = serials[serials < self._trained_row_count].tolist()
        trained_ids = map(self._trained_ids.to_list().__getitem__, trained_indices)
        return view.to_state(), [*trained_ids, *map(self.to_public_id, written_ids)]

    def prepare_rows(
        self, samples: Sequence[Sample], row_ids: Sequence[str] | None = None
    ) -> list[tuple[str, dict[str, Any]]]:
        """Validate labelled samples, which may have new classes and categories.

        Parameters
        ----------
        samples : sequence of dict
            The features, the target and any metadata columns, by name.
        row_ids : sequence of str, optional
            The public ID of each sample. By default it is the value in the model's ID column, or
            else the ID of an existing row in the column `knnserve_id`, or else a generated ID.

        Returns
        -------
        list of (str, dict)
            The `row_id` and `sample` of each `RowChange`. Nothing is applied yet.

        Raises
        ------
        SampleError
            If a sample or an ID is invalid.
        """
        prepared = list(map(to_json_types, samples))
        rows = self._request_decoder.decode_samples(prepared)
        unify_spellings(self.model.state.definition, prepared, rows)
        id_name = self._trained_ids.id_column_name
        if row_ids is None:
            row_ids = assign_row_ids(prepared, id_name, self.has_row)
        check_row_ids(row_ids, id_name)
        return list(zip(map(self._to_stored_id, row_ids), prepared, strict=True))

    def prepare_deletion(self, public_id: str) -> str | None:
        """Return the stored ID for deleting the row with `public_id`, or None if there is none.

        A held-out test row is not served but can be deleted, since retraining would restore it.
        Raises KnnserveError if too few rows would remain.
        """
        stored_id = self._to_stored_id(public_id)
        if not self.has_row(public_id):
            return stored_id if stored_id in self._held_out_ids else None
        remaining_count = self.model.row_count - 1
        if remaining_count < MIN_ROWS:
            raise KnnserveError(
                f"expected at least {MIN_ROWS} rows to remain after deleting the ID "
                f"{format_value(public_id)}, found {remaining_count}. Add rows first."
            )
        return stored_id

    def apply_changes(self, changes: Iterable[RowChange]) -> Model:
        """Apply `changes` together.

        Parameters
        ----------
        changes : iterable of RowChange
            In ascending order of revision. Those up to `revision` are ignored.

        Returns
        -------
        Model
            The new snapshot.

        Raises
        ------
        KnnserveError
            If no row would remain. Nothing is applied then.
        """
        with self._lock:
            latest_changes = self._select_latest_changes(changes)
            if not latest_changes:
                return self.model
            rows = self._decode_changes(latest_changes)
            update = self._plan_update(latest_changes, rows)
            self._table.apply_update(update)
            self._record_changes(latest_changes, dict(zip(rows, update.serials, strict=True)))
            if self._concurrent_updates is not None:
                self._concurrent_updates.append(update)
            self.model = Snapshot(self.trained_model, self._table.view, self.model)
            self.revision = update.revision
            return self.model

    @property
    def compaction_threshold(self) -> int:
        """The number of unindexed and deleted rows at which compaction is due."""
        # The cost of a search grows about as the square root of the row count.
        return max(_MIN_COMPACTED_CHANGE_COUNT, math.isqrt(self._table.view.row_count) // 2)

    @property
    def needs_compaction(self) -> bool:
        """Whether the changes slow the search enough to call `compact`, and it may run again."""
        if monotonic() < self._next_compaction_time or self._compaction_lock.locked():
            return False
        view = self._table.view
        change_count = len(view.unindexed_points) + view.deleted_indexed_count
        if change_count >= self.compaction_threshold:
            return True
        k = view.state.definition.vote_config.k
        return view.deleted_indexed_count > 0 and view.indexed_rows.index.is_slowed_by_filter(k)

    def compact(self) -> Model:
        """Rebuild the search index over the current rows, and release the deleted ones.

        This takes about as long as loading the model, mostly without the GIL. Other threads may
        apply changes and make predictions meanwhile.

        Returns
        -------
        Model
            The current snapshot. Compaction changes none of its predictions.
        """
        with self._compaction_lock:
            start_time = monotonic()
            updates: list[TableUpdate] = []
            with self._lock:
                view = self._table.view
                if not len(view.unindexed_points) and not view.deleted_indexed_count:
                    return self.model
                self._concurrent_updates = updates
            try:
                self._replace_table(RowTable.from_view(self.trained_model.state, view), updates)
            finally:
                with self._lock:
                    self._concurrent_updates = None
                pause = _COMPACTION_PAUSE_FACTOR * (monotonic() - start_time)
                self._next_compaction_time = monotonic() + max(pause, _MIN_COMPACTION_PAUSE_SECONDS)
        return self.model

    def _replace_table(self, table: RowTable, updates: list[TableUpdate]) -> None:
        """Apply `updates`, to which other threads append, to `table` and make it current."""
        while True:
            with self._lock:
                if not updates:
                    self._table = table
                    self.model = Snapshot(self.trained_model, table.view, self.model)
                    return
                backlog = updates.copy()
                updates.clear()
            for update in backlog:
                table.apply_update(update)

    def _to_stored_id(self, public_id: str) -> str:
        return self._trained_ids.to_stored_id(normalize_text(public_id), self._card)

    @cached_property
    def _held_out_ids(self) -> frozenset[str]:
        rows = HeldOutRows.from_state(self.trained_model.state)
        return frozenset(map(self._to_stored_id, rows.list_ids(self._trained_ids.id_column_name)))

    def _find_public_serial(self, public_id: str) -> int | None:
        stored_id = self._to_stored_id(public_id)
        return self._find_serial(stored_id, self._id_index.find_row(stored_id))

    def _find_serial(self, stored_id: str, trained_index: int | None) -> int | None:
        """Return the serial of the row written as `stored_id`, or else of the trained row."""
        if stored_id in self._written_serials:
            return self._written_serials[stored_id]
        return None if trained_index in self._superseded_indices else trained_index

    def _select_latest_changes(self, changes: Iterable[RowChange]) -> list[RowChange]:
        """Return the latest unapplied change of each ID, in order."""
        latest_changes: dict[str, RowChange] = {}
        previous_revision = 0
        for change in changes:
            if change.revision <= previous_revision:
                raise ValueError(
                    f"expected a revision above {previous_revision}, found {change.revision}"
                )
            previous_revision = change.revision
            if change.revision > self.revision:
                latest_changes.pop(change.row_id, None)
                latest_changes[change.row_id] = change
        return list(latest_changes.values())

    def _decode_changes(self, changes: Sequence[RowChange]) -> dict[str, DecodedRow]:
        """Return the rows of the upserts that fit the model, by stored ID."""
        names = self._change_decoder.column_names
        samples = {
            change.row_id: {name: change.sample[name] for name in names if name in change.sample}
            for change in changes
            if change.sample is not None and not self._replaces_foreign_row(change)
        }
        try:
            rows = self._change_decoder.decode_samples(list(samples.values()))
        except SampleError:
            if len(changes) == 1:
                return {}
            return {
                row_id: row
                for change in changes
                for row_id, row in self._decode_changes([change]).items()
            }
        return dict(zip(samples, rows, strict=True))

    def _replaces_foreign_row(self, change: RowChange) -> bool:
        """Return whether `change` replaces an unrelated model's row. Adding it could double it."""
        id_name = self._trained_ids.id_column_name
        matches_id_column = bool(
            id_name and change.sample and change.sample.get(id_name) == change.row_id
        )
        return is_foreign_row_number(change.row_id, self._card) and not matches_id_column

    def _plan_update(
        self, changes: Sequence[RowChange], rows: dict[str, DecodedRow]
    ) -> TableUpdate:
        update = TableUpdate(changes[-1].revision, [], list(rows.values()), [], [])
        deleted_serials: set[int] = set()  # Two IDs can name one trained row.
        for change in changes:
            trained_index = self._id_index.find_changed_row(change.row_id)
            if (serial := self._find_serial(change.row_id, trained_index)) is not None:
                deleted_serials.add(serial)
            if change.row_id in rows:
                update.serials.append(self._trained_row_count + change.revision - 1)
                update.row_numbers.append(self._get_row_number(change))
        update.deleted_serials.extend(sorted(deleted_serials))
        if not rows and len(update.deleted_serials) == self._table.view.row_count:
            raise KnnserveError(
                f"expected at least 1 row to remain at revision {update.revision}, found 0"
            )
        return update

    def _get_row_number(self, change: RowChange) -> int:
        """Return the number of the trained row that `change` replaces, or else an unused one."""
        if (trained_index := self._id_index.find_row(change.row_id)) is not None:
            return int(self.trained_model.state.row_numbers[trained_index])
        return self._next_row_number + change.revision - 1

    def _record_changes(self, changes: Sequence[RowChange], serials: dict[str, int]) -> None:
        """Update the lookup by ID. `serials` has the rows that `changes` added."""
        for change in changes:
            row_id = change.row_id
            self._written_serials.pop(row_id, None)
            if (trained_index := self._id_index.find_changed_row(row_id)) is not None:
                self._superseded_indices.add(trained_index)
            self.skipped_ids.discard(row_id)
            if change.sample is not None and row_id not in serials:
                self.skipped_ids.add(row_id)
        self._written_serials.update(serials)
