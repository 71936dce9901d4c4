"""uvicorn's HTTP connection, taught to time out slow clients and to notice those that leave."""

import asyncio
import math
import time
from typing import Any

from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

# uvicorn stops reading a body at 64 KB until the application takes it: two more system calls and
# a turn of the loop for a typical frame.
READ_AHEAD = 256 << 10
MIN_BYTES_PER_SECOND = 8 << 10


class Connection(HttpToolsProtocol):
    """The application finds it in `scope["state"]`, and sets `task` while it serves a request.

    It sets no timer, which would cost each request; `check` is called on all of them each second.
    """

    def __init__(self, config: Config, state: ServerState, read_timeout: float) -> None:
        super().__init__(config, state, {"connection": self})
        self.task: asyncio.Task[Any] | None = None
        self.timed_out = False
        self.last_active = time.monotonic()
        self._read_timeout = read_timeout
        self._read_deadline = self.last_active + read_timeout
        self._unwritten = (0, 0.0)  # bytes, and since when

    @property
    def idle(self) -> bool:
        """Between requests. A new connection is not: its first request is on the way."""
        return self._read_deadline == math.inf and self.cycle.response_complete

    def check(self, now: float) -> None:
        unwritten = self.transport.get_write_buffer_size()
        if unwritten != self._unwritten[0]:
            self._unwritten = unwritten, now
        if unwritten and now > self._unwritten[1] + self._read_timeout:
            self.transport.abort()
        elif self.flow.read_paused:  # it is we who keep the client waiting
            self._read_deadline = max(self._read_deadline, now + self._read_timeout)
        elif now > self._read_deadline:
            if self.task and not self.timed_out:
                self.timed_out = True
                self.task.cancel()
            else:
                self.transport.close()

    def hang_up(self) -> None:
        """`close` would wait for a TLS client's goodbye, which an idle one never sends."""
        if not self.transport.get_write_buffer_size():
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.app_state.clear()
        if self.task:
            self.task.cancel()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._read_deadline = time.monotonic() + self._read_timeout

    def on_body(self, body: bytes) -> None:
        cycle = self.cycle
        if cycle.response_complete:  # refused early; the rest is discarded, while time remains
            return
        earned = self._read_deadline + len(body) / MIN_BYTES_PER_SECOND
        self._read_deadline = min(earned, time.monotonic() + self._read_timeout)
        if not cycle.body and len(body) <= READ_AHEAD:
            cycle.body = body  # type: ignore[assignment]  # as it is, which saves two copies
            cycle.message_event.set()
        else:
            if isinstance(cycle.body, bytes):
                cycle.body = bytearray(cycle.body)
            super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.last_active = time.monotonic()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._read_deadline = math.inf
        if not self.pipeline:
            self.flow.resume_reading()  # or we would not see the client leave
