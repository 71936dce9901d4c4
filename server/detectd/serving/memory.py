"""A front end's two kinds of room. Both make a request wait its turn, rather than fail."""

import asyncio
import math

from detectd.serving.arena import PAGE, PINNED_PAGES, SEAT_PAGES


class Budget:
    """Bytes that holders take bit by bit, and give back at once.

    The eldest holder never waits. So holders that each have a part cannot block one another for
    good, and one that needs more than there is still gets its turn. The budget is thus exceeded
    by one holder's needs at most.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._held: dict[object, int] = {}
        self._waiting: dict[object, tuple[int, asyncio.Future[None]]] = {}

    async def take(self, holder: object, size: int) -> None:
        self._held.setdefault(holder, 0)
        if not self._grant(holder, size):
            granted = asyncio.get_running_loop().create_future()
            self._waiting[holder] = size, granted
            await granted

    def release(self, holder: object) -> None:
        """Call this however `take` ended, also if it was cancelled."""
        if (size := self._held.pop(holder, None)) is None:
            return
        self._free += size
        self._waiting.pop(holder, None)
        for waiter, (wanted, granted) in list(self._waiting.items()):
            if not granted.cancelled() and self._grant(waiter, wanted):
                del self._waiting[waiter]
                granted.set_result(None)

    def _grant(self, holder: object, size: int) -> bool:
        if size > self._free and holder is not next(iter(self._held)):
            return False
        self._free -= size
        self._held[holder] += size
        return True


class Heap:
    """The pages of one seat in the arena. First fit keeps reusing those that are in the cache."""

    def __init__(self, seat: int) -> None:
        self._first = seat * SEAT_PAGES
        self._used = bytearray(SEAT_PAGES)
        self._used[PINNED_PAGES] = 1  # so that no run is only partly pinned
        self._lengths = [0] * SEAT_PAGES
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def allocate(self, size: int) -> int:
        """The first page of a run that holds this many bytes."""
        pages = math.ceil(size / PAGE)
        if self._turn.locked() or (start := self._used.find(bytes(pages))) < 0:
            async with self._turn:
                while (start := self._used.find(bytes(pages))) < 0:
                    self._freed.clear()
                    await self._freed.wait()
        self._used[start : start + pages] = b"\1" * pages
        self._lengths[start] = pages
        return self._first + start

    def free(self, page: int) -> None:
        start = page - self._first
        pages = self._lengths[start]
        self._used[start : start + pages] = bytes(pages)
        self._freed.set()
