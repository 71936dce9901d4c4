"""The parent process. It starts workers and front ends, replaces them, and stops them in order."""

import asyncio
import logging
import resource
import signal
import socket
import time
from collections.abc import Coroutine
from dataclasses import replace
from ipaddress import ip_address
from typing import Any

from detectd.errors import DetectdError
from detectd.runtime import gpu_count
from detectd.serving import control, ports, sizing
from detectd.serving.arena import Arena, open_pipe
from detectd.serving.child import SIGNALS, Child
from detectd.serving.pool import WorkerPool
from detectd.serving.scrape import Registry
from detectd.serving.settings import Settings
from detectd.serving.video_router import VideoRouter
from detectd.serving.worker_handle import WorkerHandle
from detectd.streams import usage
from detectd.telemetry import logs, metrics

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class FrontEndLinks:
    """A front end's reply pipe and its socket for new connections.

    They outlive its process, so replies and connections wait in them for its replacement.
    """

    def __init__(self) -> None:
        self.replies, self.replies_writer = open_pipe()
        self.handoff, self.handoff_reader = control.socket_pair()
        self.handoff.setblocking(False)
        self.frontend: Child | None = None


class Supervisor:
    def __init__(self, settings: Settings, frontend_module: str) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        ports.tls_context(settings)
        self._listeners = ports.listen(settings)
        http, grpc = (self._listeners[port].getsockname() for port in ports.Port)
        self._settings = replace(settings, port=http[1], grpc_port=grpc[1])
        self._loopback = ip_address(http[0]).is_loopback
        self._frontend_module = frontend_module
        self._gpus = gpu_count(settings.backend)
        self._sizing = sizing.size(settings, self._gpus)
        self._links = [FrontEndLinks() for _ in range(self._sizing.frontends)]
        self._arena = Arena(len(self._links))
        self._registry = Registry()
        for key in ("worker", "frontend"):
            self._registry.own[metrics.RESTARTS, key].add(0)
        for key in ("ok", "failed"):
            self._registry.own[metrics.RELOADS, key].add(0)
        self._acceptors: list[ports.Acceptor] = []
        self._children: list[Child] = []
        devices = max(self._gpus, 1)
        self._pool = WorkerPool(settings.models, devices, self._new_worker, self._publish)
        self._video_usage = usage.create(devices)
        spare = sizing.video_workers(settings, self._gpus)
        self._videos = VideoRouter(self._pool, settings, spare, self._add_worker, self._spawn)
        self._tasks = asyncio.TaskGroup()
        self._worker_tasks: list[asyncio.Task[None]] = []
        self._stop = asyncio.Event()
        self._scraping = asyncio.Lock()  # A front end matches answers to requests by their order.

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. Raises if the first start fails."""
        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        try:
            async with self._tasks:
                self._spawn(self._start())
                self._spawn(self._watch())
                await self._stop.wait()
                if self._acceptors:
                    await self._finish()
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._kill_all()
            for child in self._children:
                child.process.wait()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(work)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._pool.request_reload()
            return
        if number == signal.SIGINT and self._stop.is_set():  # This is a second Ctrl-C.
            self._kill_all()
        self._stop.set()

    def _kill_all(self) -> None:
        for child in self._children:
            child.kill("the server is stopping")

    async def _start(self) -> None:
        settings = self._settings
        frontends = [self._new_frontend(index) for index in range(self._sizing.frontends)]
        self._acceptors = [
            ports.Acceptor(*each, self._handoffs) for each in self._listeners.items()
        ]
        url = f"http{'s' if settings.tls_cert else ''}://{settings.address(settings.port)}"
        addresses = logs.fields(url=url, grpc=settings.address(settings.grpc_port))
        log.info("loading %s", ", ".join(settings.models), extra=addresses)
        if not (settings.api_key or self._loopback):
            log.warning("whoever can reach this address may use the server; --api-key guards it")

        await asyncio.gather(self._pool.start(), *(child.started() for child in frontends))
        for index, frontend in enumerate(frontends):
            self._spawn(self._supervise_frontend(index, frontend))
        for manager in self._pool.managers:
            self._worker_tasks.append(self._spawn(manager.supervise(self._report_death)))
        self._publish()
        log.info("ready", extra=addresses)
        while True:
            result = "ok" if await self._pool.next_reload() else "failed"
            self._registry.own[metrics.RELOADS, result].add()

    async def _finish(self) -> None:
        log.info("stopping, once the accepted requests are answered")
        frontends = self._frontends()
        if not any(frontend.heartbeat for frontend in frontends):
            return
        for frontend in frontends:
            frontend.send(control.Drain())
        await asyncio.sleep(self._settings.drain_delay)
        for acceptor in self._acceptors:
            acceptor.close()
        for frontend in frontends:
            frontend.send(control.Stop())
        for frontend in frontends:
            await frontend.exited()
        for task in self._worker_tasks:
            task.cancel()
        await asyncio.gather(*(worker.stop() for worker in self._pool.workers))

    def _new_worker(self, index: int, role: str) -> WorkerHandle:
        rank, device = divmod(index, len(self._pool.managers))
        if role == "worker":  # Its predecessor may have died with streams open.
            usage.table(self._video_usage)[device, rank] = 0
        settings = replace(self._settings, backend=replace(self._settings.backend, device=device))
        setup = control.WorkerSetup(settings, len(self._links), rank)
        reply_pipes = [links.replies_writer for links in self._links]
        worker = WorkerHandle(
            f"{role} {index}", self._registry, setup, self._arena.fd, self._video_usage, reply_pipes
        )
        self._track(worker)
        return worker

    async def _add_worker(self, index: int) -> None:
        manager = await self._pool.add_video_worker(index)
        self._worker_tasks.append(self._spawn(manager.supervise(self._report_death)))

    def _place_stream(self, stream: control.OpenStream, link: int) -> None:
        self._spawn(self._videos.place(stream, socket.socket(fileno=link)))

    def _publish(self) -> None:
        """Tell the front ends which worker runs which model."""
        if self._pool.started:
            routes, fds = self._pool.routes()
            for frontend in self._frontends():
                frontend.send(routes, fds)

    def _new_frontend(self, index: int) -> Child:
        links, (_, cores, budget) = self._links[index], self._sizing
        setup = control.FrontEndSetup(self._settings, len(self._links), index, cores, budget)
        fds = [self._arena.fd, links.replies, links.handoff_reader.fileno()]
        frontend = Child(f"front end {index}", self._frontend_module, self._registry, setup, fds)
        frontend.on_scrape = lambda: self._spawn(self._scrape(frontend))
        frontend.on_stream = self._place_stream
        links.frontend = frontend
        self._track(frontend)
        return frontend

    async def _supervise_frontend(self, index: int, frontend: Child) -> None:
        while True:
            await frontend.exited()
            if self._stop.is_set():
                return
            self._report_death(frontend)
            # A batch that is running now will still write into its region. Wait for those to end.
            self._arena.void(index)
            voided = time.monotonic()
            while any((worker.heartbeat or 0) <= voided for worker in self._pool.workers):
                await asyncio.sleep(control.HEARTBEAT_SECONDS / 10)
            while not self._stop.is_set():
                try:
                    frontend = self._new_frontend(index)
                    self._publish()
                    await frontend.started()
                except (DetectdError, OSError) as error:
                    log.error("front end %d failed to start; trying again: %s", index, error)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    log.info("%s is back", frontend.name)
                    break

    def _frontends(self) -> list[Child]:
        return [links.frontend for links in self._links if links.frontend and links.frontend.alive]

    def _handoffs(self) -> list[socket.socket]:
        """Return the sockets that new connections may be sent to.

        Those are the healthy front ends'. If none is healthy, connections wait in any socket.
        """
        recently = time.monotonic() - 2 * control.HEARTBEAT_SECONDS
        spawned = [(links.handoff, links.frontend) for links in self._links if links.frontend]
        healthy = [
            end for end, child in spawned if child.alive and (child.heartbeat or 0) > recently
        ]
        return healthy or [end for end, _ in spawned]

    async def _scrape(self, frontend: Child) -> None:
        async with self._scraping:
            page = self._registry.totals()
            page.set(metrics.READY, value=self._pool.ready() and not self._stop.is_set())
            self._pool.describe(page)
            frontend.send(control.Scrape(await asyncio.to_thread(page.render, self._gpus > 0)))

    def _track(self, child: Child) -> None:
        self._children = [*(other for other in self._children if other.alive), child]

    def _report_death(self, child: Child) -> None:
        log.error("%s; starting another", child.exit_reason)
        process = "worker" if isinstance(child, WorkerHandle) else "frontend"
        self._registry.own[metrics.RESTARTS, process].add()

    async def _watch(self) -> None:
        """Kill the children that have hung, and tell the front ends when a worker stalls."""
        stalled = self._pool.stalled()
        while True:
            await asyncio.sleep(control.HEARTBEAT_SECONDS)
            for child in self._children:
                if child.alive:
                    child.tick(control.HEARTBEAT_SECONDS)
                    if child.stuck_seconds >= self._settings.hang_timeout:
                        child.kill(f"it made no progress for {child.stuck_seconds:g} s")
            if stalled != (stalled := self._pool.stalled()):
                self._publish()
