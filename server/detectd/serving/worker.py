"""The worker process. It runs every model on one GPU, or on the CPU, with a thread for each lane.

Its main thread loads models, one at a time, when the supervisor tells it to.
"""

import gc
import logging
import os
import socket
import sys
import threading
import time
from functools import partial
from typing import NamedTuple, NoReturn

from detectd.errors import BackendError, DetectdError, ModelError
from detectd.host import resources
from detectd.runtime import open_backend, restore_backend
from detectd.runtime.interface import Backend
from detectd.runtime.timing import mean_layer_times
from detectd.serving import control
from detectd.serving.arena import Arena
from detectd.serving.batch_metrics import BatchMetrics
from detectd.serving.batcher import Batcher
from detectd.serving.video_worker import VideoWorker
from detectd.telemetry.metrics import MetricTable

log = logging.getLogger("detectd.serving.worker")

# While a model loads, a lane waits this long for the GIL, in place of Python's usual 5 ms.
_LOADING_SWITCH_SECONDS = 0.0002


class _LoadedModel(NamedTuple):
    name: str
    backend: Backend
    batcher: Batcher
    queue: int
    table: MetricTable


class Worker:
    def __init__(self, channel: control.Channel, setup: control.WorkerSetup, fds: list[int]):
        table, arena, video_usage, stream_socket, *self._reply_pipes = fds
        self.table = MetricTable(table)
        self._stream_socket = socket.socket(fileno=stream_socket)
        self._newest: dict[str, Batcher] = {}  # By name, each model's version that loaded last.
        self._videos = VideoWorker(setup, self._newest, video_usage, channel.send)
        self._channel, self._options = channel, setup.settings.backend
        self._arena = Arena(setup.regions, arena)
        self._must_pin = setup.rank == 0  # The other workers get no images.
        self._models: dict[int, _LoadedModel] = {}  # By load id, also the versions being replaced.
        self._threads: list[threading.Thread] = []
        self._changing = threading.Lock()  # Backends are opened and closed one at a time.

    def run(self) -> None:
        self._channel.send(control.Started())
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()
        accept = partial(self._videos.accept, self._stream_socket)
        threading.Thread(target=accept, name="video streams", daemon=True).start()
        while True:
            message, fds = self._channel.receive()
            if not isinstance(message, control.Load):
                break
            self._channel.send(self._load(message, *fds))
        for thread in self._threads:
            thread.join()

    def _load(
        self, load: control.Load, queue: int, table_fd: int, snapshot: int
    ) -> control.Served | control.LoadFailed:
        table, usual = MetricTable(table_fd), sys.getswitchinterval()
        sys.setswitchinterval(_LOADING_SWITCH_SECONDS if self._models else usual)
        try:
            with self._changing:
                backend = self._open(load, snapshot)
        except Exception as error:
            os.close(queue)
            table.close()
            if not isinstance(error, DetectdError):
                log.exception("loading %s raised an unexpected error", load.path)
            # The error's own class could make the supervisor import a runtime.
            kind = ModelError if isinstance(error, ModelError) else DetectdError
            return control.LoadFailed(kind(str(error) or repr(error)))
        finally:
            os.close(snapshot)
            sys.setswitchinterval(usual)

        served = _describe(load, backend)
        name = served.info.name
        metrics = BatchMetrics(table, name, backend.profile_interval)
        batcher = Batcher(backend, self._arena, queue, self._reply_pipes, metrics)
        self._newest[name] = batcher
        self._models[load.id] = _LoadedModel(name, backend, batcher, queue, table)
        gc.freeze()  # Otherwise a full collection stops every lane while it walks the libraries.
        thread = threading.Thread(target=self._serve, args=(load.id,))
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        thread.start()
        return served

    def _open(self, load: control.Load, snapshot: int) -> Backend:
        with os.fdopen(snapshot, "r+b", closefd=False) as file:
            file.seek(0)
            if content := file.read():
                backend = restore_backend(content, self._options)
            else:
                backend = open_backend(load.path, self._options)
                file.write(backend.snapshot())
        if backend.profile_interval:  # The first sample is by far the slowest, so take it now.
            mean_layer_times(backend, 1, 0)
        if self._must_pin:
            self._must_pin = False
            try:
                for address, size in self._arena.pinned():
                    backend.pin(address, size)
            except BackendError as error:
                log.warning("images will reach the GPU more slowly: %s", error)
        return backend

    def _serve(self, load_id: int) -> None:
        """Run a model's lanes until its queue is closed and empty, and then free the model."""
        _run_lanes(self._models[load_id])
        with self._changing:
            self._close(self._models.pop(load_id))
            # The model was frozen with everything else, so its cycles would never be freed.
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            resources.return_freed_memory()
        self._channel.send(control.Unloaded(load_id))

    def _close(self, model: _LoadedModel) -> None:
        if self._newest.get(model.name) is model.batcher:
            del self._newest[model.name]
        model.backend.close()
        model.table.close()
        os.close(model.queue)

    def _send_heartbeats(self) -> NoReturn:
        while True:
            times = [model.batcher.finished_until() for model in list(self._models.values())]
            self._channel.send(control.Heartbeat(min(times, default=time.monotonic())))
            time.sleep(control.HEARTBEAT_SECONDS)


def _run_lanes(model: _LoadedModel) -> None:
    lanes = [
        threading.Thread(target=model.batcher.serve, args=(lane,), name=model.name)
        for lane in model.backend.lanes
    ]
    for lane in lanes:
        lane.start()
    for lane in lanes:
        lane.join()


def _describe(load: control.Load, backend: Backend) -> control.Served:
    return control.Served(
        load.id,
        backend.info.model_copy(update={"name": load.name or backend.info.name}),
        backend.name,
        backend.description,
        len(backend.lanes),
        backend.max_batch,
        backend.max_rows,
        backend.jpeg_pixels,
    )


def _die(failure: threading.ExceptHookArgs) -> NoReturn:
    """Exit when a thread fails, since only a new process can go on after a CUDA error."""
    log.error("the worker failed: %s", failure.exc_value, exc_info=failure.exc_value)
    os._exit(1)


def main() -> NoReturn:
    threading.excepthook = _die
    Worker(*control.join_supervisor()).run()
    os._exit(0)


if __name__ == "__main__":
    main()
