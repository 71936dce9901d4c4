"""Frames a second on video files: `detectd detect`, against OpenCV and PyAV with a stock engine.

    python -m benchmarks.video.files [--cells h264:16 hevc:16 h264:1] [--seconds 3]

A cell is a codec and a number of files. Every contender is a command that prints a line for each
frame. All of them start together, and each is paused once it has begun all its files.
Then they run one at a time.
"""

import argparse
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import orjson

from benchmarks import usage
from benchmarks.compare.peers.settings import PeerSettings
from benchmarks.video import clips, peer
from detectd.host import resources
from harness.samples import SHARED_DATA

FILE_SECONDS = 2100  # No contender gets to the end of a file in the time that it is measured.
B_FRAMES = 2
WARM_UP_SECONDS = 0.5


class Contender:
    def __init__(self, name: str, cell: str, command: list[str]) -> None:
        self.name, self.cell = name, cell
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)
        assert self._process.stdout
        self._output = self._process.stdout.fileno()

    def pause_when_ready(self) -> None:
        """Wait until every file has given a line."""
        sources, rest = set(), b""
        while len(sources) < int(self.cell.split(":")[1]):
            *lines, rest = (rest + self._read()).split(b"\n")
            sources |= {line.partition(b",")[0] for line in lines}
        os.killpg(self._process.pid, signal.SIGSTOP)

    def measure(self, seconds: float) -> dict[str, object]:
        processes = usage.process_tree(self._process.pid)
        os.killpg(self._process.pid, signal.SIGCONT)
        self._read_for(WARM_UP_SECONDS)
        start, cpu = time.monotonic(), usage.cpu_seconds(processes)
        output = self._read_for(seconds)
        elapsed, cpu = time.monotonic() - start, usage.cpu_seconds(processes) - cpu
        busy = usage.gpu_busy()
        os.killpg(self._process.pid, signal.SIGSTOP)

        lines = [orjson.loads(line) for line in output.split(b"\n")[1:-1]]
        found = [line["detections"] for line in lines]
        return {
            "cell": self.cell,
            "contender": self.name,
            "frames/s": round(output.count(b"\n") / elapsed),
            "boxes/frame": round(sum(map(len, found)) / max(len(found), 1), 1),
            "cores": round(cpu / elapsed, 1),
            **busy,
        }

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _read_for(self, seconds: float) -> bytes:
        pieces, end = [], time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self._output], [], [], left)[0]:
                pieces.append(self._read())
        return b"".join(pieces)

    def _read(self) -> bytes:
        if not (data := os.read(self._output, 1 << 20)):
            raise SystemExit(f"{self.name} ended early in {self.cell}")
        return data


def make_files(cell: str, folder: Path) -> list[str]:
    codec, count = cell.split(":")
    paths = [folder / f"{codec}-{index}.mp4" for index in range(int(count))]
    if not paths[0].exists():
        clips.write_mp4(clips.clip(codec, B_FRAMES, folder), FILE_SECONDS, paths[0])
    for path in paths:
        if not path.exists():
            path.hardlink_to(paths[0])
    return list(map(str, paths))


def run(options: argparse.Namespace, folder: Path) -> None:
    model = Path(shutil.copy(options.model, folder))  # The peers' engine is kept beside it.
    settings = PeerSettings(model=model, backend=options.backend, decoder="opencv")
    python, peer_settings = [sys.executable, "-m"], settings.model_dump_json()
    ours = [*python, "detectd", "detect", f"--backend={options.backend}"]
    ours += [f"--processes={options.processes}"] if options.processes else []
    ours.append(str(options.engine or model))
    commands = {name: [*python, peer.__name__, name, peer_settings] for name in peer.LIBRARIES}
    commands = {name: (commands | {"detectd": ours})[name] for name in options.contenders}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        export = [*python, "benchmarks.compare.peers.export", peer_settings]
        needed = commands.keys() & peer.LIBRARIES.keys() and not settings.network.exists()
        exported = pool.submit(subprocess.run, export if needed else ["true"], check=True)
        files = {cell: make_files(cell, folder) for cell in options.cells}
        exported.result()
        contenders = []
        for cell, paths in files.items():
            for name, command in commands.items():
                contenders.append(Contender(name, cell, [*command, *paths]))
                stack.callback(contenders[-1].close)
        list(pool.map(Contender.pause_when_ready, contenders))
        print(f"{usage.gpu_name() or 'no GPU'}, {resources.cores()} cores", flush=True)
        for codec in dict.fromkeys(cell.split(":")[0] for cell in files):
            print(f"{codec}: {clips.megabits(clips.clip(codec, B_FRAMES, folder))} Mbit/s")
        for contender in contenders:
            print(orjson.dumps(contender.measure(options.seconds)).decode(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, default=SHARED_DATA / "onnx/yolo11n.onnx")
    parser.add_argument("--engine", type=Path, help="the model as `detectd build` wrote it")
    parser.add_argument("--backend", choices=("tensorrt", "cpu"), default="tensorrt")
    parser.add_argument("--cells", nargs="+", default=["h264:16", "hevc:16", "h264:1"])
    everyone = ["detectd", *peer.LIBRARIES]
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--processes", type=int, help="as for `detectd detect`")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps files and engines for reuse")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        run(options, folder)


if __name__ == "__main__":
    main()
