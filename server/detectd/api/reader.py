"""The bytes that a client has sent, for a coroutine to read."""

import asyncio
import math
import struct
import time
from collections import deque
from typing import Any

_MIN_BYTES_PER_SECOND = 8 << 10
_SMALL_BYTES = 1024

Buffer = bytes | memoryview


class Reader:
    """Like asyncio's StreamReader, but it keeps chunks as they came, and copies none to buffer it.

    Reads raise EOFError once the client has finished sending, and TimeoutError past `deadline`.
    A timer for each read would slow every request, so the owner calls `check` once a second.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = math.inf
        self.buffered = 0
        self.at_eof = False
        self._loop = asyncio.get_running_loop()
        self._chunks: deque[bytes] = deque()
        self._offset = 0  # This much of the first chunk has been read.
        self._readable: asyncio.Future[None] | None = None

    def feed(self, data: bytes) -> None:
        chunks = self._chunks
        if chunks and len(chunks[-1]) + len(data) < _SMALL_BYTES:  # Each chunk has an overhead.
            chunks[-1] += data
        else:
            chunks.append(data)
        self.buffered += len(data)
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def feed_eof(self, discard: bool = False) -> None:
        self.at_eof = True
        if discard:
            self._chunks.clear()
            self.buffered = self._offset = 0
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def check(self, now: float) -> None:
        if now > self.deadline and self._readable and not self._readable.done():
            self._readable.set_exception(TimeoutError())

    def start_timeout(self) -> None:
        self.deadline = time.monotonic() + self.timeout

    def extend_timeout(self, received: int) -> None:
        """Extend the deadline in proportion to these bytes, so a steady upload never times out."""
        earned = self.deadline + received / _MIN_BYTES_PER_SECOND
        self.deadline = min(earned, time.monotonic() + self.timeout)

    async def peek(self, most: int) -> bytes:
        """Return from 1 to `most` bytes, and leave them to be read."""
        while not self._chunks:
            await self._wait()
        return self._chunks[0][self._offset : self._offset + most]

    async def read(self, most: int) -> bytes:
        """Return from 1 to `most` bytes."""
        while not self._chunks:
            await self._wait()
        return self._consume(most)

    async def read_exactly(self, size: int) -> bytes:
        data = self._consume(size) if self._chunks else b""
        if len(data) == size:
            return data
        whole = bytearray(data)
        while len(whole) < size:
            whole += await self.read(size - len(whole))
        return bytes(whole)

    async def fill(self, size: int) -> None:
        """Wait for an upload so small that the client can send all of it before any is read."""
        while (before := self.buffered) < size:
            await self._wait()
            self.extend_timeout(self.buffered - before)

    def take(self, size: int) -> Buffer:
        """Return bytes that are buffered. A view holds its whole chunk, so do not keep it."""
        pieces: list[memoryview] = []
        while size:
            piece = memoryview(self._chunks[0])[self._offset : self._offset + size]
            self._advance(len(piece))
            size -= len(piece)
            if not (size or pieces):
                return piece
            pieces.append(piece)
        return b"".join(pieces)

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        """Return the fields of a record that is buffered."""
        try:
            fields = layout.unpack_from(self._chunks[0], self._offset)
        except struct.error:  # The record goes on in the next chunk.
            return layout.unpack(self.take(layout.size))
        self._advance(layout.size)
        return fields

    async def read_until(self, marker: bytes, limit: int) -> bytes | None:
        """Return all up to the end of `marker`, or None if that is not within `limit` bytes."""
        chunks, searched = self._chunks, 0
        while not chunks:
            await self._wait()
        while (found := chunks[0].find(marker, self._offset + searched, self._offset + limit)) < 0:
            if (length := len(chunks[0]) - self._offset) >= limit:
                return None
            searched = max(0, length - len(marker))
            if len(chunks) == 1:
                await self._wait()
            else:
                chunks.appendleft(chunks.popleft()[self._offset :] + chunks.popleft())
                self._offset = 0
        return self._consume(found + len(marker) - self._offset)

    def _on_consumed(self, size: int) -> None:
        """A subclass lets the client send more here."""

    def _wait(self) -> asyncio.Future[None]:
        if self.at_eof:
            raise EOFError
        self._readable = self._loop.create_future()
        return self._readable

    def _consume(self, most: int) -> bytes:
        data = self._chunks[0][self._offset : self._offset + most]
        self._advance(len(data))
        return data

    def _advance(self, size: int) -> None:
        self.buffered -= size
        if (offset := self._offset + size) == len(self._chunks[0]):
            self._chunks.popleft()
            offset = 0
        self._offset = offset
        self._on_consumed(size)
