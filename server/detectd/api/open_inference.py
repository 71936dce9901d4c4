"""The parts of the Open Inference Protocol (KServe v2) that its HTTP and gRPC forms share."""

import asyncio
import struct
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectd.detection import Answer, Query
from detectd.errors import BadRequest, DetectdError, TooLarge, UnknownModel
from detectd.models.class_names import label_names
from detectd.models.info import ModelInfo
from detectd.serving.service import Service

INPUT = "image"
VERSION = "1"
MAX_BATCH = 64
# This limits images times max_detections. Outputs are padded to that many rows, so without it a
# small request could ask for a huge reply.
MAX_ROWS = 64_000

# Each output has a datatype, and a shape for one image, in which -1 stands for max_detections.
OUTPUTS = {
    "boxes": ("FP32", [-1, 4]),
    "scores": ("FP32", [-1]),
    "classes": ("INT32", [-1]),
    "count": ("INT32", [1]),
}
_PARAMETERS: dict[str, Callable[[str], Any]] = {
    "threshold": float,
    "labels": label_names,
    "max_detections": int,
    "iou": float,
    "tile": int,
}
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}
_LENGTH = struct.Struct("<I")


def find_model(service: Service, name: str, model_version: str) -> ModelInfo:
    model = service.model(name or None)
    if model_version not in ("", VERSION):
        raise UnknownModel(f"{model.name} has no version {model_version!r}; use {VERSION}")
    return model


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "detectd", "version": version("detectd"), "extensions": extensions}


def repository_index(service: Service) -> list[dict[str, str]]:
    states = {True: "READY", False: "UNAVAILABLE"}
    return [
        {"name": name, "version": VERSION, "state": states[service.is_ready(name)]}
        for name in dict.fromkeys([*service.models, *service.failures])
    ]


def model_metadata(model: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": "detectd",
        "inputs": [{"name": INPUT, "datatype": "BYTES", "shape": [-1, 1]}],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1, *shape]}
            for name, (datatype, shape) in OUTPUTS.items()
        ],
    }


def model_config(model: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "platform": "detectd",
        "max_batch_size": MAX_BATCH,
        "input": [{"name": INPUT, "data_type": "TYPE_STRING", "dims": [1]}],
        "output": [
            {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape}
            for name, (datatype, shape) in OUTPUTS.items()
        ],
    }


def query_of(model: ModelInfo, parameters: Mapping[str, Any]) -> Query:
    """Unknown parameters are ignored, because clients add their own, such as `priority`."""
    if not parameters:
        return _cached_query(model.name)
    known = {name: value for name, value in parameters.items() if name in _PARAMETERS}
    short = all(len(str(value)) <= 1024 for value in known.values())
    return (_cached_query if short else _query)(model.name, **known)


def _query(model: str, **parameters: Any) -> Query:
    fields = {}
    for name, value in parameters.items():
        try:  # Going through text keeps 2.5 and true from being taken for whole numbers.
            fields[name] = _PARAMETERS[name](str(value))
        except ValueError:
            kind = _PARAMETERS[name].__name__
            raise BadRequest(f"{name} is {value!r:.40}; give it as {kind}") from None
    return Query(model, **fields)


# A client sends the same parameters with every frame.
_cached_query = lru_cache(256, typed=True)(_query)


def check_names(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    if list(inputs) != [INPUT]:
        raise BadRequest(f"the inputs are {list(inputs[:4])}; send one, named {INPUT!r}")
    for name in outputs:
        if name not in OUTPUTS:
            raise BadRequest(f"there is no output {name!r}; use any of: {', '.join(OUTPUTS)}")
    if len(set(outputs)) < len(outputs):
        raise BadRequest("an output is asked for twice; name each once")


def check_tensor_parameters(tensor: str, parameters: Container[str]) -> None:
    """Refuse Triton's extensions that would move a tensor or change its meaning."""
    for name, extension in _UNSUPPORTED.items():
        if name in parameters:
            raise BadRequest(
                f"{tensor} has the parameter {name}, but this server has no {extension} "
                "extension; leave it out, so that the tensor travels in the message as it is"
            )


def images_of(datatype: str, shape: Sequence[int], data: bytes | Sequence[bytes]) -> list[bytes]:
    """Return the files in the input tensor. `data` is its raw form, or its BYTES elements."""
    dims = list(shape[:3])
    if datatype == "UINT8" and isinstance(data, bytes):
        if dims not in ([1, len(data)], [len(data)]):
            raise BadRequest(
                f"{INPUT} has shape {dims} and holds {len(data)} bytes; "
                "send one image file as UINT8 [1, length]"
            )
        return [data]
    if datatype != "BYTES" or not dims or dims[1:] not in ([], [1]) or dims[0] < 1:
        raise BadRequest(
            f"{INPUT} is {datatype} {dims}; send image files as BYTES [N, 1] or UINT8 [1, length]"
        )
    if dims[0] > MAX_BATCH:
        raise TooLarge(f"{INPUT} has a batch of {dims[0]}; send at most {MAX_BATCH} at once")
    images = _split(data, dims[0]) if isinstance(data, bytes) else list(data)
    if len(images) != dims[0]:
        raise BadRequest(f"{INPUT} has shape {dims} but {len(images)} elements; make them agree")
    return images


def _split(data: bytes, count: int) -> list[bytes]:
    images: list[bytes] = []
    start = 0
    while len(images) < count and start + _LENGTH.size <= len(data):
        (length,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size + length
        images.append(data[start - length : start])
    if start != len(data):
        raise BadRequest(
            f"{INPUT} holds {len(data)} bytes but its elements' lengths come to {start}; "
            "send as many elements as the shape says, each after its length in 4 bytes"
        )
    return images


async def infer(
    service: Service, images: list[bytes], query: Query, *, wait: bool = False
) -> dict[str, bytes]:
    """Return the raw output tensors. A reply cannot be partial, so one bad image fails them all."""
    if len(images) * query.max_detections > MAX_ROWS:
        raise TooLarge(
            f"{len(images)} images by {query.max_detections} max_detections is over "
            f"{MAX_ROWS} rows; lower either"
        )
    if len(images) == 1:
        return _tensors([await service.detect(images[0], query, wait=wait)], query)

    async def detect(index: int) -> Answer:
        try:
            # Only the first image can be refused for overload. The others wait for their turn.
            return await service.detect(images[index], query, wait=wait or index > 0)
        except DetectdError as error:
            raise type(error)(f"{INPUT} {index}: {error}") from None

    tasks = [asyncio.create_task(detect(index)) for index in range(len(images))]
    try:
        return _tensors(await asyncio.gather(*tasks), query)
    finally:
        for task in tasks:
            task.cancel()


def _tensors(answers: Sequence[Answer], query: Query) -> dict[str, bytes]:
    """Pad each image's rows with zeros, to `max_detections`."""
    boxes = scores = classes = counts = b""
    column = 4 * query.max_detections
    for answer in answers:
        rows = answer.rows.astype(np.float32)
        boxes += rows[:, :4].tobytes().ljust(4 * column, b"\0")
        scores += rows[:, 4].tobytes().ljust(column, b"\0")
        classes += rows[:, 5].astype(np.int32).tobytes().ljust(column, b"\0")
        counts += _LENGTH.pack(len(rows))
    return {"boxes": boxes, "scores": scores, "classes": classes, "count": counts}


def describe(name: str, images: int, max_detections: int) -> dict[str, Any]:
    """Return an output tensor's name, datatype and shape."""
    datatype, shape = OUTPUTS[name]
    dimensions = [max_detections if size == -1 else size for size in shape]
    return {"name": name, "datatype": datatype, "shape": [images, *dimensions]}


def values_of(name: str, raw: bytes) -> NDArray[Any]:
    """Return the elements of an output tensor."""
    return np.frombuffer(raw, np.float32 if OUTPUTS[name][0] == "FP32" else np.int32)


def bytes_of(values: Iterable[Any]) -> bytes:
    """Return the bytes of a UINT8 tensor that came as a list of numbers."""
    try:
        return bytes(values)
    except (TypeError, ValueError):
        raise BadRequest(f"{INPUT} is UINT8; give it whole numbers from 0 to 255") from None
