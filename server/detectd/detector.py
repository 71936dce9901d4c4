"""A model in this process, with no server."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detectd import resources
from detectd.backends import open_backend
from detectd.backends.base import JOB, UNDECODED, BackendOptions, Lane
from detectd.backends.jobs import Payload, as_jpeg, as_pixels, from_array
from detectd.detection import Answer, Detection, Query
from detectd.errors import BadImage, BadRequest, DetectdError, TooLarge, Unavailable
from detectd.images.decode import from_pillow
from detectd.images.header import read_header
from detectd.models.names import DEFAULT_MODEL

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Image.Image
Result = Answer | DetectdError


class Detector:
    """Loads MODEL once, and may then be shared by threads. Options are those of `BackendOptions`.

    >>> with Detector() as detector:
    ...     detector.detect("cat.jpg", labels=["cat"])
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self.backend = open_backend(os.fspath(model), BackendOptions(**options))
        self.info = self.backend.info
        self._idle: SimpleQueue[Lane] = SimpleQueue()
        for lane in self.backend.lanes:
            self._idle.put(lane)
        self._batches = ThreadPoolExecutor(len(self.backend.lanes), "detectd-batch")
        self._decoders = ThreadPoolExecutor(resources.cores(), "detectd-decode")
        self._closed = threading.Event()

    def detect(
        self,
        image: ImageLike,
        threshold: float = 0.5,
        labels: str | Iterable[str] | None = None,
        max_detections: int = 100,
    ) -> list[Detection]:
        """The objects in a file, a file's bytes, an RGB array or a Pillow image; best first."""
        names = (labels,) if isinstance(labels, str) else tuple(labels or ())
        [result] = self.answers([image], Query(None, threshold, names, max_detections))
        if isinstance(result, DetectdError):
            raise result
        return result.detections()

    def answers(self, images: Iterable[ImageLike], query: Query | None = None) -> Iterator[Result]:
        """One result for each image, in order: a bad image gives its error, and stops nothing.

        Images are read a batch per lane ahead of the results, and must not change meanwhile.
        """
        query = query or Query()
        query.class_ids(self.info)
        images = iter(images)
        running: deque[Future[list[Result]]] = deque()
        while batch := list(islice(images, self.backend.max_batch)):
            if self._closed.is_set():
                raise Unavailable("this Detector is closed; make a new one")
            running.append(self._batches.submit(self._answer_batch, batch, query))
            if len(running) > len(self.backend.lanes):
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._batches.shutdown()
            self._decoders.shutdown()
            self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer_batch(self, images: Sequence[ImageLike], query: Query) -> list[Result]:
        each = self._decoders.map if len(images) > 1 else map
        prepared = list(each(self._prepare, images))
        answers = iter(self._run([item for item in prepared if isinstance(item, Payload)], query))
        return [next(answers) if isinstance(item, Payload) else item for item in prepared]

    def _prepare(self, image: ImageLike, encoded: bool = True) -> Payload | DetectdError:
        spec = self.info.input
        try:
            if isinstance(image, Image.Image):
                image = from_pillow(image)
            if isinstance(image, np.ndarray):
                return from_array(image, spec)
            data = _read(image)
            header = read_header(data)
            jpeg_pixels = self.backend.jpeg_pixels if encoded else 0
            return as_jpeg(data, header, jpeg_pixels) or as_pixels(data, header, spec)
        except (BadRequest, TooLarge) as error:
            return error

    def _run(self, payloads: Sequence[Payload], query: Query) -> list[Result]:
        if not payloads:
            return []
        addresses = (np.frombuffer(payload.data, np.uint8).ctypes.data for payload in payloads)
        jobs = [p.job(at, query.threshold) for p, at in zip(payloads, addresses, strict=True)]
        lane = self._idle.get()
        try:
            outcome = lane.run(np.array(jobs, JOB))
            answers = [
                None
                if count == UNDECODED
                else Answer.select(self.info, query, *payload.upright, rows[:count])
                for payload, rows, count in zip(payloads, outcome.rows, outcome.counts, strict=True)
            ]
        finally:
            self._idle.put(lane)
        return [a or self._resend(p, query) for a, p in zip(answers, payloads, strict=True)]

    def _resend(self, jpeg: Payload, query: Query) -> Result:
        pixels = self._prepare(bytes(jpeg.data), encoded=False)
        return self._run([pixels], query)[0] if isinstance(pixels, Payload) else pixels


def _read(image: object) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise BadImage(
            f"the image is a {type(image).__name__}; "
            "give a path, a file's bytes, an RGB array or a Pillow image"
        )
    try:
        return Path(image).read_bytes()
    except OSError as error:
        raise BadImage(f"cannot read {image}: {error.strerror}; check the path") from None
