"""Keeps a front end awake for a lone client that sends one image after another.

Otherwise it would sleep twice for each image, until the worker's reply and until the next request,
and wake up late and with cold caches. The worker's lanes linger for the same reason.
"""

import asyncio
import time

from detectd.host import resources
from detectd.serving.arena import Arena

SECONDS = 0.003  # It stays awake this long after an image. A camera's frames are further apart.
_MIN_CORES = 4  # With fewer, polling would take a core from the worker or the client.


class Linger:
    """Only a front end that alone feeds the workers lingers, so polling takes about one core."""

    def __init__(self, arena: Arena, region: int) -> None:
        self.polling = False
        self._last_sender, self._region = arena.last_sender, region
        self._affordable = resources.cores() >= _MIN_CORES
        self._loop = asyncio.get_running_loop()
        self._until = 0.0

    def sent(self, lone: bool) -> None:
        """Call this after each write of tickets. `lone` says that it was one image, for a GPU."""
        previous, self._last_sender[0] = self._last_sender[0], self._region
        if not (lone and previous == self._region and self._affordable):
            self._until = 0.0
            return
        now = time.monotonic()
        if now < self._until and not self.polling:
            self.polling = True
            self._loop.call_soon(self._poll)
        self._until = now + SECONDS

    def _poll(self) -> None:
        """While a callback is due, the event loop looks at its sockets without sleeping."""
        self.polling = time.monotonic() < self._until
        if self.polling:
            self._loop.call_soon(self._poll)
