"""FusedConvolution: a convolution together with its neighbours, in one kernel."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from detectd_plugins.fused.tiling import TILE_FILTERS, Layer, Tiling, choose
from detectd_plugins.plugin import Array, Launcher, Plugin, TensorType, describe

SOURCE = Path(__file__).with_suffix(".cu")
Activation = Literal["none", "relu", "relu6"]  # numbered in this order in the kernel
_BOUNDS = {"none": (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}


class FusedConvolution(Plugin):
    """split(activation(convolve(depthwise(concatenate(inputs))) + residual)), on [N, H, W, C].

    Inputs and outputs have multiples of 8 channels, or else the one input is an image with 4.
    """

    weights: Array  # [filters, channels, window, window]; 1x1 after a depthwise convolution
    bias: Array
    window: PositiveInt = 1  # these four are the depthwise convolution's, where there is one
    stride: PositiveInt = 1
    pad: NonNegativeInt = 0
    dilation: PositiveInt = 1
    activation: Activation = "none"
    residual: bool = False  # whether the last input is one
    splits: Array | None = None  # the filters of each output; one output by default
    depthwise_weights: Array | None = None  # [channels, window, window]
    depthwise_bias: Array | None = None
    depthwise_activation: Activation = "none"

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        layer, first = self.layer(inputs), inputs[0]
        size = (first.shape[0], layer.out(layer.height), layer.out(layer.width))
        return [TensorType((*size, filters), first.dtype) for filters in self._splits]

    def layer(self, inputs: Sequence[TensorType]) -> Layer:
        parts = inputs[: len(inputs) - self.residual]
        channels, depthwise = sum(t.shape[-1] for t in parts), self.depthwise_weights is not None
        taps = 1 if depthwise else self.window**2
        if self.weights.size != self.bias.size * channels * taps or len(parts[0].shape) != 4:
            raise ValueError(f"FusedConvolution: field weights does not fit {describe(inputs)}")
        geometry = (self.window, self.stride, self.pad, self.dilation)
        return Layer(*parts[0].shape[1:3], channels, self.bias.size, *geometry, depthwise)

    def reference(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        x = np.concatenate(inputs[: len(inputs) - self.residual], axis=-1).astype(np.float32)
        padded = np.pad(x, [(0, 0), (self.pad,) * 2, (self.pad,) * 2, (0, 0)])
        reach = (self.window - 1) * self.dilation + 1
        windows = sliding_window_view(padded, (reach, reach), axis=(1, 2))  # type: ignore[call-overload]
        x = windows[:, :: self.stride, :: self.stride, :, :: self.dilation, :: self.dilation]
        if self.depthwise_weights is not None:
            x = np.einsum("nyxcij,cij->nyxc", x, self.depthwise_weights.reshape(x.shape[3:]))
            x = np.clip(x + self.depthwise_bias, *_BOUNDS[self.depthwise_activation])
        y = x.reshape(*x.shape[:3], -1) @ self.weights.reshape(self.bias.size, -1).T + self.bias
        if self.residual:
            y += inputs[-1]
        y = np.clip(y, *_BOUNDS[self.activation]).astype(inputs[0].dtype)
        return np.split(y, np.cumsum(self._splits)[:-1], axis=-1)

    def macros(self, inputs: Sequence[TensorType], tiling: Tiling) -> dict[str, object]:
        channels = [tensor.shape[-1] for tensor in inputs[: len(inputs) - self.residual]]
        return tiling.macros() | {
            "INPUTS": _tensor_list("input", channels),
            "OUTPUTS": _tensor_list("output", self._splits),
            "RESIDUAL": self.residual,
            "ACTIVATION": get_args(Activation).index(self.activation),
            "DEPTHWISE_ACTIVATION": get_args(Activation).index(self.depthwise_activation),
        }

    def compile(self, inputs: Sequence[TensorType], tiling: Tiling | None = None) -> Launcher:
        from detectd_plugins.cuda import Kernel, upload

        if any(tensor.dtype != np.float16 for tensor in inputs):
            raise ValueError(f"FusedConvolution runs on float16, but was given {describe(inputs)}")
        batch = inputs[0].shape[0]
        tiling = tiling or choose(self.layer(inputs), batch)
        kernel = Kernel(SOURCE, "convolution", tiling.shared_bytes, **self.macros(inputs, tiling))
        if tiling.slab not in self._uploaded:  # batch sizes share them, where the order is the same
            self._uploaded[tiling.slab] = [*map(upload, self._packed(tiling))]
        constants, grid = self._uploaded[tiling.slab], (tiling.blocks(batch),)
        parts, threads = len(inputs) - self.residual, 128 * tiling.groups

        def launch(reads: Sequence[int], writes: Sequence[int], _: int, stream: int) -> None:
            tensors = (*reads[:parts], *writes, reads[-1])
            kernel(grid, threads, stream, *tensors, *map(int, constants), batch, early=True)

        return Launcher(launch)

    @cached_property
    def _uploaded(self) -> dict[int, list[Any]]:
        return {}

    @property
    def _splits(self) -> list[int]:
        return [self.bias.size] if self.splits is None else self.splits.astype(int).tolist()

    def _packed(self, tiling: Tiling) -> list[NDArray[Any]]:
        """Weights in the order of the tensor cores' registers, biases, and depthwise filters."""
        layer, filters = tiling.layer, self.bias.size
        tiles = tiling.packed_tiles
        taps_first = self.weights.reshape(filters, layer.channels, -1).transpose(0, 2, 1)
        matrix = taps_first.reshape(filters, -1, layer.depth)
        shifts = matrix.shape[1]
        padded = np.zeros((tiles * TILE_FILTERS, shifts, tiling.slabs * tiling.slab), np.float16)
        padded[:filters, :, : layer.depth] = matrix
        # Filters: tile t, warp w, half h, row r. Channels: slab s, step k, half j, quad q, pair p.
        split = padded.reshape(tiles, 4, 2, 8, shifts, tiling.slabs, -1, 2, 4, 2)
        weights = np.einsum("twhrnskjqp->tsnkwrqjhp", split)
        bias = np.pad(self.bias.ravel(), (0, tiles * TILE_FILTERS - filters))
        if self.depthwise_weights is None or self.depthwise_bias is None:
            return [weights, bias, bias[:1]]
        taps = self.depthwise_weights.reshape(layer.channels, -1).T
        return [weights, bias, np.vstack([taps, self.depthwise_bias]).astype(np.float16)]


def _tensor_list(stem: str, channels: Sequence[int]) -> str:
    firsts = accumulate(channels, initial=0)
    return " ".join(f"TENSOR({stem}{i},{next(firsts)},{n})" for i, n in enumerate(channels))
