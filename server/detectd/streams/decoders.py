"""Shares a GPU's decoder, the cores and the memory among streams, and refuses what is too much."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from av.codec.hwaccel import HWAccel
from numpy.typing import NDArray

from detectd.errors import Overloaded
from detectd.host import resources
from detectd.media.decode import Pixels, resize
from detectd.media.frames import Kind
from detectd.media.header import MAX_PIXELS
from detectd.media.video.decoder import Placement
from detectd.media.video.packets import VideoFormat
from detectd.media.video.picture import Picture
from detectd.streams.usage import USE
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


class Decoders:
    """Places a process's streams on the CPU, or on GPU number `device` if there is one.

    Processes that share the decoders and the budgets each pass the GPU's part of a `usage` table,
    and their own row in it.
    """

    def __init__(
        self,
        device: int | None,
        limits: Limits,
        usage: NDArray[np.void] | None = None,
        row: int = 0,
    ) -> None:
        self.limits, self.cores = limits, resources.cores()
        self._usage, self._row = np.zeros((1, 2), USE) if usage is None else usage, row
        self.nvdec: Nvdec | None = None
        self._budgets = {False: limits.host_bytes, True: 0}  # by `on_gpu`
        self._leases: set[Lease] = set()
        self._lock = threading.Lock()
        if device is not None:
            self._open_gpu(device)

    @property
    def engines(self) -> int:
        """Return how many video decoding engines the GPU has, or 0 without NVDEC."""
        return self.nvdec.engines if self.nvdec else 0

    @property
    def idle(self) -> bool:
        return not self._leases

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
            self._hold(lease, 0, on_gpu=False)  # A decoder that starts afresh is placed afresh.
            if decodable and lease.live:
                on_cpu, on_gpu = self._usage["cameras"].sum(axis=0).tolist()
                crowded = on_gpu >= _CAMERAS_PER_ENGINE * self.engines
                decodable = not crowded or on_cpu >= _CAMERAS_PER_CORE * self.cores
            if not (decodable and self._claim(lease, _FIXED_BYTES, on_gpu=True)):
                self._claim(lease, _FIXED_BYTES, on_gpu=False)
            if not lease.live:
                sharing = 1 + sum(not other.on_gpu for other in self._leases - {lease})
                lease.threads = min(max(self.cores // sharing, 1), _MOST_THREADS)

    def reserve(self, lease: "Lease", frame_bytes: int, on_gpu: bool) -> bool:
        with self._lock:
            frames = _FRAMES_HELD + (0 if on_gpu else lease.threads)
            return self._claim(
                lease,
                _FIXED_BYTES + frames * frame_bytes,
                on_gpu,
                frame_bytes / _CAMERA_FRAME_BYTES,
            )

    def _claim(self, lease: "Lease", size: int, on_gpu: bool, cameras: float = 1) -> bool:
        """Return False if the GPU's budget has no room. Raise if the host's has none."""
        own = lease.bytes if lease.on_gpu == on_gpu else 0
        others = self._usage["bytes"][:, int(on_gpu)].sum() - own
        if others + size <= self._budgets[on_gpu] or not (on_gpu or others):
            self._hold(lease, size, on_gpu, cameras if lease.live else 0)
            return True
        if not on_gpu:
            raise Overloaded(
                "the memory for decoding video has no room for this stream; close some streams, "
                "or use a smaller resolution"
            )
        return False

    def _hold(self, lease: "Lease", size: int, on_gpu: bool, cameras: float = 0) -> None:
        """Set what a lease uses, in place of what it used before."""
        lease.bytes, lease.on_gpu, lease.cameras = size, on_gpu, cameras
        for side in (False, True):
            here = [each for each in self._leases if each.on_gpu == side]
            use = sum(each.bytes for each in here), sum(each.cameras for each in here)
            self._usage[self._row, int(side)] = use

    def _release(self, lease: "Lease") -> None:
        with self._lock:
            self._hold(lease, 0, on_gpu=False)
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
            self._budgets[True] = self.nvdec.memory // _GPU_SHARE if limit is None else limit


class Lease(Placement):
    """A lease is one stream's share of the decoders and of their memory."""

    surfaces: "Surfaces"

    def __init__(self, decoders: Decoders, live: bool) -> None:
        self._decoders, self.live = decoders, live
        self.max_pixels = decoders.limits.pixels
        self.on_gpu, self.bytes = False, 0
        self.cameras = 0.0  # If it is live, it is as much work as this many cameras of 1080p.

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
