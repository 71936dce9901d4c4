"""A frame is one image in a form that a backend takes. A batch is a NumPy table of frames."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from detectd.media.decode import Pixels, array_to_rgb, decode, fit_pixels
from detectd.media.header import Header
from detectd.models.info import InputSpec
from detectd.tiling import Crop


class Kind(IntEnum):
    """What lies at a frame's address. Pixels are packed RGB, already fitted to the input."""

    PIXELS = 0  # in host memory
    JPEG = 1  # a baseline file, in host memory
    SURFACE = 2  # pixels in the memory of the backend's GPU


# The caller owns the memory at `address`, and keeps it until the batch has run.
FRAME = np.dtype(
    [
        ("address", np.uint64),
        ("length", np.uint32),
        ("width", np.uint32),  # as stored, before `orientation` is applied
        ("height", np.uint32),
        ("threshold", np.float32),
        ("iou", np.float32),  # NMS's limit on overlap; 0 takes the model's own
        ("kind", np.uint8),
        ("orientation", np.uint8),  # EXIF, 1 to 8; always 1 for pixels
        # The part of an upright JPEG to detect in, if it is a tile. Zeros stand for all of it.
        *((f"crop_{field}", np.uint16) for field in Crop._fields),
    ],
    align=True,
)

JPEG_BYTES = 32 << 20  # the most bytes that a batch's JPEG files may have together
_LONGEST_JPEG = JPEG_BYTES // 2  # a longer one would crowd others out of batches and shared memory
UNCROPPED = (0, 0, 0, 0)
# A frame's shape is the 26 bytes of its row that follow the 12 of `address` and `length`.
_SHAPE = np.dtype("V26"), 12
_REMEMBERED_BATCHES = 64

T = TypeVar("T")


class Payload(NamedTuple):
    """A frame in host memory, together with its bytes."""

    data: bytes | Pixels  # flat either way, so `len` counts bytes
    width: int
    height: int
    kind: Kind
    orientation: int
    upright: tuple[int, int]  # the size of the caller's image, in which boxes are measured

    @property
    def address(self) -> int:
        return np.frombuffer(self.data, np.uint8).ctypes.data

    def frame(
        self, address: int, threshold: float, iou: float = 0.0, crop: Sequence[int] = UNCROPPED
    ) -> tuple[Any, ...]:
        """Returns a row of `FRAME`, for `data` or a copy of it at this address."""
        data, width, height, kind, orientation, _ = self
        return address, len(data), width, height, threshold, iou, kind, orientation, *crop


def fitted_frame(
    kind: Kind, address: int, width: int, height: int, threshold: float, iou: float = 0.0
) -> tuple[Any, ...]:
    """Returns a row of `FRAME` for upright pixels that already fit the network's input."""
    return address, 3 * width * height, width, height, threshold, iou, kind, 1, *UNCROPPED


def as_jpeg(data: bytes, header: Header, jpeg_pixels: int) -> Payload | None:
    """Returns the file undecoded, or None if a backend with this `jpeg_pixels` cannot take it."""
    _, width, height, orientation, baseline = header
    if baseline and width * height <= jpeg_pixels and len(data) <= _LONGEST_JPEG:
        return Payload(data, width, height, Kind.JPEG, orientation, header.upright)
    return None


def as_pixels(data: bytes, header: Header, spec: InputSpec) -> Payload:
    """Decodes the file, which takes milliseconds or more, mostly with the GIL released."""
    return _fitted(decode(data, header, spec), header.upright)


def from_array(array: NDArray[Any], spec: InputSpec) -> Payload:
    rgb = array_to_rgb(array)
    return _fitted(fit_pixels(rgb, spec), (rgb.shape[1], rgb.shape[0]))


def starts_a_file(frames: NDArray[np.void]) -> NDArray[np.bool_]:
    """Tells which frames are JPEGs to be decoded: a tile shares that work with the one before."""
    starts: NDArray[np.bool_] = frames["kind"] == Kind.JPEG.value
    if np.count_nonzero(frames["crop_width"]):
        addresses = frames["address"]
        starts[1:] &= (addresses[1:] != addresses[:-1]) | (frames["crop_width"][1:] == 0)
    return starts


def by_shape(function: Callable[[NDArray[np.void]], T]) -> Callable[[NDArray[np.void]], T]:
    """Remembers a function of a batch that depends only on the shapes of its frames.

    Cameras send the same shapes again and again, and NumPy's time for a few dozen small operations
    is a tenth of a lone frame's latency. Callers share the result, and must not change it.
    """
    known: dict[bytes, T] = {}

    def remembered(frames: NDArray[np.void]) -> T:
        key = frames.getfield(*_SHAPE).tobytes()
        if np.count_nonzero(frames["crop_width"]):
            key += starts_a_file(frames).tobytes()
        if key not in known:
            if len(known) == _REMEMBERED_BATCHES:
                known.clear()
            known[key] = function(frames)
        return known[key]

    return remembered


def decodable_at_once(frames: NDArray[np.void], jpeg_pixels: int) -> int:
    """Returns how many of the first frames a backend with this `jpeg_pixels` takes as one batch."""
    jpeg = starts_a_file(frames)
    pixels = (frames["width"] * frames["height"] * jpeg).cumsum()
    lengths = (frames["length"] * jpeg).cumsum()
    return max(1, int(np.count_nonzero((pixels <= jpeg_pixels) & (lengths <= JPEG_BYTES))))


def _fitted(pixels: Pixels, upright: tuple[int, int]) -> Payload:
    height, width, _ = pixels.shape
    return Payload(pixels.reshape(-1), width, height, Kind.PIXELS, 1, upright)
