"""Takes videos through a runner in this process, each on the thread that asks for it."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from detectd.errors import BadRequest, DetectdError, TooLarge, Unavailable
from detectd.media.video.demux_process import DemuxProcess
from detectd.media.video.source import Video
from detectd.pipeline.playback import Playback
from detectd.pipeline.report import Format, VideoReport
from detectd.pipeline.runners import Runner
from detectd.pipeline.sources import Source

STOP_SECONDS = 10  # the longest wait for drawings to be finished, in case a pipe has stalled
_OF_ONE_SOURCE = (BadRequest, TooLarge, Unavailable)  # any other exception ends the command


class Refused(Unavailable):
    """The decoders had no room for a stream, or the server was away, before its first frame."""


class Task(NamedTuple):
    """A task is one video or camera to be read to its end."""

    number: int  # its place among the command's videos
    source: Source
    drawing: Path | None


class Player:
    def __init__(self, runner: Runner, format: type[Format], fps: float | None) -> None:
        self._runner, self._format, self._fps = runner, format, fps
        self._changed = threading.Condition()  # guards the two below
        self._playing: set[Video] = set()
        self._closed = False

    def play(
        self, task: Task, report: VideoReport, demuxer: DemuxProcess | None = None
    ) -> DetectdError | None:
        """Read a source to its end, and return the error that cut it short."""
        source = task.source
        if not (demuxer and Path(source.location).is_file()):
            demuxer = None  # a pipe's packets must not wait for a chunk to fill
        with closing(Video(source.location)) as video:
            playback = Playback(source, video, self._format(self._runner.model, [source]), report)
            try:
                with self._registered(video.open(demuxer)):
                    if task.drawing:
                        playback.draw_to(task.drawing, self._fps)
                    with closing(self._runner.video(video)) as results:
                        playback.run(results)
            except _OF_ONE_SOURCE as error:
                refused = isinstance(error, Unavailable) and not playback.frames
                return Refused(str(error)) if refused else error
        return None

    def close(self) -> None:
        """Stop every video, and wait until its drawing is finished."""
        with self._changed:
            self._closed = True
            for video in self._playing:
                video.close()
            self._changed.wait_for(lambda: not self._playing, STOP_SECONDS)

    @contextmanager
    def _registered(self, video: Video) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise Unavailable("the command is ending")
            self._playing.add(video)
        try:
            yield
        finally:
            with self._changed:
                self._playing.remove(video)
                self._changed.notify_all()
