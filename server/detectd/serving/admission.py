"""Admission control: how long one model's queue may grow in a front end."""

import asyncio
import math
import time

from detectd.errors import Overloaded

# A client that leaves sooner than this has not left because of the queue.
_PATIENT_SECONDS = 0.1
# The limit is cut after this many clients in a row have left from the front of the queue.
_STREAK = 8
# Each answer raises the limit by this much.
_GROWTH = 0.1
# A queue is slow when its oldest request has waited this long.
_SLOW_SECONDS = 1


class AdmissionQueue:
    """One model's requests that have been accepted and not yet answered, oldest first.

    Each model has its own, so a busy model never uses up the places of a quiet one.

    A queue longer than its clients' patience is no use: each request gets to the front just as
    its client gives up, and the server works for nobody. So when clients keep leaving from the
    front, the queue is cut to half of what was answered while they waited. It then grows back.
    """

    def __init__(self, timeout: float, places: int, decoder_threads: int) -> None:
        # Only this many of the model's images use or await the decoder threads, which all models
        # share. So another model's image never waits behind this model's whole queue.
        self.decoding = asyncio.Semaphore(2 * decoder_threads)
        self._timeout, self._free = timeout, places
        # For each request: when it arrived, the value of `_answered` then, and the places it needs.
        self._arrivals: dict[object, tuple[float, int, int]] = {}
        # These requests have no places yet. Each one's event is set when it has them.
        self.waiting: dict[object, asyncio.Event] = {}
        self._answered = self._streak = 0
        self._limit = math.inf

    def check(self, capacity: int, tiles: int = 0) -> None:
        """Raise if one more request is too many. Clients' leaving never cuts below `capacity`."""
        if self.waiting or self._free <= tiles:
            raise Overloaded("the server's queue is full; try again shortly")
        if not self._arrivals:
            return
        # Behind a request that has used half of its time, a new one would hardly make it.
        late = self._longest_wait() > self._timeout / 2
        if late or len(self._arrivals) >= max(self._limit, capacity):
            raise Overloaded("the server is too far behind to answer in time; try again shortly")

    def check_not_slow(self) -> None:
        """Call this for a large upload while others, perhaps for other models, wait for memory.

        In a slow queue it would hold its memory for long, so it is refused to let them through.
        """
        if self._arrivals and self._longest_wait() > _SLOW_SECONDS:
            raise Overloaded("too many large images are waiting for this model; try again shortly")

    def join(self, tiles: int = 0) -> object:
        """Return a new request, which has a place and one for each tile unless it is `waiting`."""
        request = object()
        self._arrivals[request] = time.monotonic(), self._answered, 1 + tiles
        if self.waiting or self._free <= tiles:
            self.waiting[request] = asyncio.Event()
        else:
            self._free -= 1 + tiles
        return request

    def leave(self, request: object, abandoned: bool) -> None:
        first = abandoned and request is next(iter(self._arrivals))
        arrived, answered, places = self._arrivals.pop(request)
        if not self.waiting.pop(request, None):
            self._free += places
        if self.waiting:
            self._hand_out_places()
        if not abandoned:
            self._answered += 1
            self._streak = 0
            self._limit = self._limit + _GROWTH if self._arrivals else math.inf
        elif first and time.monotonic() - arrived > _PATIENT_SECONDS:
            self._streak += 1
            if self._streak >= _STREAK:
                self._limit = (self._answered - answered) / 2

    def _hand_out_places(self) -> None:
        """Requests get them in order of arrival, so one with many tiles is never passed over."""
        while request := next(iter(self.waiting), None):
            *_, places = self._arrivals[request]
            if places > self._free:
                return
            self._free -= places
            self.waiting.pop(request).set()

    def _longest_wait(self) -> float:
        arrived, _, _ = next(iter(self._arrivals.values()))
        return time.monotonic() - arrived
