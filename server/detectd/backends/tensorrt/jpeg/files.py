"""A batch's JPEG files on the GPU, where scan.cu reads them and says which are sound."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd_plugins.cuda import Kernel

Table = NDArray[np.void]

THREADS = 256
FILE = np.dtype(  # struct File in header.cuh
    [
        *((name, np.uint64) for name in ("data", "rgb", "coefficients")),
        *((name, np.int32) for name in ("length", "width", "height", "sound")),
        ("layout", np.int32, 8),
    ]
)
# For one batch's files. The most pixels that a batch may have take about a third of it.
ROOM = 32 << 20
_WINDOW_BYTES = THREADS * 272 * 9 // 8 + 24  # struct Window in scan.cu
_ALIGNMENT = 16

# Unlike ctypes.memmove it keeps the GIL, which takes longer to get back than a frame to copy.
_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcpy", ctypes.PyDLL(None))
)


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
        targets = (self._host.ctypes.data + self._first + starts).tolist()
        for copy in zip(targets, jobs["address"].tolist(), table["length"].tolist(), strict=True):
            _copy(*copy)

    def upload(self, stream: Any) -> None:
        cuda.memcpy_htod_async(self._device, self._host[: self._used], stream)

    def fetch_verdicts(self, stream: Any) -> None:
        cuda.memcpy_dtoh_async(self.table, self._device, stream)
        self._judged.record(stream)

    def sound(self) -> NDArray[np.bool_]:
        """Waits for the verdicts."""
        self._judged.synchronize()
        return self.table["sound"] != 0

    def close(self) -> None:
        self._device.free()
