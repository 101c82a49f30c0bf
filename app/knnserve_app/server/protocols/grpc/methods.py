"""Handlers for the six gRPC methods of the Open Inference Protocol."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message
from open_inference.grpc import protocol as pb

from knnserve.errors import SampleError
from knnserve_app.server.auth.policy import AccessLevel
from knnserve_app.server.http.request_context import resolve_request_id
from knnserve_app.server.inference import ScoringJob
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.grpc import messages
from knnserve_app.server.protocols.open_inference import outputs
from knnserve_app.server.protocols.open_inference.request import decode_inputs, extract_raw_samples
from knnserve_app.server.registry.catalog import ModelCatalog
from knnserve_app.server.runtime import Runtime
from knnserve_app.server.scheduler import Reservation

#: The cost in multiply-adds of reading one byte that is copied without being parsed as text.
COPY_COST_PER_BYTE = 40


@dataclass
class CallContext:
    """The state of one call. `catalog` is captured on arrival, so a reload does not affect it."""

    runtime: Runtime
    catalog: ModelCatalog
    caller: AccessLevel
    reservation: Reservation
    #: The x-request-id value in the call's metadata, or empty.
    client_request_id: bytes
    is_excluded_from_drift: bool
    request_id: str = ""
    message_bytes: int = 0
    sample_count: int = 0
    loaded_model: LoadedModel | None = None

    def find_model(self, name: str, version: str) -> LoadedModel:
        """Return the requested model or raise `RequestError`, and record it for the metrics."""
        self.loaded_model = self.catalog.get_model_or_none(self.caller, name)
        return self.catalog.resolve_model(self.caller, name, version or None)


async def _handle_server_live(call: CallContext, request: pb.ServerLiveRequest) -> Message:
    return pb.ServerLiveResponse(live=True)


async def _handle_server_ready(call: CallContext, request: pb.ServerReadyRequest) -> Message:
    return pb.ServerReadyResponse(ready=not call.runtime.is_draining)


async def _handle_server_metadata(call: CallContext, request: pb.ServerMetadataRequest) -> Message:
    return pb.ServerMetadataResponse(**outputs.build_server_metadata())


async def _handle_model_ready(call: CallContext, request: pb.ModelReadyRequest) -> Message:
    call.find_model(request.name, request.version)
    return pb.ModelReadyResponse(ready=not call.runtime.is_draining)


async def _handle_model_metadata(call: CallContext, request: pb.ModelMetadataRequest) -> Message:
    metadata: Any = outputs.build_model_metadata(call.find_model(request.name, request.version))
    return pb.ModelMetadataResponse(**metadata)


async def _handle_model_infer(call: CallContext, request: pb.ModelInferRequest) -> Message:
    """Decode and score an inference request under the scheduler."""
    loaded_model = call.find_model(request.model_name, request.model_version)
    recorder = call.runtime.prediction_recorder
    schema = loaded_model.model.schema
    if recorder and request.id and not call.client_request_id:
        call.request_id = resolve_request_id(request.id.encode())

    def decode_request() -> tuple[ScoringJob, Callable[[], Message]]:
        inputs, output_names = messages.decode_infer_request(
            request, outputs.list_default_outputs(loaded_model)
        )
        values = decode_inputs(schema, inputs, output_names, loaded_model.settings.max_samples)
        call.sample_count = sample_count = len(values)
        options = outputs.select_scoring_options(loaded_model, output_names, sample_count)
        options = options._replace(is_excluded_from_drift=call.is_excluded_from_drift)
        job = ScoringJob(loaded_model, values, options, recorder, call.request_id)
        job.read_raw_samples = partial(extract_raw_samples, schema, inputs, sample_count)
        job.sample_indices = range(sample_count if recorder else 0)
        return job, partial(
            messages.build_infer_response, job, output_names, request.id or call.request_id
        )

    is_matrix = len(request.inputs) == 1 and request.inputs[0].datatype.startswith("FP")
    cost = call.message_bytes * (
        COPY_COST_PER_BYTE if is_matrix and schema.is_numeric else loaded_model.decode_cost_per_byte
    )
    is_single_sample = call.message_bytes <= loaded_model.max_sample_bytes
    try:
        job, build_response = await call.reservation.run_task(
            cost, decode_request, is_single_sample=is_single_sample
        )
    except SampleError as error:
        if loaded_model.drift_monitor and not call.is_excluded_from_drift:
            loaded_model.drift_monitor.record_error(error)
        raise
    return await call.reservation.run_job(job, build_response)


class RpcMethod(NamedTuple):
    request_type: type[Message]
    handler: Callable[[CallContext, Any], Awaitable[Message]]
    #: Whether the method needs no authentication, like the HTTP health checks.
    is_public: bool = False


RPC_METHODS = {
    "ServerLive": RpcMethod(pb.ServerLiveRequest, _handle_server_live, is_public=True),
    "ServerReady": RpcMethod(pb.ServerReadyRequest, _handle_server_ready, is_public=True),
    "ServerMetadata": RpcMethod(pb.ServerMetadataRequest, _handle_server_metadata),
    "ModelReady": RpcMethod(pb.ModelReadyRequest, _handle_model_ready),
    "ModelMetadata": RpcMethod(pb.ModelMetadataRequest, _handle_model_metadata),
    "ModelInfer": RpcMethod(pb.ModelInferRequest, _handle_model_infer),
}
