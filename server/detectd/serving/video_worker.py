"""Runs video streams in a worker, with a session for each socket that the supervisor passes it."""

import logging
import select
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from detectd.errors import DetectdError, Unavailable
from detectd.host import resources
from detectd.runtime import gpu_count
from detectd.serving import control, video_link
from detectd.serving.batcher import Batcher
from detectd.serving.settings import MB
from detectd.streams import usage
from detectd.streams.queue import FrameQueue

if TYPE_CHECKING:
    from detectd.streams.decoders import Decoders

log = logging.getLogger(__name__)

_HOST_SHARE = 1 / 4  # Streams that are decoded on the CPU may take this much of the memory.


class VideoWorker:
    """Serves streams. `batchers` has each model's newest version, and may change at any time."""

    def __init__(
        self,
        setup: control.WorkerSetup,
        batchers: Mapping[str, Batcher],
        usage_table: int,
        tell_supervisor: Callable[[object], None],
    ) -> None:
        self._settings, self._rank = setup.settings, setup.rank
        self._batchers, self._tell_supervisor = batchers, tell_supervisor
        self._usage = usage.table(usage_table)[self._settings.backend.device]
        self._decoders: Decoders | None = None
        self._starting = threading.Lock()

    def accept(self, listener: socket.socket) -> None:
        """Serve the streams whose sockets come over this one, until it closes."""
        while True:
            message, fds, _, _ = socket.recv_fds(listener, 1, 1)
            if not message:
                return
            (load,) = message
            threading.Thread(target=self._serve_counted, args=(fds, load), daemon=True).start()

    def _serve_counted(self, fds: list[int], load: int) -> None:
        for fd in fds:  # There is none if this process has too many files open.
            self._serve(socket.socket(fileno=fd))
        self._tell_supervisor(control.StreamEnded(load))
        if self._decoders and self._decoders.idle:  # Each thread's heap keeps what it last freed.
            resources.return_freed_memory()

    def _serve(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as incoming, suppress(ConnectionError):
            end = video_link.End()
            try:
                self._run(link, incoming)
            except DetectdError as error:
                end = video_link.End(type(error)(str(error)))
            except ConnectionError:
                return
            except Exception:
                log.exception("a video stream failed")
                end = video_link.End(DetectdError("the stream failed; the server's log says why"))
            link.sendall(video_link.pack(end))
            # Closing first would break the front end's writing before it has read the ending.
            hangup = select.poll()
            hangup.register(link, select.POLLHUP)
            hangup.poll()

    def _run(self, link: socket.socket, incoming: BinaryIO) -> None:
        from detectd.streams.session import VideoSession

        messages, results = video_link.read_all(incoming), video_link.Results()
        if (opening := next(messages, None)) is None:
            return
        queue = partial(self._queue, opening.query.model)
        session = VideoSession(self._open_decoders(), queue, *opening)
        with closing(session.run(messages)) as frames:
            for frame in frames:
                link.sendall(video_link.pack(results.flatten(frame)))

    def _queue(self, model: str) -> FrameQueue:
        if (batcher := self._batchers.get(model)) is None:
            raise Unavailable(f"the model {model!r} is no longer served; use another")
        return batcher.videos

    def _open_decoders(self) -> "Decoders":
        """Load FFmpeg and NVDEC on first use, since many workers are never sent a video."""
        from detectd.streams.decoders import Decoders, Limits

        with self._starting:
            if self._decoders is None:
                settings, memory = self._settings, self._settings.video_memory_mb
                device = settings.backend.device if gpu_count(settings.backend) else None
                limits = Limits(
                    settings.max_video_streams,
                    int(settings.max_video_megapixels * 1e6),
                    None if memory is None else memory * MB,
                    resources.memory() * _HOST_SHARE,
                )
                self._decoders = Decoders(device, limits, self._usage, self._rank)
            return self._decoders
