"""Opens a model's graph in the form that ONNX Runtime runs fastest, one image at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from detectd.compiler.passes.draft import Draft
from detectd.compiler.passes.merge_heads import merge_heads
from detectd.compiler.reference import CpuGraph
from detectd.models.graph import ancestors, layer_of
from detectd.models.model import Model
from detectd.runtime.cpu.lazy_boxes import with_lazy_boxes
from detectd.runtime.cpu.rewrites import rewrite_for_cpu
from detectd.runtime.cpu.winograd import suits_winograd, winograd
from detectd_plugins import Normalize
from detectd_plugins.nodes import from_node, is_plugin

Layers = Mapping[str, tuple[str, ...]]


class OpenGraph(NamedTuple):
    graph: CpuGraph
    layers: Layers  # By node name, the model's layers whose work a rewritten node does.
    plugins: Mapping[str, str]  # By layer, the type of each of the model's plugins.


def open_graph(model: Model, threads: int) -> OpenGraph:
    graph = rewrite_for_cpu(model.graph)
    plugins = {
        layer_of(node.name): type(from_node(node)).__name__
        for node in filter(is_plugin, graph.graph.node)
    }
    if model.info.input.resize == "mask":  # The other rewrites need tensors of a fixed size.
        return OpenGraph(CpuGraph(graph, threads), {}, plugins)
    draft = Draft(graph)
    for node in [*filter(is_plugin, draft.nodes)]:
        _spell_out_normalize(draft, node)
    draft.tidy()
    # The box branches are left as convolutions, since they may have to run on small patches.
    for node in ancestors(draft.nodes, [graph.graph.node[-1].input[1]])[0]:
        if suits_winograd(draft, node, threads):
            winograd(draft, node)
    if lazy := with_lazy_boxes(draft.finish(), threads):
        return OpenGraph(lazy, draft.layers, plugins)
    # A head has too few filters to fill the core's pipelines, so two cost little more than one.
    merge_heads(draft)
    return OpenGraph(CpuGraph(draft.finish(), threads), draft.layers, plugins)


def _spell_out_normalize(draft: Draft, node: NodeProto) -> None:
    """Write an SSD's Normalize in standard operators, so that the network stays in one session.

    Its NumPy reference would take the GIL from the other lanes, and give it back, several times.
    """
    plugin, [x] = from_node(node), node.input[:1]
    if not isinstance(plugin, Normalize) or plugin.across_spatial or plugin.channels_last:
        return
    if x not in draft.types or len(draft.types[x].shape) != 4:
        return
    (_, channels, _, _), dtype = draft.types[x]

    def add(op: str, name: str, *inputs: str | np.ndarray) -> str:
        return draft.add(op, f"{node.name}#{name}", inputs, replaces=[node])

    # One convolution sums over the channels, and another spreads the result over them again. Unlike
    # a reduction and a broadcast, these leave the map in ONNX Runtime's blocked layout.
    ones, eps = np.ones((1, channels, 1, 1), dtype), np.array([plugin.eps], dtype)
    length = add("Sqrt", "length", add("Conv", "sum", add("Mul", "squares", x, x), ones, eps))
    scale = np.resize(plugin.scale, (channels, 1, 1, 1)).astype(dtype)
    factors = add("Conv", "factors", add("Reciprocal", "inverse", length), scale)
    draft.add("Mul", f"{node.name}#scaled", [x, factors], node.output, replaces=[node])
