"""The forms in which the CPU runs a graph give the values of the graph as it was written."""

import numpy as np
import pytest

from detectd.compiler.reference import CpuGraph, OnnxSession
from detectd.models.graph import GraphBuilder
from detectd.models.info import InputSpec, ModelInfo
from detectd.models.model import IMAGE, THRESHOLD, Model
from detectd.runtime.cpu.graph import open_graph
from detectd_plugins import DetectionOutput, Normalize


def ssd(middle, height=6, width=7, channels=64):
    """An SSD of one feature map, which `middle(graph, conv, x)` makes from `channels` channels."""
    graph, random = GraphBuilder("ssd"), np.random.default_rng(0)

    def conv(name, x, inputs, outputs, **settings):
        weight = random.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, 3, 3))
        return graph.conv(name, x, weight, random.normal(size=outputs), **{"pad": 1} | settings)

    def head(name, outputs):
        turned = graph.transpose(f"{name}_perm", conv(name, x, 64, outputs), [0, 2, 3, 1])
        return graph.reshape(f"{name}_flat", turned, [0, -1])

    stem = conv("stem", graph.input(IMAGE, [3, height, width]), 3, channels)
    x = middle(graph, conv, graph.node("Relu", "relu", stem))
    network = graph.finish("out", DetectionOutput(num_classes=3), head("loc", 8), head("conf", 6))
    spec = InputSpec(width=width, height=height, channels="rgb", mean=(0,) * 3, scale=(1,) * 3)
    return Model(ModelInfo(name="ssd", labels=("", "a", "b"), input=spec), network)


def checked_sessions(model):
    """Compare the opened graph's boxes and scores with the model's, and return its operators."""
    spec, opened = model.info.input, open_graph(model, threads=1).graph
    image = np.random.default_rng(1).normal(size=(1, 3, spec.height, spec.width))
    feeds = {IMAGE: image.astype(np.float32), THRESHOLD: np.float32([[0.5, 0]])}
    names = ["loc_flat", "conf_flat"]
    ours, expected = (each.run(feeds, names) for each in (opened, CpuGraph(model.graph)))
    for name in names:
        np.testing.assert_allclose(ours[name], expected[name], atol=2e-5)
    sessions = [step for step in opened.steps if isinstance(step, OnnxSession)]
    return [[node.op_type for node in session.nodes] for session in sessions]


def test_a_maps_two_heads_are_one_convolution():
    [operators] = checked_sessions(ssd(lambda graph, conv, x: x))
    assert operators.count("Conv") == 2


@pytest.mark.parametrize(
    ("fields", "sessions"),
    [
        ({"across_spatial": False, "channel_shared": False, "scale": np.linspace(1, 9, 64)}, 1),
        ({"across_spatial": False, "scale": [7], "eps": 30}, 1),
        ({"across_spatial": True, "scale": [7]}, 2),
    ],
)
def test_normalizing_each_cell_does_not_cut_the_network_in_two(fields, sessions):
    model = ssd(lambda graph, conv, x: graph.plugin("norm", Normalize(**fields), x))
    assert len(checked_sessions(model)) == sessions


@pytest.mark.parametrize(("height", "width"), [(16, 16), (19, 22), (21, 17), (1, 300)])
def test_winograd_gives_a_convolutions_values_whether_or_not_its_tiles_fit(height, width):
    model = ssd(lambda graph, conv, x: conv("wide", x, 72, 64), height, width, channels=72)
    [operators] = checked_sessions(model)
    assert operators.count("Conv") == 2 and "MatMul" in operators


@pytest.mark.parametrize("settings", [{"stride": 2}, {"pad": 0}, {"dilation": 2}, {"group": 2}])
def test_winograd_leaves_other_convolutions_as_they_are(settings):
    inputs = 64 * settings.get("group", 1)
    model = ssd(lambda graph, conv, x: conv("wide", x, 64, 64, **settings), 40, 40, inputs)
    [operators] = checked_sessions(model)
    assert "MatMul" not in operators
