"""HTTP/1.1 requests and replies, and their form on the wire."""

import asyncio
import re
import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import quote, unquote

import httptools

from detectd.api.client_socket import ClientSocket
from detectd.errors import BadRequest
from detectd.serving.uploads import UNCOUNTED_BYTES

JSON = b"application/json"
REPLY_START = b"HTTP/1.1 "
MAX_HEAD_BYTES = 64 << 10

_ASCII = bytes(range(128))
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(;[^\r\n]*)?\r\n")
_MAX_CHUNK_LINE = 4096
_CHUNKS_PER_TURN = 64
_NOT_HTTP = "this port takes HTTP/1.1; check the scheme, and that it is not gRPC"
_STATUS_LINES = {
    status.value: REPLY_START + f"{status.value} {status.phrase}\r\n".encode()
    for status in HTTPStatus
}


class HeadTooLarge(BadRequest):
    status = 431


class UploadTimeout(BadRequest):
    status = 408


class UploadCutShort(BadRequest):
    """The client stopped sending for good, in the middle of its body."""


class Request:
    """A request's line and headers. The names of the headers are in lower case."""

    __slots__ = ("_target", "headers", "keep_alive", "method", "path", "query")

    def __init__(self, head: bytes) -> None:
        self._target = b""
        self.headers: dict[bytes, bytes] = {}
        parser = _parse(head, self)
        if (version := parser.get_http_version()) not in ("1.1", "1.0"):
            raise BadRequest(_NOT_HTTP)
        self.method: bytes = parser.get_method()
        split = _split_target if len(self._target) > 1024 else _split_target_cached
        self.path, self.query = split(self._target)
        closing = b"close" in self.headers.get(b"connection", b"").lower()
        self.keep_alive = version == "1.1" and not closing

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip()


def check_start(data: bytes) -> None:
    """Raise if no request can begin with these bytes, as when a client speaks TLS by mistake."""
    _parse(data, None)


def _parse(head: bytes, callbacks: Request | None) -> httptools.HttpRequestParser:
    if not head.isascii():  # curl sends `?labels=é` as it was typed, which the parser refuses.
        line, end, headers = head.partition(b"\r\n")
        head = quote(line, safe=_ASCII).encode() + end + headers
    parser = httptools.HttpRequestParser(callbacks)
    try:
        parser.feed_data(head)
    except httptools.HttpParserUpgrade:
        pass  # Java's client offers HTTP/2 with every request. A server is free to ignore that.
    except httptools.HttpParserError as error:
        raise BadRequest(f"the request is malformed ({error}); {_NOT_HTTP}") from None
    return parser


def _split_target(target: bytes) -> tuple[str, bytes]:
    """Return the path and the query string."""
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise BadRequest(_NOT_HTTP) from None
    return unquote((url.path or b"/").decode(errors="replace")), url.query or b""


_split_target_cached = lru_cache(256)(_split_target)


class BodyReader:
    """Reads the body of one request, whether it has a Content-Length or comes in chunks."""

    __slots__ = ("_chunked", "_chunks", "_left", "_socket", "done", "length", "skippable")

    def __init__(self, socket: ClientSocket, request: Request) -> None:
        headers = request.headers
        self._socket = socket
        self._chunked = b"transfer-encoding" in headers
        if self._chunked and headers[b"transfer-encoding"].lower() != b"chunked":
            raise BadRequest("Transfer-Encoding can only be chunked; compress by Content-Encoding")
        self._chunks = 0
        # The parser has checked that this is a number, but it allows any number of leading zeros.
        self.length = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
        self._left = self.length  # The bytes left of the body, or of the present chunk.
        self.done = not (self._chunked or self.length)
        # Whether the next request can be reached by reading past this body. A client that waits
        # for "100 Continue" may never send it.
        self.skippable = self.done or headers.get(b"expect", b"").lower() != b"100-continue"

    async def read(self) -> bytes:
        """Return the next piece of the body. A small body of known length is one piece."""
        socket = self._socket
        if not self.skippable:
            socket.write(REPLY_START + b"100 Continue\r\n\r\n")
        self.skippable = False
        try:
            if 0 < self.length <= UNCOUNTED_BYTES:
                await socket.fill(self.length)
                data, self.done = bytes(socket.take(self.length)), True
            else:
                data = await self._read()
        except TimeoutError:
            raise UploadTimeout("the upload stalled or was too slow; send it again") from None
        except EOFError:
            raise UploadCutShort("the upload ended before its last byte; send all of it") from None
        self.skippable = True
        if not self.done:
            socket.extend_timeout(len(data))
        return data

    async def skip(self) -> None:
        """Discard the rest of a body whose request has been refused."""
        self._socket.start_timeout()
        while not self.done:
            await self._read()

    def finish(self) -> None:
        """Call this when the body is whole and the work on its reply begins."""
        self._socket.promise(REPLY_START)

    async def _read(self) -> bytes:
        if not self._left:
            await self._next_chunk()
            if self.done:
                return b""
        data = await self._socket.read(self._left)
        self._left -= len(data)
        self.done = not (self._left or self._chunked)
        return data

    async def _next_chunk(self) -> None:
        read_until = self._socket.read_until
        separated = not self._chunks or await read_until(b"\r\n", 2)
        line = separated and await read_until(b"\r\n", _MAX_CHUNK_LINE)
        if not (size := _CHUNK_SIZE.fullmatch(line or b"")):
            raise BadRequest("a chunk of the body is malformed; check its size and line ends")
        self._chunks += 1
        if not self._chunks % _CHUNKS_PER_TURN:  # One read can bring tens of thousands.
            await asyncio.sleep(0)
        self._left = int(size[1], 16)
        room = MAX_HEAD_BYTES
        while not (self._left or self.done):  # Trailers follow the last chunk. We use none.
            if (trailer := await read_until(b"\r\n", room)) is None:
                raise HeadTooLarge("the trailers are over 64 KB; leave them out")
            room -= len(trailer)
            self.done = trailer == b"\r\n"


class Reply:
    __slots__ = ("body", "headers", "status")

    def __init__(self, status: int, content_type: bytes | None = None, body: bytes = b"") -> None:
        self.status, self.body = status, body
        self.headers = b""
        if content_type:
            self.headers = b"content-type: %b\r\ncontent-length: %d\r\n" % (content_type, len(body))

    def add_header(self, name: bytes, value: bytes) -> None:
        self.headers += b"%b: %b\r\n" % (name, value)

    def encode(self, keep_alive: bool, with_body: bool = True) -> bytes:
        return b"".join(
            (
                _STATUS_LINES[self.status],
                _date_header(int(time.time())),
                self.headers,
                b"\r\n" if keep_alive else b"connection: close\r\n\r\n",
                self.body if with_body else b"",
            )
        )


@lru_cache(1)
def _date_header(now: int) -> bytes:
    return f"date: {formatdate(now, usegmt=True)}\r\n".encode()
