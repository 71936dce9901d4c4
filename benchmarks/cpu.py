"""Times detectd over HTTP on the CPU, against a library that runs the same file in process.

    python -m benchmarks.cpu [MODEL ...]

A Caffe folder is compared with OpenCV 4, and an Ultralytics ONNX file with that library's
`predict`. The default model is res10. The benchmark needs wrk and the `test` extra. wrk shares the
cores with the server, and its time counts against detectd.

Each library is timed in two ways. "Stock" is one loop, with the library's own threads. "Tuned" is
a loop on each core, with glibc keeping freed frames for reuse as it does in the server.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import cv2
import numpy as np
import onnxruntime

from benchmarks import images, load, usage
from benchmarks.compare.peers.servers import ultralytics_environment
from benchmarks.load import endpoints
from detectd.host import resources
from detectd.models.load import load_model
from harness.samples import encode, photo, res10
from harness.server import Server

SIZES = {"480p": (640, 480), "1080p": (1920, 1080)}
THRESHOLD = 0.5
CLIENTS_PER_CORE = 8
KEEP_FRAMES = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}

Scores = Callable[[bytes], np.ndarray]  # It returns the scores of the objects in a file.
_library: Scores  # Each process of a pool opens the model once.


class Speed(NamedTuple):
    images_per_second: float
    cpu_seconds_per_image: float  # This counts every thread.

    def __str__(self) -> str:
        return f"{self.images_per_second:.1f} ({self.cpu_seconds_per_image * 1000:.1f})"


def opencv(folder: Path, threads: int) -> Scores:
    spec = load_model(str(folder)).info.input
    files = (str(next(folder.glob(pattern))) for pattern in ("*.prototxt", "*.caffemodel"))
    net = cv2.dnn.readNetFromCaffe(*files)
    mode = cv2.IMREAD_GRAYSCALE if spec.channels == "gray" else cv2.IMREAD_COLOR
    size, swap = (spec.width, spec.height), spec.channels == "rgb"

    def scores(frame: bytes) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(frame, np.uint8), mode)
        net.setInput(cv2.dnn.blobFromImage(pixels, spec.scale[0], size, spec.mean, swap))
        found = net.forward()[0, 0, :, 2]
        return found[found > THRESHOLD]

    return scores


def ultralytics(file: Path, threads: int) -> Scores:
    import torch
    from ultralytics import YOLO

    def scores(frame: bytes) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(frame, np.uint8), cv2.IMREAD_COLOR)
        [result] = model.predict(pixels, conf=THRESHOLD, device="cpu", verbose=False)
        return result.boxes.conf.numpy()

    # Left alone, ONNX Runtime starts a thread for every core of the host, even those that this
    # process may not use. Ultralytics has no option for that, and opens it at the first image.
    def open_session(path: str, *_: object, **__: object) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return session_class(path, options, ["CPUExecutionProvider"])

    model, session_class = YOLO(file, task="detect"), onnxruntime.InferenceSession
    with patch.object(onnxruntime, "InferenceSession", open_session):
        scores(encode(photo("coffee")))
    torch.set_num_threads(threads)
    return scores


def _open_library(model: Path, threads: int) -> None:
    global _library
    _library = (opencv if model.is_dir() else ultralytics)(model, threads)
    cv2.setNumThreads(threads)


def _scores(frame: bytes) -> np.ndarray:
    return _library(frame)


def _loop(frame: bytes, seconds: float) -> Speed:
    for _ in range(3):
        _library(frame)
    count, start, cpu = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        _library(frame)
        count += 1
    return Speed(count / elapsed, (time.process_time() - cpu) / count)


@contextmanager
def library_loops(model: Path, tuned: bool) -> Iterator[list[ProcessPoolExecutor]]:
    """One process for each loop, with the model open in it."""
    loops, context = resources.cores() if tuned else 1, multiprocessing.get_context("spawn")
    arguments = (model, resources.cores() // loops)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = partial(ProcessPoolExecutor, 1, context, _open_library, arguments)
        pools = [stack.enter_context(pool()) for _ in range(loops)]
        variables = ultralytics_environment(scratch) | (KEEP_FRAMES if tuned else {})
        with patch.dict(os.environ, variables):  # A pool starts its process at its first task.
            for started in [each.submit(os.getpid) for each in pools]:
                started.result()
        yield pools


def time_library(pools: list[ProcessPoolExecutor], frame: bytes, seconds: float) -> Speed:
    futures = [pool.submit(_loop, frame, seconds) for pool in pools]
    rates, cpus = zip(*(future.result() for future in futures), strict=True)
    return Speed(sum(rates), sum(cpus) / len(pools))


def time_server(server: Server, frame: bytes, seconds: float) -> Speed:
    processes = usage.process_tree(server.process.pid)
    endpoint = endpoints.HttpEndpoint(server.http, "/detect", endpoints.read_json)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "frame.jpg").write_bytes(frame)
        before = usage.cpu_seconds(processes)
        result = load.run(endpoint, Path(folder), CLIENTS_PER_CORE * resources.cores(), seconds)
        cpu = usage.cpu_seconds(processes) - before
    if result["errors"]:
        raise SystemExit(f"some requests failed: {result['error_kinds']}")
    endpoint.ask(frame)  # This waits for what is left in the queue.
    rate = result["images_per_second"]
    return Speed(rate, cpu / (rate * result["seconds"]))


def check_answers(server: Server, library: ProcessPoolExecutor, frame: bytes) -> None:
    ours = [found["score"] for found in server.detect(frame).json()["detections"]]
    theirs = sorted(library.submit(_scores, frame).result(), reverse=True)
    if not ours or len(ours) != len(theirs) or not np.allclose(ours, theirs, atol=0.01):
        raise SystemExit(f"detectd's scores are {ours}, and the library's {theirs}")


def frames_for(model: Path, coco: Path) -> dict[str, bytes]:
    """A JPEG of each size. The Caffe models that can be had with their weights find faces."""
    picture = photo("astronaut") if model.is_dir() else images.busy_scene(coco)[..., ::-1]
    return {name: encode(picture, size=size, quality=85) for name, size in SIZES.items()}


def compare(model: Path, coco: Path, seconds: float, rounds: int) -> Iterator[str]:
    """The table's rows for one model. Each side's best round counts."""
    with (
        Server(model) as server,
        library_loops(model, tuned=False) as stock,
        library_loops(model, tuned=True) as tuned,
    ):
        for name, frame in frames_for(model, coco).items():
            check_answers(server, stock[0], frame)
            timers = (
                partial(time_server, server),
                *(partial(time_library, p) for p in (stock, tuned)),
            )
            speeds = [[timer(frame, seconds) for timer in timers] for _ in range(rounds)]
            ours, *others = map(max, zip(*speeds, strict=True))
            rivals = (
                f"{one} | {ours.images_per_second / one.images_per_second:.2f}" for one in others
            )
            yield f"| {model.stem} | {name} | {ours} | {' | '.join(rivals)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path, help="Caffe folders and ONNX files")
    parser.add_argument("--seconds", type=float, default=4, help="the length of each round")
    parser.add_argument("--rounds", type=int, default=3, help="each side's best round counts")
    parser.add_argument("--coco", type=Path, default=images.COCO, help="COCO's val2017 images")
    options = parser.parse_args()

    print(f"Images/s (CPU ms an image) on {resources.cores()} cores, OpenCV {cv2.__version__}\n")
    print("| model | frames | detectd | stock library | ratio | tuned library | ratio |")
    print("|---" * 7 + "|")
    for model in options.models or [res10()]:
        for row in compare(model, options.coco, options.seconds, options.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
