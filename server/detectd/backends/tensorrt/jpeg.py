"""nvJPEG's two decoders: the hardware one, which few GPUs have, and the one in CUDA kernels.

Both write a job's RGB to its picture's address, and return the jobs that they refuse. The CUDA
context must be current on the calling thread.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda import pathfinder
from numpy.typing import NDArray

from detectd.backends.base import Decoder
from detectd.errors import BackendError

Table = NDArray[np.void]

# Two batches keep the hardware's engines busy. With more in flight, it loses a seventh of its rate.
HARDWARE_BATCHES = 2
# When the hardware is busy, files this long on average go to the CUDA decoder rather than wait.
_OVERFLOW_BYTES = 96 << 10

# From nvjpeg.h
_BACKEND_GPU_HYBRID, _BACKEND_HARDWARE = 2, 3
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # gives libjpeg's pixels
_OUTPUT_RGBI = 5
_CSS_444 = 0
_IMAGE = np.dtype([("channel", np.uint64, 4), ("pitch", np.uint64, 4)])


@cache
def _nvjpeg() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13")


class Decoders:
    """Lends a backend's lanes its decoders."""

    def __init__(self, lanes: int) -> None:
        self._owned: list[tuple[str, c_void_p]] = []
        flags = (None, None, _UPSAMPLING_WITH_INTERPOLATION)
        try:
            self.handle = self.create("CreateEx", "Destroy", _BACKEND_HARDWARE, *flags)
            self.hardware = True
        except BackendError:
            self.handle = self.create("CreateEx", "Destroy", _BACKEND_GPU_HYBRID, *flags)
            self.hardware = False
        self._hardware: SimpleQueue[Any] = SimpleQueue()
        self._cuda: SimpleQueue[Any] = SimpleQueue()
        for _ in range(HARDWARE_BATCHES * self.hardware):
            self._hardware.put((HardwareDecoder(self), cuda.Event(cuda.event_flags.DISABLE_TIMING)))
        for _ in range(lanes):
            self._cuda.put((CudaDecoder(self), cuda.Event(cuda.event_flags.DISABLE_TIMING)))

    @contextmanager
    def lend(self, jobs: Table, stream: Any) -> Iterator["HardwareDecoder | CudaDecoder"]:
        """The borrower may give the decoder back while `stream` is still at work with it."""
        patient = self.hardware and jobs["length"].sum() < _OVERFLOW_BYTES * len(jobs)
        try:
            shelf, (decoder, idle) = self._hardware, self._hardware.get(block=patient)
        except Empty:
            shelf, (decoder, idle) = self._cuda, self._cuda.get()
        try:
            idle.synchronize()
            yield decoder
            idle.record(stream)
        finally:
            shelf.put((decoder, idle))

    def create(self, constructor: str, destructor: str, *arguments: Any) -> c_void_p:
        """An nvJPEG object that lives until `close`."""
        made = c_void_p()
        if status := getattr(_nvjpeg(), f"nvjpeg{constructor}")(*arguments, byref(made)):
            raise BackendError(f"nvjpeg{constructor} failed with status {status}")
        self._owned.append((destructor, made))
        return made

    def close(self) -> None:
        while self._owned:
            destructor, made = self._owned.pop()
            getattr(_nvjpeg(), f"nvjpeg{destructor}")(made)


class HardwareDecoder:
    kind = Decoder.NVJPEG_HARDWARE

    def __init__(self, owner: Decoders) -> None:
        state = owner.create("JpegStateCreate", "JpegStateDestroy", owner.handle)
        self._state, self._batch = (owner.handle, state), 0
        # Any size turns on its memory pool, without which every batch allocates.
        _nvjpeg().nvjpegDecodeBatchedPreAllocate(*self._state, 1, 1, 1, _CSS_444, _OUTPUT_RGBI)

    def decode(self, jobs: Table, pictures: Table, stream: Any) -> list[int]:
        if len(jobs) != self._batch:
            self._batch = len(jobs)
            _nvjpeg().nvjpegDecodeBatchedInitialize(*self._state, len(jobs), 1, _OUTPUT_RGBI)
        tables = jobs["address"].copy(), jobs["length"].astype(np.uint64), _images(pictures)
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


class CudaDecoder:
    """A file at a time: with fewer than some fifty, the batched call reads them on the CPU."""

    kind = Decoder.NVJPEG_CUDA

    def __init__(self, owner: Decoders) -> None:
        handle = self._handle = owner.handle
        host = owner.create("BufferPinnedCreate", "BufferPinnedDestroy", handle, None)
        device = owner.create("BufferDeviceCreate", "BufferDeviceDestroy", handle, None)
        decoder = owner.create("DecoderCreate", "DecoderDestroy", handle, _BACKEND_GPU_HYBRID)
        state = owner.create("DecoderStateCreate", "JpegStateDestroy", handle, decoder)
        self._file = owner.create("JpegStreamCreate", "JpegStreamDestroy", handle)
        self._options = owner.create("DecodeParamsCreate", "DecodeParamsDestroy", handle)
        self._state = handle, decoder, state, self._file
        _nvjpeg().nvjpegStateAttachPinnedBuffer(state, host)
        _nvjpeg().nvjpegStateAttachDeviceBuffer(state, device)
        _nvjpeg().nvjpegDecodeParamsSetOutputFormat(self._options, _OUTPUT_RGBI)

    def decode(self, jobs: Table, pictures: Table, stream: Any) -> list[int]:
        images, refused = _images(pictures), []
        for index, (address, length, *_) in enumerate(jobs.tolist()):
            image = c_void_p(images.ctypes.data + index * _IMAGE.itemsize)
            if _nvjpeg().nvjpegJpegStreamParse(
                self._handle, c_void_p(address), c_size_t(length), 0, 0, self._file
            ) or _nvjpeg().nvjpegDecodeJpeg(
                *self._state, image, self._options, c_void_p(stream.handle)
            ):
                refused.append(index)
            stream.synchronize()  # the next file takes the same buffers
        return refused


def _images(pictures: Table) -> Table:
    images = np.zeros(len(pictures), _IMAGE)
    images["channel"][:, 0], images["pitch"][:, 0] = pictures["pixels"], pictures["pitch"]
    return images
