"""Decides when a batch starts, and how large it is. All the numbers to tune are here."""

import math
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from detectd.media.frames import Kind, starts_a_file
from detectd.runtime.interface import Backend

# A GPU's lanes share one device, so a small batch beside running ones only slows them down. With
# N lanes running, another lane starts once FILL[N] of a full batch is waiting.
FILL = (0, 1 / 8, 1 / 2, 3 / 4)
# No image is held back for longer than this, since the running batch may be one huge photo.
HOLD_SECONDS = 0.003
# A lane that is held back counts the queue again this often, unless a batch ends first.
RECOUNT_SECONDS = 0.0002
# After a lone image, its lane stays awake this long for a client that sends one after another.
LINGER_SECONDS = 0.002
_LONE_PIXELS = 1280 * 720
_CHEAP_PADDING = 16  # Up to this batch size, padding costs less than a second batch would.


def batch_size(backend: Backend, waiting: int, running: int, held: float) -> int:
    """Return how many of the waiting images a free lane takes, or 0 if it should wait for more.

    `running` other lanes are busy, and this one has let the images wait for `held` seconds.
    """
    sizes = backend.batch_sizes
    if not sizes:  # Batching gains nothing, so leave the other free lanes their share.
        return min(math.ceil(waiting / (len(backend.lanes) - running)), backend.max_batch)
    waiting = min(waiting, backend.max_batch)
    if not running:
        return waiting
    if held < HOLD_SECONDS and waiting < backend.max_batch * FILL[min(running, len(FILL) - 1)]:
        return 0
    if waiting <= max(_CHEAP_PADDING, sizes[0]):
        return waiting
    # The backend would pad the batch to its next size, so leave the odd images for a later one.
    return sizes[bisect_right(sizes, waiting) - 1]


def keep_tiles_together(backend: Backend, frames: NDArray[np.void], size: int) -> int:
    """Return a batch size near `size` that keeps one JPEG's tiles together, to decode it once.

    `frames` is the head of the queue, with one more than a full batch if there are that many.
    """
    continues = (frames["kind"] == Kind.JPEG.value) & ~starts_a_file(frames)
    ends = np.append(np.flatnonzero(~continues), len(frames))
    ends = ends[(ends > 0) & (ends <= backend.max_batch)]
    if not len(ends):
        return backend.max_batch
    return int(ends[min(int(ends.searchsorted(size)), len(ends) - 1)])


def is_lone(backend: Backend, frames: NDArray[np.void], running: int) -> bool:
    """Return whether a batch will end so soon that its lane should take the next one too.

    Handing the queue to another lane wakes a thread, and moves the next request to a cold core.
    """
    alone = bool(backend.batch_sizes) and not running and len(frames) == 1
    return alone and frames["width"][0] * frames["height"][0] <= _LONE_PIXELS
