"""Helper processes that each load the model again, and take a share of the video files.

One process's GIL limits it to about 2,000 frames a second, and a large GPU decodes several times
that. A helper has a few slots. Each is a thread there that plays one file at a time, and a
connection to a thread here, which gives it files and prints what it reports.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from detectd.errors import BadImage, DetectdError
from detectd.media.video.demux_process import DemuxProcess
from detectd.pipeline.player import STOP_SECONDS, Player, Task
from detectd.pipeline.report import Format, VideoReport
from detectd.pipeline.runners import InProcess
from detectd.telemetry import logs

log = logging.getLogger("detectd.pipeline.helpers")


class HelperGone(BadImage):
    """The helper process ended, and the file that it was reading is not whole."""


class Slot:
    """The parent's end of one of a helper's threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.idle = threading.Event()
        self.idle.set()

    def wait_until_ready(self) -> bool:
        """Return False if the helper could not load the model, or was stopped first."""
        with suppress(EOFError, OSError):
            return self._connection.recv()
        return False

    def play(self, task: Task, report: VideoReport) -> DetectdError | None:
        """Do what `Player.play` does, in the helper."""
        self.idle.clear()
        try:
            method, arguments = self._exchange(task)
            while method:
                getattr(report, method)(*arguments)
                method, arguments = self._exchange()
        except HelperGone as gone:
            report.end()
            return gone
        finally:
            self.idle.set()
        error, fatal = arguments
        if fatal:
            raise error
        return error

    def _exchange(self, task: Task | None = None) -> Any:
        try:
            if task:
                self._connection.send(task)
            return self._connection.recv()
        except (EOFError, OSError):
            raise HelperGone("the process that was reading it has died; run it again") from None


class Helper:
    def __init__(
        self, runner: InProcess, format: type[Format], fps: float | None, slots: int
    ) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(slots)), strict=True)
        self.slots = [Slot(connection) for connection in ours]
        self._process = _spawn([connection.fileno() for connection in theirs])
        for connection in theirs:
            connection.close()
        assert self._process.stdin
        self._orders = self._process.stdin  # closing it, or dying, tells the helper to stop
        pickle.dump((runner.arguments, format, fps), self._orders)
        self._orders.flush()

    def stop(self) -> None:
        with suppress(BrokenPipeError):
            self._orders.close()

    def close(self) -> None:
        """Wait until the files that were stopped have been reported, and end the process."""
        self.stop()
        for slot in self.slots:
            slot.idle.wait(STOP_SECONDS)
        self._process.kill()
        self._process.wait()


def _spawn(descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Start a helper that ignores Ctrl-C and SIGTERM, since the parent stops it in good order."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


# The rest runs in the helper.


class _RemoteReport:
    """Stands in for a VideoReport, and sends each call to the parent's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._connection.send((method, arguments))


def _serve_slot(player: Player, connection: Connection) -> None:
    report: Any = _RemoteReport(connection)
    with suppress(EOFError, OSError), connection, closing(DemuxProcess()) as demuxer:
        connection.send(True)
        while task := connection.recv():
            outcome: tuple[Exception | None, bool]
            try:
                outcome = player.play(task, report, demuxer), False
            except Exception as error:
                outcome = error, True
            connection.send((None, outcome))


def _main() -> None:
    logs.configure(level="error")  # the parent has already logged what loading the model says
    (arguments, backend), format, fps = pickle.load(sys.stdin.buffer)
    try:
        runner = InProcess(*arguments, **backend)
    except DetectdError as error:
        log.error("a helper process cannot load the model, so video may be slower: %s", error)
        return
    with closing(runner), closing(Player(runner, format, fps)) as player:
        for descriptor in sys.argv[1:]:
            slot = player, Connection(int(descriptor))
            threading.Thread(target=_serve_slot, args=slot, daemon=True).start()
        sys.stdin.buffer.read()


if __name__ == "__main__":
    _main()
