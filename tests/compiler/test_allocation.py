"""Tensors and scratch memory share a workspace without overwriting each other."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from detectd.compiler.allocation import lay_out
from detectd.compiler.executable import PlanStep
from detectd_plugins.plugin import TensorType


def executable(reads, sizes):
    """Step i writes tensor i + 1, and reads the tensors `reads[i]`. Tensor 0 is the input."""
    steps = [PlanStep(b"", tuple(map(str, r)), (str(i + 1),), ()) for i, r in enumerate(reads)]
    tensors = {str(i): TensorType((1, size), np.dtype(np.uint8)) for i, size in enumerate(sizes)}
    return SimpleNamespace(steps=steps, head=steps[-1], checked=steps[-1].inputs, tensors=tensors)


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_in_use_at_the_same_time_never_overlap(seed):
    random = np.random.default_rng(seed)
    reads = [{i, random.integers(i + 1)} for i in range(12)]
    sizes, scratch = random.integers(1, 3000, 13).tolist(), random.integers(0, 9000, 12).tolist()
    layout = lay_out(executable(reads, sizes), 3, scratch)
    for step in range(12):
        live = {0, step + 1, *(t for later in reads[step:] for t in later if t <= step)}
        spans = [(layout.tensors[str(t)], 3 * sizes[t]) for t in live]
        spans.append((layout.scratch[step], scratch[step]))
        assert all(start % 256 == 0 and start + size <= layout.size for start, size in spans)
        for (start, size), (other, _) in combinations(sorted(spans), 2):
            assert start + size <= other


def test_a_chain_takes_the_space_of_its_input_two_tensors_and_one_scratch():
    chain = executable([[i] for i in range(20)], [1024] * 21)
    assert lay_out(chain, 2, [512] * 20).size == 3 * 2048 + 512
