"""Runs a graph on ready tensors: standard nodes on ONNX Runtime, plugins as their references."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnxruntime
from numpy.typing import NDArray

from detectd.backends.cpu.session import open_session
from detectd.backends.segments import PluginStep, Segment, split

Tensors = dict[str, NDArray[Any]]


class Step(NamedTuple):
    source: Segment | PluginStep
    compute: Callable[..., Sequence[NDArray[Any]]]

    @classmethod
    def of_session(cls, segment: Segment, session: onnxruntime.InferenceSession) -> "Step":
        def compute(*inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
            return session.run(segment.outputs, dict(zip(segment.inputs, inputs, strict=True)))

        return cls(segment, compute)

    def run(self, tensors: Tensors) -> None:
        """Adds this step's outputs to `tensors`."""
        outputs = self.compute(*(tensors[name] for name in self.source.inputs))
        tensors.update(zip(self.source.outputs, outputs, strict=False))


class CpuGraph:
    """Any number of threads may run it at once."""

    def __init__(self, graph: onnx.ModelProto, threads: int = 1) -> None:
        self.threads = threads
        self._outputs = [value.name for value in graph.graph.output]
        self.steps = [
            Step.of_session(piece, open_session(piece.graph.SerializeToString(), threads))
            if isinstance(piece, Segment)
            else Step(piece, piece.plugin.reference)
            for piece in split(graph)
        ]

    def run(
        self, feeds: Mapping[str, NDArray[Any]], outputs: Sequence[str] | None = None
    ) -> Tensors:
        """`outputs` may also name what goes into a plugin, or comes out of one."""
        tensors = dict(feeds)
        for step in self.steps:
            step.run(tensors)
        return {name: tensors[name] for name in outputs or self._outputs}
