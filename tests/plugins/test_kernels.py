"""Each kernel computes what its reference does."""

import numpy as np
import pytest

from detectd_plugins import DetectionOutput, Normalize
from tests.plugins import cases, device
from tests.plugins.cases import Case


def check(case):
    outputs = device.run(case)
    cases.assert_matches_reference(case, outputs)
    return outputs


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize("make", cases.SEEDS)
def test_kernels_compile_without_a_gpu(make, architecture):
    cuda = pytest.importorskip("detectd_plugins.cuda")
    for case in map(make, range(3)):
        program = case.plugin.program(case.types)
        cubin = cuda.compile_cubin(program.source, architecture, **program.macros)
        assert all(call.kernel.encode() in cubin for call in program.calls)


def test_the_adder_cases_reach_every_tile():
    from detectd_plugins.adder2d import _TILES

    made = map(cases.adder2d, range(cases.SEEDS[cases.adder2d]))
    defines = [case.plugin.program(case.types).defines for case in made]
    assert {(d["PIXELS"], d["FILTERS"]) for d in defines} == {tile[:2] for tile in _TILES}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "seed"), [(make, seed) for make, count in cases.SEEDS.items() for seed in range(count)]
)
def test_kernel_matches_reference(make, seed):
    check(make(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_normalize_sums_in_fp32(channels_last):
    x = np.full((2, 6, 6, 512) if channels_last else (2, 512, 6, 6), 300, np.float16)
    (y,) = check(Case(Normalize(across_spatial=False, channels_last=channels_last), [x]))
    np.testing.assert_allclose(y, 512**-0.5, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [400, -1])
def test_detection_output_is_exact_when_every_score_is_a_candidate(top_k):
    rng = np.random.default_rng(0)
    priors = cases.random_priors(rng, 24_564)
    plugin = DetectionOutput(num_classes=92, priors=priors, top_k=top_k, keep_top_k=100)
    loc = rng.normal(size=(1, len(priors), 4)).astype(np.float16)
    conf = rng.random((1, len(priors), 92), np.float32)
    conf[..., 7] += 1  # one class holds the best 24,564, far past its top_k
    _, counts = check(Case(plugin, [loc, conf, np.zeros(1, np.float32)]))
    assert counts.tolist() == [100]


@pytest.mark.gpu
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_detection_output_takes_a_full_batch_of_equal_scores(value):
    priors = cases.random_priors(np.random.default_rng(0), 1917)
    plugin = DetectionOutput(num_classes=21, priors=priors, activation="softmax", keep_top_k=200)
    loc, conf = (np.full((64, len(priors), n), value, np.float16) for n in (4, 21))
    thresholds = np.ones(64, np.float32)
    thresholds[[0, 63]] = 0
    _, counts = check(Case(plugin, [loc, conf, thresholds]))
    assert counts.sum() == (400 if value == 0 else 0)
