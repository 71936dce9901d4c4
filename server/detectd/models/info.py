"""What the rest of the server knows about a model. Front ends import this, so it stays light."""

from collections.abc import Callable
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
    # Both "letterbox" and "mask" keep the aspect ratio, and pad the rest of the input. A masked
    # image sits top left. Its network is told the image's size, ignores the padding, and measures
    # boxes against the image alone.
    resize: Literal["stretch", "letterbox", "mask"] = "stretch"
    anchor: Literal["center", "top-left"] = "center"  # where a letterboxed image lies
    pad: tuple[float, ...] | None = None  # a letterbox's colour, from 0 to 255; None is `mean`
    short_side: int | None = None  # if the aspect ratio is kept, a limit on the shorter side
    # A network that takes several sizes lists them here, as width and height, smallest first. An
    # image is still fitted into `width` and `height`, and then padded to the first canvas that
    # holds it. So its boxes never depend on which other images share its batch.
    canvases: tuple[tuple[int, int], ...] = ()

    @property
    def padding(self) -> tuple[float, ...]:
        """The padding's value in each channel of the network's input, after normalising."""
        channels = zip(self.pad or self.mean, self.mean, self.scale, strict=True)
        return tuple((value - mean) * scale for value, mean, scale in channels)

    def place(self, sizes: ArrayLike) -> NDArray[np.int32]:
        """Takes images' widths and heights, and returns x, y, width and height on the canvas."""
        sizes = np.asarray(sizes)
        canvas = np.array([self.width, self.height])
        placed = np.zeros((*sizes.shape[:-1], 4), np.int32)
        if self.resize == "stretch":
            placed[..., 2:] = canvas
        else:
            zoom = (canvas / sizes).min(axis=-1, keepdims=True)
            if self.short_side:
                zoom = np.minimum(zoom, self.short_side / sizes.min(axis=-1, keepdims=True))
            placed[..., 2:] = np.maximum(np.rint(sizes * zoom), 1)
        if self.resize == "letterbox" and self.anchor == "center":
            placed[..., :2] = (self.canvas_size(placed) - placed[..., 2:]) // 2
        return placed

    def canvas_index(self, placed: NDArray[np.int32]) -> NDArray[np.intp]:
        """Returns which of `canvases` each image runs on, or 0 if there is only one size."""
        canvases = self.canvases or [(self.width, self.height)]
        return (placed[..., None, 2:] <= np.array(canvases)).all(axis=-1).argmax(axis=-1)

    def canvas_size(self, placed: NDArray[np.int32]) -> NDArray[np.int_]:
        """Returns the width and height of each image's canvas, or one pair if all are alike."""
        if not self.canvases:
            return np.array([self.width, self.height])
        return np.array(self.canvases)[self.canvas_index(placed)]

    def unplace(self, placed: NDArray[np.int32]) -> Callable[[NDArray[np.float32]], None]:
        """Returns what rewrites the network's [N, K, 6] rows to fractions of these images.

        The two steps are apart so that the first can be done while the network runs.
        """
        steps = []
        if self.resize == "letterbox":
            steps = [
                (np.multiply, self.canvas_size(placed)[..., None, [0, 1, 0, 1]].astype(np.float32)),
                (np.subtract, placed[:, None, [0, 1, 0, 1]].astype(np.float32)),
                (np.divide, placed[:, None, [2, 3, 2, 3]].astype(np.float32)),
            ]

        def rewrite(rows: NDArray[np.float32]) -> None:
            corners = rows[..., :4].copy()  # NumPy is quicker on a whole array than on a view.
            for operation, operand in steps:
                operation(corners, operand, out=corners)
            np.minimum(np.maximum(corners, 0), 1, out=rows[..., :4])

        return rewrite


class ModelInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    labels: tuple[str, ...]  # by class id, the background included
    input: InputSpec
    threshold: float = 0.5  # for requests that give none
    fixed_iou: bool = False  # set for old engine files, whose graphs take no IoU from a request
    digest: str = ""  # "sha256:" and the hash of the file that holds the weights
