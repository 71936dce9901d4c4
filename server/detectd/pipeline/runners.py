"""Runs images and videos on a model in this process or on a server, through the same methods."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from detectd.client import Client, Result
from detectd.detection import Answer, Query
from detectd.errors import DetectdError
from detectd.host import resources
from detectd.media.source import ImageLike
from detectd.media.video.packets import StreamOptions
from detectd.media.video.source import Video
from detectd.models.names import served_name

# Video files that are read at the same time. This many keep all of a GPU's decoders busy, and more
# would only take memory. A CPU needs one for each core.
_MOST_FILES = 16
_FEWEST_FILES = 4
_ENGINES_PER_PROCESS = 2  # One process's GIL can feed about this many of NVDEC's engines.
_CORES_PER_PROCESS = 2


class InProcess:
    """Runs the model here. Helper processes may each load it again, to share the video files."""

    def __init__(
        self,
        model: str,
        query: Query,
        options: StreamOptions,
        processes: int | None = None,
        **backend: Any,
    ) -> None:
        from detectd.detector import Detector

        self.arguments = (model, query, options), backend  # a helper makes its own from these
        self._query, self._options, self._processes = query, options, processes
        self._detector = detector = Detector(model, **backend)
        try:
            query.class_ids(detector.info)
        except DetectdError:
            detector.close()
            raise
        self.model = detector.info.name
        self.files_at_once = _MOST_FILES
        # Child processes for demuxing pay only where Python, and not the model, is the limit.
        self.demuxes_apart = detector.backend.name != "cpu"
        if detector.backend.name == "cpu":
            self.files_at_once = min(max(_FEWEST_FILES, resources.cores()), _MOST_FILES)

    def processes(self, files: int) -> int:
        """Return how many processes, this one included, should share so many open files."""
        if files <= 1:  # With no video, FFmpeg need not be loaded.
            return 1
        if self._processes:
            return min(files, self._processes)
        return processes_for(files, self._detector.video_engines(), resources.cores())

    def images(self, images: Iterable[ImageLike]) -> Iterator[Result]:
        for index, answer in enumerate(self._detector.answers(images, self._query)):
            if isinstance(answer, DetectdError):
                yield Result(index, error=answer)
            else:
                yield _answered(index, answer)

    def video(self, video: Video) -> Generator[Result, None, None]:
        options = replace(self._options, live=video.live)
        # The video is closed first, since the stream stops only when its packets do.
        frames = self._detector.video(video.packets(), self._query, options)
        with closing(frames), closing(video):
            for frame in frames:
                when = frame.time, video.wall_time(frame.id), frame.id
                if frame.answer:
                    yield _answered(frame.number, frame.answer, *when)
                else:
                    yield Result(frame.number, 0, 0, [], frame.error, not frame.error, *when)

    def close(self) -> None:
        self._detector.close()


class OnServer:
    files_at_once = _MOST_FILES
    demuxes_apart = False

    def __init__(
        self, model: str, query: Query, options: StreamOptions, address: str, **connection: Any
    ) -> None:
        self.model = served_name(model)
        self._query, self._options = asdict(replace(query, model=self.model)), asdict(options)
        self._address, self._connection = address, connection
        # A wrong key, model, label or port is one error now, and not one for each file.
        with self._connect() as client:
            client.detect(np.zeros((1, 1, 3), np.uint8), **self._query)
            if options.track:
                list(client.stream([], track=True))

    def images(self, images: Iterable[ImageLike]) -> Iterator[Result]:
        with self._connect() as client:
            yield from client.stream(images, **self._query)

    def video(self, video: Video) -> Generator[Result, None, None]:
        with self._connect() as client:
            yield from client.stream(video, **self._query, **self._options)

    def close(self) -> None:
        pass

    def _connect(self) -> Client:
        """Open a connection for one stream, so that streams spread over the server's front ends."""
        return Client(self._address, **self._connection)


Runner = InProcess | OnServer


def processes_for(files: int, engines: int, cores: int) -> int:
    """Return how many processes keep a GPU's decoding engines busy. A file uses one at a time."""
    wanted = math.ceil(min(files, engines) / _ENGINES_PER_PROCESS)
    return max(1, min(wanted, cores // _CORES_PER_PROCESS))


def _answered(index: int, answer: Answer, *when: Any) -> Result:
    return Result(index, answer.width, answer.height, answer.detections(), None, False, *when)
