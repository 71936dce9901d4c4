"""The supervisor's handle on one of its processes."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import psutil

from detectd.errors import DetectdError
from detectd.serving import control
from detectd.serving.scrape import Registry

# A terminal or systemd signals all of our processes at once, but the supervisor has to stop them
# in order. So children start with these signals blocked.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core, in every process.
    "OPENCV_FOR_THREADS_NUM": "1",  # Images are already decoded side by side.
    # By default glibc keeps ever larger freed blocks for reuse. With fixed thresholds it keeps the
    # buffers of ordinary frames, and returns those of huge images to the system.
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}
_ids = itertools.count()


class Child:
    """Spawns `python -m module` and sends it `setup`. Raises OSError if the system refuses."""

    def __init__(
        self, name: str, module: str, registry: Registry, setup: object, fds: Sequence[int]
    ) -> None:
        self.id, self.name = next(_ids), name
        self.heartbeat: float | None = None  # It is None until the child has started.
        self.on_scrape: Callable[[], object] = lambda: None
        self.on_stream: Callable[[control.OpenStream, int], object] = lambda _, link: os.close(link)
        # `tick` counts these: seconds with no progress, and seconds with no message at all.
        self.stuck_seconds = self.silent_seconds = 0.0
        self._last_progress: object = None
        self._loop = asyncio.get_running_loop()
        self._registry = registry
        self._kill_reason = "by an operator, or for lack of memory"
        self._settled, self._exited = asyncio.Event(), asyncio.Event()

        ours, theirs = control.socket_pair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._table = registry.open()
            on_failure.callback(registry.close, self._table)
            self.process = _spawn(module, theirs.fileno())
            on_failure.pop_all()
        ours.setblocking(False)
        self._channel = control.Channel(ours)
        self.send(setup, [self._table.fd, *fds])
        self._loop.add_reader(ours, self._receive)

    @property
    def alive(self) -> bool:
        return not self._exited.is_set()

    @property
    def loading(self) -> bool:
        """Whether it is doing work that may take minutes, and that heartbeats say nothing about."""
        return self.heartbeat is None

    @property
    def exit_reason(self) -> str:
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return f"{self.name} was killed ({self._kill_reason})"
        ending = f"died of {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        return f"{self.name} {ending}"

    async def started(self) -> None:
        await self._settled.wait()
        if self.heartbeat is None:
            raise DetectdError(f"{self.exit_reason} while it was starting")

    async def exited(self) -> None:
        await self._exited.wait()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        try:
            self._channel.send(message, fds)
        except OSError as error:  # It is dead, or has left hundreds of messages unread.
            self.kill(f"a message could not be sent to it: {error.strerror}")

    def kill(self, reason: str) -> None:
        if self.process.poll() is None:
            self._kill_reason = reason
            self.process.kill()

    def tick(self, seconds: float) -> None:
        """Count time against the child. A clock would also count a suspend of the whole machine."""
        progress = self._activity() if self.loading else self.heartbeat
        self.stuck_seconds = self.stuck_seconds + seconds if progress == self._last_progress else 0
        self.silent_seconds += seconds
        self._last_progress = progress

    def _activity(self) -> object:
        """Return a value that changes while the process computes, downloads or polls for a lock.

        The context switches are those of its main thread. The CPU time is rounded so coarsely that
        a heartbeat thread alone hardly ever changes it.
        """
        with suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            return process.num_ctx_switches(), round(sum(process.cpu_times()[:2]), 1)
        return None

    def _receive(self) -> None:
        with suppress(BlockingIOError):
            message, fds = self._channel.receive()
            self.silent_seconds = 0
            if isinstance(message, control.OpenStream):
                for link in fds:  # There is none if we have too many files open.
                    self.on_stream(message, link)
            else:
                self._on_message(message)

    def _on_message(self, message: object) -> None:
        match message:
            case control.Heartbeat(finished_until):
                self.heartbeat = finished_until
            case control.Scrape():
                self.on_scrape()
            case control.Started():
                self.heartbeat = time.monotonic()
                self._settled.set()
            case None:
                self._loop.remove_reader(self._channel.socket)
                self._channel.socket.close()
                self._reap()

    def _reap(self) -> None:
        """Wait for the exit. It follows the channel's closing by as long as freeing a GPU takes."""
        if self.process.poll() is None:
            self._loop.call_later(0.01, self._reap)
        else:
            self._on_exit()

    def _on_exit(self) -> None:
        self._registry.close(self._table)
        self._settled.set()
        self._exited.set()


def _spawn(module: str, channel: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), str(channel)]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[channel], env=_ENVIRONMENT | os.environ
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
