"""Turns one model's queue of tickets into batches, and their outcomes into replies.

There is no dispatching thread: the next free lane reads the queue itself. A lone request stays on
one thread, and under load one read brings a whole batch. No Python code runs once for each image.
Video frames, which the worker decodes itself, wait in a second queue and join the same batches.
"""

import ctypes
import math
import os
import select
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectd.media.frames import decodable_at_once
from detectd.runtime.interface import Backend, Lane, Outcome
from detectd.serving import policy
from detectd.serving.arena import EXPIRED, PAGE_MASK, REGION_PAGES, REPLY, TICKET, Arena
from detectd.serving.batch_metrics import BatchMetrics
from detectd.streams.queue import FrameQueue, Job, finish, frames_of

_READ_BYTES = 32 << 10
# Unlike os.write, this keeps the GIL, which would take far longer to get back than the write takes.
# It never blocks, because the pipe holds more replies than a front end can be waiting for.
_write = ctypes.PyDLL(None, use_errno=True).write
_write.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)


class _Batch(NamedTuple):
    slots: NDArray[np.void]
    jobs: list[Job]  # These video frames follow the slots' images.


class Batcher:
    def __init__(
        self,
        backend: Backend,
        arena: Arena,
        queue: int,
        reply_pipes: Sequence[int],
        metrics: BatchMetrics,
    ) -> None:
        self._backend, self._arena, self._metrics = backend, arena, metrics
        self._rows = arena.rows(backend.max_rows)
        self._reply_pipes = reply_pipes
        self._queue = queue
        self._readable = select.poll()
        self._readable.register(queue, select.POLLIN)
        self._wakeup = os.eventfd(0)
        self._readable.register(self._wakeup, select.POLLIN)
        self.videos = FrameQueue(backend, lambda: os.eventfd_write(self._wakeup, 1))
        self._videos_turn = False  # Whether video gets the odd place of the next shared batch.
        self._waiting: NDArray[np.uint64] = np.empty(0, TICKET)
        # A lane holds this while it forms a batch, and while it runs a lone image.
        self._turn = threading.Lock()
        self._running: dict[int, float] = {}  # By thread, when each busy lane claimed its batch.
        self._changed = threading.Condition(threading.Lock())  # It guards `_running`.

    def serve(self, lane: Lane) -> None:
        """Run batches until the queue is empty and all of its writers have closed it."""
        while True:
            with self._turn:
                while (batch := self._next_batch()) and self._is_lone(batch):
                    self._run(lane, *batch, lone=True)
                    self._linger()
            if batch is None:
                return
            self._run(lane, *batch)

    def _is_lone(self, batch: _Batch) -> bool:
        running = len(self._running) - 1
        return not batch.jobs and policy.is_lone(self._backend, batch.slots["frame"], running)

    def _run(
        self, lane: Lane, slots: NDArray[np.void], jobs: list[Job], lone: bool = False
    ) -> None:
        started = time.monotonic()
        frames, queued = slots["frame"].copy(), slots["queued"]
        frames["address"] += self._arena.address
        if jobs:
            frames = np.concatenate((frames, frames_of(jobs)))
            queued = np.concatenate((queued, [job.queued for job in jobs]))
        profile = self._metrics.sample_due(started)
        outcome = lane.run(frames, profile)

        # A client that has its answer must find it in the metrics, so they are written first.
        # A lone image need not wait for that: with no other lane to take the GIL, they are written
        # long before its client could ask.
        if lone:
            self._answer(slots["ticket"], jobs, outcome)
        self._metrics.batch(outcome, started - queued, started if profile else None)
        if not lone:
            self._answer(slots["ticket"], jobs, outcome)
        with self._changed:
            del self._running[threading.get_ident()]
            self._changed.notify()

    def _answer(self, tickets: NDArray[np.uint64], jobs: list[Job], outcome: Outcome) -> None:
        if images := len(tickets):
            counts = outcome.counts[:images]
            used = max(0, *counts.tolist())
            self._rows[tickets & PAGE_MASK, :used] = outcome.rows[:images, :used]
            self._reply(tickets, counts)
        if jobs:
            finish(jobs, outcome.rows[images:], outcome.counts[images:])

    def _linger(self) -> None:
        """Spin briefly, so that the same client's next image finds this thread awake."""
        until = time.monotonic() + policy.LINGER_SECONDS
        while not (len(self._waiting) or self._readable.poll(0)) and time.monotonic() < until:
            pass

    def finished_until(self) -> float:
        """Return a time such that every batch that was claimed before it has finished."""
        with self._changed:
            return min(self._running.values(), default=time.monotonic())

    def _next_batch(self) -> _Batch | None:
        since = 0.0
        while True:
            if not self._wait_for_work():
                return None
            with self._changed:
                now = time.monotonic()
                since = since or now
                waiting, running = len(self._waiting) + len(self.videos), len(self._running)
                size = policy.batch_size(self._backend, waiting, running, now - since)
                if not size:
                    self._changed.wait(policy.RECOUNT_SECONDS)
                elif batch := self._claim(size, now):
                    return batch

    def _wait_for_work(self) -> bool:
        """Read tickets, until there are some or video frames are due. False if none will come."""
        delay = 0.0 if len(self._waiting) else self.videos.delay()
        while not self.videos.closed:
            for fd, _ in self._readable.poll(None if delay == math.inf else 1000 * delay):
                self._read(fd)
            if len(self._waiting) or not (delay := self.videos.delay()):
                return True
        return len(self._waiting) + len(self.videos) > 0

    def _read(self, fd: int) -> None:
        if self.videos.closed:
            return
        if fd == self._wakeup:
            os.eventfd_read(fd)
        elif data := os.read(fd, _READ_BYTES):
            self._waiting = np.concatenate((self._waiting, np.frombuffer(data, TICKET)))
        else:  # The model is being unloaded.
            self.videos.close()
            self._readable.unregister(self._wakeup)
            os.close(self._wakeup)

    def _claim(self, size: int, now: float) -> _Batch | None:
        """Take a batch from the heads of the queues; or, if it holds dead tickets, drop those.

        If both queues have enough, each gets half of the batch.
        """
        images = size
        if len(self.videos):
            self._videos_turn = not self._videos_turn
            images -= min(len(self.videos), (size + self._videos_turn) // 2)
        tickets = self._waiting[:images]
        slots = self._arena.slots.take(tickets & PAGE_MASK)
        if len(slots) and slots["frame"]["crop_width"][-1]:
            head = self._arena.slots.take(self._waiting[: self._backend.max_batch + 1] & PAGE_MASK)
            images = policy.keep_tiles_together(self._backend, head["frame"], len(slots))
            tickets, slots = self._waiting[:images], head[:images]
        live = (slots["ticket"] == tickets) & (slots["deadline"] > now)
        if not live.all():
            self._metrics.dropped(len(tickets) - int(live.sum()))
            self._reply(tickets[~live], EXPIRED)
            self._waiting = np.concatenate((tickets[live], self._waiting[images:]))
            return None
        if len(slots) > 1:
            slots = slots[: decodable_at_once(slots["frame"], self._backend.jpeg_pixels)]
        self._waiting = self._waiting[len(slots) :]
        jobs = self.videos.take(max(size - len(slots), 0)) if len(self.videos) else []
        if not (len(slots) or jobs):  # A stream has withdrawn its frames since they were counted.
            return None
        self._running[threading.get_ident()] = now
        return _Batch(slots, jobs)

    def _reply(self, tickets: NDArray[np.uint64], counts: NDArray[np.int32] | int) -> None:
        """Send the replies with one write to each front end, which therefore wakes only once."""
        replies = np.empty((len(tickets), 2), np.int64)  # These are rows of REPLY.
        replies[:, 0], replies[:, 1] = tickets, counts
        regions = (tickets & PAGE_MASK) // REGION_PAGES
        data = replies.take(regions.argsort(kind="stable"), axis=0).tobytes()
        start = 0
        for region, count in enumerate(np.bincount(regions.astype(np.intp)).tolist()):
            if count:
                piece = data[start : start + count * REPLY.itemsize]
                if not self._backend.batch_sizes:
                    # Lanes fill the cores, so the front end will wake on this one. If the GIL were
                    # still held, every other lane would wait for that front end too.
                    os.write(self._reply_pipes[region], piece)
                elif _write(self._reply_pipes[region], piece, len(piece)) < 0:
                    raise OSError(ctypes.get_errno(), "cannot write to a front end")
                start += len(piece)
