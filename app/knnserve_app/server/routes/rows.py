"""/rows: add, replace, read and delete the reference rows of a running model."""

import math
from asyncio import CancelledError, to_thread
from functools import partial
from typing import TYPE_CHECKING, Annotated

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.requests import empty_send
from starlette.routing import Route
from typing_extensions import TypedDict

from knnserve.errors import SampleError
from knnserve.validation.json_input import Sample
from knnserve_app.server.errors import RequestError, to_request_error
from knnserve_app.server.http.query import EmptyQuery, parse_query
from knnserve_app.server.http.request_context import RequestContext, get_request_context
from knnserve_app.server.http.scoring_route import check_body_headers, create_timeout_error
from knnserve_app.server.http.streaming import DISCONNECTED, TIMED_OUT, BodyStream
from knnserve_app.server.row_store.errors import create_row_not_found_error
from knnserve_app.server.row_store.request_body import parse_csv_rows, parse_json_rows
from knnserve_app.server.row_store.write_checks import can_skip_checks, check_for_mistakes
from knnserve_app.server.scheduler import Reservation

if TYPE_CHECKING:
    from knnserve_app.server.row_store.replica import RowReplica
    from knnserve_app.server.row_store.service import RowService

ROWS_PATH = "/rows"
#: The converter lets an ID contain slashes.
ROW_PATH = "/rows/{id:path}"
_MAX_LISTED_IDS = 1_000

# The schemas depend on the loaded model, so `rows_openapi.py` describes these routes.
router = APIRouter(include_in_schema=False)


class WriteQuery(EmptyQuery):
    force: Annotated[bool, Field(description="Skip the checks for probable mistakes.")] = False


class RowsWritten(TypedDict):
    ids: list[str]
    revision: int


class RowDeleted(TypedDict):
    revision: int


class RowSummary(TypedDict):
    revision: int
    stored_rows: int
    max_stored_rows: int
    skipped_rows: int
    skipped_ids: list[str]
    retraining_due: list[str]


async def add_rows(request: Request) -> Response:
    """Add labelled samples as reference rows. A row whose ID exists is replaced."""
    context = get_request_context(request.scope)
    service, replica = _authorize_request(context, is_write=True)
    check_body_headers(context)
    query = parse_query(WriteQuery, context.scope["query_string"])
    with Reservation(context.runtime.scheduler) as reservation:
        body = await _read_body(context, request, reservation)
        is_small = len(body) <= replica.loaded_model.max_sample_bytes
        decode_cost = len(body) * replica.loaded_model.decode_cost_per_byte
        cost = decode_cost if is_small and not context.is_csv else math.inf
        rows = await reservation.run_task(cost, partial(_decode_rows, context, replica, body))
        model, samples = replica.loaded_model.model, [sample for _, sample in rows]
        ids = [replica.live_rows.to_public_id(stored_id) for stored_id, _ in rows]
        if not (query.force or can_skip_checks(model, samples, replica.max_target_magnitude)):
            check = partial(check_for_mistakes, replica, samples, ids)
            await reservation.run_task(math.inf, check)
        revision = (
            await service.upsert_rows(replica.name, rows) if rows else replica.position.revision
        )
    context.loaded_model.counters.increment_counter("row_changes", "upsert", len(rows))
    context.sample_count = len(rows)
    return _create_response(context, RowsWritten(ids=ids, revision=revision))


#: The gateway calls this route directly. Passing through FastAPI would halve the write rate.
write_route = Route(ROWS_PATH, add_rows, methods=["POST"])


@router.get(ROWS_PATH)
async def get_row_summary(request: Request) -> Response:
    """Return the number of stored rows, those that are skipped, and the reasons to retrain."""
    context = get_request_context(request.scope)
    replica = await _get_current_replica(context)
    status = replica.status
    summary = RowSummary(
        revision=status.revision,
        stored_rows=status.stored_row_count,
        max_stored_rows=context.runtime.settings.max_stored_rows,
        skipped_rows=status.skipped_row_count,
        skipped_ids=sorted(replica.live_rows.skipped_ids)[:_MAX_LISTED_IDS],
        retraining_due=list(status.retraining_reasons),
    )
    return _create_response(context, summary)


@router.get(ROW_PATH)
async def get_row(request: Request) -> Response:
    """Return a reference row as a labelled sample."""
    context, row_id = get_request_context(request.scope), request.path_params["id"]
    replica = await _get_current_replica(context)
    # The lookup waits while a batch of changes is being applied.
    if (sample := await to_thread(replica.live_rows.get_row, row_id)) is None:
        raise create_row_not_found_error(row_id)
    return _create_response(context, sample)


@router.delete(ROW_PATH)
async def delete_row(request: Request) -> Response:
    """Delete a reference row, and erase its values from the row store."""
    context, row_id = get_request_context(request.scope), request.path_params["id"]
    service, replica = _authorize_request(context, is_write=True)
    parse_query(EmptyQuery, context.scope["query_string"])
    if (revision := await service.delete_row(replica.name, row_id)) is None:
        raise create_row_not_found_error(row_id)
    context.loaded_model.counters.increment_counter("row_changes", "delete")
    return _create_response(context, RowDeleted(revision=revision))


def _authorize_request(
    context: RequestContext, *, is_write: bool
) -> tuple["RowService", "RowReplica"]:
    """Return the service and the model's replica, or raise RequestError."""
    loaded_model, service = context.loaded_model, context.runtime.row_service
    if service is None:
        message = "this server has no row store. Start it with --row-store to enable /rows."
        raise RequestError(404, "not_found", message)
    if not context.caller.can_write and (is_write or not loaded_model.exposes_rows):
        raise context.runtime.access_policy.build_write_access_error()
    return service, service.get_replica(loaded_model.name)


async def _get_current_replica(context: RequestContext) -> "RowReplica":
    """Authorize a read, and return the replica with every worker's writes applied."""
    service, replica = _authorize_request(context, is_write=False)
    parse_query(EmptyQuery, context.scope["query_string"])
    await service.synchronize_models()
    return service.get_replica(replica.name)


async def _read_body(context: RequestContext, request: Request, reservation: Reservation) -> bytes:
    stream = BodyStream(context.runtime.settings, request.receive, empty_send)
    try:
        return await stream.read_body(reservation.reserve_bytes)
    except CancelledError as error:
        if error.args not in ((DISCONNECTED,), (TIMED_OUT,)):
            raise
        stream.task.uncancel()
        if error.args == (TIMED_OUT,):
            raise create_timeout_error() from None
        raise RequestError(499, "disconnected", "the client disconnected.") from None
    finally:
        stream.close()


def _decode_rows(
    context: RequestContext, replica: "RowReplica", body: bytes
) -> list[tuple[str, Sample]]:
    """Return the stored ID and the validated sample of each row in `body`."""
    max_samples = context.runtime.settings.max_samples
    if context.is_csv:
        state = replica.loaded_model.model.state
        samples, is_array = parse_csv_rows(state, body, context.charset, max_samples), True
    else:
        samples, is_array = parse_json_rows(body, max_samples)
    try:
        return replica.prepare_rows(samples)
    except SampleError as error:
        raise to_request_error(error, is_array=is_array) from None


def _create_response(context: RequestContext, content: object) -> Response:
    # The response headers then have the revision that includes this request.
    models = context.runtime.model_store.catalog.models
    context.visible_model = models.get(context.loaded_model.name, context.visible_model)
    headers = {"Cache-Control": "no-store"}
    return Response(orjson.dumps(content), headers=headers, media_type="application/json")
