"""Nearest-neighbour resizing by a factor that need not be whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from detectd_plugins.launch import Argument, Call, Input, Output, Program, ceil_div, pack_width
from detectd_plugins.plugin import Float, Plugin, TensorType

_THREADS = 256
_REPEATS = 4


class ResizeNearest(Plugin):
    """Output (y, x) reads input (`int(y / scale)`, `int(x / scale)`), in float32 arithmetic."""

    aliases = ("ResizeNearest_TRT",)

    scale: Float = Field(gt=0)

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x = self._float_input(inputs, ranks=(4,))
        height, width = map(self._resized, x.shape[2:])
        if not height or not width:
            raise ValueError(
                f"ResizeNearest: field scale is {self.scale:g}, "
                f"which leaves nothing of a {x.shape[2]}x{x.shape[3]} input"
            )
        return [TensorType((*x.shape[:2], height, width), x.dtype)]

    def reference(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        (x,) = inputs
        rows, columns = map(self._sources, x.shape[2:])
        return [x.take(columns, axis=3).take(rows, axis=2)]

    def program(self, inputs: Sequence[TensorType]) -> Program:
        (((batch, channels, *size), dtype),) = inputs
        rows, columns = map(self._sources, size)
        planes, plane = batch * channels, len(rows) * len(columns)
        width = pack_width(planes * plane, dtype)
        group = width // pack_width(plane, dtype)  # the fewest planes that hold whole packs
        threads = ceil_div(planes // group, _REPEATS) * group * plane // width
        geometry = (*size, len(rows), len(columns), group, planes // group)
        arguments: list[Argument] = [Input(), Output(), rows, columns, *geometry]
        return Program(
            Path(__file__).with_suffix(".cu"),
            {"VALUE_T": dtype, "WIDTH": width, "THREADS": _THREADS, "REPEATS": _REPEATS},
            [Call("resize_nearest", ceil_div(threads, _THREADS), _THREADS, arguments)],
        )

    def _resized(self, size: int) -> int:
        return int(np.float32(size) * np.float32(self.scale))

    def _sources(self, size: int) -> NDArray[np.int32]:
        """The input position that each output position reads, along one axis."""
        positions = np.arange(self._resized(size), dtype=np.float32) / np.float32(self.scale)
        return np.minimum(positions.astype(np.int32), size - 1)
