"""Runs one video stream. It takes packets, and gives each frame's result in display order.

Three kinds of thread touch a session. Its own thread reads the packets, decodes them and queues the
frames. A model's lanes run those frames in batches, with the frames of other streams. The caller's
thread takes the results. So a slow or broken stream holds up nobody else.
"""

import itertools
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass

from detectd.detection import Answer, Query
from detectd.errors import DetectdError, Unavailable
from detectd.media.decode import Pixels, fitted_size
from detectd.media.frames import fitted_frame
from detectd.media.video.decoder import Lost, VideoDecoder
from detectd.media.video.packets import FrameResult, Packet, StreamOptions
from detectd.media.video.picture import Picture
from detectd.models.info import ModelInfo
from detectd.streams.clock import Clock, Thinner
from detectd.streams.decoders import Decoders
from detectd.streams.queue import FrameQueue, Job
from detectd.tiling import Crop, crops_for, merge

LATE_SECONDS = 0.1  # A live frame that has waited this long gives its place to a newer one.
# A live stream whose packets wait this long for the decoder detects only once in that time, which
# leaves the cores and the GIL to decoding.
_BACKLOG_SECONDS = 0.25
_STOP_SECONDS = 1.0  # A stopped stream is awaited only so long, as its camera may be silent.
_MOST_UNREAD = 256  # Decoding pauses while this many results wait for the caller.
_MOST_TILES = 64  # All of a frame's tiles are in memory at once.


@dataclass(slots=True)
class _Frame:
    """This is a frame that has been decoded, and whose result the caller has not taken yet."""

    result: FrameResult
    jobs: Sequence[Job] = ()  # It has one, or one for each crop, or none if it is not detected in.
    crops: Sequence[Crop] = ()
    model: ModelInfo | None = None
    size: tuple[int, int] = (0, 0)


class VideoSession:
    """Runs one stream. It calls `find_queue` for each frame, as a server may replace the model."""

    def __init__(
        self,
        decoders: Decoders,
        find_queue: Callable[[], FrameQueue],
        query: Query,
        options: StreamOptions,
    ) -> None:
        self._decoders, self._find_queue = decoders, find_queue
        self._query, self._live = query, options.live
        self._clock, self._thinner = Clock(), Thinner(options.fps)
        self._numbers = itertools.count()
        self._arrived = math.inf  # when the latest packet did
        self._detected = -math.inf  # when a frame last went to the model
        lock = threading.Lock()  # It guards all that follows.
        self._has_results, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self._frames: deque[_Frame] = deque()
        # The jobs that are queued or running, oldest first, each with its pixels or its surface.
        self._jobs: dict[Job, Pixels | int] = {}
        self._ended = self._stopped = False
        self._failure: BaseException | None = None

    def run(self, packets: Iterable[Packet]) -> Generator[FrameResult, None, None]:
        """Yield the results. What ends the stream early is raised after those that precede it.

        Closing the generator stops the stream, as soon as `packets` gives another packet or ends.
        """
        feeder = threading.Thread(target=self._feed, args=(packets,), name="video", daemon=True)
        feeder.start()
        try:
            while frames := self._next_frames():
                yield from map(self._result, frames)
            if self._failure:
                raise self._failure
        finally:
            with self._has_room:
                self._stopped = True
                self._has_room.notify()
            feeder.join(_STOP_SECONDS)

    def finished(self, jobs: list[Job]) -> None:
        with self._has_results:
            for job in jobs:
                if isinstance(memory := self._jobs.pop(job), int):
                    self._lease.surfaces.give_back(memory)
            self._has_results.notify()
            self._has_room.notify()

    # On the caller's thread

    def _next_frames(self) -> list[_Frame]:
        """Wait for the frames that are next in order and finished. None are left at the end."""
        frames: list[_Frame] = []
        with self._has_results:
            while True:
                while self._frames and self._is_done(self._frames[0]):
                    frames.append(self._frames.popleft())
                if frames or self._ended:
                    if len(frames) + len(self._frames) >= _MOST_UNREAD:
                        self._has_room.notify()
                    return frames
                self._has_results.wait()

    def _result(self, frame: _Frame) -> FrameResult:
        if not frame.jobs:
            return frame.result
        for job in frame.jobs:
            if job.failure:
                raise job.failure
        found = [job.rows for job in frame.jobs if job.rows is not None]
        if len(found) < len(frame.jobs):
            return frame.result._replace(skipped=True)
        assert frame.model
        rows = merge(frame.crops, found) if frame.crops else found[0]
        answer = Answer.select(frame.model, self._query, *frame.size, rows)
        number, id, shown, *_, decoder = frame.result  # `_replace` would take longer.
        return FrameResult(number, id, shown, answer, decoder=decoder)

    # On the session's own thread

    def _feed(self, packets: Iterable[Packet]) -> None:
        try:
            with self._decoders.lease(self._live) as self._lease:
                decoder = VideoDecoder(self._lease)
                try:
                    self._decode(decoder, packets)
                finally:
                    decoder.close()
                    with self._has_room:  # The lanes may still be reading the lease's surfaces.
                        self._has_room.wait_for(lambda: not self._jobs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Their pictures would hold GPU memory.
            self._failure = error
        with self._has_results:
            self._ended = True
            self._has_results.notify()

    def _decode(self, decoder: VideoDecoder, packets: Iterable[Packet]) -> None:
        try:
            for packet in packets:
                if self._stopped:
                    return
                self._arrived = packet.arrived
                if packet.format:
                    self._admit(decoder.flush())
                    self._clock.set_rate(packet.format)
                self._admit(decoder.decode(packet))
        except DetectdError:  # The frames before the failure are sound.
            self._admit(decoder.flush())
            raise
        self._admit(decoder.flush())

    def _admit(self, decoded: list[Picture | Lost]) -> None:
        for item in decoded:
            place = next(self._numbers), item.packet.id, self._clock.tick(item.packet.time)
            if isinstance(item, Lost):
                frame = _Frame(FrameResult(*place, error=item.error))
            else:
                frame = _Frame(FrameResult(*place, decoder="nvdec" if item.on_gpu else "cpu"))
                if self._thinner.keeps(frame.result.time):
                    self._detect(item, frame)
            with self._has_room:
                self._frames.append(frame)
                if self._is_done(frame):
                    self._has_results.notify()
                while len(self._frames) >= _MOST_UNREAD and not self._stopped:
                    self._has_room.wait()

    def _detect(self, picture: Picture, frame: _Frame) -> None:
        """Queue the picture. A file waits for room; a live stream skips a frame instead."""
        now = time.monotonic()
        if self._live and self._arrived < now - _BACKLOG_SECONDS < self._detected:
            frame.result = frame.result._replace(skipped=True)
            return
        queue = self._find_queue()
        frame.model, frame.size = queue.info, picture.size
        frame.crops = crops_for(*frame.size, self._query.tile, _MOST_TILES)
        with self._has_room:
            while len(self._jobs) >= queue.window and not self._live:
                self._has_room.wait()
            # Displacing a frame's tiles could leave no frame ever finished, so they are let run.
            behind = self._live and not frame.crops and self._is_behind()
            window = 1 if self._live and frame.crops else queue.window
            if self._stopped or (len(self._jobs) >= window and not behind):
                frame.result = frame.result._replace(skipped=True)
                return

        frame.jobs = jobs = self._make_jobs(picture, frame.crops, queue.info)
        if behind and (displaced := queue.withdraw(self, successor=jobs[0])):
            self.finished(displaced)
        elif refused := [job for job in jobs if not queue.put(job)]:  # the model was just replaced
            self.finished(refused)
            if self._find_queue() is queue:
                raise Unavailable("the model has been closed")
            self._detect(picture, frame)
        self._detected = now

    def _make_jobs(self, picture: Picture, crops: Sequence[Crop], model: ModelInfo) -> list[Job]:
        """Fit the picture, or each of its crops, to the model's input."""
        limits = self._query.threshold_for(model), self._query.iou_for(model)
        if crops:
            sizes = [fitted_size(model.input, crop[2:]) for crop in crops]
            fitted = self._lease.fit_crops(picture, crops, sizes)
        else:
            sizes = [fitted_size(model.input, picture.size)]
            fitted = [self._lease.fit(picture, *sizes[0])]
        jobs = []
        with self._has_room:
            for (kind, address, pixels), size in zip(fitted, sizes, strict=True):
                jobs.append(Job(self, fitted_frame(kind, address, *size, *limits)))
                self._jobs[jobs[-1]] = address if pixels is None else pixels
        return jobs

    def _is_done(self, frame: _Frame) -> bool:
        return self._jobs.keys().isdisjoint(frame.jobs)

    def _is_behind(self) -> bool:
        oldest = next((job for job in self._jobs if job.waiting), None)
        return oldest is not None and time.monotonic() - oldest.queued > LATE_SECONDS
