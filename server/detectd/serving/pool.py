"""The workers of all devices, and the set of models that they serve."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from detectd.errors import DetectdError, ModelError
from detectd.serving import control
from detectd.serving.repository import Key, ModelSource, Repository
from detectd.serving.scrape import Page
from detectd.serving.worker_handle import WorkerHandle
from detectd.serving.worker_manager import WorkerManager
from detectd.telemetry import metrics

log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(
        self,
        models: Sequence[str],
        devices: int,
        spawn: Callable[[int, str], WorkerHandle],
        publish: Callable[[], None],
    ) -> None:
        self.managers = [WorkerManager(partial(spawn, i), publish) for i in range(devices)]
        self.started = False
        self._spawn, self._publish = spawn, publish
        # These workers run only video. Each has the models of its leader, which is on its device.
        self._leaders: dict[WorkerManager, WorkerManager] = {}
        self._repository = Repository(models)
        self._sources: dict[Key, ModelSource] = {}
        self._reload_requested = asyncio.Event()

    @property
    def workers(self) -> list[WorkerHandle]:
        """The serving workers that have not exited."""
        managers = (*self.managers, *self._leaders) if self.started else ()
        return [each.worker for each in managers if each.worker.alive]

    def running(self, model: str) -> list[WorkerHandle]:
        """Return the workers that run this model, and are making progress."""
        return [
            manager.worker
            for manager in (*self.managers, *self._leaders)
            if any(version.served.info.name == model for version in manager.running())
            and not manager.worker.stalled
        ]

    async def start(self) -> None:
        """Load every model. Raises if none loads, or if one that was asked for by name fails."""
        sources = await self._scan()
        await asyncio.gather(*(manager.start(sources) for manager in self.managers))
        if not self._models():
            raise ModelError("none of the models could be loaded; the lines above say why")
        self.started = True

    async def add_video_worker(self, index: int) -> WorkerManager:
        """Start worker number `index`. Numbers go round the devices in turn."""
        manager = WorkerManager(partial(self._spawn, index), self._publish)
        await manager.start_empty()
        leader = self._leaders[manager] = self.managers[index % len(self.managers)]
        await manager.follow(leader)
        if not manager.worker.alive:
            del self._leaders[manager]
            raise DetectdError(manager.worker.exit_reason)
        return manager

    def request_reload(self) -> None:
        """Cut short any reload in progress, so that a model that hangs cannot hold up this one."""
        self._reload_requested.set()
        for manager in self.managers:
            manager.interrupt_trial()

    async def next_reload(self) -> bool:
        """Wait for a request, and make the models match the files. Return whether all loaded."""
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            log.info("reloading the models that have changed")
            try:
                await self._reload(await self._scan())
            except ModelError as error:
                log.error("the reload failed, so the models stay as they are: %s", error)
                return False
            if not self._reload_requested.is_set():
                break
        return not self._failures()

    def routes(self) -> tuple[control.Routes, list[int]]:
        """Return the message for the front ends, and the descriptors that go with it."""
        workers = {}
        fds: list[int] = []
        for manager in self.managers:
            if (worker := manager.worker).alive:
                workers[worker.id] = tuple(version.served for version in manager.running())
                fds += (worker.queues[served.id] for served in workers[worker.id])
        return control.Routes(workers, self.stalled(), self._models(), self._failures()), fds

    def stalled(self) -> frozenset[int]:
        return frozenset(worker.id for worker in self.workers if worker.stalled)

    def ready(self) -> bool:
        return self.started and any(
            manager.running() and not manager.worker.stalled for manager in self.managers
        )

    def describe(self, page: Page) -> None:
        """Add the state of each model to a page of metrics."""
        names = set()
        for manager in self.managers:
            for _, _, served in manager.versions.values():
                info = served.info
                page.set(metrics.MODEL_INFO, info.name, served.backend, served.runtime, info.digest)
                page.set(metrics.MODEL_FAILED, info.name, value=0)
                names.add(info.name)
        page.forget_other_models(names)
        for name in self._failures():
            page.set(metrics.MODEL_FAILED, name)

    async def _scan(self) -> list[ModelSource]:
        sources = await asyncio.to_thread(self._repository.scan)
        self._sources |= {source.key: source for source in sources}
        return sources

    async def _reload(self, sources: list[ModelSource]) -> None:
        for key in self._sources.keys() - {source.key for source in sources}:
            for manager in self.managers:
                await manager.remove(key)
            del self._sources[key]
        await self._update_video_workers()
        # Those that failed before come last, since they may hang again.
        failed = {key for manager in self.managers for key in manager.failures}
        for source in sorted(sources, key=lambda source: source.key in failed):
            if not self._reload_requested.is_set():
                stale = [manager for manager in self.managers if not manager.is_current(source)]
                await asyncio.gather(*(manager.update(source) for manager in stale))
                await self._update_video_workers()

    async def _update_video_workers(self) -> None:
        await asyncio.gather(*(each.follow(leader) for each, leader in self._leaders.items()))

    def _models(self) -> tuple[control.Served, ...]:
        """Return the models in the order in which they were first found.

        So a model that is added later never becomes the default in place of one in service.
        """
        versions = {key: v for manager in self.managers for key, v in manager.versions.items()}
        return tuple(versions[key].served for key in self._sources if key in versions)

    def _failures(self) -> dict[str, str]:
        failures = {}
        for manager in self.managers:
            for key, cause in manager.failures.items():
                version = manager.versions.get(key)
                failures[version.served.info.name if version else self._sources[key].name] = cause
        return failures
