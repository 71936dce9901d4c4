"""Lends a backend's decoders to its lanes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from detectd.backends.base import Decoder
from detectd.backends.tensorrt.jpeg.files import Table
from detectd.backends.tensorrt.jpeg.hardware import HardwareDecoder, NvJpeg
from detectd.backends.tensorrt.jpeg.kernels import KernelDecoder

# Two batches keep the hardware's engines busy; with more it loses a seventh of its rate.
HARDWARE_DECODERS = 2
KERNEL_DECODERS = 2
HARDWARE_ENGINES = 7
_LONG_FILE = 200 << 10


def best_for(jobs: Table) -> Decoder:
    """The hardware is quicker over a file, but the kernels take all of a batch's files at once."""
    few, long = len(jobs) <= HARDWARE_ENGINES, jobs["length"].sum() >= _LONG_FILE * len(jobs)
    return Decoder.NVJPEG_HARDWARE if few or long else Decoder.CUDA


class Decoders:
    """A decoder's `decode(jobs, pictures, files, stream)` enqueues each job's RGB for its picture.

    It returns the jobs that it refuses outright, and `files.sound()` later tells the rest.
    """

    def __init__(self, lanes: int) -> None:
        found = filter(None, (NvJpeg.open() for _ in range(min(HARDWARE_DECODERS, lanes))))
        self._free: list[HardwareDecoder | KernelDecoder] = [*map(HardwareDecoder, found)]
        self._free += [KernelDecoder() for _ in range(min(KERNEL_DECODERS, lanes))]
        self._returned = threading.Condition()

    @contextmanager
    def lend(self, kind: Decoder) -> Iterator[HardwareDecoder | KernelDecoder]:
        """One of this kind if one is free, or else any. It may go back with work still enqueued."""
        with self._returned:
            self._returned.wait_for(lambda: self._free)
            decoder = min(self._free, key=lambda free: free.kind != kind)
            self._free.remove(decoder)
        try:
            yield decoder
        finally:
            with self._returned:
                self._free.append(decoder)
                self._returned.notify()

    def close(self) -> None:
        while self._free:
            self._free.pop().close()
