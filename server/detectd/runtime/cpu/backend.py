"""Runs a model on the CPU, one image at a time, since a batch would spill out of the caches."""

import ctypes
import pickle
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from detectd.compiler.reference import Tensors
from detectd.errors import BackendError, BadImage, ModelError
from detectd.host import resources
from detectd.media.decode import Pixels, decode, fit_pixels
from detectd.media.frames import Kind
from detectd.media.header import Header
from detectd.media.tensors import network_inputs
from detectd.models.load import load_graph_model
from detectd.models.model import COUNT, DETECTIONS, Model
from detectd.runtime.cpu.graph import OpenGraph, open_graph
from detectd.runtime.cpu.profile import LayerProfiler
from detectd.runtime.interface import UNDECODED, BackendOptions, Decoder, Lane, LayerTime, Outcome
from detectd.tiling import Crop

# One lane for each core gives the most images a second. But a network with this many bytes of
# weights is slow enough for threads to share one image at little cost, which answers it sooner.
_HEAVY = 64 << 20
_CORES_FOR_HEAVY = 8
# A few small images in a batch share the cost of passing frames between processes. For an input
# of more pixels that cost is negligible, and a batch would only hold back its first answers.
_MAX_BATCH = 4
_MOST_PIXELS_TO_BATCH = 400 * 400
_PROFILING_SHARE = 0.01  # Timing the layers may take this share of one core.


def open_cpu(spec: str, options: BackendOptions) -> "CpuBackend":
    return CpuBackend.from_model(load_graph_model(spec), options)


def restore_cpu(snapshot: bytes, options: BackendOptions) -> "CpuBackend":
    """Open a snapshot from this same server. A pickle from anywhere else must never come here."""
    model, by_size = pickle.loads(snapshot)
    return CpuBackend.from_model(replace(model, at_size=lambda *size: by_size[size]), options)


class CpuBackend:
    """The backend is also each of its own lanes, so all of them share one copy of the weights."""

    name = "cpu"
    batch_sizes: tuple[int, ...] = ()
    # A lane decodes JPEGs of up to this size itself, so that their pixels stay in its core's cache.
    # Larger pictures are left to the caller, which has a budget for their memory.
    jpeg_pixels = 3840 * 2160

    def __init__(self, model: Model, cores: int, lanes: int, max_batch: int) -> None:
        self.info, self.max_batch = model.info, max_batch
        self.description = f"ONNX Runtime {onnxruntime.__version__} in fp32, on {cores} CPU cores"
        self.lanes: list[Lane] = [self] * lanes
        start = time.perf_counter()
        # A masked network is given each image unpadded, so it needs no canvases.
        sized = [model] if self.info.input.resize == "mask" else model.for_each_canvas()
        self._models = [replace(each, at_size=None) for each in (model, *sized)]
        # ONNX Runtime's threads take the cores that the lanes leave free.
        threads = max(1, cores - lanes + 1)
        opened = [open_graph(each, threads) for each in sized]
        self._graphs = [each.graph for each in opened]
        self._profilers = [self._warm_up(*pair) for pair in zip(opened, sized, strict=True)]
        # Each sample of layer times needs new sessions, which cost as much as these just did.
        self.profile_interval = min((time.perf_counter() - start) / _PROFILING_SHARE, 60.0)
        self._ran = ("onnxruntime", *dict.fromkeys(opened[0].plugins.values()))

    @classmethod
    def from_model(cls, model: Model, options: BackendOptions) -> "CpuBackend":
        cores = options.cores or resources.cores()
        heavy = model.graph.ByteSize() >= _HEAVY
        lanes = options.lanes or (max(1, cores // _CORES_FOR_HEAVY) if heavy else cores)
        large = heavy or model.info.input.width * model.info.input.height > _MOST_PIXELS_TO_BATCH
        return cls(model, cores, lanes, 1 if large else min(options.max_batch, _MAX_BATCH))

    def run(self, frames: NDArray[np.void], profile: bool = False) -> Outcome:
        outcome = Outcome(
            rows=np.zeros((len(frames), self.max_rows, 6), np.float32),
            counts=np.full(len(frames), UNDECODED, np.int32),
            decoders=np.full(len(frames), Decoder.CPU, np.uint8),
            stages=defaultdict(float),
            ran=self._ran,
        )
        # The whole batch is decoded first, so that NumPy places all of its pictures in one call.
        decoded: dict[int, Pixels] = {}
        pictures = [self._pixels(frame, outcome, decoded) for frame in frames.tolist()]
        spec, limits = self.info.input, frames[["threshold", "iou"]].tolist()
        placed = spec.place([(1, 1) if rgb is None else rgb.shape[1::-1] for rgb in pictures])
        canvases = spec.canvas_index(placed) if len(self._graphs) > 1 else [0] * len(frames)
        for index, rgb in enumerate(pictures):
            if rgb is None:
                continue
            try:
                found = self._detect(rgb, limits[index], canvases[index], outcome, profile)
            except Exception as error:
                raise BackendError(f"{self.info.name} failed on the CPU: {error}") from error
            outcome.rows[index], outcome.counts[index] = found[DETECTIONS][0], found[COUNT][0]
        spec.unplace(placed)(outcome.rows[:, : outcome.counts.max(initial=0)])
        # One image is profiled, and each of the others runs the same layers.
        outcome.layers = [LayerTime(*row[:2], row.seconds * len(frames)) for row in outcome.layers]
        return outcome

    def pin(self, address: int, size: int) -> None:
        """This does nothing, because the CPU reads frames where they are."""

    def snapshot(self) -> bytes:
        """Pickle the graph of every canvas, since `at_size` would read the model's files again."""
        model, *sized = self._models
        return pickle.dumps((model, {(x.info.input.width, x.info.input.height): x for x in sized}))

    def close(self) -> None:
        self.lanes.clear()
        for profiler in self._profilers:
            profiler.close()

    def _warm_up(self, opened: OpenGraph, model: Model) -> LayerProfiler:
        spec = model.info.input
        blank = network_inputs(np.zeros((spec.height, spec.width, 3), np.uint8), spec, 1.0)
        try:
            self.max_rows: int = opened.graph.run(blank)[DETECTIONS].shape[1]
        except Exception as error:
            raise ModelError(
                f"{self.info.name} fails on a {spec.width}x{spec.height} image ({error}); "
                "check the input's size and channels"
            ) from error
        return LayerProfiler(opened, blank)

    def _pixels(
        self, frame: tuple[Any, ...], outcome: Outcome, decoded: dict[int, Pixels]
    ) -> Pixels | None:
        """Returns None for a bad JPEG. The caller then decodes it, and tells the user why it is.

        `decoded` keeps each tiled JPEG, by its address, for the batch's other tiles.
        """
        address, length, width, height, _, _, kind, orientation, *crop = frame
        data, start = ctypes.string_at(address, length), time.perf_counter()
        if kind == Kind.PIXELS:
            return np.frombuffer(data, np.uint8).reshape(height, width, 3)
        header = Header("JPEG", width, height, orientation, True)
        try:
            if not any(crop):
                return decode(data, header, self.info.input)
            if address not in decoded:
                decoded[address] = decode(data, header)
            return fit_pixels(Crop(*crop).of(decoded[address]), self.info.input)
        except (BadImage, MemoryError):
            return None
        finally:
            outcome.stages["decode"] += time.perf_counter() - start

    def _detect(
        self, rgb: Pixels, limits: tuple[float, float], canvas: int, outcome: Outcome, profile: bool
    ) -> Tensors:
        """Run one image at its threshold and IoU, and add its times to the outcome."""
        stages, start = outcome.stages, time.perf_counter()
        tensors = network_inputs(rgb, self.info.input, *limits)
        prepared = time.perf_counter()
        if profile and not outcome.layers:
            outcome.layers = self._profilers[canvas].run(tensors)
            stages["network"] += sum(row.seconds for row in outcome.layers[:-1])
            stages["nms"] += outcome.layers[-1].seconds
        else:
            *network, head = self._graphs[canvas].steps
            for step in network:
                step.run(tensors)
            inferred = time.perf_counter()
            head.run(tensors)
            stages["network"] += inferred - prepared
            stages["nms"] += time.perf_counter() - inferred
        stages["preprocess"] += prepared - start
        return tensors
