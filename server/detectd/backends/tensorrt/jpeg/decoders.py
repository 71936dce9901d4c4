"""Lends a backend's decoders to its lanes."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import PriorityQueue
from typing import Any

import pycuda.driver as cuda

from detectd.backends.tensorrt.jpeg.hardware import HardwareDecoder, NvJpeg
from detectd.backends.tensorrt.jpeg.kernels import KernelDecoder

HARDWARE_DECODERS = 2
KERNEL_DECODERS = 2


class Decoders:
    """A decoder's `decode(jobs, pictures, files, stream)` enqueues each job's RGB for its picture.

    It returns the jobs that it refuses outright, and `files.sound()` later tells the rest.
    """

    def __init__(self, lanes: int) -> None:
        found = filter(None, (NvJpeg.open() for _ in range(HARDWARE_DECODERS)))
        self._all: list[HardwareDecoder | KernelDecoder] = [*map(HardwareDecoder, found)]
        self._all += [KernelDecoder() for _ in range(min(KERNEL_DECODERS, lanes))]
        self._finished = [cuda.Event(cuda.event_flags.DISABLE_TIMING) for _ in self._all]
        self._free: PriorityQueue[int] = PriorityQueue()
        for index in range(len(self._all)):
            self._free.put(index)

    @contextmanager
    def lend(self, stream: Any) -> Iterator[HardwareDecoder | KernelDecoder]:
        """The hardware if it is free, since it leaves the multiprocessors to the network.

        The borrower may give it back while `stream` is still at work with it.
        """
        index = self._free.get()
        try:
            self._finished[index].synchronize()
            yield self._all[index]
            self._finished[index].record(stream)
        finally:
            self._free.put(index)

    def close(self) -> None:
        while self._all:
            self._all.pop().close()
