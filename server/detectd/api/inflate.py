"""Inflates a compressed HTTP body or gRPC message as it arrives."""

import zlib
from collections.abc import Iterator

from detectd.errors import BadRequest
from detectd.serving.settings import MB

ENCODINGS = ("gzip", "x-gzip", "deflate")


class Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It takes a gzip or a zlib header.

    def feed(self, data: bytes, last: bool) -> Iterator[bytes]:
        """Yield a megabyte at a time, since data can inflate to a thousand times its length."""
        try:
            while piece := self._stream.decompress(data, MB):
                yield piece
                data = self._stream.unconsumed_tail
            whole = not self._stream.unused_data and (self._stream.eof or not last)
        except zlib.error:
            whole = False
        if not whole:
            raise BadRequest("the body is not one whole gzip or deflate stream, as its header says")
