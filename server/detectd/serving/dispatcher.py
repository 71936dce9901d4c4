"""A front end's side of the transport. It copies images into the arena, and awaits their rows."""

import asyncio
import itertools
import math
import os
import random
import select
import struct
import time
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectd.media.frames import Payload
from detectd.serving import control
from detectd.serving.arena import (
    EXPIRED,
    LOST,
    PAGE,
    PAGE_BITS,
    PAGE_MASK,
    REGION_PAGES,
    REPLY,
    ROW_BYTES,
    SLOT,
    SLOT_STRUCT,
    TICKET,
    UNSENT,
    Arena,
)
from detectd.serving.heap import Heap
from detectd.serving.linger import Linger
from detectd.tiling import Crop

_REPLY = struct.Struct("Qq")
_MOST_REPLY_BYTES = REGION_PAGES * REPLY.itemsize
_ATOMIC_TICKETS = select.PIPE_BUF // TICKET.itemsize

RowsOrStatus = NDArray[np.float32] | int  # The status is UNDECODED, EXPIRED, LOST or UNSENT.


class Route:
    """One version of a model on one worker."""

    def __init__(self, worker: int, served: control.Served, queue: int, arena: Arena) -> None:
        self.worker, self.served = worker, served
        self.queue: int | None = queue  # It is None once the route is closed.
        self.rows = arena.rows(served.max_rows)
        self.name = served.info.name
        # GPUs copy aligned memory faster, and an image follows its rows.
        self.rows_size = math.ceil(served.max_rows * ROW_BYTES / 256) * 256
        self.outbox = array(TICKET.char)  # These tickets are yet to be written to the queue.
        self.images = 0  # This front end has so many images queued or running on the route.
        self.stalled = False
        self.lone = False  # Whether the latest image found none of the others on the route.

    def write(self, tickets: "array[int]") -> int | None:
        """Put the tickets in the queue, or return the status with which they fail."""
        if self.queue is None:
            return UNSENT
        try:
            os.write(self.queue, tickets)
        except BlockingIOError:
            return EXPIRED
        except BrokenPipeError:
            pass  # The worker has died. `Dispatcher.update` will fail these tickets.
        return None

    def close(self) -> None:
        """Once all front ends have done this, the worker finishes the queue and frees the model."""
        assert self.queue is not None
        os.close(self.queue)
        self.queue = None


class Dispatcher:
    def __init__(self, arena: Arena, region: int, replies: int) -> None:
        self.routes: dict[str, list[Route]] = {}
        self._arena, self._heap, self._replies = arena, Heap(region), replies
        # Each ticket has a route, a result, and the first page of its run, which tiles share.
        self._sent: dict[int, tuple[Route, asyncio.Future[RowsOrStatus], int]] = {}
        # They start at random, since the pipes may still hold tickets of a front end that died.
        self._serials = itertools.count(1 + random.getrandbits(42))
        self._loop = asyncio.get_running_loop()
        self._linger = Linger(arena, region)
        os.set_blocking(replies, False)
        self._loop.add_reader(replies, self._read_replies)

    async def send(
        self, route: Route, payload: Payload, threshold: float, deadline: float, iou: float = 0.0
    ) -> int:
        """Queue an image, once there is room for it. Pass the ticket straight to `result`."""
        page = await self._heap.allocate(route.rows_size + len(payload.data), route.name)
        start = self._copy(payload, page * PAGE + route.rows_size)
        ticket = self._queue(route, page, page, deadline, payload.frame(start, threshold, iou))
        # One write takes all the tickets of this turn of the event loop. But if images have been
        # coming one at a time, there will be no others to wait for.
        was_lone, route.lone = route.lone, route.images == 1
        if was_lone and route.lone and route.write(route.outbox) is None:
            route.outbox.pop()
            self._linger.sent(lone=route.served.backend != "cpu")
        elif len(route.outbox) == 1:
            self._loop.call_soon(self._flush, route)
        return ticket

    async def send_crops(
        self,
        route: Route,
        jpeg: Payload,
        crops: Sequence[Crop],
        threshold: float,
        deadline: float,
        iou: float,
    ) -> list[int]:
        """Queue a ticket for each crop. One run holds the rows of each in turn, then the file."""
        step = math.ceil(route.rows_size / PAGE)
        rows_size = len(crops) * step * PAGE
        run = await self._heap.allocate(rows_size + len(jpeg.data), route.name)
        self._heap.share(run, len(crops))
        start = self._copy(jpeg, run * PAGE + rows_size)
        self._loop.call_soon(self._flush, route)
        return [
            self._queue(route, run, page, deadline, jpeg.frame(start, threshold, iou, crop))
            for page, crop in zip(itertools.count(run, step), crops)
        ]

    async def result(self, ticket: int) -> RowsOrStatus:
        try:
            return await self.future(ticket)
        except asyncio.CancelledError:
            self.abandon(ticket)
            raise

    def future(self, ticket: int) -> asyncio.Future[RowsOrStatus]:
        """Use this in place of `result` to await the rows later. The caller must `abandon` it."""
        _, result, _ = self._sent[ticket]
        return result

    def abandon(self, ticket: int) -> None:
        """Have the worker drop the image, if it is still queued. Its pages are in use till then."""
        if ticket in self._sent:
            self._arena.slots["deadline"][ticket & PAGE_MASK] = 0

    def update(self, message: control.Routes, fds: list[int]) -> None:
        """Open the new routes, close those that are gone, and fail a dead worker's images."""
        old = {(r.worker, r.served.id): r for routes in self.routes.values() for r in routes}
        models = [(worker, served) for worker, all in message.workers.items() for served in all]
        self.routes = {}
        for (worker, served), queue in zip(models, fds, strict=True):
            if route := old.pop((worker, served.id), None):
                os.close(queue)
            else:
                route = Route(worker, served, queue, self._arena)
            route.stalled = worker in message.stalled
            self.routes.setdefault(served.info.name, []).append(route)
        self._heap.shared = len(self.routes) > 1
        for route in old.values():
            route.close()
            self._flush(route)

        self._read_replies()  # A worker may have answered some images just before it died.
        for ticket, (route, _, _) in list(self._sent.items()):
            if route.worker not in message.workers:
                self._finish(ticket, LOST)

    def _copy(self, payload: Payload, start: int) -> int:
        self._arena.bytes[start : start + len(payload.data)] = payload.data  # type: ignore[assignment]
        return start

    def _queue(self, route: Route, run: int, page: int, deadline: float, frame: Any) -> int:
        ticket = next(self._serials) << PAGE_BITS | page
        slots, now = self._arena.slot_bytes, time.monotonic()
        SLOT_STRUCT.pack_into(slots, page * SLOT.itemsize, ticket, now, deadline, *frame)
        self._sent[ticket] = route, self._loop.create_future(), run
        route.images += 1
        route.outbox.append(ticket)
        return ticket

    def _flush(self, route: Route) -> None:
        self._linger.sent(lone=False)
        while tickets := route.outbox[:_ATOMIC_TICKETS]:
            del route.outbox[:_ATOMIC_TICKETS]
            if (failure := route.write(tickets)) is not None:
                for ticket in tickets:
                    self._finish(ticket, failure)

    def _read_replies(self) -> None:
        try:
            data = os.read(self._replies, _MOST_REPLY_BYTES)
        except BlockingIOError:
            return
        for ticket, count in _REPLY.iter_unpack(data):
            if ticket in self._sent:
                self._finish(ticket, count)

    def _finish(self, ticket: int, count: int) -> None:
        route, result, run = self._sent.pop(ticket)
        route.images -= 1
        page = ticket & PAGE_MASK
        if not result.cancelled():
            result.set_result(route.rows[page, :count].copy() if count >= 0 else count)
        self._heap.free(run)
