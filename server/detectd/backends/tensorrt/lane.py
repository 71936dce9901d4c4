"""One batch's way through the GPU: decode on the lane's own stream, then queue for the network.

Lanes decode side by side while the network, which fills the GPU by itself, runs their batches
one after another. So the network's tensors, contexts and graphs exist only once.
"""

import threading
from contextlib import nullcontext
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.backends.base import UNDECODED, Decoder, Outcome
from detectd.backends.tensorrt import preprocess
from detectd.backends.tensorrt.device import Gpu
from detectd.backends.tensorrt.execute import Executor
from detectd.backends.tensorrt.jpeg import JpegDecoder
from detectd.models.model import COUNT, DETECTIONS, EXTENT, IMAGE, THRESHOLD
from detectd_plugins.cuda import Kernel, check

# How many pixels of JPEGs a lane decodes at once: 24 frames of 1080p, or four large photos.
JPEG_PIXELS = 50_000_000
_ALIGNMENT = 256
# Waking a sleeping thread adds a tenth of a lone image's time, so small batches spin instead.
_SPIN_UP_TO = 2


class Network:
    """What a backend's lanes share."""

    def __init__(self, gpu: Gpu, executor: Executor) -> None:
        self.gpu, self.executor = gpu, executor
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
        self._stream = cuda.Stream(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._decoder = JpegDecoder.open(Decoder.NVJPEG_HARDWARE, Decoder.NVJPEG_CUDA)
        self._room = 3 * (JPEG_PIXELS + most * spec.width * spec.height) + most * _ALIGNMENT
        self._pixels = cuda.mem_alloc(self._room)
        self._pictures = cuda.pagelocked_zeros(most, preprocess.PICTURE)
        self._device_pictures = cuda.mem_alloc(self._pictures.nbytes)
        self._rows = cuda.pagelocked_empty(*executor.type(DETECTIONS, most))
        self._counts = cuda.pagelocked_empty(most, np.int32)
        untimed = cuda.event_flags.DISABLE_TIMING
        self._spun = cuda.Event(untimed)
        self._slept = cuda.Event(untimed | cuda.event_flags.BLOCKING_SYNC)
        self._marks = [cuda.Event() for _ in range(4)]  # around decoding and preprocessing

    def run(self, jobs: NDArray[np.void], profile: bool = False) -> Outcome:
        count, batch = len(jobs), self._executor.bucket(len(jobs))
        with self._network.gpu.current(), self._network.profiling if profile else nullcontext():
            pictures = self._describe(jobs)
            self._mark(0, self._stream, profile)
            refused = self._decode(jobs, pictures)
            self._mark(1, self._stream, profile)
            # Waiting here, not on the GPU, lets a batch that decodes sooner go first.
            self._wait(self._stream, count)
            with self._network.enqueuing:
                self._infer(count, batch, profile)
                done = self._finish_line(self._executor.stream, count)
            done.synchronize()

            decoders = jobs["jpeg"] * np.uint8(self._decoder.kind)
            outcome = Outcome(
                self._rows[:count], self._counts[:count], decoders, ran=self._network.ran
            )
            if profile:
                self._add_times(outcome, batch)
        self._spec.unplace(outcome.rows[:, : outcome.counts.max()], pictures["placed"])
        outcome.counts[refused] = UNDECODED
        return outcome

    def close(self) -> None:
        self._decoder.close()
        self._pixels.free()

    def _describe(self, jobs: NDArray[np.void]) -> NDArray[np.void]:
        """Fill in and upload the table that tells the kernel where each picture is, and goes."""
        pictures = self._pictures[: len(jobs)]
        for field in ("width", "height", "orientation", "threshold"):
            pictures[field] = jobs[field]
        width, height = pictures["width"], pictures["height"]
        pictures["pitch"] = 3 * width
        sizes = np.stack((width, height), axis=1)
        turned = jobs["orientation"][:, None] >= 5
        pictures["placed"] = self._spec.place(np.where(turned, sizes[:, ::-1], sizes))

        lengths = -(-3 * width.astype(np.int64) * height // _ALIGNMENT) * _ALIGNMENT
        ends = lengths.cumsum()
        self._used = int(ends[-1])
        if self._used > self._room:
            self._pixels.free()
            self._room, self._pixels = self._used, cuda.mem_alloc(self._used)
        pictures["pixels"] = int(self._pixels) + ends - lengths
        cuda.memcpy_htod_async(self._device_pictures, pictures, self._stream)
        return pictures

    def _decode(self, jobs: NDArray[np.void], pictures: NDArray[np.void]) -> list[int]:
        """Enqueue every picture's pixels, and return the JPEGs that nvJPEG refuses."""
        stream, encoded = self._stream.handle, jobs["jpeg"]
        refused = []
        if encoded.any():
            # nvJPEG reports success on a file whose data stops early, and leaves the rest of the
            # picture as it was: another request's pixels.
            cuda.memset_d8_async(self._pixels, 0, self._used, self._stream)
            refused = self._decode_jpegs(jobs, pictures, np.flatnonzero(encoded))
        if not encoded.all():
            copies = zip(
                pictures["pixels"][~encoded].tolist(), jobs[~encoded].tolist(), strict=True
            )
            for target, (source, length, *_) in copies:
                check(driver.cuMemcpyHtoDAsync(target, source, length, stream))
        return refused

    def _decode_jpegs(
        self, jobs: NDArray[np.void], pictures: NDArray[np.void], chosen: NDArray[np.intp]
    ) -> list[int]:
        """Halve a batch that fails, until the files at fault stand alone."""
        if self._decoder.decode(jobs[chosen], pictures[chosen], self._stream.handle):
            return []
        if len(chosen) == 1:
            return chosen.tolist()
        refused = []
        for half in np.array_split(chosen, 2):
            self._stream.synchronize()  # before the decoder reuses its buffers
            refused += self._decode_jpegs(jobs, pictures, half)
        return refused

    def _infer(self, count: int, batch: int, profile: bool) -> None:
        executor = self._executor
        stream, at = executor.stream, executor.addresses
        self._mark(2, stream, profile)
        self._network.preprocess(
            (-(-self._spec.width * self._spec.height // preprocess.THREADS), batch),
            preprocess.THREADS,
            stream.handle,
            *(int(self._device_pictures), count),
            *(at[IMAGE], at[THRESHOLD], at.get(EXTENT, 0)),
        )
        self._mark(3, stream, profile)
        executor.replay(batch, timed=profile)
        cuda.memcpy_dtoh_async(self._rows[:count], at[DETECTIONS], stream)
        cuda.memcpy_dtoh_async(self._counts[:count], at[COUNT], stream)

    def _finish_line(self, stream: Any, count: int) -> Any:
        return (self._spun if count <= _SPIN_UP_TO else self._slept).record(stream)

    def _wait(self, stream: Any, count: int) -> None:
        self._finish_line(stream, count).synchronize()

    def _mark(self, index: int, stream: Any, profile: bool) -> None:
        if profile:
            self._marks[index].record(stream)

    def _add_times(self, outcome: Outcome, batch: int) -> None:
        outcome.layers = self._executor.times(batch)
        program, marks = self._executor.program, self._marks
        head, _ = program.layers[program.head.name]
        nms = sum(time.seconds for time in outcome.layers if time.layers == head)
        outcome.stages = {
            "decode": marks[1].time_since(marks[0]) / 1000,
            "preprocess": marks[3].time_since(marks[2]) / 1000,
            "network": sum(time.seconds for time in outcome.layers) - nms,
            "nms": nms,
        }
