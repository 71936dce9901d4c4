"""Holds the decoded frames of all streams that wait for one model."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detectd.media.frames import FRAME
from detectd.runtime.interface import Backend

# Frames come one by one from many threads, and small batches would waste the GPU and the GIL. So
# they wait until there are this many, or the first has waited this long.
_GPU_BATCH = 64
_HOLD_SECONDS = 0.015
_GPU_WINDOW = 48

Rows = NDArray[np.float32]


class Owner(Protocol):
    def finished(self, jobs: list["Job"]) -> None:
        """Take back jobs that have left the queue for good. This must not block."""


@dataclass(slots=True, eq=False)
class Job:
    """A job is one frame, or one tile of a frame, for the model to run."""

    owner: Owner
    frame: tuple[Any, ...]  # a row of FRAME
    queued: float = field(default_factory=time.monotonic)
    waiting: bool = True  # False once it has left the queue
    rows: Rows | None = None
    failure: BaseException | None = None


class FrameQueue:
    """Streams put jobs here, and lanes take them. `wake` tells the lanes to ask `delay` again."""

    def __init__(self, backend: Backend, wake: Callable[[], object]) -> None:
        self.info = backend.info
        # A stream needs no more frames than this under way to keep the model busy.
        self.window = min(2 * len(backend.lanes) * backend.max_batch, _GPU_WINDOW)
        self._enough = min(backend.max_batch, _GPU_BATCH) if backend.batch_sizes else 1
        self._wake = wake
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self.closed = False

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Job) -> bool:
        """Queue a job, or return False if the queue is closed."""
        with self._lock:
            if self.closed:
                return False
            self._jobs.append(job)
            if len(self._jobs) in (1, self._enough):
                self._wake()
        return True

    def withdraw(self, owner: Owner, successor: Job | None = None) -> list[Job]:
        """Take out the owner's jobs. If there are any, `successor` gets the first one's place."""
        with self._lock:
            jobs = [job for job in self._jobs if job.owner is owner]
            if jobs and successor:
                successor.queued = jobs[0].queued
                self._jobs.insert(self._jobs.index(jobs[0]), successor)
            for job in jobs:
                job.waiting = False
                self._jobs.remove(job)
        return jobs

    def delay(self) -> float:
        """Return the seconds until the waiting frames should start a batch, or infinity."""
        with self._lock:
            if not self._jobs:
                return math.inf
            if len(self._jobs) >= self._enough or self.closed:
                return 0
            return max(0, self._jobs[0].queued + _HOLD_SECONDS - time.monotonic())

    def take(self, most: int) -> list[Job]:
        """Take the oldest jobs. The caller must pass them to `finish` or `fail`."""
        with self._lock:
            jobs = [self._jobs.popleft() for _ in range(min(most, len(self._jobs)))]
            for job in jobs:
                job.waiting = False
        return jobs

    def close(self) -> None:
        """Take no more jobs. Those that are waiting must still be run."""
        with self._lock:
            self.closed = True


def frames_of(jobs: Sequence[Job]) -> NDArray[np.void]:
    return np.array([job.frame for job in jobs], FRAME)


def finish(jobs: Sequence[Job], rows: Rows, counts: NDArray[np.int32]) -> None:
    """Hand each job a copy of its part of a lane's outcome."""
    rows = rows[:, : counts.max()].copy()
    for job, own, count in zip(jobs, rows, counts.tolist(), strict=True):
        job.rows = own[:count]
    _tell_owners(jobs)


def fail(jobs: Sequence[Job], failure: BaseException) -> None:
    for job in jobs:
        job.failure = failure
    _tell_owners(jobs)


def _tell_owners(jobs: Sequence[Job]) -> None:
    owned: dict[Owner, list[Job]] = {}
    for job in jobs:
        owned.setdefault(job.owner, []).append(job)
    for owner, own in owned.items():
        owner.finished(own)
