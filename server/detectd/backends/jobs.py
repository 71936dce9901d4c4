"""Puts an image in the form that a backend takes: a JPEG as it is, or pixels that fit the input."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectd.backends.base import JPEG_BYTES
from detectd.images.decode import Pixels, array_to_rgb, decode, fit_pixels
from detectd.images.header import Header
from detectd.models.info import InputSpec

_LONGEST_JPEG = JPEG_BYTES // 2  # a longer one would crowd others out of batches and shared memory


class Payload(NamedTuple):
    data: bytes | Pixels  # flat either way, so `len` counts bytes
    width: int
    height: int
    jpeg: bool
    orientation: int
    upright: tuple[int, int]  # the size of the caller's image, in which boxes are measured

    @property
    def address(self) -> int:
        return np.frombuffer(self.data, np.uint8).ctypes.data

    def job(self, address: int, threshold: float) -> tuple[int, int, int, int, float, bool, int]:
        """A row of `base.JOB`, for `data` or a copy of it at this address."""
        data, width, height, jpeg, orientation, _ = self
        return address, len(data), width, height, threshold, jpeg, orientation


def as_jpeg(data: bytes, header: Header, jpeg_pixels: int) -> Payload | None:
    """None unless a backend with this `jpeg_pixels` decodes the file itself."""
    _, width, height, orientation, baseline = header
    if baseline and width * height <= jpeg_pixels and len(data) <= _LONGEST_JPEG:
        return Payload(data, width, height, True, orientation, header.upright)
    return None


def as_pixels(data: bytes, header: Header, spec: InputSpec) -> Payload:
    """Decodes the file, which takes milliseconds or more, mostly with the GIL released."""
    return _fitted(decode(data, header, spec), header.upright)


def from_array(array: NDArray[Any], spec: InputSpec) -> Payload:
    rgb = array_to_rgb(array)
    return _fitted(fit_pixels(rgb, spec), (rgb.shape[1], rgb.shape[0]))


def decodable_at_once(jobs: NDArray[np.void], jpeg_pixels: int) -> int:
    """How many of the first jobs a backend with this `jpeg_pixels` takes as one batch."""
    pixels = (jobs["width"] * jobs["height"] * jobs["jpeg"]).cumsum()
    lengths = (jobs["length"] * jobs["jpeg"]).cumsum()
    return max(1, int(np.count_nonzero((pixels <= jpeg_pixels) & (lengths <= JPEG_BYTES))))


def _fitted(pixels: Pixels, upright: tuple[int, int]) -> Payload:
    height, width, _ = pixels.shape
    return Payload(pixels.reshape(-1), width, height, False, 1, upright)
