"""A batch's JPEG files on the GPU, where scan.cu reads them and says which are sound."""

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd.errors import BackendError
from detectd_plugins.cuda import Kernel, to_device, to_host

Table = NDArray[np.void]

THREADS = 256
FILE = np.dtype(  # struct File in header.cuh
    [
        *((name, np.uint64) for name in ("data", "rgb", "coefficients")),
        *((name, np.int32) for name in ("length", "width", "height", "sound")),
        ("layout", np.int32, 8),
    ]
)
# For one batch's files. The most pixels that a batch may have take about half of it.
ROOM = 48 << 20
_WINDOW_BYTES = THREADS * 272 * 9 // 8 + 24  # struct Window in scan.cu
_ALIGNMENT = 16
_LIBC = ctypes.CDLL(None, use_errno=True)


def _copy_each(targets: NDArray[Any], sources: NDArray[Any], lengths: NDArray[Any]) -> None:
    """Many copies in one call. A loop would hold the GIL, or fight for it, as other lanes wait."""
    pieces = np.empty((2, len(lengths), 2), np.uint64)  # two arrays of struct iovec
    pieces[0, :, 0], pieces[1, :, 0], pieces[:, :, 1] = targets, sources, lengths
    local, remote = (ctypes.c_void_p(side.ctypes.data) for side in pieces)
    count, flags = ctypes.c_ulong(len(lengths)), ctypes.c_ulong(0)
    if _LIBC.process_vm_readv(os.getpid(), local, count, remote, count, flags) != lengths.sum():
        raise BackendError(f"process_vm_readv failed: {os.strerror(ctypes.get_errno())}")


def scan_kernel(keep: bool) -> Kernel:
    return Kernel(Path(__file__).with_name("scan.cu"), "read_scan", _WINDOW_BYTES, KEEP=keep)


def pack(sizes: NDArray[np.int64], alignment: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where pieces of these sizes start and end, one after another."""
    padded = -(-sizes // alignment) * alignment
    ends = padded.cumsum()
    return ends - padded, ends


class Files:
    """A lane's own. For one thread at a time, on which the CUDA context must be current."""

    def __init__(self, most: int) -> None:
        self._first = -(-most * FILE.itemsize // _ALIGNMENT) * _ALIGNMENT  # the table goes before
        self._host = cuda.pagelocked_empty(self._first + ROOM, np.uint8)
        self._device = cuda.mem_alloc(self._host.nbytes)
        self._table = self._host[: most * FILE.itemsize].view(FILE)
        self._judged = cuda.Event(cuda.event_flags.DISABLE_TIMING)
        self.address = int(self._device)  # of the table
        self.table = self._table[:0]

    def gather(self, jobs: Table) -> None:
        """Copy the files together. One that does not fit is left empty, and so unsound."""
        table = self.table = self._table[: len(jobs)]
        starts, ends = pack(jobs["length"].astype(np.int64), _ALIGNMENT)
        table["width"], table["height"] = jobs["width"], jobs["height"]
        table["data"] = self.address + self._first + starts
        table["length"] = jobs["length"] * (ends <= ROOM)
        self._used = self._first + ends[-1]
        _copy_each(self._host.ctypes.data + self._first + starts, jobs["address"], table["length"])

    def upload(self, stream: Any) -> None:
        to_device(self.address, self._host[: self._used], stream.handle)

    def fetch_verdicts(self, stream: Any) -> None:
        to_host(self.table, self.address, stream.handle)
        self._judged.record(stream)

    def sound(self) -> NDArray[np.bool_]:
        """Waits for the verdicts."""
        if not self._judged.query():  # which keeps the GIL
            self._judged.synchronize()
        return self.table["sound"] != 0

    def close(self) -> None:
        self._device.free()
