"""Runs a plugin's kernels the way the server does: captured in a CUDA graph, then replayed."""

from contextlib import contextmanager
from functools import cache

import numpy as np

GARBAGE = 0xA5


@cache
def primary_context():
    import pycuda.driver as cuda

    cuda.init()
    return cuda.Device(0).retain_primary_context()


@contextmanager
def current():
    primary_context().push()
    try:
        yield
    finally:
        primary_context().pop()


def replay(case, launch, workspace_size):
    """The outputs of `launch`. Each buffer is an exact allocation, for compute-sanitizer's sake."""
    import pycuda.driver as cuda
    from cuda.bindings import driver

    from detectd_plugins.cuda import check

    types = case.plugin.outputs(case.types)
    inputs = [cuda.to_device(x) for x in case.inputs]
    sizes = [max(workspace_size, 1), *(y.nbytes for y in types)]
    workspace, *outputs = written = [cuda.mem_alloc(size) for size in sizes]
    for buffer, size in zip(written, sizes, strict=True):
        cuda.memset_d8(buffer, GARBAGE, size)

    stream = cuda.Stream()
    strictest = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    check(driver.cuStreamBeginCapture(stream.handle, strictest))
    try:
        launch(list(map(int, inputs)), list(map(int, outputs)), int(workspace), stream.handle)
    finally:
        graph = check(driver.cuStreamEndCapture(stream.handle))
    executable = check(driver.cuGraphInstantiate(graph, 0))

    runs = []
    for _ in range(2):
        check(driver.cuGraphLaunch(executable, stream.handle))
        stream.synchronize()
        runs.append(
            [cuda.from_device(buffer, *y) for buffer, y in zip(outputs, types, strict=True)]
        )
    check(driver.cuGraphExecDestroy(executable))
    check(driver.cuGraphDestroy(graph))
    for first, second in zip(*runs, strict=True):
        np.testing.assert_array_equal(first, second, "a second run gave another result")
    return runs[0]


def run(case):
    with current():
        return replay(case, *case.plugin.compile(case.types))
