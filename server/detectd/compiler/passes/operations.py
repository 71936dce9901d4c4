"""Finds the layers of a graph that the fused kernels can run. It changes nothing in the graph.

Each tensor that those layers touch is known as a list of channels-last parts. A Concat joins such
lists, a Split cuts them where the layer before it has already cut its output, and an upsampling
only marks them. So none of the three moves any data.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from detectd.compiler.passes import views
from detectd.compiler.passes.draft import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Draft,
    is_dense,
    is_fused,
    weights,
)
from detectd.compiler.passes.merge_heads import is_head
from detectd.compiler.passes.pointwise import activation_after, affine_from
from detectd.models.graph import attributes
from detectd.models.model import IMAGE
from detectd_plugins import Plugin
from detectd_plugins.fused import FusedPooling
from detectd_plugins.fused.stages import Kind, Stage, Tensor
from detectd_plugins.nodes import from_node, is_plugin

IMAGE_CHANNELS = 4  # The image is padded to this, so that a pixel is one aligned load.


@dataclass
class Operation:
    """A layer, together with the residual, activation and mask that follow it."""

    nodes: list[NodeProto]
    stage: Stage
    weights: NDArray[Any]
    bias: NDArray[Any]
    dilation: int = 1
    pad_end: tuple[int, int] = (0, 0)
    plugin: Plugin | None = None  # A layer that no Stage describes runs as this, by itself.
    section: int = 0  # No other node runs between the operations of one section.
    level: int = 0  # This many nodes of TensorRT's lie on the longest path from the image.


@dataclass
class Found:
    operations: list[Operation] = field(default_factory=list)  # These are in running order.
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    entries: dict[str, Tensor] = field(default_factory=dict)  # TensorRT makes these for us.
    exits: list[str] = field(default_factory=list)  # Other nodes read these tensors of ours.
    turned: set[str] = field(default_factory=set)  # These are channels-last in the graph too.


def find_operations(draft: Draft, refused: Collection[str] = ()) -> Found:
    """`refused` names nodes to leave alone, and has IMAGE if the image must stay as it is."""
    finder = _Finder(draft, refused)
    for node in draft.nodes:
        finder.visit(node)
    return finder.found


class _Finder:
    def __init__(self, draft: Draft, refused: Collection[str]) -> None:
        self.draft, self.refused, self.found = draft, refused, Found()
        self.parts = self.found.parts
        self.taken: set[str] = set()
        self.levels = {IMAGE: 0}  # This has every visited tensor that depends on the image.
        self.section = 0
        if IMAGE not in refused:
            _, _, height, width = draft.types[IMAGE].shape
            # A stride of 2 reads pixels in pairs, so an odd width gets a column of zeros.
            strides = {(x.op_type, *attributes(x).get("strides", ())) for x in draft.readers(IMAGE)}
            width += width % 2 if strides == {("Conv", 2, 2)} else 0
            self.parts[IMAGE] = [Tensor(IMAGE, height, width, IMAGE_CHANNELS)]

    def visit(self, node: NodeProto) -> None:
        if node.name in self.taken or not self.levels.keys() & node.input:
            return
        rule = _RULES.get(node.op_type, _Finder.pointwise)
        known = all(name in self.draft.types for name in node.output)
        if known and node.name not in self.refused and rule(self, node):
            self._note_levels([node])
            return
        self.found.exits += [name for name in node.input if name in self.parts]
        self.section += 1
        self._note_levels([node], rise=not is_plugin(node))

    def convolution(self, node: NodeProto) -> bool:
        given, sources = weights(self.draft, node), self._sources(node.input[0])
        if not given or not sources or len(given[0]) % 8 or is_head(self.draft, node):
            return False
        filters, groups = given[0], attributes(node).get("group", 1)
        depthwise = groups == len(filters) and filters.shape[1] == 1 and node.input[0] != IMAGE
        if not (groups == 1 or depthwise) or not (window := views.window(self.draft, node)):
            return False
        if depthwise:
            return self._add(self._layer("depthwise", [node], sources, window, *given))
        operation = self._layer("dense", [node], sources, window, *given)
        for other in self.draft.readers(node.input[0]):
            if other.name != node.name and other.name not in {*self.taken, *self.refused}:
                self._merge_sibling(operation, other, window)
        return self._add(operation)

    def pooling(self, node: NodeProto) -> bool:
        sources, window = self._ours(node.input[0]), views.window(self.draft, node)
        if not sources or not window or window.dilation > 1 or len(node.output) > 1:
            return False
        channels = sum(part.channels for part in sources)
        operation = self._layer("maximum", [node], sources, window, *_no_weights(channels), False)
        if node.op_type == "MaxPool":
            return self._add(operation)
        ends = zip(operation.stage.size, window.stride, window.size, strict=True)
        reach = [(length - 1) * stride + side for length, stride, side in ends]
        if not any(window.pad) and reach[0] <= sources[0].height and reach[1] <= sources[0].width:
            operation.stage = operation.stage._replace(kind="depthwise")
            operation.weights = np.full((channels, 1, *window.size), 1 / np.prod(window.size))
        else:
            # FusedPooling repeats the edge, which in a window of two is the same as leaving it out.
            geometry = (window.size, window.stride, window.pad)
            repeats = window.size == (2, 2) and not attributes(node).get("count_include_pad")
            if not repeats or any(a != b for a, b in geometry) or not self._single(node.input[0]):
                return False
            (side, _), (stride, _), (pad, _) = geometry
            height, width = operation.stage.size
            operation.plugin = FusedPooling(
                average=True,
                window=side,
                stride=stride,
                pad=pad,
                out_height=height,
                out_width=width,
            )
        return self._add(operation)

    def normalize(self, node: NodeProto) -> bool:
        if not (sources := self._single(node.input[0])):
            return False
        nothing = _no_weights(sources[0].channels)
        operation = self._layer("maximum", [node], sources, views.POINT, *nothing, False)
        operation.plugin = from_node(node).model_copy(update={"channels_last": True})
        return self._add(operation)

    def pad(self, node: NodeProto) -> bool:
        """Padding with zeros is a depthwise layer that multiplies by one."""
        sources, window = self._ours(node.input[0]), views.zero_padding(self.draft, node)
        if not sources or not window:
            return False
        channels = sum(part.channels for part in sources)
        ones, zeros = np.ones((channels, 1, 1, 1)), np.zeros(channels)
        return self._add(self._layer("depthwise", [node], sources, window, ones, zeros, False))

    def pointwise(self, node: NodeProto) -> bool:
        """A scale and shift, a sum or an activation that no layer before it has taken in."""
        names = [name for name in node.input if name in self.parts]
        if not names:
            return False
        name = max(names, key=lambda each: len(self.parts[each]))  # A residual must be whole.
        shape = self.draft.types[name].shape
        nodes, scale, shift = affine_from(self.draft, node, shape[1])
        if name == IMAGE and not nodes:
            return False
        operation = Operation(
            nodes,
            Stage("depthwise", tuple(self.parts[name]), ()),
            scale[:, None, None, None],
            shift,
        )
        self._take_tail(operation, name, node)
        if node.name not in {each.name for each in operation.nodes}:
            return False
        self._name_outputs(operation, cut=False)
        return self._add(operation)

    def concat(self, node: NodeProto) -> bool:
        if attributes(node)["axis"] not in (1, -3) or not self.parts.keys() & node.input:
            return False
        each = [self._sources(name) for name in node.input]
        parts = [part for sources in each for part in sources]
        if not all(each) or any(part.channels % 8 for part in parts):
            return False
        self.parts[node.output[0]] = parts
        return True

    def identity(self, node: NodeProto) -> bool:
        if parts := self._single(node.input[0]):
            self.parts[node.output[0]] = parts
        return bool(parts)

    def split(self, node: NodeProto) -> bool:
        parts, ranges = self.parts.get(node.input[0]), views.channel_ranges(self.draft, node)
        starts = list(accumulate((part.channels for part in parts or ()), initial=0))
        if not parts or any(part.zoom > 1 for part in parts):
            return False
        if not ranges or not all(cut in starts for pair in ranges for cut in pair):
            return False
        for name, (start, end) in zip(node.output, ranges, strict=True):
            self.parts[name] = parts[starts.index(start) : starts.index(end)]
        return True

    def upsample(self, node: NodeProto) -> bool:
        parts = self.parts.get(node.input[0])
        if not parts or any(part.zoom > 1 or part.channels % 8 for part in parts):
            return False
        if not (zoom := views.zoom(self.draft, node)):
            return False
        self.parts[node.output[0]] = [
            part._replace(height=zoom * part.height, width=zoom * part.width, zoom=zoom)
            for part in parts
        ]
        return True

    def transpose(self, node: NodeProto) -> bool:
        """Channels-last tensors on their way from or to a plugin need no turning round."""
        (source,), (result,), order = node.input, node.output, attributes(node).get("perm")
        maker, readers = self.draft.maker(source), self.draft.readers(result)
        if order == TO_CHANNELS_FIRST and maker and is_fused(maker):
            _, channels, height, width = self.draft.types[result].shape
            if channels % 8 == 0:
                self.parts[result] = [Tensor(source, height, width, channels)]
        elif order == TO_CHANNELS_LAST and all(map(is_fused, readers)) and self._single(source):
            self.parts[result] = self.parts[source]
            self.found.turned.add(result)
        return result in self.parts

    def _sources(self, name: str) -> list[Tensor]:
        """The parts of a tensor. One that TensorRT makes becomes an entry, if it can."""
        if name in self.parts:
            return self.parts[name]
        kind = self.draft.types.get(name)
        if name not in self.levels or not kind or len(kind.shape) != 4 or kind.shape[1] % 8:
            return []
        batch, channels, height, width = kind.shape
        if batch != 1 or kind.dtype != np.float32:
            return []
        entry = Tensor(f"{name}#entry", height, width, channels)
        return [self.found.entries.setdefault(name, entry)]

    def _ours(self, name: str) -> list[Tensor]:
        """The parts of a tensor that is ours already and is not the image, or nothing."""
        parts = self.parts.get(name, [])
        return [] if any(part.channels % 8 for part in parts) else parts

    def _single(self, name: str) -> list[Tensor]:
        """The same, if it is stored whole and at its own size."""
        parts = self._ours(name)
        return parts if [part.zoom for part in parts] == [1] else []

    def _layer(
        self,
        kind: Kind,
        nodes: list[NodeProto],
        sources: list[Tensor],
        window: views.Window,
        filters: NDArray[Any],
        bias: NDArray[Any],
        with_tail: bool = True,
    ) -> Operation:
        if with_tail:
            more, scale, shift = affine_from(self.draft, self.draft.follower(nodes[0]), len(bias))
            nodes, filters = nodes + more, filters * scale[:, None, None, None]
            bias = bias * scale + shift
        stage = Stage(kind, tuple(sources), (), window.size, window.stride, window.pad)
        operation = Operation(nodes, stage, filters, bias, window.dilation, window.pad_end)
        if with_tail:
            self._take_tail(operation, nodes[-1].output[0])
        self._name_outputs(operation, cut=with_tail)
        return operation

    def _take_tail(self, operation: Operation, source: str, first: NodeProto | None = None) -> None:
        """Takes in a residual, an activation and a mask. `first` may share `source` with others."""
        draft, nodes = self.draft, operation.nodes

        def end() -> str:
            return nodes[-1].output[0] if nodes else source

        def partner(op: str) -> tuple[NodeProto, str] | None:
            node = draft.follower(nodes[-1]) if nodes else first
            others = set(node.input) - {end()} if node and node.op_type == op else set()
            return (node, others.pop()) if node and others else None

        def take_residual(last: bool) -> None:
            if operation.stage.residual or not (pair := partner("Add")):
                return
            if draft.types.get(pair[1]) == draft.types[end()]:
                parts = self._sources(pair[1])
                if len(parts) == 1 and parts[0].zoom == 1 and parts[0].channels % 8 == 0:
                    nodes.append(pair[0])
                    operation.stage = operation.stage._replace(
                        residual=parts[0], residual_last=last
                    )

        take_residual(last=False)
        more, activation, slope = activation_after(draft, end())
        nodes += more
        operation.stage = operation.stage._replace(activation=activation, slope=slope)
        take_residual(last=True)
        if (pair := partner("Mul")) and pair[1] not in draft.constants:
            batch, _, height, width = draft.types[end()].shape
            mask = draft.types.get(pair[1])
            if (
                mask
                and mask.shape == (batch, 1, height, width)
                and IMAGE not in draft.sources(pair[1])
            ):
                nodes.append(pair[0])
                operation.stage = operation.stage._replace(mask=Tensor(pair[1], height, width, 1))

    def _name_outputs(self, operation: Operation, cut: bool) -> None:
        """Gives the operation an output for each piece that a later Split or Slice wants."""
        result = operation.nodes[-1].output[0]
        _, channels, height, width = self.draft.types[result].shape
        cuts = {0, channels}
        for reader in self.draft.readers(result) if cut else ():
            wanted = {cut for pair in views.channel_ranges(self.draft, reader) for cut in pair}
            cuts |= wanted if all(cut % 8 == 0 for cut in wanted) else set()
        outputs = (
            Tensor(f"{result}#from{start}", height, width, end - start)
            for start, end in pairwise(sorted(cuts))
        )
        operation.stage = operation.stage._replace(outputs=tuple(outputs))

    def _merge_sibling(self, operation: Operation, node: NodeProto, window: views.Window) -> None:
        """Convolutions of one input that end alike become one, which reads it once."""
        draft, stage, given = self.draft, operation.stage, weights(self.draft, node)
        if not given or len(given[0]) % 8 or not is_dense(draft, node):
            return
        if stage.residual or is_head(draft, node) or views.window(draft, node) != window:
            return
        other = self._layer("dense", [node], list(stage.inputs), window, *given)
        if other.stage._replace(outputs=stage.outputs) == stage:
            operation.nodes += other.nodes
            operation.stage = stage._replace(outputs=stage.outputs + other.stage.outputs)
            operation.weights = np.concatenate([operation.weights, other.weights])
            operation.bias = np.concatenate([operation.bias, other.bias])

    def _add(self, operation: Operation) -> bool:
        for tensor in operation.stage.outputs:
            self.parts.setdefault(tensor.name.rpartition("#from")[0], []).append(tensor)
        self.taken.update(node.name for node in operation.nodes)
        self._note_levels(operation.nodes)
        operation.section = self.section
        operation.level = self.levels[operation.nodes[-1].output[0]]
        self.found.operations.append(operation)
        return True

    def _note_levels(self, nodes: list[NodeProto], rise: bool = False) -> None:
        for node in nodes:
            level = max(self.levels.get(name, 0) for name in node.input)
            self.levels.update(dict.fromkeys(node.output, level + rise))


def _no_weights(channels: int) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.zeros((channels, 0, 1, 1)), np.zeros(channels)


_RULES: dict[str, Callable[[_Finder, NodeProto], bool]] = {
    "Conv": _Finder.convolution,
    "MaxPool": _Finder.pooling,
    "AveragePool": _Finder.pooling,
    "Normalize": _Finder.normalize,
    "Concat": _Finder.concat,
    "Split": _Finder.split,
    "Slice": _Finder.split,
    "Resize": _Finder.upsample,
    "ResizeNearest": _Finder.upsample,
    "Pad": _Finder.pad,
    "Identity": _Finder.identity,
    "Transpose": _Finder.transpose,
}
