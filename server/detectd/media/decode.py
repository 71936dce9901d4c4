"""Turns files and arrays into upright RGB pixels, at their own size or fitted to a network."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detectd.errors import BadImage
from detectd.media import heif
from detectd.media.header import Header
from detectd.media.jpeg.cpu import decode_jpeg
from detectd.media.pillow import cut_short, open_image, orientation_of, pillow_errors, to_rgb
from detectd.media.png import decode_png
from detectd.models.info import InputSpec

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB

_UPRIGHT: dict[int, Callable[[Any], Any]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


def decode(data: bytes, header: Header, fit: InputSpec | None = None) -> Pixels:
    """Returns a file's first frame, upright. With `fit`, it is resized to fit that input."""
    pixels = _as_stored(data, header)
    if fit:  # resizing comes first, so that there are fewer pixels to rotate
        width, height = fitted_size(fit, header.upright)
        pixels = resize(pixels, *((height, width) if header.orientation > 4 else (width, height)))
    return upright(pixels, header.orientation)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Applies an EXIF orientation."""
    return _UPRIGHT[orientation](pixels)


def fit_pixels(rgb: Pixels, fit: InputSpec) -> Pixels:
    """Resizes a picture to the size that it has in a network's input, without any padding."""
    return resize(rgb, *fitted_size(fit, rgb.shape[1::-1]))


@lru_cache(256)  # NumPy is slow at so small a sum, and a camera's frames are all of one size.
def fitted_size(fit: InputSpec, size: tuple[int, int]) -> tuple[int, int]:
    """Returns the width and height that a picture of this size has in a network's input."""
    _, _, width, height = fit.place(size).tolist()
    return width, height


def from_pillow(image: Image.Image) -> Pixels:
    """Returns an image's pixels, upright. This may be when Pillow first reads its file."""
    with pillow_errors():
        return upright(to_rgb(image), orientation_of(image))


def check_array(array: NDArray[Any]) -> None:
    """Raises BadImage unless the array holds gray, RGB or RGBA pixels."""
    shaped = array.ndim >= 2 and array.size and array.shape[2:] in ((), (1,), (3,), (4,))
    if array.dtype != np.uint8 or not shaped:
        raise BadImage(
            f"the image is an array of {array.dtype} with shape {list(array.shape)}; "
            "give uint8 RGB pixels with shape [height, width, 3]"
        )


def array_to_rgb(array: NDArray[Any]) -> Pixels:
    """Returns a gray, RGB or RGBA array as RGB, and refuses any other."""
    check_array(array)
    channels = array.shape[2:]
    if channels == (3,):
        return array
    return to_rgb(Image.fromarray(array[..., 0] if channels == (1,) else array))


def _as_stored(data: bytes, header: Header) -> Pixels:
    if header.format == "JPEG":
        return decode_jpeg(data, header)
    if header.format == "PNG":
        return decode_png(data)
    if header.format in ("HEIF", "AVIF"):
        heif.check_complete(data)
    with open_image(io.BytesIO(data)) as image:
        if header.format == "TIFF":
            _check_strips(image)
        return to_rgb(image)


def _check_strips(tiff: Any) -> None:
    """Pillow leaves black whatever the strips of an uncompressed TIFF do not cover."""
    extents = (strip.extents for strip in tiff.tile)
    if sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in extents) < tiff.width * tiff.height:
        raise cut_short("its strips do not cover it")


def resize(pixels: Any, width: int, height: int) -> Pixels:
    """Resizes bilinearly with no antialiasing, as in training and as the GPU's kernel does."""
    if pixels.shape[:2] != (height, width):
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.ascontiguousarray(pixels)
