"""Runs a detector's box convolutions only where a score has passed the threshold.

On each feature map, most detectors have one branch of convolutions for scores and another for
boxes. The box branches are a fifth of YOLO11n's work, yet only a few dozen of their 8,400 cells are
ever read. So the graph is cut in three: all that the scores need; the box branches, which run on a
small patch around each cell that matters; and the rest, which decodes the boxes and ends in
DetectionOutput. The boxes are those that the whole graph would give.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from detectd.compiler.partition import Segment
from detectd.compiler.reference import CpuGraph, OnnxSession, Step, Tensors
from detectd.models.graph import ancestors, layer_of
from detectd.models.model import IMAGE, THRESHOLD
from detectd.models.shapes import declare, tensor_types
from detectd.runtime.cpu.branches import INSIDE, Branch, box_branches, on_patches
from detectd_plugins import DetectionOutput
from detectd_plugins.nodes import from_node
from detectd_plugins.plugin import TensorType

# Below this many multiplications in the box branches, cutting the graph costs more than it saves.
LEAST_WORK = 50_000_000
# A patch costs about this many times what one cell does when the whole map is run.
_PATCH_COST = 8

Types = Mapping[str, TensorType]
Indices = NDArray[np.intp]


class LazyBoxes:
    """The step that runs the box branches. It leaves zeros in the cells that nothing will read."""

    def __init__(
        self,
        model: onnx.ModelProto,
        branches: list[Branch],
        types: Types,
        cells: Indices,
        threads: int,
    ) -> None:
        """`cells` has the cell of each prior, in a numbering that runs through all the branches."""
        self.layers = tuple(dict.fromkeys(layer_of(n.name) for b in branches for n in b.nodes))
        self._head, self._conf = _head(model), model.graph.node[-1].input[1]
        self._branches, self._cells = branches, cells
        self._shapes = [types[branch.output].shape for branch in branches]
        self._starts = np.cumsum([0, *(math.prod(shape[2:]) for shape in self._shapes)])
        self._sessions = []
        for branch in branches:
            graph = on_patches(model, branch, channels=types[branch.input].shape[1])
            segment = Segment(graph, (branch.input, INSIDE), (branch.output,))
            self._sessions.append(OnnxSession(segment, threads))

    def run(self, tensors: Tensors) -> None:
        priors = self._head.possible_priors(tensors[self._conf][0], tensors[THRESHOLD].flat[0])
        wanted = np.unique(self._cells[priors])
        bounds = wanted.searchsorted(self._starts)
        for index, branch in enumerate(self._branches):
            cells = wanted[bounds[index] : bounds[index + 1]] - self._starts[index]
            tensors[branch.output] = self._run_branch(index, tensors[branch.input], cells)

    def _run_branch(self, index: int, features: np.ndarray, cells: Indices) -> np.ndarray:
        branch, shape = self._branches[index], self._shapes[index]
        boxes, reach, (height, width) = np.zeros(shape, np.float32), branch.reach, shape[2:]
        if not len(cells):
            return boxes
        if len(cells) * _PATCH_COST > height * width:  # The whole map is one large patch.
            maps = {branch.input: features, INSIDE: np.ones((1, 1, height, width), np.float32)}
            margins = [(0, 0), (0, 0), (reach, reach), (reach, reach)]
            tensors = {name: np.pad(whole, margins) for name, whole in maps.items()}
            self._sessions[index].run(tensors)
            return tensors[branch.output]
        # Padding the map would copy all of it, so a patch reads any cell there and blanks it.
        (y, x), around = np.divmod(cells, width), np.arange(-reach, reach + 1)
        rows, columns = y[:, None, None] + around[:, None], x[:, None, None] + around
        inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[:, None]
        patches = features.reshape(-1, height * width).take(rows * width + columns, 1, mode="wrap")
        tensors = {
            branch.input: np.where(inside, patches.swapaxes(0, 1), 0),
            INSIDE: inside.astype(np.float32),
        }
        self._sessions[index].run(tensors)
        boxes[0, :, y, x] = tensors[branch.output][:, :, 0, 0]
        return boxes


def with_lazy_boxes(model: onnx.ModelProto, threads: int) -> CpuGraph | None:
    """Returns a graph for one image at a time, or None if no box branch is worth skipping."""
    loc, conf, _ = model.graph.node[-1].input
    types = tensor_types(model)
    scoring = {name for node in ancestors(model.graph.node, [conf])[0] for name in node.output}
    branches = box_branches(model.graph, scoring, types)
    if sum(branch.work for branch in branches) < LEAST_WORK or not {loc, conf} <= set(types):
        return None
    maps = {branch.output: types[branch.output] for branch in branches}
    later = [node for node in model.graph.node if node.output[0] not in maps]
    if ancestors(later, [loc])[1] & {*scoring, IMAGE}:
        return None  # The boxes depend on more than the branches.

    def declared(*names: str) -> list[onnx.ValueInfoProto]:
        return [declare(name, types[name], free_batch=True) for name in dict.fromkeys(names)]

    graph = CpuGraph(_part(model, declared(*maps, conf, THRESHOLD), model.graph.output), threads)
    priors = math.prod(types[conf].shape) // _head(model).num_classes
    if (cells := _cells_of_priors(graph.steps[:-1], maps, loc, priors)) is None:
        return None
    first = _part(model, model.graph.input, declared(conf, *(one.input for one in branches)))
    lazy = LazyBoxes(model, branches, types, cells, threads)
    graph.steps[:0] = [*CpuGraph(first, threads).steps, lazy]
    return graph


def _head(model: onnx.ModelProto) -> DetectionOutput:
    head = from_node(model.graph.node[-1])
    assert isinstance(head, DetectionOutput)
    return head


def _cells_of_priors(
    decoding: Sequence[Step], maps: Types, loc: str, priors: int
) -> Indices | None:
    """Returns the cell that each prior's box comes from, or None unless each has exactly one.

    Exporters lay priors out in many ways, so this is found by experiment. For each bit of the
    cells' numbers, noise goes first into the cells that have the bit set, and then into the rest.
    The boxes that move the first time come from a cell with that bit.
    """
    random, shapes = np.random.default_rng(0), [tensor.shape for tensor in maps.values()]
    noise = [random.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes]
    sizes = [math.prod(shape[2:]) for shape in shapes]

    def boxes(noisy: NDArray[np.bool_]) -> np.ndarray:
        masks = np.split(noisy, np.cumsum(sizes)[:-1])
        values = (x * mask.reshape(x.shape[2:]) for x, mask in zip(noise, masks, strict=True))
        tensors = dict(zip(maps, values, strict=True))
        for step in decoding:
            step.run(tensors)
        return tensors[loc].reshape(priors, -1)

    numbers, cells = np.arange(sum(sizes)), np.zeros(priors, np.intp)
    quiet = boxes(numbers < 0)
    for bit in (1 << place for place in range(len(numbers).bit_length())):
        chosen = numbers & bit > 0
        moved, moved_by_rest = ((boxes(noisy) != quiet).any(axis=1) for noisy in (chosen, ~chosen))
        if (moved == moved_by_rest).any():
            return None
        cells[moved] += bit
    return cells


def _part(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """Returns the nodes and weights that lead from `inputs` to `outputs`."""
    given = {value.name for value in inputs}
    later = [node for node in model.graph.node if given.isdisjoint(node.output)]
    nodes, needed = ancestors(later, [value.name for value in outputs])
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, model.graph.name, inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
