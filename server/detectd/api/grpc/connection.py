"""The server's side of an HTTP/2 connection, with as much of the protocol as gRPC uses.

grpcio passes each message between two threads, which costs more than all the rest of a frame's
handling, and it cannot be handed a connection. Here frames are read on the event loop, many for
each system call, and all replies of one turn of the loop leave in one write.
"""

import asyncio
import math
import struct
import time
from collections.abc import Callable, Coroutine
from typing import Any

import hpack

from detectd.api.client_socket import ClientSocket
from detectd.api.grpc import http2
from detectd.api.grpc.call import READ_AHEAD, GrpcCall, metadata_too_large
from detectd.api.grpc.http2 import ErrorCode, ProtocolError

CallHandler = Callable[[GrpcCall], Coroutine[Any, Any, None]]

_MAX_FRAME_BYTES = READ_AHEAD
_MAX_METADATA_BYTES = 64 << 10
# Headers past that are still decoded, so that only their call fails. Past this the connection does.
_MAX_HEADER_BYTES = 1 << 20
_HEADER_OVERHEAD = 32  # HTTP/2 counts this much for each header, beside its name and value.
_MAX_CONTINUATIONS = 64
_CONNECTION_WINDOW = 1 << 30  # Each call's own window is what bounds our memory.
_FRAMES_PER_TURN = 256
_FLUSH_BYTES = 64 << 10
# Pings find the clients that vanished without closing their sockets.
_PING_AFTER_SECONDS, _PING_TIMEOUT_SECONDS = 30, 20
_KEEPALIVE_PING, _GOODBYE_PING = b"liveness", b"stopping"
_GOODBYE_SECONDS = 1
_PAYLOAD_SIZES = {http2.PRIORITY: 5, http2.RST_STREAM: 4, http2.PING: 8, http2.WINDOW_UPDATE: 4}


class GrpcConnection(ClientSocket):
    """Runs `answer` as a task for each call, and cancels it if the client gives the call up."""

    def __init__(self, answer: CallHandler, timeout: float, max_calls: int) -> None:
        super().__init__(timeout)
        self.send_window = self.initial_send_window = http2.DEFAULT_WINDOW
        self._answer, self._max_calls = answer, max_calls
        self._calls: dict[int, GrpcCall] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._last_id = 0
        self._decoder, self._encoder = hpack.Decoder(_MAX_HEADER_BYTES), hpack.Encoder()
        self._outbox = bytearray()
        self._received = self._unacknowledged = 0  # The first counts frames, the second bytes.
        self._heard = (0, time.monotonic())  # The count of frames, and since when it has stood.
        self._pinged = False
        self._stopping_since: float | None = None
        self._accepting = True

    async def serve(self) -> None:
        settings = {
            http2.MAX_CONCURRENT_STREAMS: self._max_calls,
            http2.INITIAL_WINDOW_SIZE: READ_AHEAD,
            http2.MAX_FRAME_SIZE: _MAX_FRAME_BYTES,
            http2.MAX_HEADER_LIST_SIZE: _MAX_METADATA_BYTES,
        }
        self.send(http2.SETTINGS, 0, 0, b"".join(http2.SETTING.pack(*s) for s in settings.items()))
        self.send(http2.WINDOW_UPDATE, 0, 0, _CONNECTION_WINDOW.to_bytes(4))
        try:
            if await self.read_exactly(len(http2.PREFACE)) != http2.PREFACE:
                raise ProtocolError("this port takes gRPC; send HTTP/1.1 to the other port")
            self.deadline = math.inf
            while True:
                await self._read_frame()
                if not self.writable.is_set():  # A client that reads nothing is not read either.
                    await self.writable.wait()
                elif not self._received % _FRAMES_PER_TURN:
                    await asyncio.sleep(0)
        except ProtocolError as error:
            self._go_away(self._last_id, error.code, str(error))
        finally:
            self._flush()
            for id in list(self._calls):
                self._cancel(id)
        await self.linger()

    def send(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox += http2.frame(kind, flags, stream, payload)
        if len(self._outbox) > _FLUSH_BYTES:
            self._flush()

    def send_headers(self, stream: int, headers: list[tuple[str, str]], flags: int = 0) -> None:
        """Our headers always fit in one frame."""
        block = self._encoder.encode(headers, huffman=False)
        self.send(http2.HEADERS, flags | http2.END_HEADERS, stream, block)

    def check(self, now: float) -> None:
        super().check(now)
        for call in self._calls.values():
            call.check(now)
        if self._received != self._heard[0]:
            self._heard, self._pinged = (self._received, now), False
        elif now > self._heard[1] + _PING_AFTER_SECONDS + _PING_TIMEOUT_SECONDS:
            self.transport.abort()
        elif now > self._heard[1] + _PING_AFTER_SECONDS and not self._pinged:
            self._pinged = True
            self.send(http2.PING, 0, 0, _KEEPALIVE_PING)

    def stop(self, now: float) -> None:
        """Ask the client to start no more calls, and accept those that are already on their way.

        The answer to the ping comes after them. Then a second GOAWAY names the last call.
        """
        if self._stopping_since is None:
            self._stopping_since = now
            self._go_away(http2.MAX_31_BITS)
            self.send(http2.PING, 0, 0, _GOODBYE_PING)
        elif now > self._stopping_since + _GOODBYE_SECONDS:
            self._stop_accepting()
        for call in self._calls.values():
            if call.endless:
                call.interrupt()
        if not (self._accepting or self._calls):  # A client now closes the connection itself.
            self.deadline = min(self.deadline, now + _GOODBYE_SECONDS)
            self.check(now)

    async def _read_frame(self) -> None:
        kind, flags, id, length = await self._read_frame_header()
        if kind == http2.DATA:
            await self._read_data(flags, id, length)
            return
        if length != _PAYLOAD_SIZES.get(kind, length):
            raise ProtocolError(f"a frame of type {kind} has {length} bytes")
        payload = await self.read_exactly(length)
        match kind:
            case http2.HEADERS:
                self._on_headers(flags, id, await self._read_header_block(flags, id, payload))
            case http2.WINDOW_UPDATE:
                self._on_window_update(id, int.from_bytes(payload) & http2.MAX_31_BITS)
            case http2.RST_STREAM:
                self._cancel(id)
            case http2.SETTINGS if not flags & http2.ACK:
                self._on_settings(payload)
            case http2.PING if not flags & http2.ACK:
                self.send(http2.PING, http2.ACK, 0, payload)
            case http2.PING if payload == _GOODBYE_PING and self._stopping_since:
                self._stop_accepting()
            case http2.PUSH_PROMISE | http2.CONTINUATION:
                raise ProtocolError(f"a frame of type {kind} is out of place")

    async def _read_frame_header(self) -> tuple[int, int, int, int]:
        """Return a frame's type, flags, stream and length."""
        while self.buffered < http2.FRAME_HEADER.size:
            await self._wait()
        word, flags, id = self.unpack(http2.FRAME_HEADER)
        if word >> 8 > _MAX_FRAME_BYTES:
            raise ProtocolError("a frame is too long", ErrorCode.FRAME_SIZE_ERROR)
        self._received += 1
        return word & 0xFF, flags, id & http2.MAX_31_BITS, word >> 8

    async def _read_data(self, flags: int, id: int, length: int) -> None:
        """Pass the payload on as it arrives. It is dropped if its call has already ended."""
        if not 0 < id <= self._last_id and self._accepting:
            raise ProtocolError("DATA came before its stream's HEADERS")
        self._unacknowledged += length
        if self._unacknowledged > _CONNECTION_WINDOW // 2:
            self.send(http2.WINDOW_UPDATE, 0, 0, self._unacknowledged.to_bytes(4))
            self._unacknowledged = 0
        if call := self._calls.get(id):
            call.receive_window -= length
            if call.receive_window < 0:
                raise ProtocolError("DATA overran its window", ErrorCode.FLOW_CONTROL_ERROR)
        padding = 0
        if flags & http2.PADDED:
            padding = (await self.read_exactly(1))[0]
            if (length := length - 1 - padding) < 0:
                raise ProtocolError("a frame has more padding than bytes")
            if call:
                call.acknowledge(1 + padding)
        while length:
            data = await self.read(length)
            length -= len(data)
            self._received += bool(length)  # A long frame on a slow link is a sign of life too.
            if call and not call.at_eof:
                call.feed(data)
        if padding:
            await self.read_exactly(padding)
        if call and flags & http2.END_STREAM:
            call.client_finished = True
            call.feed_eof()

    async def _read_header_block(self, flags: int, id: int, payload: bytes) -> bytes:
        padded = bool(flags & http2.PADDED)
        start = padded + 5 * bool(flags & http2.HAS_PRIORITY)
        block = payload[start : len(payload) - sum(payload[:padded])]
        for _ in range(_MAX_CONTINUATIONS):
            if len(block) > _MAX_HEADER_BYTES:
                break
            if flags & http2.END_HEADERS:
                return block
            kind, flags, same_id, length = await self._read_frame_header()
            if (kind, same_id) != (http2.CONTINUATION, id):
                raise ProtocolError("a header block was interrupted")
            block += await self.read_exactly(length)
        raise ProtocolError("the metadata is over 1 MB, or in too many frames")

    def _on_headers(self, flags: int, id: int, block: bytes) -> None:
        try:  # Every block is decoded, also of a refused call, since each can change the table.
            headers = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise ProtocolError(str(error), ErrorCode.COMPRESSION_ERROR) from None
        if not id % 2:
            raise ProtocolError("a client's streams must have odd numbers")
        if id > self._last_id and self._accepting:
            self._last_id = id
            if len(self._calls) >= self._max_calls:
                self._reset(id, ErrorCode.REFUSED_STREAM)
            elif sum(len(k) + len(v) + _HEADER_OVERHEAD for k, v in headers) > _MAX_METADATA_BYTES:
                GrpcCall(self, id, {}).finish(metadata_too_large(_MAX_METADATA_BYTES))
                if not flags & http2.END_STREAM:
                    self._reset(id, ErrorCode.NO_ERROR)
            else:
                self._start(
                    id, {k.decode("latin-1"): v.decode(errors="replace") for k, v in headers}
                )
        if flags & http2.END_STREAM and (call := self._calls.get(id)):
            call.client_finished = True
            call.feed_eof()

    def _start(self, id: int, metadata: dict[str, str]) -> None:
        call = self._calls[id] = GrpcCall(self, id, metadata)
        self._tasks[id] = self._loop.create_task(self._run_call(call))

    async def _run_call(self, call: GrpcCall) -> None:
        try:
            await self._answer(call)
        finally:
            self._tasks.pop(call.id, None)
            if self._calls.pop(call.id, None) and not call.client_finished:
                self._reset(call.id, ErrorCode.NO_ERROR)  # The client can stop sending.

    def _cancel(self, id: int) -> None:
        if call := self._calls.pop(id, None):
            self._tasks.pop(id).cancel()
            call.feed_eof(discard=True)

    def _on_window_update(self, id: int, increment: int) -> None:
        if not id:
            if self.send_window <= 0:
                for each in self._calls.values():
                    each.window_opened.set()
            self.send_window += increment
        elif call := self._calls.get(id):
            call.send_window += increment
            call.window_opened.set()

    def _on_settings(self, payload: bytes) -> None:
        if len(payload) % http2.SETTING.size:
            raise ProtocolError("SETTINGS is cut short", ErrorCode.FRAME_SIZE_ERROR)
        settings = dict(http2.SETTING.iter_unpack(payload))
        if settings.get(http2.HEADER_TABLE_SIZE, math.inf) < self._encoder.header_table_size:
            self._encoder.header_table_size = settings[http2.HEADER_TABLE_SIZE]
        window = settings.get(http2.INITIAL_WINDOW_SIZE, self.initial_send_window)
        if window > http2.MAX_31_BITS:
            raise ProtocolError("the initial window is too large", ErrorCode.FLOW_CONTROL_ERROR)
        if change := window - self.initial_send_window:
            self.initial_send_window = window
            for id in self._calls:
                self._on_window_update(id, change)
        self.send(http2.SETTINGS, http2.ACK, 0, b"")

    def _stop_accepting(self) -> None:
        if self._accepting:
            self._accepting = False
            self._go_away(self._last_id)

    def _go_away(self, last_id: int, code: int = ErrorCode.NO_ERROR, reason: str = "") -> None:
        self.send(http2.GOAWAY, 0, 0, struct.pack(">II", last_id, code) + reason[:200].encode())

    def _reset(self, id: int, code: ErrorCode) -> None:
        self.send(http2.RST_STREAM, 0, id, code.to_bytes(4))

    def _flush(self) -> None:
        if self._outbox:
            self.write(bytes(self._outbox))
            self._outbox.clear()
