"""The hardware JPEG decoder of data-centre GPUs, through nvJPEG."""

import ctypes
from ctypes import byref, c_void_p
from functools import cache
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda import pathfinder

from detectd.backends.base import Decoder
from detectd.backends.tensorrt.device import new_stream
from detectd.backends.tensorrt.jpeg.files import THREADS, Files, Table, scan_kernel
from detectd.errors import BackendError

# From nvjpeg.h
_BACKEND_HARDWARE = 3
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # gives libjpeg's pixels
_OUTPUT_RGBI = 5
_CSS_444 = 0
_IMAGE = np.dtype([("channel", np.uint64, 4), ("pitch", np.uint64, 4)])


@cache
def _nvjpeg() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13")


class NvJpeg:
    """One nvJPEG state. The CUDA context must be current on the calling thread."""

    def __init__(self, handle: c_void_p) -> None:
        state, self._batch = c_void_p(), 0
        if status := _nvjpeg().nvjpegJpegStateCreate(handle, byref(state)):
            raise BackendError(f"nvJPEG cannot create a decoder (status {status})")
        self._state = handle, state
        # Any size turns on its memory pool, without which every batch allocates.
        _nvjpeg().nvjpegDecodeBatchedPreAllocate(*self._state, 1, 1, 1, _CSS_444, _OUTPUT_RGBI)

    @classmethod
    def open(cls) -> "NvJpeg | None":
        """None where there is no hardware decoder."""
        handle, flags = c_void_p(), _UPSAMPLING_WITH_INTERPOLATION
        failed = _nvjpeg().nvjpegCreateEx(_BACKEND_HARDWARE, None, None, flags, byref(handle))
        return None if failed else cls(handle)

    def decode(self, jobs: Table, pictures: Table, stream: Any) -> list[int]:
        """Enqueue each job's RGB for its picture's address, and return the jobs that it refuses."""
        if len(jobs) != self._batch:
            self._batch = len(jobs)
            _nvjpeg().nvjpegDecodeBatchedInitialize(*self._state, len(jobs), 1, _OUTPUT_RGBI)
        images = np.zeros(len(jobs), _IMAGE)
        images["channel"][:, 0], images["pitch"][:, 0] = pictures["pixels"], pictures["pitch"]
        tables = jobs["address"].copy(), jobs["length"].astype(np.uint64), images
        pointers = (c_void_p(table.ctypes.data) for table in tables)
        if not _nvjpeg().nvjpegDecodeBatched(*self._state, *pointers, c_void_p(stream.handle)):
            return []
        self._batch = 0  # a failure leaves the state to be initialised again
        if len(jobs) == 1:
            return [0]
        # One bad file fails its whole batch: halve it until those at fault stand alone.
        half = len(jobs) // 2
        refused = self.decode(jobs[:half], pictures[:half], stream)
        stream.synchronize()
        return refused + [half + i for i in self.decode(jobs[half:], pictures[half:], stream)]

    def close(self) -> None:
        handle, state = self._state
        _nvjpeg().nvjpegJpegStateDestroy(state)
        _nvjpeg().nvjpegDestroy(handle)


class HardwareDecoder:
    """nvJPEG, with a check beside it.

    The hardware stops where a file's data does, reports success, and hands over the rest of an
    earlier picture, from memory that we cannot clear. Only reading the whole scan finds that out.
    """

    kind = Decoder.NVJPEG_HARDWARE

    def __init__(self, nvjpeg: NvJpeg) -> None:
        self._nvjpeg, self._check, self._aside = nvjpeg, scan_kernel(keep=False), new_stream()
        self._finished = cuda.Event(cuda.event_flags.DISABLE_TIMING)  # with its last batch

    def decode(self, jobs: Table, pictures: Table, files: Files, stream: Any) -> list[int]:
        if not self._finished.query():
            self._finished.synchronize()
        refused = self._nvjpeg.decode(jobs, pictures, stream)
        self._finished.record(stream)
        files.gather(jobs)
        files.upload(self._aside)
        self._check((len(jobs),), THREADS, self._aside.handle, files.address, urgent=True)
        files.fetch_verdicts(self._aside)
        return refused

    def close(self) -> None:
        self._nvjpeg.close()
