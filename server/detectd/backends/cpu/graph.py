"""Runs a graph on ready tensors: standard nodes on ONNX Runtime, plugins as their references."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from detectd.backends.segments import PluginStep, Segment, split
from detectd.errors import ModelError

Tensors = dict[str, NDArray[Any]]


class CpuGraph:
    """Any number of threads may call `run` at once."""

    def __init__(self, graph: onnx.ModelProto, threads: int = 1) -> None:
        self._graph = graph
        self._threads = threads
        self._outputs = [value.name for value in graph.graph.output]
        self._steps = self._load(graph)

    def run(
        self, feeds: Mapping[str, NDArray[Any]], outputs: Sequence[str] | None = None
    ) -> Tensors:
        tensors = dict(feeds)
        for step in self._steps:
            step.run(tensors)
        return {name: tensors[name] for name in outputs or self._outputs}

    def _load(self, graph):
        return [
            _Session(step, self._threads) if isinstance(step, Segment) else _Reference(step)
            for step in split(graph)
        ]


class _Reference:
    def __init__(self, step: PluginStep) -> None:
        self.step = step

    def run(self, tensors: Tensors) -> None:
        results = self.step.plugin.reference(*(tensors[name] for name in self.step.inputs))
        tensors.update(zip(self.step.outputs, results, strict=False))


class _Session:
    def __init__(self, segment: Segment, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.inputs, self.outputs = segment.inputs, segment.outputs
        try:
            self.session = onnxruntime.InferenceSession(
                segment.graph.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load the network: {error}") from error

    def run(self, tensors: Tensors) -> None:
        results = self.session.run(self.outputs, {name: tensors[name] for name in self.inputs})
        tensors.update(zip(self.outputs, results, strict=True))
