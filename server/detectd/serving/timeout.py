"""A time limit that many tasks share, at the cost of one timer."""

import asyncio
import time
from typing import Any


class SharedTimeout:
    """Acts as `asyncio.timeout` does, in any number of tasks at once, but cannot be nested.

    Setting and cancelling a timer is a twentieth of a front end's work on a frame. Here all tasks
    have the same limit, so they expire in the order that they entered. Only the oldest needs one.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadlines: dict[Any, float] = {}
        # Without being told the loop, `current_task` makes a system call to find it.
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._deadlines[asyncio.current_task(self._loop)] = time.monotonic() + self._seconds
        if not self._timer:
            self._expire()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task: Any = asyncio.current_task(self._loop)
        expired = self._deadlines.pop(task, None) is None
        # If the task was also cancelled by someone else, that cancellation stands.
        if expired and not task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError

    def _expire(self) -> None:
        self._timer = None
        for task, deadline in list(self._deadlines.items()):
            if (left := deadline - time.monotonic()) > 0:
                self._timer = self._loop.call_later(left, self._expire)
                return
            del self._deadlines[task]
            task.cancel()
