"""Runs detectd and other servers under one load generator, on loopback.

    python -m benchmarks.compare --coco val2017 --onnx exports --out results.jsonl
    python -m benchmarks.compare --servers detectd detectd:lanes=6,fuse=false --cells 256 1 pelee
    python -m benchmarks.compare --servers detectd previous:source=../0.2.0 --cells 256 --rounds 3

A server is a name, and after a colon any options. detectd takes those of `detectd serve`, and
`source`, another checkout to run. A peer takes instances, max_batch, wait_us and threads.

A cell is named by what differs from mobilenet-ssd,frames,http,256, and every server runs it. In a
group of cells (all, yolos, ssds, others) each server runs only those that suit it. The servers take
turns at each cell, and one that runs several times is reported by its median.

A cell is timed only if a sample of its answers agrees with detectd's on the CPU, and only good
replies count. The benchmark needs wrk and the `test` extra. The peers need torchvision and
nvidia-nvjpeg, and one each of mosec, nvidia-pytriton and ultralytics.
"""

import argparse
import shutil
import signal
import sys
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks import images, usage
from benchmarks.compare import cells
from benchmarks.compare.cells import Cell
from benchmarks.compare.comparison import Comparison
from benchmarks.compare.contender import Contender
from benchmarks.compare.detectd_server import Detectd
from benchmarks.compare.peers.export import YOLOS
from benchmarks.compare.peers.servers import Mosec, Triton, Ultralytics
from benchmarks.compare.report import Report
from detectd.host import resources
from harness import networks
from harness.samples import SHARED_DATA, res10


class Preset(NamedTuple):
    """A server as `--servers` names it."""

    kind: type[Contender]
    cells: tuple[Cell, ...]  # Of the cells in a group, it runs only these.
    options: dict[str, Any]


# A lone client is answered soonest by one process, whose CUDA context never leaves the GPU.
_SINGLE = cells.LONE_CLIENTS, {"instances": 1, "max_batch": 1}
_BUSY = tuple(cell for cell in cells.YOLO_CELLS + cells.SSD_CELLS if cell.clients > 1)
PRESETS = {
    "detectd": Preset(Detectd, cells.GROUPS["all"], {}),
    "triton": Preset(Triton, (*_BUSY, cells.KSERVE, cells.ONE_STREAM), {}),
    "triton-pair": Preset(Triton, (cells.ONE_STREAM,), {"instances": 2}),
    "triton-single": Preset(Triton, *_SINGLE),
    "mosec": Preset(Mosec, _BUSY, {}),
    "mosec-single": Preset(Mosec, *_SINGLE),
    "mosec-opencv": Preset(Mosec, (Cell(), cells.PNG), {"decoder": "opencv", "threads": 4}),
    "ultralytics": Preset(Ultralytics, (cells.YOLO11N, cells.LONE_CLIENTS[1]), {"instances": 8}),
}
DEFAULT_SERVERS = [*PRESETS]
PRESETS |= {
    "detectd-stock": Preset(Detectd, cells.SSD_CELLS, {"fuse": False}),
    "previous": Preset(Detectd, (*cells.SSD_CELLS, cells.PNG), {}),  # It needs the option `source`.
}
_BOOLEANS = {"true": True, "false": False}


def preset(text: str) -> Preset:
    """Read `name`, or `name:option=value,...`."""
    name, _, listed = text.partition(":")
    if name not in PRESETS:
        raise SystemExit(f"--servers has {name!r}; use any of: {', '.join(PRESETS)}")
    pairs = (option.partition("=") for option in listed.split(",") if option)
    given = {key.replace("-", "_"): _BOOLEANS.get(value, value) for key, _, value in pairs}
    if name == "previous" and "source" not in given:
        raise SystemExit("say where the previous release is, as in previous:source=FOLDER")
    return PRESETS[name]._replace(options=PRESETS[name].options | given)


def provide_model(name: str, onnx_folder: Path, scratch: Path) -> Path:
    """The model's file or folder. The peers write their networks beside it."""
    if name not in YOLOS:
        return res10() if name == "res10" else networks.write(name, scratch / name)
    if not (file := onnx_folder / f"{name}.onnx").exists():
        raise SystemExit(f"{file} is missing; give --onnx the folder that holds it")
    (scratch / name).mkdir()
    return shutil.copyfile(file, scratch / name / file.name)


def plan(options: argparse.Namespace, scratch: Path) -> list[tuple[Contender, Cell]]:
    """Every measurement, in order. One contender is one server with one model."""
    chosen = [(cell, text in cells.GROUPS) for text in options.cells for cell in cells.parse(text)]
    names = dict.fromkeys(cell.model for cell, _ in chosen)
    models = {name: provide_model(name, options.onnx, scratch) for name in names}

    @cache
    def contender(server: str, model: str) -> Contender:
        kind, _, settings = preset(server)
        return kind(server, models[model], {"backend": options.backend} | settings)

    planned = []
    for (cell, grouped), server in product(chosen, options.servers):
        kind, usual, _ = preset(server)
        if cell.protocol in kind.protocols and (cell in usual or not grouped):
            planned.append((contender(server, cell.model), cell))
    if not planned:
        raise SystemExit("none of these servers runs any of these cells; change either")
    again = [(one, cell) for one, cell in planned if cell == Cell() and isinstance(one, Detectd)]
    after = planned.index(again[-1]) + 1 if again else 0
    return [*planned[:after], *again * (options.rounds - 1), *planned[after:]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("--servers", nargs="+", default=DEFAULT_SERVERS, help=f"any of: {' '.join(PRESETS)}")
    add("--cells", nargs="+", default=["all"], help="default: all")
    add("--seconds", type=float, default=2, help="how long each cell is loaded; default: 2")
    add("--rounds", type=int, default=1, help="how often each detectd runs the default cell")
    add("--together", type=int, default=1, help="how many models' servers are up at once")
    add("--decoders", action="store_true", help="also time each JPEG decoder alone")
    add("--time-start", action="store_true", help="also time the first server's start")
    add("--coco", type=Path, default=images.COCO, help="a folder of COCO's val2017 images")
    add("--onnx", type=Path, default=SHARED_DATA / "onnx", help="a folder with yolo11n.onnx etc.")
    add("--out", type=Path, help="add the JSON lines to this file; default: standard error")
    add("--backend", choices=("tensorrt", "cpu"), default="tensorrt")
    add("--build-only", action="store_true", help="fill the cache of engines, and time nothing")
    add("--no-build", action="store_true", help="trust the cache that --build-only filled")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    if not shutil.which("wrk"):
        raise SystemExit("wrk is not on the PATH; install it")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # This stops the servers.

    report = Report(options.out)
    with TemporaryDirectory(prefix="detectd-compare-") as scratch:
        planned = plan(options, Path(scratch))
        names = {cell.images for _, cell in planned}
        folders = {name: images.provide(name, Path(scratch), options.coco) for name in names}
        gpu, cores = usage.gpu_name() or "no GPU", resources.cores()
        report.add({"gpu": gpu, "cores": cores, "command": sys.argv[1:]})
        comparison = Comparison(planned, folders, options.seconds, report)
        try:
            comparison.build(cached=options.no_build)
            if not options.build_only:
                comparison.measure(options.together, options.time_start)
            if options.decoders:
                comparison.time_decoders()
        finally:
            print(f"{gpu}, {cores} cores, {options.seconds:g} s a cell\n\n{report.markdown()}")
    raise SystemExit(bool(report.having("failure")))


if __name__ == "__main__":
    main()
