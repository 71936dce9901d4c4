"""Shares a GPU's decoder, the cores and the memory among streams, and refuses what is too much."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from av.codec.hwaccel import HWAccel

from detectd.errors import Overloaded
from detectd.host import resources
from detectd.media.decode import Pixels, resize
from detectd.media.frames import Kind
from detectd.media.header import MAX_PIXELS
from detectd.media.video.decoder import Placement
from detectd.media.video.packets import VideoFormat
from detectd.media.video.picture import Picture
from detectd.tiling import Crop

if TYPE_CHECKING:
    from detectd.media.video.nvdec import Nvdec, Surfaces

log = logging.getLogger(__name__)

_GPU_SHARE = 4  # By default, streams may take a quarter of the GPU's memory.
# A stream's memory is reckoned for the worst case: 16 reference frames, the frames on their way
# through the decoder, and a fixed amount for its tables and for fitted frames.
_FRAMES_HELD = 22
_FIXED_BYTES = 48 << 20
_MOST_THREADS = 8  # One file's decoder on the CPU has at most this many.
# An engine decodes about 23 cameras of 1080p at 30 frames/s, and a core about 4. Past this many
# for each engine, this many for each core go to the CPU. It takes no more, and none sooner, because
# busy cores delay every stream's results. A camera of another size counts by its frames' bytes.
_CAMERAS_PER_ENGINE = 20
_CAMERAS_PER_CORE = 1
_CAMERA_FRAME_BYTES = 1920 * 1080 * 3 // 2


@dataclass(frozen=True)
class Limits:
    streams: int | None = None
    pixels: int = MAX_PIXELS
    gpu_bytes: int | None = None  # None: a share of the GPU's memory
    host_bytes: float = math.inf  # It never refuses a stream that would have it all to itself.
    processes: int = 1  # So many share the GPU, the cores and both budgets, in equal parts.


class Decoders:
    """Places a process's streams on the CPU, or on GPU number `device` if there is one."""

    def __init__(self, device: int | None, limits: Limits) -> None:
        self.limits, self.cores = limits, max(1, resources.cores() // limits.processes)
        self.nvdec: Nvdec | None = None
        self._budgets = {False: limits.host_bytes / limits.processes, True: 0}  # by `on_gpu`
        self._leases: set[Lease] = set()
        self._lock = threading.Lock()
        if device is not None:
            self._open_gpu(device)

    @property
    def engines(self) -> int:
        """Return how many video decoding engines the GPU has, or 0 without NVDEC."""
        return self.nvdec.engines if self.nvdec else 0

    @contextmanager
    def lease(self, live: bool) -> Iterator["Lease"]:
        """Hold a place for one stream. Enter it on the thread that will decode."""
        with ExitStack() as stack:
            lease = Lease(self, live)
            with self._lock:
                if len(self._leases) == self.limits.streams:
                    raise Overloaded(
                        f"the limit of {self.limits.streams} open video streams is reached; "
                        "close some, or raise --max-video-streams"
                    )
                self._leases.add(lease)
            stack.callback(self._release, lease)
            if self.nvdec:
                lease.surfaces = stack.enter_context(self.nvdec.on_this_thread())
            yield lease

    def place(self, lease: "Lease", decodable: bool) -> None:
        """Choose between NVDEC, if it can decode the stream, and the CPU."""
        with self._lock:
            others = self._leases - {lease}
            if decodable and lease.live:
                cameras = [other for other in others if other.live and other.bytes]
                on_gpu = sum(camera.weight for camera in cameras if camera.on_gpu)
                on_cpu = sum(camera.weight for camera in cameras if not camera.on_gpu)
                crowded = on_gpu >= _CAMERAS_PER_ENGINE * self.engines / self.limits.processes
                decodable = not crowded or on_cpu >= _CAMERAS_PER_CORE * self.cores
            if not (decodable and self._claim(lease, _FIXED_BYTES, on_gpu=True)):
                self._claim(lease, _FIXED_BYTES, on_gpu=False)
            if not lease.live:
                sharing = 1 + sum(not other.on_gpu for other in others)
                lease.threads = min(max(self.cores // sharing, 1), _MOST_THREADS)

    def reserve(self, lease: "Lease", frame_bytes: int, on_gpu: bool) -> bool:
        with self._lock:
            lease.weight = frame_bytes / _CAMERA_FRAME_BYTES
            frames = _FRAMES_HELD + (0 if on_gpu else lease.threads)
            return self._claim(lease, _FIXED_BYTES + frames * frame_bytes, on_gpu)

    def _claim(self, lease: "Lease", size: int, on_gpu: bool) -> bool:
        """Return False if the GPU's budget has no room. Raise if the host's has none."""
        others = sum(o.bytes for o in self._leases if o.on_gpu == on_gpu and o is not lease)
        if others + size <= self._budgets[on_gpu] or not (on_gpu or others):
            lease.bytes, lease.on_gpu = size, on_gpu
            return True
        if not on_gpu:
            raise Overloaded(
                "the memory for decoding video has no room for this stream; close some streams, "
                "or use a smaller resolution"
            )
        return False

    def _release(self, lease: "Lease") -> None:
        with self._lock:
            self._leases.remove(lease)

    def _open_gpu(self, device: int) -> None:
        from detectd.media.video.nvdec import Nvdec

        try:
            self.nvdec = Nvdec(device)
        except OSError:
            log.warning(
                "video is decoded on the CPU, because the driver's libnvcuvid is missing; "
                "in a container, add `video` to NVIDIA_DRIVER_CAPABILITIES"
            )
        else:
            limit = self.limits.gpu_bytes
            whole = self.nvdec.memory // _GPU_SHARE if limit is None else limit
            self._budgets[True] = whole / self.limits.processes


class Lease(Placement):
    """A lease is one stream's share of the decoders and of their memory."""

    surfaces: "Surfaces"

    def __init__(self, decoders: Decoders, live: bool) -> None:
        self._decoders, self.live = decoders, live
        self.max_pixels = decoders.limits.pixels
        self.on_gpu, self.bytes = False, 0
        self.weight = 1.0  # It is as much work as this many cameras of 1080p.

    def accelerator(self, format: VideoFormat) -> HWAccel | None:
        nvdec = self._decoders.nvdec
        accelerator = nvdec.accelerator(format) if nvdec else None
        self._decoders.place(self, accelerator is not None)
        return accelerator if self.on_gpu else None

    def reserve(self, frame_bytes: int, on_gpu: bool) -> bool:
        return self._decoders.reserve(self, frame_bytes, on_gpu)

    def fit(self, picture: Picture, width: int, height: int) -> tuple[Kind, int, Pixels | None]:
        """Make RGB of this size. Return its kind, its address, and its array if on the host.

        The address of a SURFACE must go back to `surfaces`.
        """
        if not picture.on_gpu:
            pixels = picture.rgb((width, height))
            return Kind.PIXELS, pixels.ctypes.data, pixels
        return self._fit_on_gpu(picture, width, height)

    def fit_crops(
        self, picture: Picture, crops: Sequence[Crop], sizes: Sequence[tuple[int, int]]
    ) -> list[tuple[Kind, int, Pixels | None]]:
        """Do what `fit` does for each crop of the upright picture, at that crop's size."""
        pairs = zip(crops, sizes, strict=True)
        if picture.on_gpu:
            return [self._fit_on_gpu(picture, *size, crop) for crop, size in pairs]
        whole = picture.rgb()
        tiles = [resize(crop.of(whole), *size) for crop, size in pairs]
        return [(Kind.PIXELS, pixels.ctypes.data, pixels) for pixels in tiles]

    def _fit_on_gpu(
        self, picture: Picture, width: int, height: int, crop: Crop | None = None
    ) -> tuple[Kind, int, None]:
        assert self._decoders.nvdec
        address = self.surfaces.take(3 * width * height)
        self._decoders.nvdec.fit(picture, width, height, address, crop)
        return Kind.SURFACE, address, None
