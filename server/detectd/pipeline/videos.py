"""Runs a command's videos and cameras side by side, on a thread each."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from detectd.errors import DetectdError
from detectd.media.video.backoff import Backoff
from detectd.media.video.demux_process import DemuxProcess
from detectd.media.video.locations import Unreachable
from detectd.pipeline.drawing import DrawFolder
from detectd.pipeline.helpers import Helper, HelperGone, Slot
from detectd.pipeline.player import Player, Refused, Task
from detectd.pipeline.report import Report, VideoReport
from detectd.pipeline.runners import InProcess, Runner
from detectd.pipeline.sources import Source

_HELPER_DELAY_SECONDS = 0.5  # Short files end sooner than this, and a helper takes seconds to load.


class Videos:
    """Reads every camera at once, and up to the runner's `files_at_once` files beside them."""

    def __init__(
        self, runner: Runner, report: Report, folder: DrawFolder | None, fps: float | None
    ) -> None:
        self._runner, self._report, self._folder, self._fps = runner, report, folder, fps
        self._player = Player(runner, type(report.format), fps)
        self._helpers: list[Helper] = []
        self._stop = threading.Event()
        self._changed = threading.Condition()  # guards all that follows
        self._files: deque[Task] = deque()  # those that have not started
        self._outcomes: dict[int, DetectdError | None] = {}  # of the files that have ended
        self._unreported: deque[int] = deque()  # the files' numbers, in order
        self._file_threads = 0
        self._cameras = 0  # counts first attempts that have not ended, and running streams
        self._failure: BaseException | None = None

    def start(self, sources: Sequence[Source]) -> None:
        tasks = [
            Task(number, source, self._folder.path_for(source) if self._folder else None)
            for number, source in enumerate(sources)
        ]
        cameras = [task for task in tasks if task.source.may_be_camera]
        self._files.extend(task for task in tasks if not task.source.may_be_camera)
        self._unreported.extend(task.number for task in self._files)
        self._cameras = len(cameras)
        self._start_files(min(len(self._files), self._runner.files_at_once))
        for task in cameras:
            self._spawn(self._run_camera, task)

    def wait_for_next_file(self) -> DetectdError | None:
        """Wait until the next file in the order given has ended, and return its error if any."""
        number = self._unreported.popleft()
        self._wait(lambda: number in self._outcomes)
        return self._outcomes.pop(number)

    def wait_for_cameras(self) -> None:
        self._wait(lambda: not self._cameras)

    def close(self) -> None:
        with self._changed:  # No helper starts after this.
            self._stop.set()
        for helper in self._helpers:
            helper.stop()
        self._player.close()
        for helper in self._helpers:
            helper.close()

    def _start_files(self, threads: int) -> None:
        """Share the threads among this process and its helpers, which join when they are ready."""
        runner = self._runner
        processes = runner.processes(threads) if isinstance(runner, InProcess) else 1
        own, *shares = (len(range(index, threads, processes)) for index in range(processes))
        self._file_threads = own
        for _ in range(own):
            self._spawn(self._run_files_here, runner.demuxes_apart and threads > 1)
        for slots in shares:
            self._spawn(self._start_helper, runner, slots)

    def _start_helper(self, runner: InProcess, slots: int) -> None:
        self._stop.wait(_HELPER_DELAY_SECONDS)
        with self._changed:
            if self._stop.is_set() or not self._files:
                return
            self._helpers.append(Helper(runner, type(self._report.format), self._fps, slots))
            for slot in self._helpers[-1].slots:
                self._spawn(self._run_files_in, slot)

    def _wait(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def _spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                with self._changed:
                    self._failure = self._failure or error
                    self._changed.notify_all()

        # It is a daemon because nothing can interrupt FFmpeg while it connects.
        threading.Thread(target=run, name="detectd-source", daemon=True).start()

    def _run_files_here(self, demux_apart: bool) -> None:
        with closing(DemuxProcess()) as demuxer:
            self._run_files(partial(self._player.play, demuxer=demuxer if demux_apart else None))

    def _run_files_in(self, slot: Slot) -> None:
        if slot.wait_until_ready():
            with self._changed:
                self._file_threads += 1
            self._run_files(slot.play)

    def _run_files(self, play: Callable[[Task, VideoReport], DetectdError | None]) -> None:
        """Take files until none is left. If there is no room for one, leave it to the others."""
        while True:
            with self._changed:
                if self._stop.is_set() or not self._files:
                    self._file_threads -= 1
                    return
                task = self._files.popleft()
                alone = self._file_threads == 1
            error = play(task, VideoReport(self._report, task.source))
            with self._changed:
                if isinstance(error, Refused) and not alone:
                    self._files.appendleft(task)
                    if self._file_threads > 1:  # the last thread tries once more, now alone
                        self._file_threads -= 1
                        return
                else:
                    self._outcomes[task.number] = error
                    self._report.count_input()
                    self._changed.notify_all()
                    if isinstance(error, HelperGone) and self._file_threads > 1:
                        self._file_threads -= 1
                        return

    def _run_camera(self, task: Task) -> None:
        """Read a camera until the command ends.

        One that is down from the start is an error, and does not keep the command going. It is
        tried again for as long as other inputs are being read, and joins them when it comes up.
        """
        source = task.source
        if error := self._play_camera(task):
            self._report.error(source, error)
        self._report.count_input()
        self._count_cameras(-1)
        backoff = Backoff(self._stop)
        while isinstance(error, Unreachable | Refused) and backoff.wait(source.name, error):
            error = self._play_camera(task)
            if error and not isinstance(error, Unreachable | Refused):
                self._report.error(source, error)

    def _play_camera(self, task: Task) -> DetectdError | None:
        report = _CameraReport(self._report, task.source, self._count_cameras)
        return self._player.play(task, report)

    def _count_cameras(self, change: int) -> None:
        with self._changed:
            self._cameras += change
            self._changed.notify_all()


class _CameraReport(VideoReport):
    """Counts its camera among those that keep the command going, while its stream runs."""

    def __init__(self, report: Report, source: Source, count: Callable[[int], None]) -> None:
        super().__init__(report, source)
        self._count = count

    def begin(self, frames: int | None) -> None:
        super().begin(frames)
        self._count(+1)

    def end(self) -> None:
        super().end()
        self._count(-1)
