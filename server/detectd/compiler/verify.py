"""Judges whether a GPU's results for the probe picture are the CPU's, to within rounding.

An error is the root mean square of the differences, relative to that of the CPU's values. In
five trained detectors, simulated FP16 rounding gave at most a quarter of each tolerance below, and
dropping one convolution's bias mostly gave several times the tolerance.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectd.compiler.executable import RANKING, Probe
from detectd_plugins import DetectionOutput, Plugin

Array = NDArray[Any]

_TOLERANCE = 0.05
# Probabilities are exponentials, of which the few largest make up the error. And on a picture
# with no objects all may be too small for FP16, so they are compared with at least this value.
_PROBABILITY_TOLERANCE, _SMALLEST_PROBABILITY = 0.15, 1e-4
_UNORDERED_TOLERANCE = 0.2
_NOISE_MARGIN = 1.5
_MOST_ROWS_MATCHED = 300
_SCORE_TOLERANCE = 0.002
_LARGEST = float(np.finfo(np.float16).max)


def difference(head: Plugin, probe: Probe, found: Mapping[str, Array]) -> str | None:
    """Describe how one image's inputs to DetectionOutput differ from the probe's, if they do."""
    for what, error, tolerance in _errors(head, probe, found):
        if not error <= tolerance:  # NaN too
            return f"{what} differ from the CPU's by {error:.0%}"
    return None


def same_scores(found: Array, expected: Array) -> bool:
    """Compare two lists of detections, of which NMS may have kept a row or two more or fewer."""
    close = np.abs(found[:, 4] - expected[:, 4]) <= _SCORE_TOLERANCE
    return bool(close[0] and np.isclose(found[:, 4].sum(), expected[:, 4].sum(), 0.05, 0.01))


def is_unsteady(probe: Probe) -> bool:
    """Whether rounding alone may move the rows of a top-k past the usual tolerance."""
    return _NOISE_MARGIN * probe.noise > _UNORDERED_TOLERANCE


def row_error(head: Plugin, probe: Probe, found: Mapping[str, Array]) -> float:
    """How far rows in any order are from the probe's."""
    return _unordered_error(*_boxes_and_scores(head, probe, found))


def _boxes_and_scores(
    head: Plugin, probe: Probe, found: Mapping[str, Array]
) -> list[tuple[Array, Array]]:
    """Return the rows that were found and the CPU's, first of the boxes and then of the scores."""
    assert isinstance(head, DetectionOutput)
    return [
        (found[name].reshape(-1, width).astype(np.float32), probe.expected[name].reshape(-1, width))
        for name, width in zip(probe.expected, (4, head.num_classes), strict=False)
    ]


def _errors(
    head: Plugin, probe: Probe, found: Mapping[str, Array]
) -> Iterator[tuple[str, float, float]]:
    """Yield what was compared, its error, and its tolerance."""
    assert isinstance(head, DetectionOutput)
    if not probe.expected:  # a plan that the user built has no results from the CPU
        return
    loc, conf, *_ = probe.expected
    if RANKING in probe.expected:
        # A network may rule out a candidate with a score of minus infinity.
        ours, cpus = (x[RANKING].ravel().clip(-_LARGEST, _LARGEST) for x in (found, probe.expected))
        yield "the scores before the top-k", _rms(ours - cpus) / _spread(cpus), _UNORDERED_TOLERANCE
    if not probe.ordered:
        tolerance = max(_UNORDERED_TOLERANCE, _NOISE_MARGIN * probe.noise)
        yield f"the rows of {loc} and {conf}", row_error(head, probe, found), tolerance
        return

    (boxes, cpu_boxes), (scores, cpu_scores) = _boxes_and_scores(head, probe, found)
    yield f"the boxes in {loc}", _error(boxes, cpu_boxes), _TOLERANCE
    if head.priors is None:  # corners mostly tell where a cell is, which no wrong layer changes
        sizes, cpu_sizes = (corners[:, 2:] - corners[:, :2] for corners in (boxes, cpu_boxes))
        yield f"the sizes of the boxes in {loc}", _error(sizes, cpu_sizes), _TOLERANCE
    if head.activation == "none":
        error = _error(scores, cpu_scores, _SMALLEST_PROBABILITY)
        yield f"the scores in {conf}", error, _PROBABILITY_TOLERANCE
    else:
        yield f"the logits in {conf}", _error(scores, cpu_scores), _TOLERANCE


def _error(found: Array, expected: Array, smallest: float = 1e-6) -> float:
    return _rms(found - expected) / max(_rms(expected), smallest)


def _unordered_error(*tensors: tuple[Array, Array]) -> float:
    """The median distance from a row of the CPU's to the nearest row of the GPU's.

    Where scores nearly tie, a top-k orders its rows differently in FP16, and picks a few other
    ones. Distances are relative to how much the rows differ from each other.
    """
    squares: Any = 0
    for found, expected in tensors:
        spread = _spread(expected)
        cpu, gpu = (x.astype(np.float64) / spread for x in (expected[:_MOST_ROWS_MATCHED], found))
        lengths = np.square(cpu).sum(axis=1)[:, None] + np.square(gpu).sum(axis=1)
        squares += (lengths - 2 * cpu @ gpu.T) / gpu.shape[1]
    return float(np.sqrt(np.median(squares.min(axis=1)).clip(0) / len(tensors)))


def _spread(rows: Array) -> float:
    """How much the rows differ from each other, but no less than a twentieth of their size."""
    return max(_rms(rows - rows.mean(axis=0)), _TOLERANCE * _rms(rows), 1e-6)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
