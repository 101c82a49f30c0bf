"""`RowService`: commits a worker's writes, and synchronizes its models with the row store."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from knnserve.errors import KnnserveError, RowStoreError
from knnserve.row_store import RowWrite, open_row_store
from knnserve.validation.json_input import Sample
from knnserve_app.server.errors import RequestError
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.logs import log_message
from knnserve_app.server.registry.store import ModelStore
from knnserve_app.server.row_store.errors import (
    create_capacity_error,
    create_unavailable_error,
    create_unconfirmed_error,
)
from knnserve_app.server.row_store.replica import RowReplica
from knnserve_app.server.row_store.threads import DaemonThreadPool

T = TypeVar("T")

_logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2
#: The timeout of one store operation, and its extension for each row that it reads or writes.
_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_ROW = 5, 0.002


@dataclass
class _QueuedUpsert:
    writes: Sequence[RowWrite]
    #: Receives the revision of the last write, or the RequestError.
    outcome: "asyncio.Future[int | RequestError]" = field(default_factory=asyncio.Future)


class RowService:
    """A worker's access to the row store. Except for the constructor, use it from the event loop.

    The constructor applies the stored changes to the models of `model_store`. It raises
    RowStoreError if it cannot read them, since predictions would then use deleted rows.
    """

    def __init__(self, url: str, model_store: ModelStore, max_stored_rows: int) -> None:
        self._model_store, self._max_stored_rows = model_store, max_stored_rows
        #: Whether the last poll or write reached the store.
        self.is_available = True
        # Held from each store operation until its snapshot is served. So no acknowledged write
        # falls between reading the store for a reloaded model and serving that model.
        self._lock = asyncio.Lock()
        self._threads = DaemonThreadPool()
        self._queued_upserts: dict[str, list[_QueuedUpsert]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._compaction_task: asyncio.Task[None] | None = None
        self._replicas_by_stem: dict[str, RowReplica] = {}
        # Leaving the block closes the connections, which a parent of workers does not need.
        with open_row_store(url, create=True) as self._store:
            for stem, file_model in list(model_store.models_by_stem.items()):
                self._serve_replica(stem, RowReplica(file_model, self._store))
            self._warn_of_unserved_rows()

    def _warn_of_unserved_rows(self) -> None:
        """Log a warning if a model may have been served under another name before."""
        positions = self._store.read_positions()
        served_names = {replica.name for replica in self._replicas_by_stem.values()}
        written_names = {name for name, position in positions.items() if position.revision}
        new_names = ", ".join(sorted(served_names - written_names))
        unserved_names = ", ".join(sorted(written_names - served_names))
        if new_names and unserved_names:
            log_message(
                f"warning: the row store has no changes for {new_names}, but has some for "
                f"{unserved_names}, which this server does not apply. If a model was renamed, "
                "serve it under its previous name."
            )

    def get_replica(self, model_name: str) -> RowReplica:
        """Return the replica of a served model, or raise RequestError if it was just removed."""
        for replica in self._replicas_by_stem.values():
            if replica.name == model_name:
                return replica
        raise RequestError(404, "not_found", "the model is no longer served.")

    async def poll_store(self) -> None:
        """Apply other workers' changes and detect recovery, until the task is cancelled."""
        try:
            while True:
                try:
                    await self._poll_once()
                except Exception:
                    _logger.exception("unexpected exception while polling the row store")
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            if self.is_available:
                self._store.close()

    async def synchronize_models(self) -> None:
        """Apply all committed changes now, unless the store is unavailable."""
        if self.is_available:
            await self._poll_once()

    async def swap_model(self, stem: str, file_model: LoadedModel) -> None:
        """Serve a reloaded model with its stored changes, or raise KnnserveError."""
        # Loading has no timeout, because it depends on the model's size. This call has one.
        await self._run_operation(self._store.read_positions)
        replica = await self._threads.run_function(partial(RowReplica, file_model, self._store))
        async with self._lock:
            await self._run_operation(replica.synchronize)
            if (previous := self._replicas_by_stem.get(stem)) and previous.name != replica.name:
                log_message(
                    f"warning: the model's name changed from {previous.name} to {replica.name}. "
                    f"The rows stored under {previous.name} are kept, but are not served."
                )
            self._serve_replica(stem, replica)

    async def upsert_rows(self, model_name: str, rows: Sequence[tuple[str, Sample]]) -> int:
        """Commit `rows` atomically, serve them, and return the revision of the last one.

        The upserts that arrive during one commit share the next, which saves their disk flushes.
        """
        self._check_availability()
        upsert = _QueuedUpsert([RowWrite(*row) for row in rows])
        if model_name not in self._queued_upserts:
            self._queued_upserts[model_name] = []
            self._start_task(self._commit_queue(model_name))
        self._queued_upserts[model_name].append(upsert)
        outcome = await asyncio.shield(upsert.outcome)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def delete_row(self, model_name: str, public_id: str) -> int | None:
        """Commit and serve a deletion, and return its revision, or None for an unknown ID."""
        self._check_availability()
        async with self._lock:
            self._check_availability()
            replica = self.get_replica(model_name)
            try:
                deletion = await self._run_operation(partial(replica.prepare_deletion, public_id))
            except RowStoreError as error:
                self._set_availability(error)
                raise create_unavailable_error() from None
            return await self._commit_writes(replica, [deletion]) if deletion else None

    async def _commit_queue(self, model_name: str) -> None:
        async with self._lock:
            upserts = self._queued_upserts.pop(model_name)
            try:
                await self._commit_upserts(self.get_replica(model_name), upserts)
            except RequestError as error:
                _reject_upserts(upserts, error)
            except Exception:
                _logger.exception("unexpected exception while committing rows")
                message = "internal server error. See the server log for details."
                _reject_upserts(upserts, RequestError(500, "internal_error", message))

    async def _commit_upserts(self, replica: RowReplica, upserts: list[_QueuedUpsert]) -> None:
        self._check_availability()
        accepted, row_count = [], replica.stored_row_count
        for upsert in upserts:
            new_count = replica.count_new_ids(upsert.writes)
            if new_count and row_count + new_count > self._max_stored_rows:
                error = create_capacity_error(row_count + new_count, self._max_stored_rows)
                upsert.outcome.set_result(error)
            else:
                accepted.append(upsert)
                row_count += new_count
        if writes := [write for upsert in accepted for write in upsert.writes]:
            revision = await self._commit_writes(replica, writes) - len(writes)
            for upsert in accepted:
                revision += len(upsert.writes)
                upsert.outcome.set_result(revision)

    async def _commit_writes(self, replica: RowReplica, writes: Sequence[RowWrite]) -> int:
        def commit_and_erase() -> int:
            revision = replica.commit_writes(writes)
            with suppress(RowStoreError):  # The next poll retries.
                self._store.erase_old_values()
            return revision

        try:
            revision = await self._run_operation(commit_and_erase, len(writes))
        except RowStoreError as error:
            self._set_availability(error)
            raise create_unconfirmed_error() from None
        self._serve_snapshots()
        return revision

    async def _poll_once(self) -> None:
        async with self._lock:
            try:
                await self._synchronize_replicas()
            except KnnserveError as error:
                self._set_availability(error)
            else:
                self._set_availability(None)

    async def _synchronize_replicas(self) -> None:
        positions = await self._run_operation(self._store.read_positions)
        for replica in list(self._replicas_by_stem.values()):
            position = positions.get(replica.name)
            if position != replica.position:
                change_count = position.revision - replica.position.revision if position else 0
                await self._run_operation(replica.synchronize, abs(change_count))
        self._serve_snapshots()
        if self._store.has_old_values:
            with suppress(RowStoreError):
                await self._run_operation(self._store.erase_old_values)

    async def _run_operation(self, operation: Callable[[], T], row_count: int = 0) -> T:
        """Run a blocking store operation, and raise RowStoreError if it times out."""
        timeout_seconds = _TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_ROW * row_count
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._threads.run_function(operation)
        except TimeoutError:
            raise RowStoreError(
                f"row store {self._store.description}: no response within {timeout_seconds:.0f} s."
            ) from None

    def _serve_snapshots(self) -> None:
        """Serve each replica's latest snapshot, and start a compaction if one is due."""
        for stem, replica in list(self._replicas_by_stem.items()):
            served_model = self._model_store.models_by_stem.get(stem)
            if served_model is None:  # The watcher has removed the model.
                del self._replicas_by_stem[stem]
                continue
            if served_model is not replica.loaded_model:
                self._serve_replica(stem, replica)
            is_compacting = self._compaction_task and not self._compaction_task.done()
            if replica.live_rows.needs_compaction and not is_compacting:
                self._compaction_task = self._start_task(self._compact_rows(replica))

    def _serve_replica(self, stem: str, replica: RowReplica) -> None:
        is_new = self._replicas_by_stem.get(stem) is not replica
        previous = None if is_new else self._model_store.models_by_stem[stem].row_status
        self._replicas_by_stem[stem] = replica
        self._model_store.set_model(stem, replica.loaded_model)
        for message in replica.status.list_new_warnings(previous):
            log_message(f"warning: {replica.name}: {message}")

    async def _compact_rows(self, replica: RowReplica) -> None:
        await self._threads.run_function(replica.compact_rows)
        self._serve_snapshots()

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)  # The event loop has only a weak reference.
        task.add_done_callback(self._tasks.discard)
        return task

    def _check_availability(self) -> None:
        if not self.is_available:
            raise create_unavailable_error()

    def _set_availability(self, error: KnnserveError | None) -> None:
        if error and self.is_available:
            log_message(f"error: {error} Writes get status 503 until it recovers.")
        elif not error and not self.is_available:
            log_message(f"The row store {self._store.description} is available again.")
        self.is_available = error is None


def _reject_upserts(upserts: Sequence[_QueuedUpsert], error: RequestError) -> None:
    for upsert in upserts:
        if not upsert.outcome.done():
            upsert.outcome.set_result(error)
