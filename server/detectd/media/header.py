"""Reads an image file's header, and refuses whatever can be refused without decoding it."""

import io
from typing import NamedTuple

from detectd.errors import BadImage, TooLarge
from detectd.media.jpeg import markers
from detectd.media.pillow import open_image, orientation_of

MAX_PIXELS = 64_000_000
# Decoders take memory for each row as well as for each pixel. libpng has the same limit.
_MAX_SIDE = 1_000_000
_MAX_KEPT_BYTES = 4096


class Header(NamedTuple):
    format: str
    width: int  # as stored, before `orientation` is applied
    height: int
    orientation: int  # EXIF, 1 to 8
    baseline: bool  # a JPEG of the ordinary, single-scan kind that the GPU's kernels decode

    @property
    def upright(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    @property
    def decode_bytes(self) -> int:
        """Estimates the most memory that decoding takes, with the copies that it makes."""
        return self.width * self.height * (7 if self.baseline else 20)


def read_header(data: bytes, max_pixels: int = MAX_PIXELS) -> Header:
    """Returns the file's format and size, or raises BadImage or TooLarge."""
    if data.startswith(markers.SIGNATURE):
        header = _read_jpeg_header(data)
    else:
        with open_image(_LimitedReads(data)) as image:
            header = Header(str(image.format), *image.size, orientation_of(image), False)
    if header.width * header.height > max_pixels:
        raise TooLarge(
            f"the image is {header.width}x{header.height} pixels, over the limit of "
            f"{max_pixels / 1e6:g} megapixels; scale it down"
        )
    if max(header.width, header.height) > _MAX_SIDE:
        raise TooLarge(
            f"the image is {header.width}x{header.height} pixels, over the limit of "
            f"{_MAX_SIDE:,} a side; scale it down"
        )
    return header


# A camera starts each frame with the same segments, so the latest are kept with what they say.
_latest: tuple[bytes, Header] | None = None


def _read_jpeg_header(data: bytes) -> Header:
    global _latest
    ends_in_zero = data[-1] == 0
    if _latest and not ends_in_zero:
        segments, header = _latest
        if data.startswith(segments) and len(data) > len(segments):
            return header
    width, height, orientation, baseline, length = markers.read_markers(data)
    header = Header("JPEG", width, height, orientation, baseline)
    if length < _MAX_KEPT_BYTES and not ends_in_zero:
        _latest = data[:length], header
    return header


class _LimitedReads(io.BytesIO):
    """Headers are read on the event loop, which a million empty chunks would block for seconds."""

    _reads_left = 50_000

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise BadImage("the image has thousands of blocks before its pixels; save it again")
        return super().read(size)
