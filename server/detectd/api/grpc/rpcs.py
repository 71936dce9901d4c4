"""What every gRPC method goes through: the API key, parsing, and metrics."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from typing import Any, NamedTuple

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from detectd.api import failures
from detectd.api.grpc.call import GrpcCall
from detectd.api.reader import Buffer
from detectd.errors import BadRequest, DetectdError, Overloaded, TooLarge, Unavailable
from detectd.protos.codes import MAX_BYTES_KEY
from detectd.protos.field_count import MAX_FIELDS, has_too_many_fields
from detectd.serving.service import Service, bearer
from detectd.serving.uploads import Upload

_ENVELOPE_BYTES = 64 << 10  # This is allowed for a message's fields other than its image.


class Received(NamedTuple):
    """A stream's request. If it could not be parsed, `error` says why and `message` is empty."""

    message: Any
    size: int
    error: DetectdError | None = None


Parser = Callable[[Buffer], Received]
UnaryHandler = Callable[[Any], Awaitable[Any]]  # It returns a message, serialized or not.
Replies = AsyncGenerator[bytes, None]  # These are serialized messages.
StreamHandler = Callable[[GrpcCall, AsyncIterator[Received]], Replies]


class Recorded:
    """Counts and logs one detection request. A generator would cost each frame more."""

    __slots__ = ("_record", "_service")

    def __init__(self, service: Service, protocol: str, call: GrpcCall) -> None:
        self._service = service
        self._record = service.begin(protocol, call.request_id, call.metadata.get("traceparent"))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        status, cause = 200, None
        if isinstance(error, Exception):
            status, cause = getattr(error, "status", 500), failures.message(error)
        elif error:
            status = failures.CLIENT_LEFT
        self._service.finish(self._record, status, cause)


class Rpcs:
    """The methods of one gRPC service, by their paths.

    A `public` method needs no key, and takes only small messages.
    """

    def __init__(self, service: Service, descriptor: ServiceDescriptor) -> None:
        self.name = descriptor.full_name
        self.methods: dict[str, Callable[[GrpcCall], Awaitable[None]]] = {}
        self._service, self._descriptor = service, descriptor
        self._open_streams = 0

    def unary(
        self, name: str, protocol: str | None = None, public: bool = False
    ) -> Callable[[UnaryHandler], UnaryHandler]:
        """Register a method with one reply. It is counted in the metrics if it has a `protocol`."""
        service, parse = self._service, self._parser(self._descriptor.methods_by_name[name])

        def register(handler: UnaryHandler) -> UnaryHandler:
            async def answer(call: GrpcCall) -> None:
                with Recorded(service, protocol, call) if protocol else nullcontext():
                    limit, upload = self._admit(call, public), Upload(service.uploads)
                    try:
                        call.start_timeout()
                        reply = await handler(_only(parse, await call.receive(limit, upload)))
                    finally:
                        upload.close()
                await call.send(reply if isinstance(reply, bytes) else reply.SerializeToString())

            self.methods[f"/{self.name}/{name}"] = answer
            return handler

        return register

    def stream(self, name: str, public: bool = False) -> Callable[[StreamHandler], StreamHandler]:
        """Register a method that reads requests and yields replies, each at its own pace.

        While it does not read, the client is held back. When the server stops, its requests end.
        """
        settings, parse = (
            self._service.settings,
            self._parser(self._descriptor.methods_by_name[name]),
        )

        async def requests(call: GrpcCall, limit: int) -> AsyncIterator[Received]:
            while (data := await call.receive(limit)) is not None:
                yield parse(data)

        def register(handler: StreamHandler) -> StreamHandler:
            async def answer(call: GrpcCall) -> None:
                limit = self._admit(call, public)
                call.endless = True
                call.open(
                    [
                        ("x-request-id", call.request_id),
                        (MAX_BYTES_KEY, str(settings.max_body_bytes)),
                    ]
                )
                if self._open_streams >= settings.max_queue:
                    raise Overloaded(
                        "the server has too many open streams; close some, or try again"
                    )
                self._open_streams += 1
                try:
                    async with aclosing(handler(call, requests(call, limit))) as replies:
                        async for reply in replies:
                            await call.send(reply)
                finally:
                    self._open_streams -= 1
                if call.cut_short:
                    raise Unavailable(
                        "the server is stopping; send what is unanswered on a new stream"
                    )

            self.methods[f"/{self.name}/{name}"] = answer
            return handler

        return register

    def _admit(self, call: GrpcCall, public: bool) -> int:
        """Check the key before any message is read, and return the most that a message may hold."""
        if public:
            return _ENVELOPE_BYTES
        self._service.authorize(bearer(call.metadata.get("authorization")))
        return self._service.settings.max_body_bytes + _ENVELOPE_BYTES

    def _parser(self, method: MethodDescriptor) -> Parser:
        descriptor = method.input_type
        message_class = message_factory.GetMessageClass(descriptor)

        def parse(data: Buffer) -> Received:
            self._service.garbage.check()
            error: DetectdError
            if has_too_many_fields(data, descriptor):
                error = TooLarge(
                    f"the message has over {MAX_FIELDS:,} fields; send images as bytes"
                )
            else:
                try:
                    return Received(message_class.FromString(data), len(data))
                except DecodeError:
                    error = BadRequest(f"the message does not parse; send a {descriptor.full_name}")
            return Received(message_class(), 0, error)

        return parse


def _only(parse: Parser, data: Buffer | None) -> Any:
    """Return the request of a method that takes one."""
    if data is None:
        raise BadRequest("the call has no message; send one")
    message, _, error = parse(data)
    if error:
        raise error
    return message
