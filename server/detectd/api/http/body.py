"""Reads a request's body within the size limit and the memory budget, and inflates it."""

from detectd.api.http.messages import BodyReader, Request
from detectd.api.inflate import ENCODINGS, Inflater
from detectd.errors import BadRequest
from detectd.serving.service import too_large
from detectd.serving.uploads import UNCOUNTED_BYTES, Upload, Uploads


class UnsupportedEncoding(BadRequest):
    status = 415


async def read_body(
    request: Request, reader: BodyReader, uploads: Uploads
) -> tuple[bytes, Upload | None]:
    """Return the body, and the upload to close once the body is no longer needed.

    A small body in one piece, such as a typical frame, needs no upload.
    """
    limit = uploads.settings.max_body_bytes
    if reader.length > limit:
        raise too_large(limit)
    inflater = _inflater(request) if b"content-encoding" in request.headers else None
    data = b"" if reader.done else await reader.read()
    if reader.done and not inflater and len(data) <= UNCOUNTED_BYTES:
        reader.finish()
        return data, None

    upload, received = Upload(uploads), 0
    try:
        while True:
            received += len(data)
            if received > limit:
                raise too_large(limit)
            for piece in inflater.feed(data, reader.done) if inflater else (data,):
                if upload.size + len(piece) > limit:
                    raise too_large(limit)
                upload.write(piece)
            if reader.done:
                reader.finish()
                return await upload.read(), upload
            data = await reader.read()
    except BaseException:
        upload.close()
        raise


def _inflater(request: Request) -> Inflater | None:
    encoding = request.header(b"content-encoding").lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in ENCODINGS:
        raise UnsupportedEncoding(f"Content-Encoding is {encoding!r}; use gzip, deflate or none")
    return Inflater()
