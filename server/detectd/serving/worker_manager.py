"""Keeps one device's worker running, with the last good version of every model.

A new or changed model is first loaded by a trial worker, which serves nothing. So its build can
fail, crash or hang without harm to the models in service. The trial leaves a snapshot, from which
the serving worker loads the model. The worker's replacement does too, and never reads the files.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from detectd.errors import DetectdError, ModelError
from detectd.host.text import valid_text
from detectd.serving.repository import Key, ModelSource
from detectd.serving.worker_handle import Snapshot, Version, WorkerHandle

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30


class WorkerManager:
    worker: WorkerHandle

    def __init__(self, spawn: Callable[[str], WorkerHandle], publish: Callable[[], None]) -> None:
        """`spawn` starts a worker in the given role. `publish` tells the front ends of a change."""
        self.versions: dict[Key, Version] = {}
        self.failures: dict[Key, str] = {}  # Why the newest files of a model did not load.
        self._spawn, self._publish = spawn, publish
        self._trial: WorkerHandle | None = None
        self._lock = asyncio.Lock()  # It is held while the serving worker or its models change.

    def running(self) -> list[Version]:
        """Return the versions that the worker has loaded. After a restart some may be missing."""
        return [each for each in self.versions.values() if each.served.id in self.worker.queues]

    def is_current(self, source: ModelSource) -> bool:
        version = self.versions.get(source.key)
        return version is not None and version.source == source and source.key not in self.failures

    async def start(self, sources: Sequence[ModelSource]) -> None:
        """Start the first worker. It reads the files itself, since nothing is in service yet."""

        def on_failure(source: ModelSource, error: Exception) -> None:
            if not source.in_folder:
                raise error
            self._record_failure(source, error)

        await self._start_worker(sources, on_failure)

    async def start_empty(self) -> None:
        self.worker = self._spawn("worker")
        await self.worker.started()

    async def follow(self, leader: "WorkerManager") -> None:
        """Run the leader's versions and no others. They have had their trials there."""
        async with self._lock:
            for key in self.versions.keys() - leader.versions.keys():
                self.worker.unload(self.versions.pop(key).served.id)
            for key, version in list(leader.versions.items()):
                if key in self.versions and self.versions[key].snapshot is version.snapshot:
                    continue
                try:
                    self._install(await self.worker.load(version.source, version.snapshot))
                except (DetectdError, OSError) as error:
                    # It must not go on with the old version. Its replacement loads the new one.
                    self.versions[key] = version
                    self.worker.kill(f"it could not load {version.served.info.name}: {error}")
                    await self.worker.exited()

    async def update(self, source: ModelSource) -> None:
        """Put a new or changed model in service. If that fails, its old version stays."""
        try:
            trial = await self._try(source)
            self._check_name(source, trial.served.info.name)
            async with self._lock:
                self._install(await self.worker.load(source, trial.snapshot))
        except (DetectdError, OSError) as error:
            self._record_failure(source, error)
        else:
            self.failures.pop(source.key, None)
            log.info("%s is in service", trial.served.info.name)
        self._publish()

    async def remove(self, key: Key) -> None:
        async with self._lock:
            self.failures.pop(key, None)
            if version := self.versions.pop(key, None):
                self.worker.unload(version.served.id)
                log.info("%s is removed", version.served.info.name)
        self._publish()

    def interrupt_trial(self) -> None:
        if self._trial:
            self._trial.kill("a newer SIGHUP took its place")

    async def supervise(self, on_death: Callable[[WorkerHandle], None]) -> None:
        """Replace the worker whenever it dies."""
        while True:
            await self.worker.exited()
            self._publish()
            on_death(self.worker)
            delay = 1
            while not await self._recover():
                log.error("%s lacks some models; trying again in %g s", self.worker.name, delay)
                await self._pause(delay, on_death)
                delay = min(2 * delay, _MAX_BACKOFF_SECONDS)
            log.info("%s is back", self.worker.name)

    async def _pause(self, seconds: float, on_death: Callable[[WorkerHandle], None]) -> None:
        """Wait before the next attempt, but not if a worker that serves some models dies."""
        if not self.worker.alive:
            await asyncio.sleep(seconds)
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self.worker.exited(), seconds)
            self._publish()
            on_death(self.worker)

    async def _recover(self) -> bool:
        """Start a worker if there is none, or else load what it lacks. Return if all is well."""

        def on_failure(source: ModelSource, error: Exception) -> None:
            log.error("%s could not be loaded again: %s", source.name, error)

        async with self._lock:
            if self.worker.alive:
                for source, snapshot, served in list(self.versions.values()):
                    if served.id not in self.worker.queues:
                        try:
                            await self._try(source, snapshot)
                            self._install(await self.worker.load(source, snapshot))
                        except (DetectdError, OSError) as error:
                            on_failure(source, error)
            else:
                try:
                    await self._start_worker([v.source for v in self.versions.values()], on_failure)
                except (DetectdError, OSError) as error:
                    log.error("%s failed to start: %s", self.worker.name, error)
        self._publish()
        return self.worker.alive and len(self.running()) == len(self.versions)

    async def _start_worker(
        self, sources: Sequence[ModelSource], on_failure: Callable[[ModelSource, Exception], None]
    ) -> None:
        """Start a worker with as many of these models as will load."""
        worker = self._spawn("worker")
        await worker.started()
        for source in sources:
            last = self.versions.get(source.key)
            try:
                if source.in_folder:
                    self._check_name(source, source.name)
                version = await worker.load(source, last.snapshot if last else None)
                self._check_name(source, version.served.info.name)
                self.versions[source.key] = version
            except (DetectdError, OSError) as error:
                on_failure(source, error)
                if not isinstance(error, ModelError):  # The process or its CUDA context is lost.
                    worker.kill("a model left it unfit to serve")
                    await worker.exited()
                    others = [other for other in sources if other is not source]
                    return await self._start_worker(others, on_failure)
        self.worker = worker

    async def _try(self, source: ModelSource, snapshot: Snapshot | None = None) -> Version:
        trial = self._trial = self._spawn("trial worker")
        try:
            version = await trial.load(source, snapshot)
        except (DetectdError, OSError):
            await trial.stop()
            raise
        await trial.stop()
        await trial.exited()  # The serving worker may need the memory that this frees.
        return version

    def _install(self, version: Version) -> None:
        if old := self.versions.get(version.source.key):
            self.worker.unload(old.served.id)
        self.versions[version.source.key] = version

    def _check_name(self, source: ModelSource, name: str) -> None:
        for key, other in self.versions.items():
            if key != source.key and other.served.info.name == name:
                raise ModelError(
                    f"{source.path} is the second model named {name!r}, after "
                    f"{other.source.path}; rename one of them"
                )

    def _record_failure(self, source: ModelSource, error: Exception) -> None:
        self.failures[source.key] = cause = valid_text(str(error))
        outcome = ", so its last good version stays" if source.key in self.versions else ""
        log.error("%s failed to load%s: %s", source.name, outcome, cause)
