"""Runs video streams on a model in this process. A server's Batcher does this for its worker."""

import math
import threading
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from detectd.detection import Query
from detectd.media.frames import FRAME
from detectd.media.video.packets import FrameResult, Packet, StreamOptions
from detectd.runtime.interface import Backend, Lane, Outcome
from detectd.streams import queue
from detectd.streams.decoders import Decoders, Limits
from detectd.streams.session import VideoSession
from detectd.tracking import Tracker

_NO_STILLS = np.empty(0, FRAME)


class LocalStreams:
    """Runs streams on lanes that it borrows from `idle`, one batch at a time, as stills do."""

    def __init__(self, backend: Backend, device: int | None, idle: SimpleQueue[Lane]) -> None:
        """`device` is the GPU that the backend runs on, if any."""
        self._idle = idle
        self._batch = backend.max_batch if backend.batch_sizes else 1
        self.decoders = Decoders(device, Limits())
        self._woken = threading.Event()
        self._queue = queue.FrameQueue(backend, self._woken.set)
        self._turn = threading.Lock()  # The thread that forms the next batch holds it.
        self._threads = [
            threading.Thread(target=self._serve, name="detectd-video", daemon=True)
            for _ in backend.lanes
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self, packets: Iterable[Packet], query: Query, options: StreamOptions
    ) -> Generator[FrameResult, None, None]:
        tracker = Tracker(query, self._queue.info) if options.track else None
        asked = tracker.query if tracker else query
        session = VideoSession(self.decoders, lambda: self._queue, asked, options)
        with closing(session.run(packets)) as results:
            for result in results:
                if tracker and result.answer:
                    yield result._replace(answer=tracker.update(result.answer, result.time))
                else:
                    yield result

    def close(self) -> None:
        """Run the frames that are waiting. Streams that go on will raise Unavailable."""
        self._queue.close()
        self._woken.set()
        for thread in self._threads:
            thread.join()

    def run_with_video(self, lane: Lane, frames: NDArray[np.void]) -> Outcome:
        """Run still images on a lane, and fill the rest of their batch with waiting video."""
        jobs = self._queue.take(self._batch - len(frames))
        return self._run(lane, frames, jobs) if jobs else lane.run(frames)

    def _serve(self) -> None:
        while True:
            with self._turn:
                if not self._wait_for_frames():
                    return
                lane = self._idle.get()
                jobs = self._queue.take(self._batch)
            if jobs:
                with suppress(Exception):  # The streams that it concerns will raise it.
                    self._run(lane, _NO_STILLS, jobs)
            self._idle.put(lane)

    def _run(self, lane: Lane, stills: NDArray[np.void], jobs: list[queue.Job]) -> Outcome:
        """Run one batch, finish its jobs, and return the stills' part of the outcome."""
        try:
            outcome = lane.run(np.concatenate((stills, queue.frames_of(jobs))))
        except BaseException as error:
            queue.fail(jobs, error)
            raise
        count = len(stills)
        queue.finish(jobs, outcome.rows[count:], outcome.counts[count:])
        return Outcome(outcome.rows[:count], outcome.counts[:count], outcome.decoders[:count])

    def _wait_for_frames(self) -> bool:
        """Return True when a batch is due, or False once the queue is closed and empty."""
        while True:
            self._woken.clear()
            if self._queue.closed:
                return len(self._queue) > 0
            if not (delay := self._queue.delay()):
                return True
            self._woken.wait(None if delay == math.inf else delay)
