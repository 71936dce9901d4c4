"""Works out on the CPU what the GPU must reproduce in its self-check."""

from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray

from detectd.compiler import verify
from detectd.compiler.executable import RANKING, Probe
from detectd.compiler.partition import plugin_step
from detectd.compiler.passes.draft import Draft
from detectd.media.tensors import network_inputs
from detectd.models.info import InputSpec
from detectd.models.shapes import declare
from detectd_plugins.plugin import TensorType


def make_probe(reference: onnx.ModelProto, draft: Draft, spec: InputSpec) -> Probe:
    """Run the test picture through `reference`. The draft of that graph may gain an output.

    RF-DETR pairs each rank of its top-k with a learned query, so the slightest rounding can change
    most of its rows. Such a network is held closely only up to its top-k. Its rows may differ by
    about as much as they do on the CPU when the picture's lowest bits change.
    """
    from detectd.compiler.reference import CpuGraph

    graph, head = CpuGraph(reference), plugin_step(draft.nodes[-1])
    picture, names = draw_picture(spec.width, spec.height), head.inputs[:2]
    feeds = network_inputs(picture, spec, threshold=1.0)
    top_k = next((node for node in draft.nodes if node.op_type == "TopK"), None)
    probe = Probe(picture, graph.run(feeds, names), ordered=top_k is None)
    if top_k is None:
        return probe

    noisy = picture ^ np.random.default_rng(0).integers(0, 2, picture.shape, np.uint8)
    found = graph.run(network_inputs(noisy, spec, threshold=1.0), names)
    probe = replace(probe, noise=verify.row_error(head.plugin, probe, found))
    if verify.is_unsteady(probe) and _expose(draft, top_k.input[0]):
        probe = replace(probe, expected=probe.expected | draft.evaluate(feeds, [RANKING]))
    return probe


def draw_picture(width: int, height: int) -> NDArray[np.uint8]:
    """Draw blocks of colour at several scales, so that every feature map has something to see."""
    random, picture = np.random.default_rng(0), np.zeros((height, width, 3), np.uint8)
    for side in (7, 31, 97):
        blocks = random.integers(0, 86, (height // side + 1, width // side + 1, 3), np.uint8)
        picture += blocks.repeat(side, 0).repeat(side, 1)[:height, :width]
    return picture


def _expose(draft: Draft, scores: str) -> bool:
    """Make these scores the draft's output RANKING, if they have one row for each image."""
    if scores not in draft.types or draft.types[scores].shape[0] != 1:
        return False
    draft.add("Cast", RANKING, [scores], to=onnx.TensorProto.FLOAT)
    draft.types[RANKING] = TensorType(draft.types[scores].shape, np.dtype(np.float32))
    # It comes first, since DetectionOutput must remain the last node.
    draft.outputs.insert(0, declare(RANKING, draft.types[RANKING], free_batch=True))
    draft.tidy()
    return True
