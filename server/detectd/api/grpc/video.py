"""Translates the messages of a DetectStream call that carries video packets."""

import math
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from detectd.api.grpc import results
from detectd.api.grpc.rpcs import Received, Replies
from detectd.detection import Query
from detectd.errors import BadRequest
from detectd.media.video.packets import (
    UNSPECIFIED,
    FrameResult,
    Packet,
    StreamOptions,
    VideoFormat,
)
from detectd.serving.service import Service


async def video_replies(
    service: Service, first: Any, query: Query, requests: AsyncIterator[Received]
) -> Replies:
    """Yield a reply for each frame. `first` is the first message, which `requests` repeats."""
    options = StreamOptions(first.fps if first.HasField("fps") else None, first.live, first.track)
    packets = (_packet(request) async for request in requests)
    async with aclosing(service.video(packets, query, options)) as frames:
        async for frame in frames:
            yield _reply(frame)


def _packet(request: Received) -> Packet:
    """A message that did not parse becomes an empty packet, which is reported as a lost frame."""
    frame, packet = request.message, request.message.packet
    if not (request.error or frame.HasField("packet")):
        raise BadRequest("a video stream takes only packets; send images on another stream")
    time = packet.time if packet.HasField("time") and math.isfinite(packet.time) else None
    format = _format(packet.format) if packet.HasField("format") else None
    return Packet(packet.data, time, frame.id, format, packet.hidden, packet.damaged)


def _format(format: Any) -> VideoFormat:
    return VideoFormat(
        format.codec,
        format.extradata,
        format.orientation if format.HasField("orientation") else 1,
        format.frame_rate,
        format.matrix if format.HasField("matrix") else UNSPECIFIED,
        format.full_range,
    )


def _reply(frame: FrameResult) -> bytes:
    if frame.answer:
        return results.found(frame.id, frame.answer, frame.time)
    if frame.error:
        return results.failed(frame.id, frame.error, frame.time)
    return results.dropped(frame.id, frame.time)
