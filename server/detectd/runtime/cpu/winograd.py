"""Rewrites wide 3x3 convolutions by Winograd's F(4x4, 3x3), which ONNX Runtime does not use.

A 4x4 tile of outputs depends on 6x6 inputs. Read as polynomials, the inputs and the filter are
evaluated at 6x6 points, multiplied there, and interpolated back. That takes 36 multiplications for
each pair of channels, in place of 144, and every step is a MatMul.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto

from detectd.compiler.passes.draft import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Draft,
    is_dense,
    weights,
)
from detectd.models.graph import attributes

_TILE, _KERNEL = 4, 3
_SPAN = _TILE + _KERNEL - 1
# The sixth point is infinity. These round less than the textbook's 0, ±1 and ±2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)

# With fewer channels, or fewer tiles to share the filters, moving data costs what is saved.
_LEAST_CHANNELS, _LEAST_TILES = 64, 16
# The transformed filters take four times the memory, so the widest layers are left as they are.
_MOST_CHANNEL_PAIRS = 256 * 256
# Threads share a direct convolution far better than they share the steps that move data.
_MOST_THREADS = 2


def suits_winograd(draft: Draft, node: NodeProto, threads: int) -> bool:
    if threads > _MOST_THREADS or not is_dense(draft, node) or node.output[0] not in draft.types:
        return False
    given, filters = attributes(node), draft.constants[node.input[1]]
    outputs, inputs, *kernel = filters.shape
    return (
        kernel == [_KERNEL, _KERNEL]
        and given.get("strides", [1, 1]) == given.get("dilations", [1, 1]) == [1, 1]
        and given.get("pads") == [1] * 4
        and filters.dtype == np.float32
        and min(inputs, outputs) >= _LEAST_CHANNELS
        and inputs * outputs <= _MOST_CHANNEL_PAIRS
        and math.prod(draft.types[node.output[0]].shape[2:]) >= _LEAST_TILES * _TILE**2
    )


def winograd(draft: Draft, conv: NodeProto) -> None:
    """Replace the convolution. In the comments, P is the 6x6 points and T the tiles."""
    given = weights(draft, conv)
    assert given
    filters, bias = given
    (outputs, inputs, _, _), (height, width) = filters.shape, draft.types[conv.output[0]].shape[2:]
    rows, columns = math.ceil(height / _TILE), math.ceil(width / _TILE)

    def add(op: str, *operands: str | ArrayLike, **settings: Any) -> str:
        name = f"{conv.name}#winograd{len(draft.nodes)}"
        return draft.add(op, name, operands, replaces=[conv], **settings)

    def both_ways(matrix: NDArray[Any], x: str) -> str:
        """Multiply each tile by the matrix, first down its columns and then along its rows."""
        (made, read), factor = matrix.shape, matrix.astype(np.float32)
        x = add("MatMul", factor, add("Reshape", x, [0, read, -1]))
        return add("MatMul", factor, add("Reshape", x, [0, made, read, -1]))

    # ONNX Runtime does this once, as it opens the graph, so the graph itself stays small.
    taps = draft.constant(f"{conv.name}#taps", filters.transpose(2, 3, 1, 0)[None])
    at_points = add("Reshape", both_ways(_powers(_KERNEL), taps), [-1, inputs, outputs])

    bottom, right = rows * _TILE - height + 1, columns * _TILE - width + 1
    x = add("Transpose", conv.input[0], perm=TO_CHANNELS_LAST)
    x = add("Reshape", add("Pad", x, [0, 1, 1, 0, 0, bottom, right, 0]), [0, -1, inputs])
    x = add("Gather", x, _cells_of_tiles(rows, columns), axis=1)  # [N, 6, 6, T, inputs]
    x = both_ways(np.linalg.inv(_powers(_SPAN)).T, x)
    x = add("MatMul", add("Reshape", x, [0, _SPAN**2, -1, inputs]), at_points)  # [N, P, T, outputs]
    x = add("Reshape", both_ways(_powers(_TILE).T, x), [0, -1, outputs])
    x = add("Add", add("Gather", x, _places_of_cells(rows, columns)[:height, :width], axis=1), bias)
    name = f"{conv.name}#winograd"
    draft.add("Transpose", name, [x], conv.output, replaces=[conv], perm=TO_CHANNELS_FIRST)


def _powers(terms: int) -> NDArray[np.float64]:
    """Return the matrix that evaluates a polynomial of this many terms at each of the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _cells_of_tiles(rows: int, columns: int) -> NDArray[np.int64]:
    """Return the cells of the padded map that each tile reads, as [6, 6, rows, columns]."""
    y, x, row, column = np.indices((_SPAN, _SPAN, rows, columns), np.int64)
    return (row * _TILE + y) * (columns * _TILE + _KERNEL - 1) + column * _TILE + x


def _places_of_cells(rows: int, columns: int) -> NDArray[np.int64]:
    """Return where each cell of the output lies in an array of [4, 4, rows, columns]."""
    places = np.arange(_TILE**2 * rows * columns, dtype=np.int64)
    by_tile = places.reshape(_TILE, _TILE, rows, columns).transpose(2, 0, 3, 1)
    return by_tile.reshape(rows * _TILE, columns * _TILE)
