"""The supervisor's handle on a worker, through which it loads and unloads models."""

import asyncio
import itertools
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from detectd.errors import DetectdError
from detectd.host import memfd
from detectd.serving import control
from detectd.serving.arena import open_pipe
from detectd.serving.child import Child
from detectd.serving.repository import ModelSource
from detectd.serving.scrape import Registry
from detectd.telemetry.metrics import MetricTable

# A worker is stalled when it has missed this many heartbeats, or when a batch has run for this
# share of --hang-timeout. It then counts as not ready, although it may still recover.
_MISSED_HEARTBEATS = 3
_STALLED_SHARE = 1 / 3
_STOP_SECONDS = 2

_load_ids = itertools.count()


class Snapshot:
    """A file in memory from which a worker can load a model, whatever has become of its files."""

    def __init__(self) -> None:
        self.fd = memfd.create("model")
        weakref.finalize(self, os.close, self.fd)


class Version(NamedTuple):
    """A model that has loaded successfully."""

    source: ModelSource
    snapshot: Snapshot
    served: control.Served


class WorkerHandle(Child):
    def __init__(
        self,
        name: str,
        registry: Registry,
        setup: control.WorkerSetup,
        arena: int,
        video_usage: int,
        reply_pipes: Sequence[int],
    ) -> None:
        self.queues: dict[int, int] = {}  # By load id, our end of each model's queue.
        self._tables: dict[int, MetricTable] = {}
        self._settings = setup.settings
        self._answer: asyncio.Future[control.Served | DetectdError] | None = None
        self._loading_seconds = 0.0
        self.video_load = 0  # Its video streams are as much work as this many cameras.
        self._stream_socket, theirs = control.socket_pair()
        self._stream_socket.setblocking(False)
        with theirs:
            fds = [arena, video_usage, theirs.fileno(), *reply_pipes]
            super().__init__(name, "detectd.serving.worker", registry, setup, fds)

    @property
    def loading(self) -> bool:
        return super().loading or self._answer is not None

    @property
    def stalled(self) -> bool:
        silent = self.silent_seconds > _MISSED_HEARTBEATS * control.HEARTBEAT_SECONDS
        return silent or self.stuck_seconds > _STALLED_SHARE * self._settings.hang_timeout

    async def load(self, source: ModelSource, snapshot: Snapshot | None = None) -> Version:
        """Load a model from its snapshot, or else from its files. Only one load may be pending."""
        await self.started()
        if not self.alive:
            raise DetectdError(self.exit_reason)
        snapshot, load_id = snapshot or Snapshot(), next(_load_ids)
        reader, writer = open_pipe()
        with ExitStack() as on_failure:
            self.queues[load_id] = writer
            on_failure.callback(self.unload, load_id)
            try:
                os.set_blocking(writer, False)
                table = self._tables[load_id] = self._registry.open()
                load = control.Load(load_id, source.path, source.name if source.in_folder else None)
                self.send(load, [reader, table.fd, snapshot.fd])
            finally:
                os.close(reader)
            on_failure.callback(self._close_table, load_id)
            self._answer, self._loading_seconds = self._loop.create_future(), 0
            if isinstance(answer := await self._answer, DetectdError):
                raise answer
            on_failure.pop_all()
        return Version(source, snapshot, answer)

    def unload(self, load_id: int) -> None:
        """Close our end of a model's queue. The worker frees it once the front ends have too."""
        if load_id in self.queues:
            os.close(self.queues.pop(load_id))

    def take_stream(self, link: socket.socket, load: int) -> bool:
        """Pass it a video stream's link. Return False if it is dead, or has stopped reading."""
        with suppress(OSError):
            socket.send_fds(self._stream_socket, [bytes([load])], [link.fileno()])
            self.video_load += load
            return True
        return False

    async def stop(self) -> None:
        """Let a worker with no images left remove its temporary files, and end it."""
        for load_id in list(self.queues):
            self.unload(load_id)
        self.send(control.Stop())
        with suppress(TimeoutError):
            await asyncio.wait_for(self.exited(), _STOP_SECONDS)
        self.kill("it was slow to stop")

    def tick(self, seconds: float) -> None:
        super().tick(seconds)
        self._loading_seconds += seconds
        if self._answer and self._loading_seconds > self._settings.load_timeout:
            self.kill(
                f"it took longer than the --load-timeout of {self._settings.load_timeout:g} s"
            )

    def _on_message(self, message: object) -> None:
        match message:
            case control.Served():
                self._end_load(message)
            case control.LoadFailed(error):
                self._end_load(error)
            case control.Unloaded(load_id):
                self._close_table(load_id)
            case control.StreamEnded(load):
                self.video_load -= load
            case _:
                super()._on_message(message)

    def _on_exit(self) -> None:
        super()._on_exit()
        self._stream_socket.close()
        for load_id in list(self._tables):
            self.unload(load_id)
            self._close_table(load_id)
        self._end_load(DetectdError(f"{self.exit_reason} while it loaded the model"))

    def _end_load(self, answer: control.Served | DetectdError) -> None:
        waiter, self._answer = self._answer, None
        if waiter and not waiter.cancelled():
            waiter.set_result(answer)

    def _close_table(self, load_id: int) -> None:
        if load_id in self._tables:
            self._registry.close(self._tables.pop(load_id))
