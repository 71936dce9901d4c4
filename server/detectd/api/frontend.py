"""A front-end process, which serves HTTP and gRPC on one event loop through one `Service`."""

import asyncio
import gc
import logging
import os
import socket
import time
from collections import deque
from contextlib import suppress

import uvloop
from PIL import Image

from detectd.api.client_socket import ClientSocket
from detectd.api.grpc.server import GrpcServer
from detectd.api.http.app import create_app
from detectd.api.http.connection import HttpConnection
from detectd.api.http.handler import Handler
from detectd.serving import control
from detectd.serving.arena import Arena
from detectd.serving.dispatcher import Dispatcher
from detectd.serving.ports import Port, tls_context
from detectd.serving.service import Service
from detectd.telemetry.metrics import MetricTable


class FrontEnd:
    def __init__(self, channel: control.Channel, setup: control.FrontEndSetup, fds: list[int]):
        table, arena, replies, handoff = fds
        dispatcher = Dispatcher(Arena(setup.regions, arena), setup.region, replies)
        self._service = Service(setup, channel, dispatcher, MetricTable(table))
        self._channel, self._handoff = channel, socket.socket(fileno=handoff)
        self._settings = setup.settings
        self._http = Handler(self._service, create_app(self._service, self._scrape))
        self._grpc = GrpcServer(self._service)
        self._tls = {
            Port.HTTP: tls_context(self._settings),
            Port.GRPC: tls_context(self._settings, "h2"),
        }
        self._tasks: set[asyncio.Task[None]] = set()  # One for each connection, from its handshake.
        self._connections: set[ClientSocket] = set()
        self._loop = asyncio.get_running_loop()
        self._scrapes: deque[asyncio.Future[bytes]] = deque()
        self._stop = asyncio.Event()

    async def run(self) -> None:
        self._loop.add_reader(self._channel.socket, self._on_message)
        self._handoff.setblocking(False)
        self._loop.add_reader(self._handoff, self._on_connections)
        gc.freeze()  # Otherwise a full collection stalls requests while it walks the libraries.
        gc.set_threshold(10_000)
        self._channel.send(control.Started())
        self._tick()

        await self._stop.wait()
        await self._finish(grace=self._settings.read_timeout + self._settings.request_timeout)

    def _on_message(self) -> None:
        message, fds = self._channel.receive()
        match message:
            case control.Routes():
                self._service.update(message, fds)
            case control.Scrape(page):
                if not (waiter := self._scrapes.popleft()).cancelled():
                    waiter.set_result(page)
            case control.Drain():
                self._service.drain()
            case control.Stop() | None:
                self._stop.set()

    def _on_connections(self) -> None:
        with suppress(BlockingIOError):
            while True:
                port, fds, *_ = socket.recv_fds(self._handoff, 1, 1)
                for fd in fds:  # There is none if we have too many files open.
                    task = self._loop.create_task(self._serve(socket.socket(fileno=fd), Port(port)))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _serve(self, client: socket.socket, port: Port) -> None:
        timeout, tls = self._settings.read_timeout, self._tls[port]
        connection = (
            HttpConnection(self._http, timeout) if port is Port.HTTP else self._grpc.connection()
        )
        with suppress(OSError):  # The client left, or failed the TLS handshake.
            await self._loop.connect_accepted_socket(
                lambda: connection,
                client,
                ssl=tls,
                ssl_handshake_timeout=timeout if tls else None,
            )
            self._connections.add(connection)
            await connection.closed.wait()
            self._connections.remove(connection)

    async def _scrape(self) -> bytes:
        page = self._loop.create_future()
        self._scrapes.append(page)
        self._channel.send(control.Scrape())
        return await page

    def _tick(self) -> None:
        self._loop.call_later(control.HEARTBEAT_SECONDS, self._tick)
        now = time.monotonic()
        self._channel.send(control.Heartbeat(now))
        for connection in list(self._connections):
            connection.check(now)

    async def _finish(self, grace: float) -> None:
        self._on_connections()
        deadline = time.monotonic() + grace
        while self._tasks and (now := time.monotonic()) < deadline:
            for connection in list(self._connections):
                connection.stop(now)
            await asyncio.sleep(0.02)


def main() -> None:
    channel, setup, fds = control.join_supervisor()
    Image.MAX_IMAGE_PIXELS = max(setup.settings.max_pixels, Image.MAX_IMAGE_PIXELS or 0)
    # The form parser's complaints go to the client, in the reply.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

    async def serve() -> None:
        await FrontEnd(channel, setup, fds).run()
        os._exit(0)  # A normal exit would wait for threads that decode abandoned images.

    uvloop.run(serve())


if __name__ == "__main__":
    main()
