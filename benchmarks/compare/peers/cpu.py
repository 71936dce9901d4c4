"""The peers' network on ONNX Runtime, to try the benchmark itself without a GPU."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from benchmarks.compare.peers.settings import Setup
from detectd.models.info import InputSpec


class CpuNetwork:
    def __init__(self, setup: Setup, spec: InputSpec) -> None:
        self._session, self._spec = onnxruntime.InferenceSession(setup.network), spec

    def __call__(
        self, files: Sequence[bytes], sizes: NDArray[np.int32], decoded: Mapping[int, np.ndarray]
    ) -> NDArray[np.float32]:
        bgr = np.stack(list(decoded.values()))[..., ::-1]
        image = ((bgr - self._spec.mean) * self._spec.scale).transpose(0, 3, 1, 2)
        return self._session.run(None, {"image": image.astype(np.float32)})[0]
