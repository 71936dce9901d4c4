"""Launches the kernels that turn a staged batch's JPEGs into pixels that fit the network."""

from typing import Any

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd.media.frames import JPEG_BYTES, by_shape, starts_a_file
from detectd.media.jpeg import shape
from detectd.media.jpeg.scratch import Scratch
from detectd.models.info import InputSpec
from detectd_plugins.cuda import Kernel, enqueue
from detectd_plugins.launch import ceil_div, round_up

_TRANSFORM_BLOCKS = 2048  # enough to fill a large GPU
_DIFFERENCES_BLOCKS = 256


class JpegDecoder:
    """Each lane has one. One thread at a time may use it, with the CUDA context current."""

    def __init__(self, spec: InputSpec, most: int, scratch: Scratch | None = None) -> None:
        self._scan = Kernel(shape.SCAN, "read_scan", shape.WINDOW_BYTES, **shape.MACROS)
        self._undo_differences, self._transform, self._resize = (
            Kernel(shape.PIXELS, name, **shape.MACROS)
            for name in ("undo_differences", "transform", "resize")
        )
        self._squares = ceil_div(spec.width, shape.SQUARE), ceil_div(spec.height, shape.SQUARE)
        self._scratch, self._coefficient_bytes = scratch or Scratch(), by_shape(_coefficient_bytes)
        self._state = cuda.mem_alloc(_state_bytes(most, shape.windows(JPEG_BYTES)))
        self.failed: NDArray[np.bool_] = cuda.pagelocked_zeros(most, np.bool_)
        self._failed_address = self.failed.ctypes.data  # a kernel writes to this pinned memory

    def decode(self, frames: NDArray[np.void], pictures: int, stream: Any) -> None:
        """Enqueues the decoding of the frames, whose table is at the device address `pictures`.

        Once the stream has finished, `failed` marks the JPEGs that are damaged or that the kernels
        do not support. Their slots still hold an earlier picture's pixels, which must not be used.
        """
        count, handle = len(frames), stream.handle
        windows = shape.windows(min(max(frames["length"].tolist()), JPEG_BYTES))
        files, size = int(self._state), _state_bytes(count, windows)
        links, taken = files + count * shape.FILE_BYTES, files + size - 4
        enqueue("cuMemsetD8Async", files, 0, size, handle)

        def launch(kernel: Kernel, grid: tuple[int, ...], *more: int) -> None:
            kernel(grid, shape.THREADS, handle, pictures, files, *more, urgent=True)

        needed = min(self._coefficient_bytes(frames), self._scratch.size)
        with self._scratch.borrow(needed, stream) as memory:
            launch(self._scan, (count, windows), links, taken, memory, needed // shape.BLOCK_BYTES)
            parts = min(windows, ceil_div(_DIFFERENCES_BLOCKS, count))
            launch(self._undo_differences, (count, parts), self._failed_address)
            launch(self._transform, (ceil_div(_TRANSFORM_BLOCKS, count), count))
            launch(self._resize, (*self._squares, count))

    def close(self) -> None:
        self._state.free()


def _coefficient_bytes(frames: NDArray[np.void]) -> int:
    """Returns the most scratch memory that these JPEGs can need, whatever their subsampling."""
    # A square of 16 pixels has at most 12 blocks, and each file's are rounded up to 64.
    across, down = ceil_div(frames["width"], 16), ceil_div(frames["height"], 16)
    squares = int(np.dot(across * starts_a_file(frames), down))
    return round_up((12 * squares + 64 * len(frames)) * shape.BLOCK_BYTES, 256)


def _state_bytes(count: int, windows: int) -> int:
    """Returns the size of read_scan's `files`, `links` and `taken`, which lie in this order."""
    return count * (shape.FILE_BYTES + windows * shape.LINK_BYTES) + 4
