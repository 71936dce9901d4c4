"""Measures each layer's time with ONNX Runtime's profiler.

The profiler records every run of a session until it is stopped, and cannot be started again. So a
profiled image runs on a twin of the graph that is used once, and the next twin is made and warmed
in the background.
"""

import logging
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx
import orjson

from detectd.compiler.reference import OnnxSession, Reference, Tensors
from detectd.models.graph import layer_of
from detectd.runtime.cpu.graph import Layers, OpenGraph
from detectd.runtime.cpu.lazy_boxes import LazyBoxes
from detectd.runtime.interface import LayerTime, summed

log = logging.getLogger(__name__)

# ONNX Runtime fuses most nodes into the one before them. When it fuses one of these with its
# activation, the kernel takes the later node's name.
_FUSED_FORWARD = {"Conv", "Gemm", "MatMul"}


class LayerProfiler:
    def __init__(self, opened: OpenGraph, blank: Tensors) -> None:
        self._graph, self._layers, self._plugins = opened
        self._blank = blank
        self._maker = ThreadPoolExecutor(1, "detectd-profile")
        self._next: Future[dict[int, _Twin]] | None = None
        self._lock = threading.Lock()

    def run(self, tensors: Tensors) -> list[LayerTime]:
        """Run the graph's steps on `tensors`."""
        times: list[LayerTime] = []
        with self._lock:
            twins = self._next.result() if self._next else self._make_twins()
            self._next = None
            for index, step in enumerate(self._graph.steps):
                if index in twins:
                    times += twins.pop(index).measure(tensors, self._layers)
                    continue
                start = time.perf_counter()
                step.run(tensors)
                seconds = time.perf_counter() - start
                if isinstance(step, Reference):
                    times.append(LayerTime((layer_of(step.name),), True, seconds))
                elif isinstance(step, LazyBoxes):
                    times.append(LayerTime(step.layers, False, seconds))
            self._next = self._maker.submit(self._make_twins)
        # A plugin that was spelled out in standard operators is still shown as one.
        return [row._replace(plugin=row.plugin or row.layers[0] in self._plugins) for row in times]

    def close(self) -> None:
        self._maker.shutdown()
        for twin in self._next.result().values() if self._next else ():
            twin.trace.close()
        self._next = None

    def _make_twins(self) -> dict[int, "_Twin"]:
        """Returns a profiled twin of each session, by the index of its step."""
        twins, tensors = {}, dict(self._blank)
        try:
            for index, step in enumerate(self._graph.steps):
                if isinstance(step, OnnxSession):
                    twins[index] = _Twin(step)
                    step = twins[index].session
                step.run(tensors)
        except OSError as error:
            log.warning("no layer times (%s); set TMPDIR to a writable folder", error)
        return twins


class _Twin:
    def __init__(self, original: OnnxSession) -> None:
        # The trace file is unlinked as soon as ONNX Runtime and we both have it open, so that not
        # even a crash leaves it behind.
        with tempfile.TemporaryDirectory(prefix="detectd-") as folder:
            self.session = original.traced(f"{folder}/trace")
            [path] = Path(folder).iterdir()
            self.trace = path.open("rb")

    def measure(self, tensors: Tensors, layers: Layers) -> list[LayerTime]:
        with self.trace:
            self.session.run(tensors)
            self.session.runtime.end_profiling()
            try:
                events = orjson.loads(self.trace.read())
            except orjson.JSONDecodeError:
                log.warning("no layer times, as their trace is cut; set TMPDIR to a disk with room")
                return []
        kernels = {  # The last run's times replace those of the warm-up.
            event["name"].removesuffix("_kernel_time"): event["dur"] / 1e6
            for event in events
            if event["name"].endswith("_kernel_time")
        }
        return attribute(kernels, self.session.nodes, layers)


def attribute(
    kernels: dict[str, float], nodes: Sequence[onnx.NodeProto], rewritten: Layers
) -> list[LayerTime]:
    """Turns the seconds of ONNX Runtime's kernels, in running order, into the layers' times.

    A kernel is named after a node or its output, plus a suffix. Those that only change a
    tensor's layout have no such name, and count towards the kernel before them.
    """
    known = {name: node.name for node in nodes for name in (*node.output, node.name)}
    named = [next((known[p] for p in _prefixes(name) if p in known), None) for name in kernels]
    seconds: dict[str, float] = defaultdict(float)
    owner = next(filter(None, named), None)
    for name, duration in zip(named, kernels.values(), strict=True):
        if owner := name or owner:
            seconds[owner] += duration

    # A layer with kernels of its own has one row, shared with all that was fused into them.
    layers: dict[str, list[str]] = {layer_of(name): [] for name in seconds}
    owners = _fused_into(nodes, list(seconds))
    for node in nodes:
        if node.name in owners:
            layer = layer_of(node.name)
            row = layer if layer in layers else layer_of(owners[node.name])
            layers[row] += rewritten.get(node.name) or [layer]
    return summed(
        LayerTime(tuple(dict.fromkeys(layers[layer_of(node_name)])), False, duration)
        for node_name, duration in seconds.items()
    )


def _fused_into(nodes: Sequence[onnx.NodeProto], ran: list[str]) -> dict[str, str]:
    """Maps each node to the one whose kernel did its work. `ran` has those, in running order."""
    order = {name: index for index, name in enumerate(ran)}
    owners = {name: name for name in ran}
    writer = {name: node.name for node in nodes for name in node.output}
    reader = {name: node for node in reversed(nodes) for name in node.input}
    for node in nodes:
        if node.name in owners:
            continue
        later = reader.get(node.output[0]) if node.op_type in _FUSED_FORWARD else None
        while later and later.name not in owners:
            later = reader.get(later.output[0])
        earlier = [owners[writer[name]] for name in node.input if writer.get(name) in owners]
        if later or earlier:  # A sum is fused into whichever of its terms ran last.
            owners[node.name] = owners[later.name] if later else max(earlier, key=order.__getitem__)
    return owners


def _prefixes(kernel: str) -> Iterator[str]:
    """Yields the names that this kernel may have been named after, longest first."""
    yield kernel
    for separator in reversed([*re.finditer("[_/]", kernel)]):
        yield kernel[: separator.start()]
