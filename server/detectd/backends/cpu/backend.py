"""Pixels to boxes on the CPU."""

import ctypes
import zipfile

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from detectd import resources
from detectd.backends.base import UNDECODED, BackendOptions, Decoder, Lane, Outcome
from detectd.backends.cpu.graph import CpuGraph, Tensors
from detectd.errors import ModelError
from detectd.images.decode import Pixels, fit_pixels
from detectd.models.info import InputSpec
from detectd.models.model import COUNT, DETECTIONS, EXTENT, IMAGE, THRESHOLD, Model

_BT601 = np.array([[0.299, 0.587, 0.114]], np.float32)


def open_cpu(spec: str, options: BackendOptions) -> "CpuBackend":
    from detectd.models.load import load_model

    model = None if zipfile.is_zipfile(spec) else load_model(spec)
    if not isinstance(model, Model):
        raise ModelError(
            f"{spec} holds a TensorRT engine, which needs TensorRT and an NVIDIA GPU; "
            "on the CPU, give the model that it was built from"
        )
    return CpuBackend.from_model(model, options)


class CpuBackend:
    name = "cpu"
    jpeg_pixels = 0
    max_batch = 1

    def __init__(self, model: Model, options: BackendOptions) -> None:
        cores = options.cores or resources.cores()
        lanes = options.lanes or cores
        self.info = model.info
        self.description = f"ONNX Runtime {onnxruntime.__version__}, FP32, on {cores} CPU cores"
        self._graph = CpuGraph(model.graph, max(1, cores // lanes))
        blank = np.zeros((1, self.info.input.width, 3), np.uint8)
        self.max_rows = self._graph.run(network_inputs(blank, self.info.input, 1.0))[
            DETECTIONS
        ].shape[1]
        self.lanes: list[Lane] = [self] * lanes

    @classmethod
    def from_model(cls, model: Model, options: BackendOptions) -> "CpuBackend":
        return cls(model, options)

    def run(self, jobs: NDArray[np.void], profile: bool = False) -> Outcome:
        spec = self.info.input
        rows = np.zeros((len(jobs), self.max_rows, 6), np.float32)
        counts = np.full(len(jobs), UNDECODED, np.int32)
        for index, (address, _, width, height, threshold, jpeg, _) in enumerate(jobs.tolist()):
            if not jpeg:
                rgb = np.ndarray(
                    (height, width, 3),
                    np.uint8,
                    (ctypes.c_uint8 * (height * width * 3)).from_address(address),
                )
                outputs = self._graph.run(network_inputs(rgb, spec, threshold))
                rows[index], counts[index] = outputs[DETECTIONS][0], outputs[COUNT][0]
        spec.unplace(rows, spec.place(np.stack([jobs["width"], jobs["height"]], 1)))
        return Outcome(
            rows, counts, np.full(len(jobs), Decoder.CPU, np.uint8), ran=("onnxruntime",)
        )

    def close(self) -> None:
        self.lanes.clear()


def network_inputs(rgb: Pixels, spec: InputSpec, threshold: float) -> Tensors:
    """A batch of one. A masked image needs no padding here, since the CPU takes any size."""
    x, y, width, height = spec.place(rgb.shape[1::-1]).tolist()
    pixels = fit_pixels(rgb, spec)
    if spec.channels == "gray":
        planes = [cv2.transform(pixels.astype(np.float32), _BT601)]
    else:
        planes = list(cv2.split(pixels))[:: -1 if spec.channels == "bgr" else 1]
    size = (height, width) if spec.resize == "mask" else (spec.height, spec.width)
    image = np.zeros((1, len(planes), *size), np.float32)
    placed = image[0, :, y : y + height, x : x + width]
    for target, plane, mean, scale in zip(placed, planes, spec.mean, spec.scale, strict=True):
        np.subtract(plane, np.float32(mean), out=target)
        target *= scale
    return {
        IMAGE: image,
        THRESHOLD: np.array([threshold], np.float32),
        EXTENT: np.array([[width, height]], np.float32),
    }
