"""Runs a model in this process, with no server."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from operator import attrgetter
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from detectd.detection import Answer, Detection, Query
from detectd.errors import BadRequest, DetectdError, TooLarge, Unavailable
from detectd.host import resources
from detectd.media.frames import FRAME, UNCROPPED, Payload, decodable_at_once
from detectd.media.header import read_header
from detectd.media.input_image import InputImage
from detectd.media.source import ImageLike, load
from detectd.media.video.packets import FrameResult, Packet, StreamOptions
from detectd.models.class_names import label_names
from detectd.models.names import DEFAULT_MODEL
from detectd.runtime import open_backend
from detectd.runtime.interface import UNDECODED, BackendOptions, Lane
from detectd.tiling import Crop, Rows, crops_for, merge_each

if TYPE_CHECKING:
    from detectd.streams.local import LocalStreams

AnswerOrError = Answer | DetectdError
_NO_ROWS = np.empty((0, 6), np.float32)


class _Tiled(NamedTuple):
    place: int  # in its batch
    image: InputImage
    crops: list[Crop]


class _Prepared(NamedTuple):
    image: InputImage
    payload: Payload


class Detector:
    """Loads MODEL once, and may then be shared by threads. Options are those of `BackendOptions`.

    >>> with Detector() as detector:
    ...     detector.detect("cat.jpg", labels=["cat"])
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._options = BackendOptions(**options)
        self.backend = open_backend(os.fspath(model), self._options)
        self.info = self.backend.info
        self._idle: SimpleQueue[Lane] = SimpleQueue()
        for lane in self.backend.lanes:
            self._idle.put(lane)
        self._batches = ThreadPoolExecutor(len(self.backend.lanes), "detectd-batch")
        self._decoders = ThreadPoolExecutor(resources.cores(), "detectd-decode")
        self._streams: LocalStreams | None = None
        self._starting_streams = threading.Lock()
        # NumPy lets go of the GIL in most of a merge's calls, so threads that merged at once would
        # spend their time handing it over.
        self._merging = threading.Lock()
        self._closed = False

    def detect(
        self,
        image: ImageLike,
        threshold: float | None = None,
        labels: str | Iterable[str] | None = None,
        max_detections: int = 100,
        *,
        iou: float | None = None,
        tile: int | None = None,
    ) -> list[Detection]:
        """Find the objects in a file, a file's bytes, an RGB array or a Pillow image; best first.

        `threshold` defaults to the model's own, which is 0.5 unless its manifest sets one. So does
        `iou`. With `tile`, it also looks in overlapping tiles of that many pixels a side.
        """
        query = Query(None, threshold, label_names(labels), max_detections, iou, tile)
        [result] = self.answers([image], query)
        if isinstance(result, DetectdError):
            raise result
        return result.detections()

    def answers(
        self, images: Iterable[ImageLike], query: Query | None = None
    ) -> Iterator[AnswerOrError]:
        """Yield one result for each image, in order. A bad image yields its error.

        It reads ahead of the results that it has yielded, by one batch for each lane.
        """
        query = query or Query()
        query.class_ids(self.info)
        query.iou_for(self.info)
        inputs = map(_read, images)
        running: deque[Future[list[AnswerOrError]]] = deque()
        for first in inputs:
            crops = _crops(first, query)
            frames = len(crops) if crops and isinstance(crops, list) else 1
            batch = [first, *islice(inputs, max(self.backend.max_batch // frames - 1, 0))]
            self._check_open()
            running.append(self._batches.submit(self._answer_batch, batch, query))
            if len(running) > len(self.backend.lanes):
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()

    def video(
        self,
        packets: Iterable[Packet],
        query: Query | None = None,
        options: StreamOptions | None = None,
    ) -> Generator[FrameResult, None, None]:
        """Yield one result for each frame of a video stream, in display order.

        Another thread reads `packets`. Streams that run at the same time share batches. Close the
        generator to stop early.
        """
        query = query or Query()
        query.class_ids(self.info)
        return self._started_streams().run(packets, query, options or StreamOptions())

    def video_engines(self) -> int:
        """Return how many engines the GPU has for decoding video, or 0 if the CPU decodes it."""
        return self._started_streams().decoders.engines

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._starting_streams:
                if self._streams:
                    self._streams.close()
            self._batches.shutdown()
            self._decoders.shutdown()
            self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("this Detector is closed; make a new one")

    def _started_streams(self) -> "LocalStreams":
        from detectd.streams.local import LocalStreams  # FFmpeg is slow to load

        with self._starting_streams:
            self._check_open()
            if self._streams is None:
                device = None if self.backend.name == "cpu" else self._options.device
                self._streams = LocalStreams(self.backend, device, self._idle)
            return self._streams

    def _answer_batch(
        self, images: Sequence[InputImage | DetectdError], query: Query
    ) -> list[AnswerOrError]:
        return (self._answer_tiled if query.tile else self._answer_whole)(images, query)

    def _answer_whole(
        self, images: Sequence[InputImage | DetectdError], query: Query
    ) -> list[AnswerOrError]:
        jpegs = list(map(self._as_encoded, images))
        # Only the rest go to threads, since a hand-over takes longer than a JPEG does on a GPU.
        rest = [image for image, jpeg in zip(images, jpegs, strict=True) if jpeg is None]
        decoded = (self._decoders.map if len(rest) > 1 else map)(self._as_decoded, rest)
        prepared = [jpeg or next(decoded) for jpeg in jpegs]
        answers = iter(self._run([item for item in prepared if isinstance(item, _Prepared)], query))
        return [next(answers) if isinstance(item, _Prepared) else item for item in prepared]

    def _as_encoded(self, image: InputImage | DetectdError) -> _Prepared | None:
        """Return None unless the backend takes the image as it is."""
        if isinstance(image, InputImage) and (jpeg := image.encoded(self.backend.jpeg_pixels)):
            return _Prepared(image, jpeg)
        return None

    def _as_decoded(self, image: InputImage | DetectdError) -> _Prepared | DetectdError:
        if isinstance(image, DetectdError):
            return image
        try:
            return _Prepared(image, image.decoded(self.info.input))
        except (BadRequest, TooLarge) as error:
            return error

    def _run(self, items: Sequence[_Prepared], query: Query) -> list[AnswerOrError]:
        frames = [self._frame(item.payload, query) for item in items]
        return [
            self._retry_on_cpu(image, query)
            if rows is None
            else Answer.select(self.info, query, *payload.upright, rows)
            for (image, payload), rows in zip(items, self._rows_for(frames), strict=True)
        ]

    def _answer_tiled(
        self, images: Sequence[InputImage | DetectdError], query: Query
    ) -> list[AnswerOrError]:
        """The JPEGs' tiles share batches, and so do the images that need no tiles."""
        answers: dict[int, AnswerOrError] = {}
        backend, small, tiled, frames = self.backend, {}, [], []
        for index, image in enumerate(images):
            if isinstance(crops := _crops(image, query), DetectdError):
                answers[index] = crops
            elif isinstance(image, DetectdError) or not crops:
                small[index] = image
            elif jpeg := image.encoded(backend.jpeg_pixels, len(crops) / backend.max_batch):
                tiled.append(_Tiled(index, image, crops))
                whole = self._frame(jpeg, query)[: -len(UNCROPPED)]
                frames += [whole + crop for crop in crops]
            else:
                answers[index] = self._answer_decoded_tiles(image, crops, query)
        found = iter(self._rows_for(frames))
        for crops, same_size in groupby(tiled, attrgetter("crops")):
            alike = list(same_size)
            rows = [list(islice(found, len(crops))) for _ in alike]
            merged = self._merged([each.image for each in alike], crops, rows, query)
            answers.update(zip((each.place for each in alike), merged, strict=True))
        answers.update(zip(small, self._answer_whole([*small.values()], query), strict=True))
        return [answers[index] for index in range(len(images))]

    def _answer_decoded_tiles(
        self, image: InputImage, crops: list[Crop], query: Query
    ) -> AnswerOrError:
        found = []
        try:
            tiles = image.decoded_tiles(self.info.input, crops)
            while batch := list(islice(tiles, self.backend.max_batch)):
                found += self._rows_for([self._frame(tile, query) for tile in batch])
        except (BadRequest, TooLarge) as error:
            return error
        return self._merged([image], crops, [found], query)[0]

    def _merged(
        self,
        images: list[InputImage],
        crops: list[Crop],
        found: list[list[Rows | None]],
        query: Query,
    ) -> list[AnswerOrError]:
        """Merge the tiles of images of one size. `found` has each image's rows, crop by crop."""
        decoded = [[_NO_ROWS if rows is None else rows for rows in each] for each in found]
        with self._merging:
            objects = merge_each(crops, decoded)
        return [
            self._retry_on_cpu(image, query)
            if any(rows is None for rows in tiles)
            else Answer.select(self.info, query, *image.size, merged)
            for image, tiles, merged in zip(images, found, objects, strict=True)
        ]

    def _frame(self, payload: Payload, query: Query) -> tuple[Any, ...]:
        limits = query.threshold_for(self.info), query.iou_for(self.info)
        return payload.frame(payload.address, *limits)

    def _rows_for(self, frames: list[tuple[Any, ...]]) -> list[Rows | None]:
        """Run the frames a batch at a time. None marks a JPEG that the backend did not decode."""
        backend, table = self.backend, np.array(frames, FRAME)
        found: list[Rows | None] = []
        while len(batch := table[len(found) :][: backend.max_batch]):
            lane = self._idle.get()
            try:
                batch, streams = (
                    batch[: decodable_at_once(batch, backend.jpeg_pixels)],
                    self._streams,
                )
                outcome = streams.run_with_video(lane, batch) if streams else lane.run(batch)
                pairs = zip(outcome.rows, outcome.counts.tolist(), strict=True)
                found += [None if n == UNDECODED else rows[:n].copy() for rows, n in pairs]
            finally:
                self._idle.put(lane)
        return found

    def _retry_on_cpu(self, image: InputImage, query: Query) -> AnswerOrError:
        image.fall_back_to_cpu()
        return self._answer_batch([image], query)[0]


def _crops(image: InputImage | DetectdError, query: Query) -> list[Crop] | DetectdError:
    """Return the parts of an image to run, or none if it needs no tiles."""
    try:
        return (
            crops_for(*image.size, query.tile)
            if isinstance(image, InputImage) and query.tile
            else []
        )
    except (BadRequest, TooLarge) as error:
        return error


def _read(image: ImageLike) -> InputImage | DetectdError:
    try:
        data = load(image)
        if isinstance(data, bytes):
            return InputImage(data, read_header(data))
    except (BadRequest, TooLarge) as error:
        return error
    # Readers of videos and animations yield the same buffer again and again, so keep a copy.
    return InputImage(data.copy(), None)
