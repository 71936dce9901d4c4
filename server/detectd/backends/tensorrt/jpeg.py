"""Decodes batches of baseline JPEGs with nvJPEG, on the hardware decoder where the GPU has one."""

import ctypes
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache

import numpy as np
from cuda import pathfinder
from numpy.typing import NDArray

from detectd.backends.base import Decoder
from detectd.errors import BackendError

# From nvjpeg.h
_BACKENDS = {Decoder.NVJPEG_HARDWARE: 3, Decoder.NVJPEG_CUDA: 2}
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # as libjpeg does
_OUTPUT_RGBI = 5
_CSS_444 = 0
_IMAGE = np.dtype([("channel", np.uint64, 4), ("pitch", np.uint64, 4)])


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(
        pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13"
    )
    library.nvjpegDecodeBatched.argtypes = [c_void_p] * 6
    return library


class JpegDecoder:
    """For one thread at a time, on which the CUDA context must be current."""

    def __init__(self, kind: Decoder, handle: c_void_p) -> None:
        self.kind, self._handle, self._state = kind, handle, c_void_p()
        self._batch = 0
        if status := _library().nvjpegJpegStateCreate(handle, byref(self._state)):
            raise BackendError(f"nvJPEG cannot create a decoder (status {status})")
        if kind == Decoder.NVJPEG_HARDWARE:
            # Any size turns on its memory pool, without which every batch allocates.
            _library().nvjpegDecodeBatchedPreAllocate(
                handle, self._state, 1, 1, 1, _CSS_444, _OUTPUT_RGBI
            )

    @classmethod
    def open(cls, *kinds: Decoder) -> "JpegDecoder":
        """The first of `kinds` that this GPU has."""
        for kind in kinds:
            handle, flags = c_void_p(), c_uint(_UPSAMPLING_WITH_INTERPOLATION)
            status = _library().nvjpegCreateEx(_BACKENDS[kind], None, None, flags, byref(handle))
            if not status:
                return cls(kind, handle)
        raise BackendError(f"nvJPEG cannot start on this GPU (status {status})")

    def decode(self, jobs: NDArray[np.void], pictures: NDArray[np.void], stream: int) -> bool:
        """Enqueue each job's RGB for its picture's address. One bad file fails them all."""
        library, count = _library(), len(jobs)
        if count != self._batch:
            self._batch = count
            library.nvjpegDecodeBatchedInitialize(
                self._handle, self._state, c_int(count), 1, _OUTPUT_RGBI
            )
        files, lengths = jobs["address"].copy(), jobs["length"].astype(np.uint64)
        images = np.zeros(count, _IMAGE)
        images["channel"][:, 0], images["pitch"][:, 0] = pictures["pixels"], pictures["pitch"]
        tables = (table.ctypes.data for table in (files, lengths, images))
        if library.nvjpegDecodeBatched(self._handle, self._state, *tables, stream):
            self._batch = 0  # a failure leaves the state to be initialised again
            return False
        return True

    def close(self) -> None:
        _library().nvjpegJpegStateDestroy(self._state)
        _library().nvjpegDestroy(self._handle)
