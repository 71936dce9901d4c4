"""The request path. Every protocol calls `Service.detect`, on a front end's event loop."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from numpy.typing import NDArray

from detectd.detection import Answer, Query
from detectd.errors import Overloaded, TooLarge, Unauthorized, Unavailable, UnknownModel
from detectd.media.header import read_header
from detectd.media.input_image import InputImage
from detectd.media.video.packets import FrameResult, Packet, StreamOptions
from detectd.models.info import InputSpec, ModelInfo
from detectd.runtime.interface import UNDECODED
from detectd.serving import control
from detectd.serving.admission import AdmissionQueue
from detectd.serving.arena import EXPIRED, LOST
from detectd.serving.decoder_pool import DecoderPool
from detectd.serving.dispatcher import Dispatcher, Route, RowsOrStatus
from detectd.serving.garbage import Collector
from detectd.serving.settings import MB
from detectd.serving.tiles import TileBatch
from detectd.serving.timeout import SharedTimeout
from detectd.serving.uploads import UNCOUNTED_BYTES, Uploads
from detectd.serving.video_stream import VideoStream
from detectd.telemetry import metrics
from detectd.telemetry.metrics import MetricTable
from detectd.telemetry.requests import RequestRecord, note_model
from detectd.tiling import MAX_TILES, Crop, crops_for

T = TypeVar("T")
Image = bytes | NDArray[Any]

_LEAST_BUSY = attrgetter("stalled", "images")


def bearer(authorization: str | None) -> str | None:
    """Return the key in the value of an Authorization header."""
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


class Service:
    def __init__(
        self,
        setup: control.FrontEndSetup,
        supervisor: control.Channel,
        dispatcher: Dispatcher,
        table: MetricTable,
    ) -> None:
        self.settings, self.supervisor = setup.settings, supervisor
        # These are empty until the models have loaded, and are kept while a worker restarts.
        self.models: dict[str, ModelInfo] = {}
        self.served: dict[str, control.Served] = {}
        self.failures: dict[str, str] = {}  # By name, why a model's newest files did not load.
        self.loaded = False
        self.draining = False
        self.uploads = Uploads(setup.settings, setup.memory_budget // 4)
        self.decoders = DecoderPool(setup.cores, setup.memory_budget * 3 // 4)
        self.garbage = Collector()
        self._dispatcher, self._table = dispatcher, table
        self._queues: dict[str, AdmissionQueue] = {}
        self._capacities: dict[str, int] = {}
        self._max_bytes, self._max_pixels = self.settings.max_body_bytes, self.settings.max_pixels
        self._timeout = SharedTimeout(self.settings.request_timeout)
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return any(map(self.is_ready, self._dispatcher.routes))

    def is_ready(self, name: str) -> bool:
        """Whether a worker that is making progress runs this model, and the server stays up."""
        routes = self._dispatcher.routes.get(name, ())
        return not (self.draining or all(route.stalled for route in routes))

    def check_ready(self) -> None:
        """Raise Unavailable, with the reason, unless the server is `ready`."""
        self.check_loaded()
        if self.ready:
            return
        if self.draining:
            cause = "the server is stopping"
        elif not self.models:
            cause = "the server has no models"
        elif self._dispatcher.routes:
            cause = "the worker has stopped making progress"
        else:
            cause = "the worker is restarting"
        raise Unavailable(f"{cause}; use another replica, or try again")

    def check_loaded(self) -> None:
        if not self.loaded:
            raise Unavailable("the models are still loading; try again when /readyz answers 200")

    async def changed(self) -> None:
        """Return when `ready` or `models` may have changed."""
        await self._changed.wait()

    def model(self, name: str | None = None) -> ModelInfo:
        """Find a model by its name. With no name, that is the default model."""
        if name is None:
            name = next(iter(self.models), "")
        if name not in self.models:
            self.check_loaded()
            if name in self.failures:
                raise UnknownModel(f"the model {name!r} failed to load; /models says why")
            if not self.models:
                raise UnknownModel("the server has no models; add one, and send the server SIGHUP")
            raise UnknownModel(f"there is no model {name!r}; use one of: {', '.join(self.models)}")
        note_model(name)
        return self.models[name]

    def capacity(self, name: str | None = None) -> int:
        """Return how many images in flight keep this model's lanes busy."""
        return self._capacities[self.model(name).name]

    def authorize(self, key: str | None) -> None:
        expected = self.settings.api_key
        if expected and not hmac.compare_digest(ascii(key), ascii(expected)):
            problem = "the API key is wrong" if key else "this server needs an API key"
            raise Unauthorized(f"{problem}; send it as 'Authorization: Bearer KEY'")

    async def detect(self, image: Image, query: Query, wait: bool = False) -> Answer:
        """Find the objects in one image. Cancel this call to abandon the request.

        A full queue refuses the image, unless `wait` is set: then the image waits for a place.
        """
        model = self.model(query.model)
        name = model.name
        if query.labels:
            query.class_ids(model)
        inspected = self._inspect(image)
        crops: Sequence[Crop] = ()
        tiles, admitted = 0, self._queues[name]
        if query.tile:
            most = min(MAX_TILES, self.settings.max_queue - 1)
            crops = crops_for(*inspected.size, query.tile, most)
            tiles = len(crops[1:])
        if not wait:
            if name not in self._dispatcher.routes:
                raise Unavailable("the worker is restarting; try again when /readyz answers 200")
            admitted.check(self._capacities[name], tiles)
            if len(self.models) > 1 and self.uploads.complete.exhausted and _is_large(image):
                admitted.check_not_slow()

        request, abandoned = admitted.join(tiles), False
        depth = self._table[metrics.QUEUE_DEPTH, name]
        depth.add(1 + tiles)
        try:
            with self._timeout:
                if turn := admitted.waiting.get(request):
                    await turn.wait()
                return await self._answer(name, inspected, query, crops)
        except TimeoutError:
            timeout = self.settings.request_timeout
            raise Overloaded(
                f"the image was not processed within {timeout:g} s; try again later"
            ) from None
        except asyncio.CancelledError:
            abandoned = True
            raise
        finally:
            admitted.leave(request, abandoned)
            depth.add(-1 - tiles)

    def video(
        self, packets: AsyncIterator[Packet], query: Query, options: StreamOptions
    ) -> AsyncGenerator[FrameResult, None]:
        """Find the objects in a video stream. Close the generator to abandon it."""
        return VideoStream(self, self._dispatcher, self._table, query, options).run(packets)

    def begin(
        self, protocol: str, request_id: str, traceparent: str | None = None
    ) -> RequestRecord:
        """Start the record of a detection request. Call this in the task that serves it."""
        return RequestRecord(protocol, request_id, traceparent)

    def finish(self, record: RequestRecord, status: int, error: object = None) -> None:
        """Count a request that has ended, and log it if it failed or the access log is on."""
        record.finish(self._table, status, error, self.settings.access_log)

    def update(self, routes: control.Routes, fds: list[int]) -> None:
        self._dispatcher.update(routes, fds)
        self.served = {served.info.name: served for served in routes.models}
        self.models = {name: served.info for name, served in self.served.items()}
        self._capacities = {
            name: min(2 * served.lanes * served.max_batch, self.settings.max_queue)
            for name, served in self.served.items()
        }
        self.failures, self.loaded = routes.failures, True
        for name in self.models.keys() - self._queues.keys():
            timeout, places = self.settings.request_timeout, self.settings.max_queue
            self._queues[name] = AdmissionQueue(timeout, places, self.decoders.threads)
            self._table[metrics.QUEUE_DEPTH, name].add(0)
        self._announce()

    def drain(self) -> None:
        self.draining = True
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _inspect(self, image: Image) -> InputImage:
        if isinstance(image, bytes):
            if len(image) > self._max_bytes:
                raise too_large(self._max_bytes)
            return InputImage(image, read_header(image, self._max_pixels))
        if image.ndim >= 2 and image.shape[0] * image.shape[1] > self._max_pixels:
            limit = self.settings.max_megapixels
            raise TooLarge(f"the image is over the limit of {limit:g} megapixels; scale it down")
        return InputImage(image, None)

    async def _answer(
        self, name: str, image: InputImage, query: Query, crops: Sequence[Crop]
    ) -> Answer:
        """Send the image to a worker, and again if need be.

        Each attempt prepares the image anew, since the model may have been replaced meanwhile.
        """
        dispatcher, retried = self._dispatcher, False
        deadline = time.monotonic() + self.settings.request_timeout
        while True:
            while not (routes := dispatcher.routes.get(name)):
                self.model(name)
                await self.changed()
            route = min(routes, key=_LEAST_BUSY) if len(routes) > 1 else routes[0]
            model = route.served.info
            threshold, iou = query.threshold_for(model), query.iou_for(model)

            if crops:
                with TileBatch(dispatcher, route, crops, (threshold, iou), deadline) as batch:
                    result = await self._run_tiles(batch, route, image, crops)
            else:
                if payload := image.encoded(route.served.jpeg_pixels):
                    ticket = await dispatcher.send(route, payload, threshold, deadline, iou)
                else:
                    async with self._decoding(model, image, image.decoded) as payload:
                        ticket = await dispatcher.send(route, payload, threshold, deadline, iou)
                del payload  # Its pixels are in the arena now, and no longer in the memory budget.
                result = await dispatcher.result(ticket)

            if not isinstance(result, int):
                return Answer.select(model, query, *image.size, result)
            if result == EXPIRED:
                raise TimeoutError
            if result == LOST and retried:
                raise Unavailable("the worker failed twice while it held this image; try again")
            retried |= result == LOST
            if result in (UNDECODED, LOST):  # This very file may have broken the GPU's decoder.
                image.fall_back_to_cpu()

    async def _run_tiles(
        self, batch: TileBatch, route: Route, image: InputImage, crops: Sequence[Crop]
    ) -> RowsOrStatus:
        served = route.served
        if jpeg := image.encoded(served.jpeg_pixels, len(crops) / served.max_batch):
            await batch.send_encoded(jpeg)
        else:
            decode = partial(image.decoded_tiles, crops=crops)
            async with self._decoding(served.info, image, decode) as tiles:
                await batch.send_decoded(tiles)
        return await batch.result()

    @asynccontextmanager
    async def _decoding(
        self, model: ModelInfo, image: InputImage, decode: Callable[[InputSpec], T]
    ) -> AsyncIterator[T]:
        """Decode the image in a thread. Its memory stays reserved until the block ends."""
        timer = self._table[metrics.STAGE_DURATION, model.name, "cpu_decode"]
        work, memory = partial(decode, model.input), image.decoding_bytes(model.input)
        async with (
            self._queues[model.name].decoding,
            self.decoders.run(work, memory, timer) as done,
        ):
            yield done


def _is_large(image: Image) -> bool:
    return (len(image) if isinstance(image, bytes) else image.nbytes) > UNCOUNTED_BYTES


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"the request is over the limit of {limit / MB:g} MB; send a smaller image")
