"""The memory that front ends and workers share, and the records in the pipes between them.

Each front end has a region, which is a range of pages that it alone allocates. An image takes a run
of pages, which holds the rows of its answer and then its bytes. The slot of the run's first page
describes the image. The front end writes a ticket for that slot into the model's queue, which is a
pipe. The worker writes the rows, and then a reply into the front end's pipe. From ticket to reply,
the run belongs to the worker. The pipes order those writes, so the memory needs no lock.
"""

import fcntl
import mmap
import os
import struct
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from detectd.host import memfd
from detectd.media.frames import FRAME

PAGE = 32 << 10
REGION_PAGES = 8192
# Ordinary images stay within this many pages of a region. That is so few that a reply for each fits
# in a pipe, so a worker never blocks on one. The other pages are for inputs of many megapixels.
USUAL_PAGES = 2048
# This many pages at the start of a region are pinned, so that a GPU can copy from them directly.
# They always take memory, and they hold all images unless the queue is long.
PINNED_PAGES = 512
ROW_BYTES = 6 * 4

SLOT = np.dtype(
    [
        ("ticket", np.uint64),  # A ticket that differs from this one is void.
        ("queued", np.float64),  # All processes share the monotonic clock.
        ("deadline", np.float64),  # It is set to 0 when the request is abandoned.
        ("frame", FRAME),  # Its address is relative to the arena's start.
    ]
)

# It writes a slot's fields, and then its frame's, in less time than NumPy takes.
SLOT_STRUCT = struct.Struct("Qdd" + "".join(FRAME[name].char for name in FRAME.names or ()))

# A ticket is a serial number, with the page in its low bits.
TICKET = np.dtype(np.uint64)
PAGE_BITS = 20
PAGE_MASK = (1 << PAGE_BITS) - 1

REPLY = np.dtype([("ticket", TICKET), ("count", np.int64)])
# Like UNDECODED, these take the place of a count of rows.
EXPIRED = -2  # The image's deadline passed in the queue.
LOST = -3  # The worker died.
UNSENT = -4  # The model was replaced before the image could be queued.


class Arena:
    def __init__(self, regions: int, fd: int | None = None) -> None:
        """Create an arena, or map the one at `fd`. Only the pages in use take memory."""
        pages = regions * REGION_PAGES
        if fd is None:
            fd = memfd.create("arena", pages * (PAGE + SLOT.itemsize) + 1)
        self.fd = fd
        self.bytes = mmap.mmap(fd, 0)
        self.address = np.frombuffer(self.bytes, np.uint8).ctypes.data
        self.slot_bytes = memoryview(self.bytes)[pages * PAGE : -1]
        self.slots = np.frombuffer(self.slot_bytes, SLOT)
        self.last_sender = memoryview(self.bytes)[-1:]  # The region of the newest ticket.

    def rows(self, max_rows: int) -> NDArray[np.float32]:
        """Return a [page, row, 6] view, with the answer of the run that starts at each page."""
        shape = (len(self.slots) - (max_rows * ROW_BYTES - 1) // PAGE, max_rows, 6)
        return np.ndarray(shape, np.float32, self.bytes, strides=(PAGE, ROW_BYTES, 4))

    def pinned(self) -> list[tuple[int, int]]:
        """Return the address and size of the pinned part of each region."""
        regions = range(0, len(self.slots), REGION_PAGES)
        return [(self.address + first * PAGE, PINNED_PAGES * PAGE) for first in regions]

    def void(self, region: int) -> None:
        """Cancel the tickets of a front end that died."""
        self.slots["ticket"][region * REGION_PAGES : (region + 1) * REGION_PAGES] = 0


def open_pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    with suppress(OSError):  # With a smaller pipe, overload is only refused sooner.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 256 << 10)
    return reader, writer
