"""Accounts for the CPU time of one image that detectd answers over HTTP on the CPU.

    python -m benchmarks.cpu_parts MODEL

The worker's stages are timed in this process, on one core. The server is then loaded as in
`benchmarks.cpu`, and what its worker uses beyond those stages is the cost of passing batches and
of sharing the GIL and the caches. The parts add up to the cores' time, so run nothing else.
"""

import argparse
import math
import os
import timeit
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from benchmarks import images, usage
from benchmarks.cpu import THRESHOLD, frames_for, time_server
from detectd.host import resources
from detectd.media.frames import FRAME, as_jpeg
from detectd.media.header import read_header
from detectd.models.load import load_graph_model
from detectd.models.model import Model
from detectd.models.shapes import tensor_types
from detectd.runtime.cpu.backend import CpuBackend
from detectd.runtime.interface import BackendOptions
from harness.server import Server

REPEATS = 50


def stages(backend: CpuBackend, file: bytes) -> dict[str, float]:
    """The median seconds that an image of a full batch spends in each of the worker's stages."""
    payload = as_jpeg(file, read_header(file), backend.jpeg_pixels)
    batch = np.array([payload.frame(payload.address, THRESHOLD)] * backend.max_batch, FRAME)
    runs = [backend.run(batch).stages for _ in range(REPEATS)]
    return {stage: np.median([run[stage] for run in runs]) / len(batch) for stage in runs[0]}


def under_load(server: Server, file: bytes, seconds: float) -> dict[str, float]:
    """The seconds of a core that an image costs in each kind of process, and in all."""
    processes, workers = usage.process_tree(server.process.pid), server.workers()

    def used() -> np.ndarray:
        ended = os.times()  # wrk is the only child that ends.
        wrk = ended.children_user + ended.children_system
        return np.array([usage.cpu_seconds(workers), usage.cpu_seconds(processes), wrk])

    before = used()
    rate = time_server(server, file, seconds).images_per_second
    worker, served, wrk = (used() - before) / (rate * seconds)
    total = resources.cores() / rate
    others = {"front end": served - worker, "wrk": wrk, "idle": total - served - wrk}
    return {"worker": worker, **others, "total": total}


def decoder_floors(file: bytes) -> dict[str, float]:
    """libjpeg-turbo's seconds. For a gray eighth it does little but read the Huffman codes."""
    eighth = {"colorspace": "GRAY", "min_factor": 8, "min_width": 1, "min_height": 1}
    calls = {
        "libjpeg-turbo alone": lambda: simplejpeg.decode_jpeg(file),
        "its Huffman decoding alone": lambda: simplejpeg.decode_jpeg(file, **eighth),
    }
    return {
        name: np.median(timeit.repeat(call, number=1, repeat=REPEATS))
        for name, call in calls.items()
    }


def convolution_flop(model: Model) -> int:
    types, graph = tensor_types(model.graph), model.graph.graph
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    return sum(
        2 * weights[node.input[1]] * math.prod(types[node.output[0]].shape[2:])
        for node in graph.node
        if node.op_type == "Conv"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a Caffe folder or an ONNX file")
    parser.add_argument("--seconds", type=float, default=5, help="the length of each load")
    parser.add_argument("--coco", type=Path, default=images.COCO, help="COCO's val2017 images")
    options = parser.parse_args()

    cv2.setNumThreads(1)
    model, files = load_graph_model(str(options.model)), frames_for(options.model, options.coco)
    columns = []
    with (
        closing(CpuBackend.from_model(model, BackendOptions(cores=1))) as backend,
        Server(options.model) as server,
    ):
        for file in files.values():
            alone, loaded = stages(backend, file), under_load(server, file, options.seconds)
            rest = {"rest of the worker": loaded.pop("worker") - sum(alone.values())}
            columns.append(alone | rest | loaded | decoder_floors(file))

    print(f"The convolutions are {convolution_flop(model) / 1e9:.3f} GFLOP as written.\n")
    print(f"| ms an image | {' | '.join(files)} |")
    print("|---" * (1 + len(files)) + "|")
    for part in columns[0]:
        print(f"| {part} | {' | '.join(f'{column[part] * 1000:.2f}' for column in columns)} |")


if __name__ == "__main__":
    main()
