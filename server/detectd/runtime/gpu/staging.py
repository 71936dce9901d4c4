"""Copies a batch to the GPU: a table that describes its pictures, and their bytes.

The device buffer holds the table and a reordered copy of it, then the JPEG files one after
another, then a slot for each picture's fitted pixels. A JPEG is decoded into its slot, and other
frames are copied there. The tiles of one JPEG share one copy of it.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.errors import BackendError
from detectd.media.frames import FRAME, JPEG_BYTES, Kind, by_shape, starts_a_file
from detectd.models.info import InputSpec
from detectd.runtime.gpu.memory import SharedBuffer
from detectd_plugins.cuda import device_attribute, enqueue
from detectd_plugins.launch import round_up

PICTURE = np.dtype(  # struct Picture in picture.cuh
    [("frame", FRAME), ("placed", np.int32, 4), ("fitted", np.uint64), ("source", np.int32)],
    align=True,
)
_ALIGNMENT = 16


def staging_size(spec: InputSpec, most: int) -> int:
    """The device memory that a Staging for up to `most` pictures claims."""
    return 2 * _table_size(most) + JPEG_BYTES + most * (_ALIGNMENT + _slot_size(spec))


def _table_size(most: int) -> int:
    return round_up(most * PICTURE.itemsize, _ALIGNMENT)


def _slot_size(spec: InputSpec) -> int:
    return round_up(3 * spec.width * spec.height, _ALIGNMENT)


class _Plan(NamedTuple):
    """A plan is the part of an upload that follows from the shapes of a batch's frames."""

    table: bytes  # Its frames' addresses and lengths are yet to be filled in.
    jpeg: NDArray[np.bool_]
    starts: NDArray[np.bool_]  # These frames each start a JPEG file.
    most_bytes: NDArray[np.int64]  # Each frame has room for so many.
    copied: NDArray[np.intp] | None  # With tiles, only these frames have bytes of their own.
    has_surfaces: bool


class Staging:
    """One thread at a time may use it, with the CUDA context current."""

    def __init__(self, spec: InputSpec, most: int, buffer: SharedBuffer | None = None) -> None:
        size = staging_size(spec, most)
        self._table, self._reordered = (cuda.pagelocked_zeros(most, PICTURE) for _ in range(2))
        self._surfaces_written = cuda.Event(cuda.event_flags.DISABLE_TIMING)
        self._claim = ExitStack()
        self.address = self._claim.enter_context((buffer or SharedBuffer()).claim(size))
        self._files = self.address + 2 * _table_size(most)
        self._slots = self.address + size - _slot_size(spec) * np.arange(most, 0, -1)
        self._table_bytes = self._table.view(np.uint8).data
        self._plan = by_shape(partial(_make_plan, spec, self._slots))

        self._copies = np.zeros((3, 1 + most), np.int64)  # targets, sources and sizes
        self._copies[:, 0] = self.address, self._table.ctypes.data, self._table.nbytes
        self._lists = [row.ctypes.data for row in self._copies]
        self._order, self._first = driver.CUmemcpyAttributes(), np.zeros(1, np.uint64)
        self._order.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._attributes = self._order.getPtr(), self._first.ctypes.data, 1
        # In a batched copy the GPU reads registered memory at its host address. Under WSL2 and
        # Docker Desktop it cannot, and the fault spoils the context. Single copies translate it.
        self._batched = bool(device_attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))

    def upload(self, frames: NDArray[np.void], stream: Any) -> NDArray[np.void]:
        """Enqueue the copies, and return the host's copy of the table."""
        count, plan = len(frames), self._plan(frames)
        targets, sources, sizes = self._copies[:, 1 : 1 + count]
        sources[:], sizes[:] = frames["address"], frames["length"]
        padded = (sizes + (_ALIGNMENT - 1)) & -_ALIGNMENT
        ends = (padded * plan.starts).cumsum() + self._files
        if ends[-1] > self._slots[0] or np.count_nonzero(sizes > plan.most_bytes):
            raise BackendError(f"a batch of {sizes.sum()} bytes is more than a lane holds")

        self._table_bytes[: len(plan.table)] = plan.table
        table = self._table[:count]
        targets[:] = np.where(plan.jpeg, ends - padded, self._slots[:count])
        table["frame"]["address"], table["frame"]["length"] = targets, sizes
        if plan.copied is not None:
            count = len(plan.copied)
            self._copies[:, 1 : 1 + count] = self._copies[:, 1 + plan.copied]
        if plan.has_surfaces:  # kernels on the default stream write these
            stream.wait_for_event(self._surfaces_written.record())
        self._copy(1 + count, stream.handle)
        return table

    def upload_reordered(self, table: NDArray[np.void], stream: Any) -> int:
        """Enqueue the copy of a second table of the same pictures, and return its address."""
        self._reordered[: len(table)] = table
        address, source = self.address + _table_size(len(self._table)), self._reordered.ctypes.data
        enqueue("cuMemcpyHtoDAsync_v2", address, source, table.nbytes, stream.handle)
        return address

    def close(self) -> None:
        self._claim.close()

    def _copy(self, copies: int, stream: int) -> None:
        if self._batched:
            arguments = *self._lists, copies, *self._attributes, stream
            enqueue("cuMemcpyBatchAsync_v2", *arguments, brief=False)
        else:
            for target, source, size in self._copies[:, :copies].T.tolist():
                enqueue("cuMemcpyAsync", target, source, size, stream, brief=False)


def _make_plan(spec: InputSpec, slots: NDArray[np.int64], frames: NDArray[np.void]) -> _Plan:
    count, kinds = len(frames), frames["kind"]
    jpeg, starts = kinds == Kind.JPEG.value, starts_a_file(frames)
    copied = starts | ~jpeg
    sides = np.array((frames["width"], frames["height"]))
    sides = np.where(frames["orientation"] > 4, sides[::-1], sides)
    crops = np.array((frames["crop_width"], frames["crop_height"]))
    table = np.zeros(count, PICTURE)
    table["frame"], table["fitted"] = frames, slots[:count]
    table["placed"] = spec.place(np.where(crops, crops, sides).T)
    table["source"] = np.maximum.accumulate(np.arange(count) * copied)
    return _Plan(
        table.tobytes(),
        jpeg,
        starts,
        most_bytes=np.where(jpeg, JPEG_BYTES, _slot_size(spec)),
        copied=None if copied.all() else np.flatnonzero(copied),
        has_surfaces=bool(kinds.max() == Kind.SURFACE.value),
    )
