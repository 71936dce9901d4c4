"""The self-check of a network whose rows change with the slightest rounding, as RF-DETR's do."""

import numpy as np
import pytest

from detectd import Detector
from detectd.compiler.executable import RANKING
from detectd.compiler.partition import plugin_step
from detectd.compiler.passes.draft import Draft
from detectd.compiler.probe import make_probe
from detectd.compiler.verify import difference
from detectd.media.tensors import network_inputs
from detectd.models.load import load_model
from harness.samples import photo
from tests.models import exports


def saved(folder, ranked):
    (folder / "labels.txt").write_text("\n".join("abcdef"))
    return exports.rf_detr(6, ranked, size=(512, 512)).save(folder / "model.onnx")


def judge(path):
    """Return the model's probe, and what the self-check says of a run with changed weights."""
    model = load_model(path)
    draft, spec = Draft(model.graph), model.info.input
    probe = make_probe(model.graph, draft, spec)
    [conv] = (node for node in draft.nodes if node.op_type == "Conv")
    weights, head = draft.constants[conv.input[1]], plugin_step(draft.nodes[-1]).plugin

    def verdict(change):
        draft.constants[conv.input[1]] = change(weights).astype(np.float32)
        found = draft.evaluate(network_inputs(probe.picture, spec, 1.0), list(probe.expected))
        return difference(head, probe, found)

    return probe, verdict


def test_rounding_passes_and_wrong_weights_fail_before_the_top_k(tmp_path):
    probe, verdict = judge(saved(tmp_path, ranked=300))
    assert RANKING in probe.expected
    noise = np.random.default_rng(0).normal(1, 0.005, (8, 3, 16, 16))
    assert verdict(lambda weights: weights * noise) is None
    assert "before the top-k" in verdict(lambda weights: weights[:, ::-1])


def test_a_network_with_steady_rows_gains_no_output(tmp_path):
    probe, _ = judge(saved(tmp_path, ranked=0))
    assert (len(probe.expected), probe.noise) == (2, 0)


@pytest.mark.gpu
def test_it_is_served_in_fp16(tmp_path):
    with Detector(saved(tmp_path, ranked=300), backend="tensorrt", max_batch=2) as detector:
        assert RANKING in detector.backend.executables[0].checked
        assert detector.detect(photo("astronaut"), 0.3)
