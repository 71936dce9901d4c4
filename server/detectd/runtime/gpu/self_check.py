"""The self-check: before it serves, the GPU must reproduce the CPU's results for a test picture.

The picture takes the path of a request: from registered host memory, through a lane, and through
the CUDA graph of every batch size.
"""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.compiler import verify
from detectd.errors import ModelError
from detectd.media.frames import FRAME, Payload, as_jpeg, as_pixels, from_array
from detectd.media.header import read_header
from detectd.media.jpeg.shape import MOST_PIXELS
from detectd.models.model import IMAGE
from detectd.runtime.gpu.executor import Executor
from detectd.runtime.gpu.lane import TensorRTLane
from detectd.runtime.interface import UNDECODED

_JPEG_LEVELS = 2  # of 255: the most by which the two decoders' pixels may differ on average


class Mismatch(ModelError):
    """The GPU's results are not the CPU's."""

    def __init__(self, executor: Executor, problem: str) -> None:
        super().__init__(f"{executor.executable.info.name} fails its self-check: {problem}")


def check(executors: Sequence[Executor], lane: TensorRTLane) -> None:
    for executor in executors:
        _check_network(executor, lane)
    _check_decoder(executors[0], lane)


def _check_network(executor: Executor, lane: TensorRTLane) -> None:
    executable, head = executor.executable, executor.executable.head
    with _as_request(from_array(executable.probe.picture, executable.info.input)) as frame:
        for count in (executor.max_batch, *executor.buckets[-2::-1]):
            outcome, tensors = lane.run_and_read(frame.repeat(count), executor, executable.checked)
            for image in _distinct_images(tensors):
                if problem := verify.difference(head.plugin, executable.probe, image):
                    raise Mismatch(executor, f"on the GPU, in a batch of {count}, {problem}")
    # NMS is unsteady at near ties, so its reference is given the GPU's own inputs.
    rows, _ = head.plugin.reference(*(tensors[name][:1] for name in head.inputs))
    if not verify.same_scores(outcome.rows[0], rows[0]):
        raise Mismatch(executor, f"{head.name} gives other scores on the GPU than on the CPU")


def _check_decoder(executor: Executor, lane: TensorRTLane) -> None:
    """A JPEG must give the network the input that it gets from the CPU's pixels of that file."""
    spec = executor.executable.info.input
    file = cv2.imencode(".jpg", executor.executable.probe.picture)[1].tobytes()
    header, inputs = read_header(file), []
    for payload in (as_jpeg(file, header, MOST_PIXELS), as_pixels(file, header, spec)):
        assert payload
        with _as_request(payload) as frame:
            outcome, tensors = lane.run_and_read(frame, executor, [IMAGE])
        if outcome.counts[0] == UNDECODED:
            return  # such files go to the CPU, which is slower but not wrong
        inputs.append(tensors[IMAGE].astype(np.float32))
    if not np.abs(inputs[0] - inputs[1]).mean() <= _JPEG_LEVELS * np.abs(spec.scale).max():
        raise Mismatch(executor, "the GPU decodes a JPEG to other pixels than the CPU")


@contextmanager
def _as_request(payload: Payload) -> Iterator[NDArray[np.void]]:
    """Yield a batch of one frame, in shared memory that is registered as a server's is."""
    memory = np.frombuffer(mmap.mmap(-1, len(payload.data)), np.uint8)
    memory[:] = np.frombuffer(payload.data, np.uint8)
    address = memory.ctypes.data
    (failed,) = driver.cuMemHostRegister(address, len(memory), 0)  # a server goes on without, too
    try:
        yield np.array([payload.frame(address, 0.0)], FRAME)
    finally:
        if not failed.value:
            driver.cuMemHostUnregister(address)


def _distinct_images(batch: Mapping[str, NDArray[Any]]) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield each image's tensors, except those that equal the previous image's bit for bit."""
    previous = None
    for arrays in zip(*batch.values(), strict=True):
        if (bits := [array.tobytes() for array in arrays]) != previous:
            yield dict(zip(batch, arrays, strict=True))
        previous = bits
