"""One batch's way through the GPU: decode on the lane's own stream, then queue for the network.

Lanes decode side by side while the network, which fills the GPU by itself, runs their batches
one after another. So the network's tensors, contexts and graphs exist only once.
"""

import threading
from contextlib import nullcontext

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.backends.base import UNDECODED, Decoder, Outcome
from detectd.backends.tensorrt import preprocess
from detectd.backends.tensorrt.device import Gpu, new_stream
from detectd.backends.tensorrt.execute import Executor
from detectd.backends.tensorrt.jpeg.decoders import Decoders, best_for
from detectd.backends.tensorrt.jpeg.files import Files, pack
from detectd.errors import BackendError
from detectd.models.model import COUNT, DETECTIONS, EXTENT, IMAGE, THRESHOLD
from detectd_plugins.cuda import Kernel, check, to_device, to_host

# How many pixels of JPEGs a lane decodes at once: a phone's photo for each of the hardware
# decoder's seven engines, or 41 frames of 1080p.
JPEG_PIXELS = 7 * 4032 * 3024
_ALIGNMENT = 256
# Pictures up to this size join the network's queue while they still decode. A larger one would
# hold that queue up, so its batch waits first.
_QUICK_BYTES = 3 * 1280 * 720
# Waking a thread would add a tenth to the time of so few images, so it spins as it waits.
_SPIN_UP_TO = 2


class Network:
    """What a backend's lanes share."""

    def __init__(self, gpu: Gpu, executor: Executor, decoders: Decoders) -> None:
        self.gpu, self.executor, self.decoders = gpu, executor, decoders
        program = executor.program
        self.preprocess = Kernel(preprocess.SOURCE, "preprocess", **preprocess.macros(program))
        self.enqueuing = threading.Lock()
        self.profiling = threading.Lock()  # held until the timers have been read
        self.ran = ("cuda_graph", "tensorrt", *program.plugins)


class TensorRTLane:
    def __init__(self, network: Network) -> None:
        self._network = network
        executor = self._executor = network.executor
        spec = self._spec = executor.program.info.input
        most = executor.max_batch
        self._stream = new_stream()
        self._files = Files(most)
        self._room = 3 * (JPEG_PIXELS + most * spec.width * spec.height) + most * _ALIGNMENT
        self._pixels = cuda.mem_alloc(self._room)
        self._pictures = cuda.pagelocked_zeros(most, preprocess.PICTURE)
        self._device_pictures = cuda.mem_alloc(self._pictures.nbytes)
        self._rows = cuda.pagelocked_empty(*executor.type(DETECTIONS, most))
        self._counts = cuda.pagelocked_empty(most, np.int32)
        untimed = cuda.event_flags.DISABLE_TIMING
        self._spun = cuda.Event(untimed)
        self._slept = cuda.Event(untimed | cuda.event_flags.BLOCKING_SYNC)
        self._begun, self._decoded = cuda.Event(), cuda.Event()
        self._marks = cuda.Event(), cuda.Event()  # around preprocessing

    def run(self, jobs: NDArray[np.void], profile: bool = False) -> Outcome:
        network, count = self._network, len(jobs)
        batch, jpegs = self._executor.bucket(count), np.flatnonzero(jobs["jpeg"])
        decoders = np.full(count, Decoder.CPU, np.uint8)
        outcome = Outcome(self._rows[:count], self._counts[:count], decoders, ran=network.ran)
        with network.gpu.current(), network.profiling if profile else nullcontext():
            self._begun.record(self._stream)
            pictures, largest = self._describe(jobs)
            if len(jpegs) < count:
                self._upload(jobs, pictures)
            if len(jpegs):
                encoded, targets = jobs.take(jpegs), pictures.take(jpegs)
                with network.decoders.lend(best_for(encoded)) as decoder:
                    refused = decoder.decode(encoded, targets, self._files, self._stream)
                decoders[jpegs] = decoder.kind
            self._decoded.record(self._stream)
            if largest > _QUICK_BYTES:
                self._slept.record(self._stream).synchronize()

            finish_line = self._spun if count <= _SPIN_UP_TO else self._slept
            with network.enqueuing:
                self._executor.stream.wait_for_event(self._decoded)
                self._infer(count, batch, profile)
                finish_line.record(self._executor.stream)
            finish_line.synchronize()

            self._spec.unplace(outcome.rows[:, : outcome.counts.max()], pictures["placed"])
            if len(jpegs):
                sound = self._files.sound()
                sound[refused] = False
                outcome.counts[jpegs[~sound]] = UNDECODED
            outcome.stages["decode"] = self._decoded.time_since(self._begun) / 1000
            if profile:
                self._add_times(outcome, batch)
        return outcome

    def close(self) -> None:
        self._files.close()
        self._pixels.free()

    def _describe(self, jobs: NDArray[np.void]) -> tuple[NDArray[np.void], int]:
        """Upload the table of where pictures are, and go. Also returns the most bytes of one."""
        pictures = self._pictures[: len(jobs)]
        for field in ("width", "height", "orientation", "threshold"):
            pictures[field] = jobs[field]
        width, height = pictures["width"], pictures["height"]
        pictures["pitch"] = 3 * width
        sizes = np.stack((width, height), axis=1)
        turned = jobs["orientation"][:, None] >= 5
        pictures["placed"] = self._spec.place(np.where(turned, sizes[:, ::-1], sizes))

        lengths = 3 * width.astype(np.int64) * height
        starts, ends = pack(lengths, _ALIGNMENT)
        if ends[-1] > self._room:
            raise BackendError(f"a batch of {ends[-1]} bytes of pixels is more than a lane holds")
        pictures["pixels"] = int(self._pixels) + starts
        to_device(int(self._device_pictures), pictures, self._stream.handle)
        return pictures, int(lengths.max())

    def _upload(self, jobs: NDArray[np.void], pictures: NDArray[np.void]) -> None:
        """Copy the pictures that came as pixels."""
        raw = ~jobs["jpeg"]
        targets = pictures["pixels"][raw].tolist()
        for target, (source, length, *_) in zip(targets, jobs[raw].tolist(), strict=True):
            check(driver.cuMemcpyHtoDAsync(target, source, length, self._stream.handle))

    def _infer(self, count: int, batch: int, profile: bool) -> None:
        executor = self._executor
        stream, at = executor.stream, executor.addresses
        if profile:
            self._marks[0].record(stream)
        self._network.preprocess(
            (-(-self._spec.width * self._spec.height // preprocess.THREADS), batch),
            preprocess.THREADS,
            stream.handle,
            *(int(self._device_pictures), count),
            *(at[IMAGE], at[THRESHOLD], at.get(EXTENT, 0)),
        )
        if profile:
            self._marks[1].record(stream)
            executor.run_timed(batch)
        else:
            executor.replay(batch)
        to_host(self._rows[:count], at[DETECTIONS], stream.handle)
        to_host(self._counts[:count], at[COUNT], stream.handle)

    def _add_times(self, outcome: Outcome, batch: int) -> None:
        outcome.layers = self._executor.times(batch)
        program = self._executor.program
        head, _ = program.layers[program.head.name]
        nms = sum(row.seconds for row in outcome.layers if row.layers == head)
        outcome.stages |= {
            "preprocess": self._marks[1].time_since(self._marks[0]) / 1000,
            "network": sum(row.seconds for row in outcome.layers) - nms,
            "nms": nms,
        }
