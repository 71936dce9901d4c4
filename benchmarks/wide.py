"""Times several models through every interface, under easy and hard workloads.

    python -m benchmarks.wide [MODEL ...] [--interfaces http detector] [--workloads plain tiles]

This finds the cases that are much slower than their neighbours. By default it takes one model of
each family, and an SSD with a size and a number of classes that nothing was tuned for. It needs
wrk and the `test` extra.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlencode

from benchmarks import images, load
from benchmarks.load.endpoints import GrpcEndpoint, HttpEndpoint, read_json
from detectd import Detector
from detectd.detection import Query
from detectd.errors import DetectdError
from harness import networks
from harness.samples import SHARED_DATA
from harness.server import Server


class Workload(NamedTuple):
    images: str
    parameters: dict[str, Any]


WORKLOADS = {
    "plain": Workload("scenes", {"threshold": 0.5}),
    "low": Workload("scenes", {"threshold": 0.01}),
    "crowded": Workload("crowds", {"threshold": 0.5}),
    "crowded-low": Workload("crowds", {"threshold": 0.01}),
    "1080p": Workload("1080p", {"threshold": 0.5}),
    "tiles": Workload("crowds", {"threshold": 0.5, "tile": 640}),
}
INTERFACES = ("http", "grpc", "detector", "command")
CLIENTS_PER_STREAM = 16
WARM_SECONDS = 0.2
# The command's folder has enough files for these rates, and for what it reads ahead.
MOST_PER_SECOND = {"tensorrt": 20_000, "cpu": 3000}


class Bench:
    """One model, open behind each interface that is asked for. Each method gives images/s."""

    def __init__(
        self, model: Path, folders: dict[str, Path], options: argparse.Namespace, stack: ExitStack
    ) -> None:
        """Start its processes, for `stack` to stop. A command idles until its output is read."""
        self.model, self._folders, self._options, self._stack = model, folders, options, stack
        self._server = None
        if {"http", "grpc"} & set(options.interfaces):
            self._server = Server(model, backend=options.backend)
            stack.callback(self._server.stop)
        self._commands = {
            name: stack.enter_context(self._detect_command(name))
            for name in (options.workloads if "command" in options.interfaces else ())
        }

    def wait_ready(self) -> None:
        if "detector" in self._options.interfaces:
            detector = Detector(self.model, backend=self._options.backend)
            self._detector = self._stack.enter_context(detector)
        if self._server:
            self._server.wait_ready()
        for command in self._commands.values():
            if not command.stdout.readline():
                raise SystemExit(f"{' '.join(command.args)} printed nothing")

    def http(self, name: str) -> float:
        path = f"/detect?{urlencode(WORKLOADS[name].parameters)}"
        endpoint = HttpEndpoint(self._server.http, path, read_json)
        load.run(endpoint, self._folder(name), self._options.clients, WARM_SECONDS)
        return self._load(endpoint, name, self._options.clients)

    def grpc(self, name: str) -> float:
        address, parameters = self._server.grpc_address, WORKLOADS[name].parameters
        streams = math.ceil(self._options.clients / CLIENTS_PER_STREAM)
        return self._load(GrpcEndpoint(address, "detectd", "", parameters), name, streams)

    def detector(self, name: str) -> float:
        files = itertools.cycle(images.read(self._folder(name)))
        answers = self._detector.answers(files, Query(**WORKLOADS[name].parameters))

        def take_one() -> None:
            if isinstance(answer := next(answers), DetectdError):
                raise answer
            answer.detections()

        return self._rate(take_one)

    def command(self, name: str) -> float:
        command = self._commands[name]

        def take_one() -> None:
            if b'"detections"' not in (line := command.stdout.readline()):
                raise SystemExit(f"`detectd detect` printed {line!r} in place of a result")

        try:
            return self._rate(take_one)
        finally:
            command.kill()

    def _folder(self, name: str) -> Path:
        return self._folders[WORKLOADS[name].images]

    def _load(self, endpoint: HttpEndpoint | GrpcEndpoint, name: str, clients: int) -> float:
        sample = images.read(self._folder(name))[0]
        endpoint.ask(sample)  # This waits for what an earlier load left in the queue.
        result = load.run(endpoint, self._folder(name), clients, self._options.seconds)
        if result["errors"]:
            print(f"{self.model.stem}, {name}: some requests failed: {result}", file=sys.stderr)
        endpoint.ask(sample)
        return result["images_per_second"]

    def _rate(self, take_one: Callable[[], None]) -> float:
        """The warm-up takes the results that were made while nobody was reading."""
        for seconds in (WARM_SECONDS, self._options.seconds):
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                take_one()
                count += 1
        return count / elapsed

    @contextmanager
    def _detect_command(self, name: str) -> Iterator[Any]:
        source = self._folder(name)
        folder = source.with_name(f"many-{source.name}")
        if not folder.exists():
            folder.mkdir()
            files = itertools.cycle(sorted(source.iterdir()))
            seconds = WARM_SECONDS + self._options.seconds
            for index in range(int(MOST_PER_SECOND[self._options.backend] * seconds)):
                os.link(next(files), folder / f"{index}.jpg")
        flags = {"backend": self._options.backend, **WORKLOADS[name].parameters}
        command = [sys.executable, "-m", "detectd", "detect", str(self.model), str(folder)]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.kill()


def default_models(onnx_folder: Path, scratch: Path) -> list[Path]:
    return [
        networks.write("mobilenet-ssd", scratch / "mobilenet-ssd"),
        networks.write("mobilenet-ssd", scratch / "ssd-416-91-classes", size=416, classes=91),
        onnx_folder / "yolo11n.onnx",
        onnx_folder / "deimv2_atto.onnx",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", type=Path)
    add("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--seconds", type=float, default=1, help="how long each case is timed; default: 1")
    add("--clients", type=int, default=256, help="over HTTP; gRPC has a stream for every 16")
    add("--backend", choices=("tensorrt", "cpu"), default="tensorrt")
    add("--coco", type=Path, default=images.COCO, help="a folder of COCO's val2017 images")
    add("--onnx", type=Path, default=SHARED_DATA / "onnx", help="where the default models are")
    options = parser.parse_args()

    print(f"| images/s | workload | {' | '.join(options.interfaces)} |")
    print("|---" * (2 + len(options.interfaces)) + "|")
    with TemporaryDirectory(prefix="detectd-wide-") as temporary, ExitStack() as stack:
        scratch, names = Path(temporary), {WORKLOADS[name].images for name in options.workloads}
        folders = {name: images.provide(name, scratch, options.coco) for name in names}
        models = options.models or default_models(options.onnx, scratch)
        benches = [Bench(model, folders, options, stack) for model in models]
        for bench in benches:  # Nothing is timed while anything is still starting.
            bench.wait_ready()
        for bench, name in itertools.product(benches, options.workloads):
            rates = (f"{getattr(bench, way)(name):,.0f}" for way in options.interfaces)
            print(f"| {bench.model.stem} | {name} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
