"""The model.py of Triton's Python backend."""
# ruff: noqa: E402

import os
import sys
from typing import Any

sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep) + sys.path  # it knows of no virtualenv

import numpy as np
import torch
import triton_python_backend_utils as triton

from benchmarks.compare.peers.pipeline import Pipeline, Rows
from benchmarks.compare.peers.settings import Setup


class TritonPythonModel:
    """Tensors pass through DLPack, since this build of Triton misreads the arrays of NumPy 2."""

    def initialize(self, _: dict[str, str]) -> None:
        self._pipeline = Pipeline(Setup.inherited())

    def execute(self, requests: list[Any]) -> list[Any]:
        files = [np.from_dlpack(request.inputs()[0]).tobytes() for request in requests]
        return [_response(rows) for rows in self._pipeline(files)]


def _response(rows: Rows) -> Any:
    # PyTorch's capsule: NumPy's own logs a traceback each time that Triton has used it.
    capsule = torch.to_dlpack(torch.from_numpy(rows.reshape(1, -1, 6)))
    return triton.InferenceResponse([triton.Tensor.from_dlpack("detections", capsule)])
