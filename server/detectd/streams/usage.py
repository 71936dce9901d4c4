"""A table in shared memory, in which the processes that decode on a GPU say what they use."""

import mmap

import numpy as np
from numpy.typing import NDArray

from detectd.host import memfd

MOST_PROCESSES = 8  # for each GPU
# A process has two of these: for its streams on the CPU, and for those on the GPU.
USE = np.dtype([("bytes", np.float64), ("cameras", np.float64)])


def create(devices: int) -> int:
    """Return the descriptor of a table of zeros."""
    return memfd.create("video usage", devices * MOST_PROCESSES * 2 * USE.itemsize)


def table(fd: int) -> NDArray[np.void]:
    """Return the table as [device, process, on_gpu]. A process writes only its own row."""
    return np.frombuffer(mmap.mmap(fd, 0), USE).reshape(-1, MOST_PROCESSES, 2)
