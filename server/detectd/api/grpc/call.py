"""One gRPC call: the messages, metadata and status that travel on one HTTP/2 stream."""

import asyncio
import io
import math
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote

from grpc import StatusCode

from detectd.api import failures
from detectd.api.grpc import http2
from detectd.api.inflate import ENCODINGS, Inflater
from detectd.api.reader import Buffer, Reader
from detectd.errors import BadRequest, DetectdError
from detectd.protos.codes import code_of
from detectd.serving.uploads import UNCOUNTED_BYTES, Upload
from detectd.telemetry import logs

if TYPE_CHECKING:
    from detectd.api.grpc.connection import GrpcConnection

READ_AHEAD = 1 << 20  # A client may send this much on a call before we read: a dozen frames.

_PREFIX = struct.Struct(">BI")  # Before each message: whether it is compressed, and its length.
_OPENING = (
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", "identity,deflate,gzip"),
)
# Clients refuse trailers past 8 KiB, and percent-encoding can triple a message's length.
_MAX_MESSAGE_BYTES = 2000
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Refusal(DetectdError):
    """A failure for which gRPC itself prescribes the status code."""

    def __init__(self, code: StatusCode, status: int, message: str) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class GrpcCall(Reader):
    def __init__(self, connection: "GrpcConnection", id: int, metadata: dict[str, str]) -> None:
        super().__init__(connection.timeout)
        self.id, self.metadata = id, metadata
        self.request_id = logs.request_id(metadata.get("x-request-id"))
        self.receive_window, self.send_window = READ_AHEAD, connection.initial_send_window
        self.window_opened = asyncio.Event()
        self.client_finished = False
        self.interrupted = asyncio.Event()
        self.cut_short = False  # Whether the interruption may have lost requests.
        self.endless = False  # If set, a stopping server interrupts it rather than wait for it.
        self._connection = connection
        self._unacknowledged = 0
        self._opened = False

    def interrupt(self) -> None:
        """End the requests here. Those that have not been read are dropped."""
        self.cut_short |= bool(self.buffered) or not self.at_eof
        self.interrupted.set()
        self.feed_eof(discard=True)

    async def receive(self, limit: int, upload: Upload | None = None) -> Buffer | None:
        """Return the next message, or None after the last. A large one goes through `upload`."""
        started = False
        try:
            if not self.buffered:
                await self.peek(1)
            started = True
            self.start_timeout()
            if self.buffered < _PREFIX.size:
                await self.fill(_PREFIX.size)
            compressed, length = self.unpack(_PREFIX)
            if length > limit:
                raise _too_large(limit)
            if compressed or length > UNCOUNTED_BYTES:
                return await self._receive_in_pieces(length, compressed, limit, upload)
            if length > self.buffered:
                await self.fill(length)
            return self.take(length)
        except EOFError:
            if started and not self.cut_short:
                raise BadRequest("the call ended in the middle of a message; send it all") from None
            return None
        except TimeoutError:
            raise BadRequest("the request took too long to arrive; send it faster") from None
        finally:
            self.deadline = math.inf

    def open(self, metadata: Iterable[tuple[str, str]] = ()) -> None:
        """Send the opening metadata. Otherwise the first message does."""
        self._opened = True
        self._connection.send_headers(self.id, [*_OPENING, *metadata])

    async def send(self, message: bytes) -> None:
        """Wait while the client is not taking what we send."""
        connection = self._connection
        if not self._opened:
            self.open()
        data, start = _PREFIX.pack(0, len(message)) + message, 0
        while start < len(data):
            room = min(self.send_window, connection.send_window, http2.DEFAULT_FRAME_SIZE)
            if room <= 0:
                self.window_opened.clear()
                await self.window_opened.wait()
            elif not connection.writable.is_set():
                await connection.writable.wait()
            else:
                piece = data[start : start + room]
                start += len(piece)
                self.send_window -= len(piece)
                connection.send_window -= len(piece)
                connection.send(http2.DATA, 0, self.id, piece)

    def finish(self, error: DetectdError | None = None) -> None:
        """Send the status. The id goes with it, as clients retry no call that has been opened."""
        trailers = [] if self._opened else [*_OPENING]
        if error:
            code = error.code if isinstance(error, Refusal) else code_of(error)
            text = quote(failures.message(error, _MAX_MESSAGE_BYTES), _UNESCAPED)
            trailers += ("grpc-status", str(code.value[0])), ("grpc-message", text)
        else:
            trailers.append(("grpc-status", "0"))
        trailers.append(("x-request-id", self.request_id))
        self._connection.send_headers(self.id, trailers, http2.END_STREAM)

    def acknowledge(self, size: int) -> None:
        """Let the client send this much more. It is told when enough has added up."""
        self._unacknowledged += size
        if self._unacknowledged >= READ_AHEAD // 4 and not self.at_eof:
            self._connection.send(http2.WINDOW_UPDATE, 0, self.id, self._unacknowledged.to_bytes(4))
            self.receive_window += self._unacknowledged
            self._unacknowledged = 0

    _on_consumed = acknowledge

    async def _receive_in_pieces(
        self, length: int, compressed: bool, limit: int, upload: Upload | None
    ) -> bytes:
        if compressed and (encoding := self.metadata.get("grpc-encoding")) not in ENCODINGS:
            cause = f"grpc-encoding is {encoding!r}; use gzip, deflate or no compression"
            raise Refusal(StatusCode.UNIMPLEMENTED, 415, cause)
        inflater, memory, size = Inflater() if compressed else None, io.BytesIO(), 0
        while length:
            data = await self.read(length)
            length -= len(data)
            self.extend_timeout(len(data))
            for piece in inflater.feed(data, not length) if inflater else (data,):
                if (size := size + len(piece)) > limit:
                    raise _too_large(limit)
                (upload or memory).write(piece)
        return await upload.read(copies=2) if upload else memory.getvalue()  # Parsing copies it.


def metadata_too_large(limit: int) -> Refusal:
    cause = f"the metadata is larger than max ({limit} bytes); send the image in the message"
    return Refusal(StatusCode.RESOURCE_EXHAUSTED, 431, cause)


def _too_large(limit: int) -> Refusal:
    """Clients tell this from overload by the words "larger than max", which gRPC's servers use."""
    cause = f"the message is larger than max ({limit} bytes); send a smaller image"
    return Refusal(StatusCode.RESOURCE_EXHAUSTED, 413, cause)
