"""The Open Inference Protocol over gRPC."""

from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Any

from detectd import protos
from detectd.api import failures, open_inference
from detectd.api.grpc.call import GrpcCall
from detectd.api.grpc.rpcs import Received, Recorded, Replies, Rpcs
from detectd.api.grpc.stream import in_order
from detectd.errors import BadRequest, DetectdError, UnknownModel
from detectd.protos import wire
from detectd.serving.service import Service

pb = protos.load("inference")
PROTOCOL = "kserve_grpc"
# Triton's clients count a stream's request as answered only when a reply has this mark.
_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()
_ID = pb.ModelInferResponse.ID_FIELD_NUMBER
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


def rpcs(service: Service) -> Rpcs:
    rpc = Rpcs(service, pb.DESCRIPTOR.services_by_name["GRPCInferenceService"])

    @rpc.unary("ServerLive", public=True)
    async def server_live(request: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    @rpc.unary("ServerReady", public=True)
    async def server_ready(request: Any) -> Any:
        return pb.ServerReadyResponse(ready=service.ready)

    @rpc.unary("ModelReady")
    async def model_ready(request: Any) -> Any:
        try:
            model = open_inference.find_model(service, request.name, request.version)
        except UnknownModel:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=service.is_ready(model.name))

    @rpc.unary("ServerMetadata")
    async def server_metadata(request: Any) -> Any:
        return pb.ServerMetadataResponse(**open_inference.server_metadata())

    @rpc.unary("ModelMetadata")
    async def model_metadata(request: Any) -> Any:
        model = open_inference.find_model(service, request.name, request.version)
        return pb.ModelMetadataResponse(**open_inference.model_metadata(model))

    @rpc.unary("ModelConfig")
    async def model_config(request: Any) -> Any:
        model = open_inference.find_model(service, request.name, request.version)
        return pb.ModelConfigResponse(config=open_inference.model_config(model))

    @rpc.unary("RepositoryIndex")
    async def repository_index(request: Any) -> Any:
        return pb.RepositoryIndexResponse(models=open_inference.repository_index(service))

    @rpc.unary("ModelInfer", protocol=PROTOCOL)
    async def model_infer(request: Any) -> bytes:
        return await _infer(service, request, wait=False)

    @rpc.stream("ModelStreamInfer")
    def model_stream_infer(call: GrpcCall, requests: AsyncIterator[Received]) -> Replies:
        async def answer(request: Received) -> bytes:
            try:
                with Recorded(service, PROTOCOL, call):
                    if request.error:
                        raise request.error
                    response = await _infer(service, request.message, wait=True)
                return wire.delimited(_RESPONSE, _FINAL + response)
            except DetectdError as error:
                reply = pb.ModelStreamInferResponse(error_message=failures.message(error))
                reply.infer_response.MergeFromString(_FINAL)
                reply.infer_response.id = request.message.id
                return reply.SerializeToString()

        return in_order(service, requests, answer)

    return rpc


async def _infer(service: Service, request: Any, *, wait: bool) -> bytes:
    """Return the serialized ModelInferResponse."""
    model = open_inference.find_model(service, request.model_name, request.model_version)
    # A message can list thousands of tensors, and one too many is enough to refuse it.
    inputs, outputs = request.inputs[:2], request.outputs[: len(open_inference.OUTPUTS) + 1]
    wanted = [output.name for output in outputs]
    open_inference.check_names([tensor.name for tensor in inputs], wanted)
    for each in inputs + outputs:
        if parameters := each.parameters:
            open_inference.check_tensor_parameters(each.name, parameters)
    given = request.parameters
    parameters = (
        {name: value for name in given for _, value in given[name].ListFields()} if given else {}
    )
    query = open_inference.query_of(model, parameters)
    (tensor,) = inputs
    images = open_inference.images_of(tensor.datatype, tensor.shape, _data(request, tensor))
    tensors = await open_inference.infer(service, images, query, wait=wait)

    names = tuple(wanted or tensors)
    fields = [
        _description(model.name, names, len(images), query.max_detections),
        wire.delimited(_ID, request.id.encode()),
    ]
    for name in names:
        fields += wire.delimiter(_RAW_OUTPUT, len(tensors[name])), tensors[name]
    return b"".join(fields)


@lru_cache(256)
def _description(model: str, outputs: tuple[str, ...], images: int, max_detections: int) -> bytes:
    """Serialize what a stream's replies have in common."""
    described = [open_inference.describe(name, images, max_detections) for name in outputs]
    return pb.ModelInferResponse(
        model_name=model, model_version=open_inference.VERSION, outputs=described
    ).SerializeToString()


def _data(request: Any, tensor: Any) -> Any:
    raw = request.raw_input_contents
    if len(raw) + tensor.HasField("contents") != 1:
        raise BadRequest(
            f"send {open_inference.INPUT} once: in raw_input_contents, or in the tensor's contents"
        )
    if raw:
        return raw[0]
    if tensor.datatype == "UINT8":
        return open_inference.bytes_of(tensor.contents.uint_contents)
    return tensor.contents.bytes_contents
