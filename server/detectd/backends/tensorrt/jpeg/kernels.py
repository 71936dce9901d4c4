"""Our own decoder: for GPUs with no hardware one, and for the batches that find it busy.

Every scan must be read on the GPU anyway (see hardware.py), which is the hard half of decoding.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pycuda.driver as cuda

from detectd.backends.base import Decoder
from detectd.backends.tensorrt.jpeg.files import FILE, THREADS, Files, Table, pack, scan_kernel
from detectd_plugins.cuda import Kernel, enqueue

SOURCE = Path(__file__).with_name("pixels.cu")
# For the coefficients of the files that decode together: 14 frames of 1080p, or 29 megapixels.
ROOM = 168 << 20
_BYTES_PER_PIXEL = 3 * 2  # at most: when no component is halved
_MCU = 16  # pixels a side, at most
_BLOCKS = 2048  # of a launch: enough to fill a large GPU


class KernelDecoder:
    kind = Decoder.CUDA

    def __init__(self) -> None:
        self._scan = scan_kernel(keep=True)
        self._stages = [Kernel(SOURCE, name) for name in ("transform", "colour")]
        self._coefficients = cuda.mem_alloc(ROOM)
        self._finished = cuda.Event(cuda.event_flags.DISABLE_TIMING)  # with them

    def decode(self, jobs: Table, pictures: Table, files: Files, stream: Any) -> list[int]:
        files.gather(jobs)
        width, height = (-(-jobs[side].astype(np.int64) // _MCU) for side in ("width", "height"))
        sizes = width * height * (_MCU * _MCU * _BYTES_PER_PIXEL)
        too_large = sizes > ROOM
        files.table["length"][too_large] = sizes[too_large] = 0
        files.table["rgb"] = pictures["pixels"]

        starts, ends = pack(sizes, 1)
        rounds, first = [], 0
        while first < len(jobs):
            last = int(ends.searchsorted(starts[first] + ROOM, side="right"))
            offsets = starts[first:last] - starts[first]
            files.table["coefficients"][first:last] = int(self._coefficients) + offsets
            rounds.append((first, last - first, int(ends[last - 1] - starts[first])))
            first = last
        files.upload(stream)
        stream.wait_for_event(self._finished)
        for first, count, size in rounds:
            table = files.address + first * FILE.itemsize
            enqueue("cuMemsetD8Async", int(self._coefficients), 0, size, stream.handle)
            self._scan((count,), THREADS, stream.handle, table, urgent=True)
            for stage in self._stages:
                stage((-(-_BLOCKS // count), count), THREADS, stream.handle, table, urgent=True)
        self._finished.record(stream)
        files.fetch_verdicts(stream)
        return []

    def close(self) -> None:
        self._coefficients.free()
