"""A model compiled for one input size: the TensorRT plans and plugins that the GPU runs in turn."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detectd.compiler.partition import PluginStep
from detectd.models.info import ModelInfo
from detectd_plugins.fused.base import FusedPlugin
from detectd_plugins.plugin import TensorType

# This output holds the scores that a network's top-k ranks, where the self-check needs them.
RANKING = "self_check#ranking"


@dataclass(frozen=True)
class PlanStep:
    """A serialized TensorRT engine, and the tensors that it reads and writes."""

    plan: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    names: tuple[str, ...]  # what the plan itself calls those inputs and outputs


@dataclass(frozen=True)
class Probe:
    """A test picture and the CPU's results for it, which the GPU must reproduce before serving."""

    picture: NDArray[np.uint8]  # RGB, the size of the network's input
    expected: dict[str, NDArray[np.float32]]  # by name: DetectionOutput's inputs, and any RANKING
    ordered: bool = True  # False if a top-k in the network decides the order of their rows
    noise: float = 0  # how far those rows move on the CPU when the picture's lowest bits change


@dataclass(frozen=True)
class Executable:
    info: ModelInfo
    release: str  # the name and version of the TensorRT that built it
    precision: str
    architecture: int | None  # the compute capability that it needs; None if it is portable
    batches: tuple[int, int]  # the smallest and the largest batch size
    channels_last: bool  # whether the image is [N, H, W, 4] and not [N, C, H, W]
    tensors: dict[str, TensorType]  # all that the steps read and write, at batch 1
    steps: list[PlanStep | PluginStep]
    head: PluginStep  # DetectionOutput, whether it is the last step or inside it
    # By ONNX node name: the model's layers whose work the node does, and whether it is a plugin.
    layers: dict[str, tuple[tuple[str, ...], bool]]
    plugins: tuple[str, ...]  # the plugin types that it runs
    probe: Probe

    @property
    def canvas(self) -> tuple[int, int]:
        """The width and height of the network's input."""
        height, width, _ = self.probe.picture.shape
        return width, height

    @property
    def checked(self) -> list[str]:
        """The tensors that the self-check reads."""
        return [*self.head.inputs, *[RANKING] * (RANKING in self.probe.expected)]

    @property
    def fused(self) -> bool:
        """Whether it runs any of the fused kernels."""
        plugins = (step.plugin for step in self.steps if isinstance(step, PluginStep))
        return any(isinstance(plugin, FusedPlugin) for plugin in plugins)
