"""Flow control for a stream that gives one reply for each request, with many being worked on."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from detectd.api.grpc.rpcs import Received, Replies
from detectd.serving.service import Service

# One live frame runs and one waits, and a third must be read for it to displace the second.
MIN_WINDOW = 3
MAX_WINDOW = 64
MAX_UNSENT = 1024

RequestHandler = Callable[[Received], Awaitable[bytes]]


def in_order(
    service: Service, requests: AsyncIterator[Received], answer: RequestHandler
) -> Replies:
    """Answer as many requests at once as keep the model busy, and yield the replies in order."""
    size = min(service.capacity(None), MAX_WINDOW)
    return RequestWindow(size, service.settings.max_body_bytes, answer).replies(requests)


class RequestWindow:
    """Reads requests only while there is room for them, so HTTP/2 holds a fast sender back.

    A client that stops reading leaves finished replies here, and nothing in the shared queue.
    """

    def __init__(self, size: int, max_bytes: int, answer: RequestHandler) -> None:
        self._size, self._max_bytes, self._answer = max(size, MIN_WINDOW), max_bytes, answer
        self._working = self._request_bytes = self._reply_bytes = 0
        self._unsent: deque[asyncio.Task[bytes]] = deque()
        self._has_room, self._has_work = asyncio.Event(), asyncio.Event()

    async def replies(self, requests: AsyncIterator[Received]) -> Replies:
        reader = asyncio.create_task(self._read(requests))
        reader.add_done_callback(lambda _: self._has_work.set())
        try:
            while self._unsent or not reader.done():
                if self._unsent:
                    reply = await self._unsent.popleft()
                    yield reply
                    self._reply_bytes -= len(reply)
                    self._has_room.set()
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
            reader.result()
        finally:
            for task in (reader, *self._unsent):
                task.cancel()

    async def _read(self, requests: AsyncIterator[Received]) -> None:
        loop = asyncio.get_running_loop()
        async for request in requests:
            self._working += 1
            self._request_bytes += request.size
            # Making up a name would be a good part of the cost of a task.
            self._unsent.append(asyncio.Task(self._work(request), loop=loop, name="request"))
            self._has_work.set()
            while self._full():
                self._has_room.clear()
                await self._has_room.wait()

    async def _work(self, request: Received) -> bytes:
        reply = await self._answer(request)
        self._working -= 1
        self._request_bytes -= request.size
        self._reply_bytes += len(reply)
        self._has_room.set()
        return reply

    def _full(self) -> bool:
        return (
            self._working >= self._size
            or (self._working >= MIN_WINDOW and self._request_bytes >= self._max_bytes)
            or len(self._unsent) >= MAX_UNSENT
            or self._reply_bytes >= self._max_bytes
        )


class NewestFirst:
    """A lock with room for one waiter, whom a newcomer displaces."""

    def __init__(self) -> None:
        self._held = False
        self._waiter: asyncio.Future[bool] | None = None

    async def acquire(self) -> bool:
        """Return True once the lock is held, or False if a newer caller took this one's place."""
        if not self._held:
            self._held = True
            return True
        self._wake(False)
        self._waiter = asyncio.get_running_loop().create_future()
        return await self._waiter

    def release(self) -> None:
        self._held = self._wake(True)

    def _wake(self, turn: bool) -> bool:
        if self._waiter is None or self._waiter.done():
            return False
        self._waiter.set_result(turn)
        return True
