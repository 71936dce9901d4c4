"""One run: build everything at once, then for each model start its servers and load each in turn.

A model's servers are up together, to save the time of their starts. Each result says how much CPU
the waiting ones took meanwhile.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.compare import answers, inputs, load, usage
from benchmarks.compare.cells import Cell
from benchmarks.compare.contender import Contender
from benchmarks.compare.dialects import Post
from benchmarks.compare.ours import Detectd
from benchmarks.compare.report import Record, Report

SAMPLE = 8  # images of a cell whose answers are checked
WARM_SECONDS = 0.3
IDLE_SECONDS = 1.0
_LOG_TAIL = 3000


class Run:
    def __init__(
        self,
        plan: dict[Contender, list[Cell]],
        folders: dict[str, Path],
        seconds: float,
        report: Report,
    ) -> None:
        """`folders` holds the images of each kind."""
        self._plan, self._folders, self._seconds, self._report = plan, folders, seconds, report
        self._samples = {kind: inputs.read(folder)[:SAMPLE] for kind, folder in folders.items()}
        self._models = list(dict.fromkeys(server.model for server in plan))
        self._expected: dict[Path, dict[str, list[answers.Rows]]] = {}
        self._families: dict[Contender, list[psutil.Process]] = {}  # as they were when ready
        self._failed: set[Contender] = set()
        self._began = time.monotonic()

    def prepare(self, build: bool) -> None:
        """The reference answers, and the servers' engines: detectd's only with `build`."""
        needy = (server for server in self._plan if build or not isinstance(server, Detectd))
        commands = {server.preparation() for server in needy} - {()}
        with ThreadPoolExecutor(len(commands) + len(self._models)) as pool:
            builds = {command: pool.submit(_python, command) for command in commands}
            references = pool.map(self._reference, self._models)
            self._expected = dict(zip(self._models, references, strict=True))
        for server in list(self._plan):
            with self._reporting(server, "build"):
                if built := builds.get(server.preparation()):
                    built.result()
        self._say("prepared")

    def time_decoders(self) -> None:
        """In a process of its own, so that this one holds no CUDA context."""
        kinds = sorted(self._folders)
        folders = (str(self._folders[kind]) for kind in kinds)
        try:
            rates = json.loads(_python(("-m", "benchmarks.compare.decoder", *folders), 60))
        except (RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
            self._report.add({"at": "the decoders alone", "failure": str(error)[-200:]})
            return
        for kind, rate in zip(kinds, rates, strict=True):
            self._report.add({"images": kind, "decoded_per_second": rate})

    def measure(self) -> None:
        for model in self._models:
            servers = [server for server in self._plan if server.model == model]
            with self._serving(servers, timed=model == self._models[0]):
                for server in servers:
                    for cell in self._plan.get(server, ()):
                        if server in self._plan:
                            with self._reporting(server, str(cell), logged=True):
                                self._report.add(self._cell(server, cell))

    def _reference(self, model: Path) -> dict[str, list[answers.Rows]]:
        cells = (cell for cells in self._plan.values() for cell in cells)
        kinds = {cell.images for cell in cells if cell.model == model.name}
        return answers.expected(model, {kind: self._samples[kind] for kind in kinds})

    @contextmanager
    def _serving(self, servers: list[Contender], timed: bool) -> Iterator[None]:
        """With `timed`, the first starts alone, so that its start can be measured."""
        started = []
        try:
            for group in (servers[:1], servers[1:]) if timed else (servers,):
                began = time.monotonic()
                for server in group:
                    with self._reporting(server, "start"):
                        server.start()
                        started.append(server)
                for server in filter(started.__contains__, group):
                    with self._reporting(server, "start", logged=True):
                        server.wait_ready()
                        self._families[server] = usage.family(server.process.pid)
                        if timed and server is servers[0]:
                            self._report.add(_at_rest(server, time.monotonic() - began))
            self._say(f"started {', '.join(server.name for server in started)}")
            yield
        finally:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda server: server.stop(), started))

    def _cell(self, server: Contender, cell: Cell) -> Record:
        dialect, folder = server.dialect(cell.protocol), self._folders[cell.images]
        sample = self._samples[cell.images]
        with ThreadPoolExecutor(SAMPLE + 1) as pool:
            # The sample joins the warm-up's batches. gRPC's load has a warm-up of its own.
            if isinstance(dialect, Post):
                warming = pool.submit(load.run, dialect, folder, cell.clients, WARM_SECONDS)
                time.sleep(WARM_SECONDS / 3)
            found = list(pool.map(dialect.ask, sample))
            if isinstance(dialect, Post):
                warming.result()
        dialect.ask(sample[0])  # answered after whatever the warm-up left in the queue
        agreement = answers.agreement(found, self._expected[server.model][cell.images])
        if agreement < answers.LEAST_AGREEMENT:
            raise RuntimeError(f"only {agreement:.0%} of its boxes agree with the CPU reference")

        others = [one for one in self._plan if one.model == server.model and one is not server]
        waiting = [process for one in others for process in usage.family(one.process.pid)]
        groups = server.processes() | {"waiting": waiting}
        counters = server.counters()
        before = {name: usage.cpu_seconds(group) for name, group in groups.items()}
        result = load.run(dialect, folder, cell.clients, self._seconds)
        if not result["images_per_second"]:
            raise RuntimeError(f"no good reply came in time: {result}")
        for name, group in groups.items():
            result[f"{name}_cores"] = (usage.cpu_seconds(group) - before[name]) / result["seconds"]
        result["lost_processes"] = usage.ended(self._families[server])
        self._say(f"{server.name} {cell}: {result['images_per_second']:,.0f} images/s")
        return {
            "server": server.name,
            "options": server.options,
            "peer": not isinstance(server, Detectd),
            **cell._asdict(),
            **result,
            **server.details(counters),
            **_memory(server),
            "boxes": float(np.mean([len(rows) for rows in found])),
            "agreement": agreement,
        }

    @contextmanager
    def _reporting(self, server: Contender, step: str, logged: bool = False) -> Iterator[None]:
        """The run goes on, without this server if it did not start or has failed before."""
        try:
            yield
        except Exception as error:
            if step in ("build", "start") or server in self._failed:
                del self._plan[server]
            self._failed.add(server)
            cause = f"{type(error).__name__}: {error}"
            log = server.output()[-_LOG_TAIL:] if logged else ""
            self._say(f"{server.name} failed at {step}: {cause[-_LOG_TAIL:]}\n{log}")
            place = step if step.startswith(server.model.name) else f"{server.model.name} {step}"
            self._report.add({"server": server.name, "at": place, "failure": cause[-200:]})

    def _say(self, news: str) -> None:
        print(f"{time.monotonic() - self._began:5.1f} s  {news}", file=sys.stderr, flush=True)


def _at_rest(server: Contender, ready_seconds: float) -> Record:
    processes = usage.family(server.process.pid)
    before = usage.cpu_seconds(processes)
    time.sleep(IDLE_SECONDS)
    return {
        "server": server.name,
        "model": server.model.name,
        "ready_seconds": ready_seconds,
        "idle_cores": (usage.cpu_seconds(processes) - before) / IDLE_SECONDS,
        **_memory(server),
    }


def _memory(server: Contender) -> Record:
    processes = usage.family(server.process.pid)
    return {"host_mb": usage.host_mb(processes), "gpu_mb": usage.gpu_mb(processes)}


def _python(arguments: tuple[str, ...], seconds: float | None = None) -> str:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr}")
    return done.stdout
