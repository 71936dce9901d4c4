"""Relays a video stream between a client and a worker, in a front end. It outlives the worker.

Whatever must survive a worker is kept here: the tracker, the clock, and the list of packets that
have no result yet.
"""

import asyncio
import itertools
import math
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from detectd.detection import Query
from detectd.errors import BadRequest, Unavailable
from detectd.media.video.packets import (
    SERVED_CODECS,
    FrameResult,
    Packet,
    StreamOptions,
    VideoFormat,
)
from detectd.serving import control, video_link
from detectd.serving.dispatcher import Dispatcher
from detectd.streams.clock import Clock
from detectd.telemetry import metrics
from detectd.telemetry.metrics import MetricTable
from detectd.tracking import Tracker

if TYPE_CHECKING:
    from detectd.serving.service import Service

# A field of an interlaced frame gets no result of its own. It is forgotten once a packet that was
# sent this much later has had one, which is further than any decoder reorders.
_FORGET_AFTER = 256
_RETRY_SECONDS = 0.05
_FILE_LOAD = 8  # Four streams that are sent as fast as they are decoded fill a worker.
_WORKER_DIED = "the frame was lost when the worker failed; the stream goes on at its next key frame"


class _Sent(NamedTuple):
    id: int
    time: float | None
    sent: float  # on the monotonic clock


class VideoStream:
    def __init__(
        self,
        service: "Service",
        dispatcher: Dispatcher,
        table: MetricTable,
        query: Query,
        options: StreamOptions,
    ) -> None:
        model = service.model(query.model)
        query.class_ids(model)
        self._service, self._dispatcher, self._table = service, dispatcher, table
        self._name, self._options = model.name, options
        self._tracker = Tracker(query, model) if options.track else None
        self._query = replace(self._tracker.query if self._tracker else query, model=model.name)
        self._clock, self._numbers = Clock(), itertools.count()
        self._unanswered: dict[int, _Sent] = {}  # by serial number, which the worker sees as the id
        self._format: VideoFormat | None = None
        self._connected = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._needs_format = True

    async def run(self, packets: AsyncIterator[Packet]) -> AsyncGenerator[FrameResult, None]:
        """Yield each frame's result in display order. A caller that pauses holds packets back."""
        if self._name not in self._dispatcher.routes:
            raise Unavailable("the worker is restarting; try again when /readyz answers 200")
        streams = self._table[metrics.VIDEO_STREAMS, self._name]
        for metric in (metrics.VIDEO_SKIPPED, metrics.VIDEO_DAMAGED):
            self._table[metric, self._name].add(0)
        streams.add(1)
        sender = asyncio.create_task(self._send_all(packets))
        try:
            while not sender.done():
                reader, results = await self._connect(), video_link.Results()
                if sender.done():
                    break
                try:
                    while type(message := await video_link.read(reader)) is not video_link.End:
                        yield self._finish(results.restore(message, self._name))
                except (EOFError, ConnectionError):
                    self._disconnect()
                    for lost in self._lost():
                        yield self._finish(lost)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    if message.error:
                        raise message.error
                    break
            await sender
        finally:
            streams.add(-1)
            self._disconnect()
            if not sender.cancel() and not sender.cancelled():
                sender.exception()  # Another error has ended the stream, so this one is dropped.

    async def _send_all(self, packets: AsyncIterator[Packet]) -> None:
        serials = itertools.count()
        try:
            async for packet in packets:
                if packet.format:
                    self._take_format(packet.format)
                while (writer := self._writer) is None:
                    await self._connected.wait()
                serial, format, now = next(serials), packet.format, time.monotonic()
                if self._needs_format:
                    format, self._needs_format = self._format, False
                if not packet.hidden:
                    self._unanswered[serial] = _Sent(packet.id, packet.time, now)
                if not writer.is_closing():
                    packet = packet._replace(id=serial, format=format, arrived=now)
                    writer.write(video_link.pack(packet))
                with suppress(ConnectionError):  # `run` deals with a worker's death.
                    await writer.drain()
        finally:
            if self._writer and not self._writer.is_closing():
                self._writer.write_eof()

    def _take_format(self, format: VideoFormat) -> None:
        if format.codec not in SERVED_CODECS:
            raise BadRequest(
                f"the codec is {format.codec[:20]!r}; send {', '.join(SERVED_CODECS)}, or images"
            )
        self._format = format
        self._clock.set_rate(format)

    async def _connect(self) -> asyncio.StreamReader:
        """Make a link, of which the supervisor passes the other end to a worker."""
        self._service.model(self._name)
        ours, theirs = socket.socketpair()
        with theirs:
            load = 1 if self._options.live else _FILE_LOAD
            self._service.supervisor.send(control.OpenStream(self._name, load), [theirs.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(video_link.pack(video_link.Open(self._query, self._options)))
        self._writer, self._needs_format = writer, True
        self._connected.set()
        return reader

    def _disconnect(self) -> None:
        self._connected.clear()
        if self._writer:
            self._writer.transport.abort()
            self._writer = None

    def _lost(self) -> list[FrameResult]:
        """Return an error for each frame that a dead worker held, in the order of their times."""
        error, held = Unavailable(_WORKER_DIED), self._unanswered
        lost = [
            FrameResult(0, serial, sent.time or 0, error=error) for serial, sent in held.items()
        ]
        if all(sent.time is not None for sent in held.values()):
            lost.sort(key=attrgetter("time"))
        return lost

    def _finish(self, result: FrameResult) -> FrameResult:
        """Give a result its packet's id, its place in the whole stream and its tracks; count it."""
        _, serial, shown, answer, error, skipped, decoder = result
        sent = self._unanswered.pop(serial, None) or _Sent(0, None, math.nan)
        while next(iter(self._unanswered), serial) < serial - _FORGET_AFTER:
            del self._unanswered[next(iter(self._unanswered))]
        shown = self._clock.tick(None if sent.time is None else shown)
        if answer and self._tracker:
            answer = self._tracker.update(answer, shown)

        table, name = self._table, self._name
        if decoder:
            table[metrics.VIDEO_FRAMES, name, decoder].add()
        if error or skipped:
            table[metrics.VIDEO_DAMAGED if error else metrics.VIDEO_SKIPPED, name].add()
        if answer and (seconds := time.monotonic() - sent.sent) >= 0:
            table[metrics.VIDEO_LATENCY, name].observe(seconds)
        return FrameResult(next(self._numbers), sent.id, shown, answer, error, skipped, decoder)
