"""Our own gRPC service: protos/detectd.proto."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detectd import protos
from detectd.api.grpc import results
from detectd.api.grpc.call import GrpcCall
from detectd.api.grpc.rpcs import Received, Recorded, Replies, Rpcs
from detectd.api.grpc.stream import NewestFirst, in_order
from detectd.api.grpc.video import video_replies
from detectd.detection import Answer, Query
from detectd.errors import BadImage, BadRequest, DetectdError
from detectd.serving.service import Image, Service
from detectd.tracking import Tracker

pb = protos.load("detectd")

# Each pixel format has a number of channels, and a conversion to RGB.
_FORMATS = {
    pb.Pixels.RGB: (3, None),
    pb.Pixels.BGR: (3, cv2.COLOR_BGR2RGB),
    pb.Pixels.GRAY: (1, cv2.COLOR_GRAY2RGB),
}
_DEFAULT = Query()
_cached_query = lru_cache(256)(Query)  # A client sends the same parameters with every frame.


def rpcs(service: Service) -> Rpcs:
    rpc = Rpcs(service, pb.DESCRIPTOR.services_by_name["Detector"])

    @rpc.unary("Detect", protocol="grpc")
    async def detect(frame: Any) -> bytes:
        return results.found(frame.id, await service.detect(_image(frame), _query(frame)))

    @rpc.unary("ListModels")
    async def list_models(_: Any) -> Any:
        service.check_loaded()
        reply = pb.ModelList()
        for served in service.served.values():
            reply.models.add(
                **served.info.model_dump(include={"name", "labels", "threshold", "digest"}),
                **served.info.input.model_dump(include={"width", "height"}),
                backend=served.backend,
                runtime=served.runtime,
            )
        return reply

    @rpc.stream("DetectStream")
    async def detect_stream(call: GrpcCall, requests: AsyncIterator[Received]) -> Replies:
        """The first message decides whether this is a stream of images or a video stream."""
        if (first := await anext(requests, None)) is None:
            return
        frame, requests = first.message, _prepend(first, requests)
        try:
            if frame.HasField("packet"):
                replies = video_replies(service, frame, _query(frame), requests)
            else:
                replies = in_order(service, requests, _ImageStream(service, call, frame).reply)
            async with aclosing(replies):
                async for reply in replies:
                    yield reply
        except DetectdError:
            with Recorded(service, "grpc_stream", call):  # A refused stream counts as a request.
                raise

    return rpc


class _ImageStream:
    """Answers a stream's images, many at once. A tracked stream takes its first frame's query."""

    def __init__(self, service: Service, call: GrpcCall, first: Any) -> None:
        self._service, self._call, self._turn = service, call, NewestFirst()
        self._tracker: Tracker | None = None
        self._previous: asyncio.Task[Any] | None = None
        if first.track:
            query = _query(first)
            self._tracker = Tracker(query, service.model(query.model))

    async def reply(self, request: Received) -> bytes:
        frame = request.message
        if (live := frame.live) and not await self._turn.acquire():
            return results.dropped(frame.id)
        try:
            with Recorded(self._service, "grpc_stream", self._call):
                if request.error:
                    raise request.error
                if self._tracker:
                    answer = await self._track(self._tracker, frame)
                else:
                    answer = await self._service.detect(_image(frame), _query(frame), wait=True)
                return results.found(frame.id, answer)
        except DetectdError as error:
            return results.failed(frame.id, error)
        finally:
            if live:
                self._turn.release()

    async def _track(self, tracker: Tracker, frame: Any) -> Answer:
        """Each frame waits for the task of the one before it, so the tracker sees them in order."""
        previous, self._previous = self._previous, asyncio.current_task()
        arrived = time.monotonic() if frame.live else None
        try:
            answer = await self._service.detect(_image(frame), tracker.query, wait=True)
        finally:
            if previous:
                await asyncio.wait([previous])
        return tracker.update(answer, arrived)


async def _prepend(first: Received, rest: AsyncIterator[Received]) -> AsyncIterator[Received]:
    yield first
    async for request in rest:
        yield request


def _image(frame: Any) -> Image:
    match frame.WhichOneof("source"):
        case "pixels":
            return _pixels(frame.pixels)
        case "packet":
            raise BadRequest("packets need a DetectStream whose first message is a packet")
    return frame.image


def _query(frame: Any) -> Query:
    model, labels = frame.model, frame.labels
    return (Query if labels or len(model) > 1024 else _cached_query)(
        model or None,
        frame.threshold if frame.HasField("threshold") else _DEFAULT.threshold,
        tuple(labels) if labels else (),
        frame.max_detections if frame.HasField("max_detections") else _DEFAULT.max_detections,
        frame.iou if frame.HasField("iou") else None,
        frame.tile if frame.HasField("tile") else None,
    )


def _pixels(pixels: Any) -> NDArray[Any]:
    if pixels.format not in _FORMATS:
        raise BadImage(f"pixels.format is {pixels.format}; use RGB, BGR or GRAY")
    channels, conversion = _FORMATS[pixels.format]
    width, height, data = pixels.width, pixels.height, pixels.data
    if not data or len(data) != width * height * channels:
        raise BadImage(
            f"pixels.data has {len(data)} bytes, for {width}x{height} in {channels} channels; "
            "send at least one pixel, a byte per channel, with no padding"
        )
    array = np.frombuffer(data, np.uint8).reshape(height, width, channels)
    return array if conversion is None else cv2.cvtColor(array, conversion)
