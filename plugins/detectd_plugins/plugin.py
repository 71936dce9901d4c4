"""What every plugin is: validated fields, a NumPy reference, and a CUDA launch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

DOMAIN = "detectd"  # in ONNX, and as the TensorRT plugin namespace


class TensorType(NamedTuple):
    """A dense, row-major tensor whose first dimension is the batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Launcher(NamedTuple):
    """A plugin's kernels, compiled for one set of input shapes.

    `launch(inputs, outputs, workspace, stream)` takes device addresses and a stream handle. It
    only enqueues, so a CUDA graph can capture it. The caller owns every buffer, and the
    workspace holds garbage on entry; with a workspace each, several streams may launch at once.
    """

    launch: Callable[[Sequence[int], Sequence[int], int, int], None]
    workspace: int = 0  # bytes


class Plugin(BaseModel):
    """Subclasses declare their fields, and are known by their class name."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    aliases: ClassVar[tuple[str, ...]] = ()

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Raises ValueError for inputs that this plugin cannot take."""
        raise NotImplementedError

    def reference(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        """The definition: what the CPU runs, and what the kernels are tested against."""
        raise NotImplementedError

    def compile(self, inputs: Sequence[TensorType]) -> Launcher:
        """Needs a current CUDA context, which then holds the plugin's weights."""
        raise NotImplementedError
