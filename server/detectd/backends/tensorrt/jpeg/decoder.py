"""Launches the kernels that turn a staged batch's JPEGs into pixels that fit the network."""

from typing import Any

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd.backends.base import JPEG_BYTES
from detectd.backends.tensorrt.jpeg import shape
from detectd.backends.tensorrt.jpeg.shape import BLOCK_BYTES, FILE_BYTES, LINK_BYTES, ROOM, THREADS
from detectd.backends.tensorrt.staging import PICTURE
from detectd.models.info import InputSpec
from detectd_plugins.cuda import Kernel, enqueue
from detectd_plugins.launch import ceil_div, round_up

_TRANSFORM_BLOCKS = 2048  # enough to fill a large GPU


class JpegDecoder:
    """A lane's own. For one thread at a time, on which the CUDA context must be current."""

    def __init__(self, spec: InputSpec, most: int) -> None:
        self._scan = Kernel(shape.SCAN, "read_scan", shape.WINDOW_BYTES, **shape.MACROS)
        self._undo_differences, self._transform, self._resize = (
            Kernel(shape.PIXELS, name, **shape.MACROS)
            for name in ("undo_differences", "transform", "resize")
        )
        self._resize_blocks = ceil_div(spec.width * spec.height, THREADS)
        self._room = cuda.mem_alloc(ROOM)
        self._notes = cuda.mem_alloc(most * (FILE_BYTES + LINK_BYTES * shape.windows(JPEG_BYTES)))
        # The kernels read and write these two where they are, which saves a copy each way.
        self._places = cuda.pagelocked_zeros(most, np.uint64)
        self.failed: NDArray[np.bool_] = cuda.pagelocked_zeros(most, np.bool_)
        self._addresses = self._places.ctypes.data, self.failed.ctypes.data

    def decode(self, jobs: NDArray[np.void], pictures: int, stream: Any) -> None:
        """Enqueue the work on the jobs' table at `pictures`. Once it is done, `failed` tells of
        the JPEGs that are damaged, too large or too odd. Their pixels are some earlier picture's.
        """
        # Three blocks for 64 pixels at most, since a file's sampling is not known here.
        area = (jobs["width"] + np.int64(15)) * (jobs["height"] + 15) * jobs["jpeg"]
        sizes = np.minimum(round_up(area * 3 * BLOCK_BYTES // 64, 256), ROOM)
        ends = sizes.cumsum()
        starts, first = ends - sizes, 0
        while first < len(jobs):
            last = int(ends.searchsorted(starts[first] + ROOM, side="right"))
            self._places[first:last] = starts[first:last] + (int(self._room) - starts[first])
            longest = int((jobs["length"] * jobs["jpeg"])[first:last].max())
            self._enqueue(pictures, first, last - first, shape.windows(longest), stream.handle)
            first = last

    def close(self) -> None:
        self._room.free()
        self._notes.free()

    def _enqueue(self, pictures: int, first: int, count: int, windows: int, stream: int) -> None:
        pictures += first * PICTURE.itemsize
        places, failed = self._addresses[0] + 8 * first, self._addresses[1] + first
        files = int(self._notes)
        links = files + count * FILE_BYTES
        enqueue("cuMemsetD8Async", files, 0, links - files + count * windows * LINK_BYTES, stream)
        for kernel, grid, *more in (
            (self._scan, (count, windows), links, places),
            (self._undo_differences, (count,), failed),
            (self._transform, (ceil_div(_TRANSFORM_BLOCKS, count), count)),
            (self._resize, (self._resize_blocks, count)),
        ):
            kernel(grid, THREADS, stream, pictures, files, *more, urgent=True)
