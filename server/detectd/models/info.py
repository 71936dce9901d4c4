"""What the rest of the server knows about a model. Front ends import this, so it stays light."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict


class InputSpec(BaseModel):
    """How an upright image becomes the network's input: pixel = (value - mean) * scale."""

    model_config = ConfigDict(frozen=True)

    width: int
    height: int
    channels: Literal["bgr", "rgb", "gray"]
    mean: tuple[float, ...]  # one per channel, in `channels` order
    scale: tuple[float, ...]
    # Both "letterbox" and "mask" keep the aspect ratio, and pad with zeros after normalising.
    # A letterbox is centred. A masked image sits top left, and the network, told its size,
    # ignores the padding and measures boxes against the image alone.
    resize: Literal["stretch", "letterbox", "mask"] = "stretch"

    def place(self, sizes: ArrayLike) -> NDArray[np.int32]:
        """Where images of these [..., (width, height)] lie in the input: [..., (x, y, w, h)]."""
        sizes = np.asarray(sizes)
        canvas = np.array([self.width, self.height])
        placed = np.zeros((*sizes.shape[:-1], 4), np.int32)
        if self.resize == "stretch":
            placed[..., 2:] = canvas
        else:
            zoom = (canvas / sizes).min(axis=-1, keepdims=True)
            placed[..., 2:] = np.maximum(np.rint(sizes * zoom), 1)
        if self.resize == "letterbox":
            placed[..., :2] = (canvas - placed[..., 2:]) // 2
        return placed

    def unplace(self, rows: NDArray[np.float32], placed: NDArray[np.int32]) -> None:
        """Rewrite the network's [N, K, 6] rows so that corners are fractions of the image."""
        corners = rows[..., :4]
        if self.resize == "letterbox":
            corners *= (self.width, self.height) * 2
            corners -= placed[:, None, [0, 1, 0, 1]]
            corners /= placed[:, None, [2, 3, 2, 3]]
        corners.clip(0, 1, out=corners)


class ModelInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    labels: tuple[str, ...]  # by class id, the background included
    input: InputSpec
