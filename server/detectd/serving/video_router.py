"""Gives each video stream to a worker, in the supervisor, and adds workers when all are full.

One worker's GIL is full at about 45 cameras, and a large GPU decodes three times as many.
"""

import asyncio
import logging
import math
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from detectd.errors import DetectdError, Unavailable
from detectd.serving import control, video_link
from detectd.serving.pool import WorkerPool
from detectd.serving.settings import Settings

log = logging.getLogger(__name__)

_FULL = 32  # A worker with this many cameras still answers each without a queue.
_MOST_PATIENT_SECONDS = 15  # A stream waits so long for a new worker, and then joins a full one.
_RETRY_SECONDS = 0.05
_HANGUP_SECONDS = 5


class VideoRouter:
    def __init__(
        self,
        pool: WorkerPool,
        settings: Settings,
        spare: Iterable[int],
        add_worker: Callable[[int], Awaitable[None]],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        """`spare` has the numbers of the workers that may be added. `spawn` starts a task."""
        self._pool, self._settings, self._spare = pool, settings, deque(spare)
        self._add_worker, self._spawn = add_worker, spawn
        self._capacity = _FULL * len(pool.managers)  # It counts the workers that are starting.
        self._starting = 0  # So many are.
        self._waiting = 0  # This is the load of the streams that have no worker yet.

    async def place(self, stream: control.OpenStream, link: socket.socket) -> None:
        """Pass the link to the worker with the least load, or else end the stream with an error."""
        began = time.monotonic()
        self._waiting += stream.load
        with link:
            try:
                while not self._hand_over(stream, link, waited := time.monotonic() - began):
                    if waited >= self._settings.request_timeout:
                        return await _end(link, "the worker has not come back; try again later")
                    await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._waiting -= stream.load

    def _hand_over(self, stream: control.OpenStream, link: socket.socket, waited: float) -> bool:
        load = self._waiting + sum(worker.video_load for worker in self._pool.workers)
        while load > self._capacity and self._spare:
            self._capacity, self._starting = self._capacity + _FULL, self._starting + 1
            self._spawn(self._grow(self._spare.popleft()))

        patience = min(_MOST_PATIENT_SECONDS, self._settings.request_timeout)
        crowd = self._waiting > self._settings.max_video_streams  # Each holds a descriptor.
        most = _FULL if self._starting and waited < patience and not crowd else math.inf
        workers = sorted(self._pool.running(stream.model), key=lambda worker: worker.video_load)
        return any(
            worker.video_load + stream.load <= most and worker.take_stream(link, stream.load)
            for worker in workers
        )

    async def _grow(self, index: int) -> None:
        log.info("starting worker %d, since the others are full of video streams", index)
        try:
            await self._add_worker(index)
        except (DetectdError, OSError) as error:
            self._spare.clear()
            log.warning("no worker can be added, so cameras may skip frames: %s", error)
        finally:
            self._starting -= 1


async def _end(link: socket.socket, cause: str) -> None:
    """End a stream, and wait for its front end to hang up, so that it reads the cause first."""
    loop = asyncio.get_running_loop()
    link.setblocking(False)
    with suppress(OSError):  # TimeoutError is one.
        async with asyncio.timeout(_HANGUP_SECONDS):
            await loop.sock_sendall(link, video_link.pack(video_link.End(Unavailable(cause))))
            while await loop.sock_recv(link, 1 << 16):
                pass
