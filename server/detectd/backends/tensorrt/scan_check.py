"""Finds the JPEGs whose data is cut or damaged, while nvJPEG decodes them. See scan_check.cu."""

import ctypes
from pathlib import Path

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd.backends.tensorrt.device import new_stream
from detectd_plugins.cuda import Kernel

SOURCE = Path(__file__).with_suffix(".cu")
FILE = np.dtype([("data", np.uint64), ("length", np.int32), ("whole", np.int32)])
# For one batch's files. The most pixels that a batch may have take about a third of it.
ROOM = 32 << 20
_THREADS, _SHARED = 512, 512 * 132 + 32  # THREADS, and WINDOW + MARGIN
_ALIGNMENT = 4


class ScanCheck:
    """For one thread at a time, on which the CUDA context must be current."""

    def __init__(self, most: int) -> None:
        self._kernel, self._stream = Kernel(SOURCE, "scan_check", _SHARED), new_stream()
        self._first = most * FILE.itemsize  # the table goes before the files, in the same copy
        self._host = cuda.pagelocked_empty(self._first + ROOM, np.uint8)
        self._device = cuda.mem_alloc(self._host.nbytes)
        self._files = self._host[: self._first].view(FILE)

    def start(self, jobs: NDArray[np.void]) -> None:
        lengths = jobs["length"].astype(np.int64)
        padded = -(-lengths // _ALIGNMENT) * _ALIGNMENT
        starts = self._first + padded.cumsum() - padded
        lengths[starts + padded > self._host.nbytes] = 0  # which fails the check
        files = self._files[: len(jobs)]
        files["data"], files["length"] = int(self._device) + starts, lengths
        targets = self._host.ctypes.data + starts
        for copy in zip(targets.tolist(), jobs["address"].tolist(), lengths.tolist(), strict=True):
            _copy(*copy)
        stream = self._stream
        cuda.memcpy_htod_async(self._device, self._host[: starts[-1] + padded[-1]], stream)
        self._kernel((len(jobs),), _THREADS, stream.handle, int(self._device))
        cuda.memcpy_dtoh_async(files, self._device, stream)

    def whole(self, count: int) -> NDArray[np.bool_]:
        """The verdicts, once they are in."""
        self._stream.synchronize()
        return self._files["whole"][:count] != 0


# Unlike ctypes.memmove it keeps the GIL, which takes longer to get back than a frame to copy.
_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcpy", ctypes.PyDLL(None))
)
