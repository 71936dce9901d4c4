"""Runs a program's steps: as one CUDA graph for each batch size, or step by step with timers."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import NDArray

from detectd.backends.base import LayerTime
from detectd.backends.segments import PluginStep
from detectd.backends.tensorrt.engine import Context, Engine
from detectd.backends.tensorrt.memory import lay_out
from detectd.backends.tensorrt.program import PlanStep, Program
from detectd_plugins.cuda import check
from detectd_plugins.plugin import Launcher, TensorType

# A batch is padded to the next of these.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
# The name of an engine's kernels that only move data, and belong to no layer of the model.
REFORMAT = "(reformat)"


class Executor:
    """Owns the stream and the tensors. Its caller serialises use, and keeps the context current."""

    def __init__(self, program: Program, max_batch: int, gpu: str) -> None:
        self.program = program
        least, most = program.batches
        self.max_batch = min(max_batch, most)
        largest = max(self.max_batch, least)
        self.buckets = [*(size for size in BUCKETS if least <= size < largest), largest]
        self.stream = cuda.Stream(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

        offsets, size = lay_out(program, largest)
        self._tensors = cuda.mem_alloc(size)
        cuda.memset_d8(self._tensors, 0, size)
        self.addresses = {name: int(self._tensors) + offset for name, offset in offsets.items()}

        steps = list(enumerate(program.steps))
        self._engines = {i: Engine(s.plan, gpu) for i, s in steps if isinstance(s, PlanStep)}
        self._launchers = {
            (i, batch): step.plugin.compile([self.type(name, batch) for name in step.inputs])
            for i, step in steps
            if isinstance(step, PluginStep)
            for batch in self.buckets
        }
        # Steps run one after another, so all of them share one piece of scratch memory.
        needs = [engine.scratch_size for engine in self._engines.values()]
        needs += [launcher.workspace for launcher in self._launchers.values()]
        self._scratch = cuda.mem_alloc(max(1, *needs))
        self._contexts = {
            (i, batch): engine.context(batch, self.addresses, int(self._scratch))
            for i, engine in self._engines.items()
            for batch in self.buckets
        }
        cuda.Context.synchronize()
        self._graphs = {batch: self._capture(batch) for batch in self.buckets}
        self._marks = [cuda.Event() for _ in range(len(steps) + 1)]
        for engine in self._engines.values():
            engine.save_kernels()

    def type(self, name: str, batch: int) -> TensorType:
        tensor = self.program.tensors[name]
        return tensor._replace(shape=(batch, *tensor.shape[1:]))

    def bucket(self, images: int) -> int:
        return self.buckets[bisect_left(self.buckets, images)]

    def replay(self, batch: int) -> None:
        check(driver.cuGraphLaunch(self._graphs[batch], self.stream.handle))

    def enqueue_timed(self, batch: int) -> None:
        """Once the stream has finished this, `times` tells where the time went."""
        self._marks[0].record(self.stream)
        for index, mark in enumerate(self._marks[1:]):
            self._enqueue(index, batch, profile=True)
            mark.record(self.stream)

    def times(self, batch: int) -> list[LayerTime]:
        totals: dict[tuple[tuple[str, ...], bool], float] = defaultdict(float)
        for layers, plugin, seconds in self._kernel_times(batch):
            totals[layers, plugin] += seconds
        return [LayerTime(*key, seconds) for key, seconds in totals.items()]

    def read(self, name: str) -> NDArray[Any]:
        """The first image's part of a tensor that the last step reads or writes."""
        array = np.empty(*self.type(name, 1))
        self.stream.synchronize()
        cuda.memcpy_dtoh(array, self.addresses[name])
        return array

    def close(self) -> None:
        for graph in self._graphs.values():
            driver.cuGraphExecDestroy(graph)
        for owner in (self._graphs, self._contexts, self._engines, self._launchers):
            owner.clear()
        self._tensors.free()
        self._scratch.free()

    def _enqueue(self, index: int, batch: int, profile: bool = False) -> None:
        step = self.program.steps[index]
        if isinstance(step, PlanStep):
            self._contexts[index, batch].enqueue(self.stream.handle, profile)
        else:
            launcher: Launcher = self._launchers[index, batch]
            inputs = [self.addresses[name] for name in step.inputs]
            outputs = [self.addresses[name] for name in step.outputs]
            launcher.launch(inputs, outputs, int(self._scratch), self.stream.handle)

    def _capture(self, batch: int) -> Any:
        steps, stream = range(len(self.program.steps)), self.stream.handle
        for index in steps:  # a first run compiles and allocates, which capture forbids
            self._enqueue(index, batch)
        self.stream.synchronize()
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(stream, mode))
        try:
            for index in steps:
                self._enqueue(index, batch)
        finally:
            captured = driver.cuStreamEndCapture(stream)
        graph = check(captured)
        executable = check(driver.cuGraphInstantiate(graph, 0))
        check(driver.cuGraphDestroy(graph))
        check(driver.cuGraphUpload(executable, stream))
        return executable

    def _kernel_times(self, batch: int) -> Iterator[LayerTime]:
        known = self.program.layers
        for index, step in enumerate(self.program.steps):
            if isinstance(step, PluginStep):
                seconds = self._marks[index + 1].time_since(self._marks[index]) / 1000
                yield LayerTime(*known[step.name], seconds)
                continue
            context: Context = self._contexts[index, batch]
            for kernel, nodes, seconds in context.times():
                # Without metadata, a kernel is named after its node: conv21_U10_myl0_7.
                name = re.sub(r"(_U\d+)?_myl\d+_\d+$", "", kernel)
                unnamed = REFORMAT if name.startswith(("__", "Reformatting")) else name
                owners = [known.get(node, ((node,), False)) for node in nodes or [unnamed]]
                layers = tuple(dict.fromkeys(layer for names, _ in owners for layer in names))
                yield LayerTime(layers or (REFORMAT,), any(p for _, p in owners), seconds)
