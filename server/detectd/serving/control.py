"""The messages between the supervisor and its children. Images never travel this way."""

import ctypes
import os
import pickle
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from detectd.errors import DetectdError
from detectd.host import memfd
from detectd.models.info import ModelInfo
from detectd.serving.settings import Settings
from detectd.telemetry import logs

HEARTBEAT_SECONDS = 1.0

_INLINE_BYTES = 16 << 10
_MAX_FDS = 250  # Linux passes at most 253 descriptors in one packet.
_IN_FILE, _MORE_FDS = b"@", b"+"  # No pickle is one byte long.
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class WorkerSetup:
    """A worker's first message.

    Its descriptors are a metric table, the arena, the table of video usage, the socket that brings
    video streams, and the reply pipe of each front end.
    """

    settings: Settings
    regions: int
    rank: int  # This is its place among its device's workers. All but the first run only video.


@dataclass(frozen=True)
class FrontEndSetup:
    """A front end's first message.

    Its descriptors are a metric table, the arena, its reply pipe, and the socket that brings its
    connections.
    """

    settings: Settings
    regions: int
    region: int
    cores: float
    memory_budget: int


class Started:
    """The child is ready for other messages."""


@dataclass(frozen=True)
class Heartbeat:
    """The child has finished all the work that it began before this time."""

    time: float


@dataclass(frozen=True)
class Load:
    """Tells a worker to run a model until all writers of the model's queue have closed it.

    Its descriptors are that queue, a metric table, and a snapshot. If the snapshot is empty, the
    worker reads the model from `path` and fills the snapshot. Otherwise it reads only the snapshot.
    """

    id: int
    path: str
    name: str | None  # If given, it replaces the model's own name.


@dataclass(frozen=True)
class Served:
    """A model as a worker runs it. This is also the worker's answer to `Load`."""

    id: int  # Each `Load` has its own, so two versions of a model can be told apart.
    info: ModelInfo
    backend: str
    runtime: str
    lanes: int
    max_batch: int
    max_rows: int
    jpeg_pixels: int


@dataclass(frozen=True)
class LoadFailed:
    error: DetectdError


@dataclass(frozen=True)
class Unloaded:
    """The worker has answered the last image in this model's queue, and has freed the model."""

    id: int


@dataclass(frozen=True)
class Routes:
    """Tells a front end which worker runs which model.

    Its descriptors are the queue of each model of each worker.
    """

    workers: dict[int, tuple[Served, ...]]  # By id, the workers that have not exited.
    stalled: frozenset[int] = frozenset()  # These have made no progress for a while.
    models: tuple[Served, ...] = ()  # All models, the default first, even while no worker runs.
    failures: dict[str, str] = field(default_factory=dict)  # By name, why a load failed.


@dataclass(frozen=True)
class OpenStream:
    """A front end's request to pass a video stream's link, which is its descriptor, to a worker."""

    model: str
    load: int  # It is as much work for a worker as this many cameras.


@dataclass(frozen=True)
class StreamEnded:
    """A worker is rid of a video stream, and of its load."""

    load: int


@dataclass(frozen=True)
class Scrape:
    """A front end's request for the metrics. The answer has `page` set."""

    page: bytes = b""


class Drain:
    """The server is about to stop: fail the readiness check and keep no connection alive."""


class Stop:
    """Finish the accepted requests, and exit."""


class Channel:
    """One end of a socket pair, which carries pickled messages and file descriptors."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._fds: list[int] = []  # These have arrived ahead of their message.

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Send a message. A long one goes in a file, so that no sender waits for a slow reader."""
        while len(fds) > _MAX_FDS:
            socket.send_fds(self.socket, [_MORE_FDS], fds[:_MAX_FDS])
            fds = fds[_MAX_FDS:]
        data = pickle.dumps(message)
        if len(data) <= _INLINE_BYTES:
            socket.send_fds(self.socket, [data], fds)
            return
        with os.fdopen(memfd.create("message"), "wb", buffering=0) as file:
            file.write(data)
            socket.send_fds(self.socket, [_IN_FILE], [*fds, file.fileno()])

    def receive(self) -> tuple[Any, list[int]]:
        """Return the next message and its descriptors. It is None if the other end has closed."""
        data = _MORE_FDS
        while data == _MORE_FDS:
            try:
                data, fds, _, _ = socket.recv_fds(self.socket, _INLINE_BYTES, _MAX_FDS + 1)
            except ConnectionResetError:  # The other process died with our messages unread.
                return None, []
            self._fds += fds
        fds, self._fds = self._fds, []
        if data == _IN_FILE:
            with os.fdopen(fds.pop(), "rb") as file:
                file.seek(0)
                data = file.read()
        return pickle.loads(data) if data else None, fds


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def join_supervisor() -> tuple[Channel, Any, list[int]]:
    """Connect a new child to its supervisor. Return the channel, the setup and its descriptors."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, fd = map(int, sys.argv[1:])
    if os.getppid() != parent:  # The supervisor died before we asked to die with it.
        sys.exit(1)
    channel = Channel(socket.socket(fileno=fd))
    setup, fds = channel.receive()
    logs.configure(setup.settings.log_format, setup.settings.log_level)
    return channel, setup, fds
