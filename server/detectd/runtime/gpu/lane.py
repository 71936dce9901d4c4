"""One batch's way through the GPU: decode on the lane's own stream, then queue for the network.

Lanes decode side by side while the network, which fills the GPU by itself, runs their batches
one after another. So the network's tensors, contexts and graphs exist only once.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from detectd.compiler.executable import PlanStep
from detectd.media.jpeg.decoder import JpegDecoder
from detectd.models.model import DETECTIONS
from detectd.runtime.gpu.executor import Executor
from detectd.runtime.gpu.network import Network
from detectd.runtime.gpu.shared import SharedLane, SharedResources
from detectd.runtime.gpu.staging import PICTURE, Staging
from detectd.runtime.interface import UNDECODED, Decoder, Outcome

# For a batch this small the thread spins as it waits: waking it would add a tenth to the time.
_SPIN_UP_TO = 2
_DECODERS = np.array([Decoder.CPU, Decoder.CUDA, Decoder.CUDA], np.uint8)  # by frames.Kind


class TensorRTLane:
    """One model's use of a shared lane. Only small buffers, such as its results, are its own."""

    def __init__(
        self,
        networks: Sequence[Network],
        shared: SharedResources,
        lane: SharedLane,
        profiling: threading.Lock,
    ) -> None:
        """`networks` has one for each canvas. `profiling` guards their timers between lanes."""
        self._networks, self._shared, self._profiling = networks, shared, profiling
        self._turn, self._stream = lane.turn, lane.stream
        executor = networks[0].executor
        spec = self._spec = executor.executable.info.input
        engines = any(isinstance(step, PlanStep) for step in executor.executable.steps)
        self._ran = ("cuda_graph", *["tensorrt"] * engines, *executor.executable.plugins)
        most = executor.max_batch
        self._decoder = JpegDecoder(spec, most, shared.jpeg_scratch)
        self._rows = cuda.pagelocked_empty(*executor.type(DETECTIONS, most))
        self._counts = cuda.pagelocked_empty(most, np.int32)
        untimed = cuda.event_flags.DISABLE_TIMING
        self._spinning = cuda.Event(untimed)
        self._blocking = cuda.Event(untimed | cuda.event_flags.BLOCKING_SYNC)
        self._begun, self._decoded = cuda.Event(), cuda.Event()
        self._staging = Staging(spec, most, lane.staging)

    def run(self, frames: NDArray[np.void], profile: bool = False) -> Outcome:
        with self._shared.gpu.current(), self._turn, self._profiling if profile else nullcontext():
            return self._run(frames, profile)

    def run_and_read(
        self, frames: NDArray[np.void], executor: Executor, names: Iterable[str]
    ) -> tuple[Outcome, dict[str, NDArray[Any]]]:
        """Run a batch for the self-check, and copy tensors before another model overwrites them."""
        with self._shared.gpu.current(), self._turn, self._shared.enqueuing:
            executor.poison()
            outcome = self._run(frames, profile=False)
            return outcome, {name: executor.read(name, len(frames)) for name in names}

    def close(self) -> None:
        with self._turn:
            self._staging.close()
            self._decoder.close()

    def _run(self, frames: NDArray[np.void], profile: bool) -> Outcome:
        shared, count = self._shared, len(frames)
        self._begun.record(self._stream)
        pictures = self._staging.upload(frames, self._stream)
        self._decoder.decode(frames, self._staging.address, self._stream)
        groups, order, table = [(self._networks[0], 0, count)], None, self._staging.address
        if len(self._networks) > 1:
            groups, order = self._group_by_canvas(pictures)
            if order is not None:
                table = self._staging.upload_reordered(pictures[order], self._stream)
        self._decoded.record(self._stream)

        rows, counts = self._rows[:count], self._counts[:count]
        done = self._spinning if count <= _SPIN_UP_TO else self._blocking
        with shared.enqueuing:
            shared.stream.wait_for_event(self._decoded)
            for network, start, end in groups:
                first = table + start * PICTURE.itemsize
                network.enqueue(first, rows[start:end], counts[start:end], profile)
            done.record(shared.stream)
        outcome = Outcome(rows, counts, _DECODERS[frames["kind"]], ran=self._ran)
        unplace = self._spec.unplace(pictures["placed"])
        done.synchronize()

        used = rows[:, : max(counts.tolist())]
        if order is not None:
            used[order], counts[order] = used.copy(), counts.copy()
        unplace(used)
        counts[self._decoder.failed[:count]] = UNDECODED
        outcome.stages["decode"] = self._decoded.time_since(self._begun) / 1000
        if profile:
            for network, start, end in groups:
                network.add_times(outcome, end - start)
        return outcome

    def _group_by_canvas(
        self, pictures: NDArray[np.void]
    ) -> tuple[list[tuple[Network, int, int]], NDArray[np.intp] | None]:
        """Return each network's range of the pictures, and the order that sorts them by canvas.

        The order is None if all have the same canvas.
        """
        canvases = self._spec.canvas_index(pictures["placed"])
        ends = np.bincount(canvases).cumsum().tolist()
        ranges = zip(self._networks, [0, *ends], ends, strict=False)
        groups = [(network, start, end) for network, start, end in ranges if start < end]
        return groups, canvases.argsort(kind="stable") if len(groups) > 1 else None
