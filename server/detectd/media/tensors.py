"""Turns pixels into a network's input tensors. The GPU's preprocessing kernel does the same."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detectd.media.decode import Pixels, fit_pixels
from detectd.models.info import InputSpec
from detectd.models.model import EXTENT, IMAGE, THRESHOLD

_BT601 = np.array([[0.299, 0.587, 0.114]], np.float32)


def network_inputs(
    rgb: Pixels, spec: InputSpec, threshold: float, iou: float = 0.0
) -> dict[str, NDArray[np.float32]]:
    """Returns a batch of one. A masked image is not padded, since the CPU takes any size."""
    pixels = fit_pixels(rgb, spec)
    height, width, _ = pixels.shape
    x, y, canvas_width, canvas_height = _position(spec, width, height)
    image = np.empty((1, len(spec.mean), canvas_height, canvas_width), np.float32)
    if (canvas_width, canvas_height) != (width, height):
        image[0] = np.reshape(spec.padding, (-1, 1, 1))
    placed = image[0, :, y : y + height, x : x + width]
    mean, scale = np.array([spec.mean, spec.scale], np.float32)[..., None, None]
    np.subtract(_planes(pixels, spec.channels), mean, out=placed)
    if set(spec.scale) != {1}:
        placed *= scale
    return {
        IMAGE: image,
        THRESHOLD: np.array([[threshold, iou]], np.float32),
        EXTENT: np.array([[width, height]], np.float32),
    }


@lru_cache
def _position(spec: InputSpec, width: int, height: int) -> tuple[int, ...]:
    """Returns the x and y of a fitted picture, and the width and height of its canvas."""
    place = spec.place((width, height))
    canvas = place[2:] if spec.resize == "mask" else spec.canvas_size(place)
    return *place[:2].tolist(), *canvas.tolist()


def _planes(rgb: Pixels, channels: str) -> NDArray[Any]:
    """Returns the pixels as [channels, height, width]."""
    if channels == "gray":
        return cv2.transform(rgb.astype(np.float32), _BT601)[None]
    planes = np.empty((3, *rgb.shape[:2]), np.uint8)
    cv2.split(rgb, list(planes[::-1] if channels == "bgr" else planes))
    return planes
