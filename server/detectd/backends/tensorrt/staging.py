"""Takes a batch to the GPU: a table of its pictures, and in the same copy their JPEG files."""

import ctypes
import os
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.backends.base import JOB, JPEG_BYTES
from detectd.errors import BackendError
from detectd.models.info import InputSpec
from detectd_plugins.cuda import check, to_device
from detectd_plugins.launch import round_up

PICTURE = np.dtype(  # struct Picture in picture.cuh
    [("job", JOB), ("placed", np.int32, 4), ("fitted", np.uint64)]
)
_ALIGNMENT = 16
_LIBC = ctypes.CDLL(None, use_errno=True)


class Staging:
    """A lane's own. For one thread at a time, on which the CUDA context must be current."""

    def __init__(self, spec: InputSpec, most: int) -> None:
        self._spec = spec
        self._first = round_up(most * PICTURE.itemsize, _ALIGNMENT)
        self._host = cuda.pagelocked_empty(self._first + JPEG_BYTES + most * _ALIGNMENT, np.uint8)
        self._slot = 3 * spec.width * spec.height
        self._device = cuda.mem_alloc(self._host.nbytes + most * self._slot)
        self._host_address, self.address = self._host.ctypes.data, int(self._device)
        self._table = self._host[: most * PICTURE.itemsize].view(PICTURE)
        self._table["fitted"] = self.address + self._host.nbytes + self._slot * np.arange(most)

    def upload(self, jobs: NDArray[np.void], stream: Any) -> NDArray[np.void]:
        """Returns the table, whose copy is at `address`."""
        jpeg = jobs["jpeg"]
        lengths = jobs["length"].astype(np.int64) * jpeg
        padded = round_up(lengths, _ALIGNMENT)
        ends = padded.cumsum() + self._first
        starts = ends - padded
        if ends[-1] > len(self._host):
            raise BackendError(f"{ends[-1]} bytes of JPEGs are more than a lane holds")
        _copy_each(self._host_address + starts, jobs["address"], lengths)

        table = self._table[: len(jobs)]
        table["job"] = jobs
        table["job"]["address"] = self.address + starts
        sizes = np.array((jobs["width"], jobs["height"]))
        table["placed"] = self._spec.place(np.where(jobs["orientation"] > 4, sizes[::-1], sizes).T)
        to_device(self.address, self._host[: ends[-1]], stream.handle)
        if not jpeg.all():
            self._upload_pixels(jobs[~jpeg], table["fitted"][~jpeg], stream)
        return table

    def _upload_pixels(self, jobs: NDArray[np.void], slots: NDArray[Any], stream: Any) -> None:
        for slot, (source, length, *_) in zip(slots.tolist(), jobs.tolist(), strict=True):
            check(driver.cuMemcpyHtoDAsync(slot, source, min(length, self._slot), stream.handle))

    def close(self) -> None:
        self._device.free()


def _copy_each(targets: NDArray[Any], sources: NDArray[Any], lengths: NDArray[Any]) -> None:
    """Many copies in one call. A loop would hold the GIL, or fight for it, as other lanes wait."""
    pieces = np.empty((2, len(lengths), 2), np.uint64)  # two arrays of struct iovec
    pieces[0, :, 0], pieces[1, :, 0], pieces[:, :, 1] = targets, sources, lengths
    local, remote = (ctypes.c_void_p(side.ctypes.data) for side in pieces)
    count, flags = ctypes.c_ulong(len(lengths)), ctypes.c_ulong(0)
    if _LIBC.process_vm_readv(os.getpid(), local, count, remote, count, flags) != lengths.sum():
        raise BackendError(f"process_vm_readv failed: {os.strerror(ctypes.get_errno())}")
