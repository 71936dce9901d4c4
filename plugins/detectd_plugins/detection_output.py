"""The end of an SSD: from offsets and scores to the few boxes worth keeping."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from detectd_plugins.launch import Call, Input, Output, Program, Workspace, ceil_div
from detectd_plugins.plugin import FLOATS, Array, Float, Plugin, TensorType, describe

UNLIMITED_ROWS = 1000
_MAX_CLASSES = 4096  # the kernels keep a counter for each in shared memory
_STAGED_BYTES = 32 * 1024  # of scores, in a block's shared memory
_CHUNK = 512

# In the order of the kernels' enums.
Activation = Literal["none", "softmax", "sigmoid"]
CodeType = Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


def _in_fours(array: Floats) -> Floats:
    if array.size % 4 or (array.ndim > 1 and array.shape[-1] != 4):
        raise ValueError("must hold rows of four numbers")
    return array.reshape(-1, 4)


def _positive_or_unlimited(limit: int) -> int:
    if limit < 1 and limit != -1:
        raise ValueError("must be positive, or -1 for no limit")
    return limit


Fours = Annotated[Array, AfterValidator(_in_fours)]
Limit = Annotated[int, AfterValidator(_positive_or_unlimited)]


class DetectionOutput(Plugin):
    """Caffe SSD's layer, with outputs of a fixed size and a threshold per image.

    Inputs: loc [N, priors * 4] (times the classes unless `share_location`) and
    conf [N, priors * classes], in any shape of that size; threshold, float32 [N].
    Outputs: detections, float32 [N, rows, 6] as x1, y1, x2, y2, score, class, best first and
    zeros after the last; count, int32 [N].

    Ties go to the lower prior, then the lower class. A score or box that is not finite is never
    kept, and nothing is kept of an image whose threshold is 1 or more.
    """

    output_count = 2

    num_classes: int = Field(gt=0, le=_MAX_CLASSES)
    background_label_id: int = Field(default=0, ge=-1)  # -1: none
    priors: Fours | None = None  # corners; None: loc holds decoded corners
    variances: Fours = np.array([[0.1, 0.1, 0.2, 0.2]], np.float32)  # one row, or one a prior
    code_type: CodeType = "CENTER_SIZE"
    variance_encoded_in_target: bool = False
    share_location: bool = True
    nms_threshold: Float = Field(default=0.45, ge=0, le=1, validate_default=True)  # 1: off
    eta: Float = Field(default=1.0, gt=0, le=1)
    top_k: Limit = -1
    keep_top_k: Limit = -1
    clip: bool = False
    activation: Activation = "none"

    @model_validator(mode="after")
    def _check_across_fields(self) -> Self:
        if self.background_label_id >= self.num_classes:
            raise ValueError(
                f"field background_label_id is {self.background_label_id}, "
                f"but num_classes is {self.num_classes}; use -1 for no background"
            )
        if self.priors is not None and len(self.variances) not in (1, len(self.priors)):
            raise ValueError(
                f"field variances has {len(self.variances)} rows, "
                f"but needs one, or one for each of the {len(self.priors)} priors"
            )
        return self

    @property
    def rows(self) -> int:
        return UNLIMITED_ROWS if self.keep_top_k == -1 else self.keep_top_k

    @property
    def _suppresses(self) -> bool:
        return self.nms_threshold < 1 or self.eta < 1

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        batch = inputs[0].shape[:1] if inputs else ()
        if (
            len(inputs) != 3
            or any(x.dtype not in FLOATS or x.shape[:1] != batch for x in inputs[:2])
            or inputs[2] != TensorType(batch, np.dtype(np.float32))
        ):
            raise ValueError(
                "DetectionOutput takes loc [N, ...] and conf [N, ...] in float32 or float16, "
                f"and threshold [N] in float32, but was given {describe(inputs)}"
            )
        loc, conf = (math.prod(x.shape[1:]) for x in inputs[:2])
        priors = max(conf // self.num_classes, 1) if self.priors is None else len(self.priors)
        scores = priors * self.num_classes
        offsets = 4 * (priors if self.share_location else scores)
        if (loc, conf) != (offsets, scores):
            raise ValueError(
                f"DetectionOutput: {priors} priors with num_classes {self.num_classes} call for "
                f"{offsets} values of loc and {scores} of conf an image, but there are {loc} and "
                f"{conf}; check the fields priors, num_classes and share_location"
            )
        return [TensorType(batch + y.shape[1:], y.dtype) for y in self.fixed_outputs()]

    def fixed_outputs(self) -> list[TensorType]:
        return [
            TensorType((1, self.rows, 6), np.dtype(np.float32)),
            TensorType((1,), np.dtype(np.int32)),
        ]

    @np.errstate(all="ignore")
    def reference(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        loc, conf, thresholds = inputs
        detections = np.zeros((len(loc), self.rows, 6), np.float32)
        counts = np.zeros(len(loc), np.int32)
        for image in np.flatnonzero(thresholds < 1):
            table = conf[image].reshape(-1, self.num_classes).astype(np.float32, copy=False)
            priors, classes, scores = self._candidates(table, thresholds[image])
            where = priors if self.share_location else priors * self.num_classes + classes
            boxes = self._decode(loc[image].reshape(-1, 4)[where].astype(np.float32), priors)
            kept = self._survivors(boxes, classes)
            corners = boxes[kept].clip(0, 1) if self.clip else boxes[kept]
            detections[image, : len(kept)] = np.column_stack([corners, scores[kept], classes[kept]])
            counts[image] = len(kept)
        return [detections, counts]

    def program(self, inputs: Sequence[TensorType]) -> Program:
        loc, conf, _ = inputs
        batch, scores = conf.shape[0], math.prod(conf.shape[1:])
        priors = scores // self.num_classes
        tile = min(256, _STAGED_BYTES // (self.num_classes * conf.dtype.itemsize))
        # At threshold 0 every score is a candidate, so each image's list has room for them all.
        lists, lengths = Workspace(), Workspace(8 * batch * scores)
        shared = (Input(2), lists, lengths)
        activation = get_args(Activation).index(self.activation)
        finding = (Input(1), *shared, priors, self.background_label_id, activation)
        decoding = (
            priors,
            activation,
            get_args(CodeType).index(self.code_type),
            self.share_location,
        )
        limits = (priors if self.top_k == -1 else min(self.top_k, priors), self.rows)
        nms = (self._suppresses, self.nms_threshold, self.eta, self.clip)
        keeping = (Input(0), *shared, Output(0), Output(1), self._table(), *decoding, *limits, *nms)
        defines = {"LOC_T": loc.dtype, "CONF_T": conf.dtype, "CLASSES": self.num_classes}
        return Program(
            Path(__file__).with_suffix(".cu"),
            defines | {"TILE": tile, "CHUNK": _CHUNK},
            [
                Call("empty_lists", batch, 1, (lengths,)),
                Call("find_candidates", batch * ceil_div(priors, tile), tile, finding),
                Call("keep_best", batch, _CHUNK, keeping),
            ],
            workspace=lengths.offset + 4 * batch,
        )

    def _table(self) -> Floats | int:
        """Each prior's corners and variances, or a null pointer."""
        if self.priors is None:
            return 0
        variances = np.float32(1) if self.variance_encoded_in_target else self.variances
        return np.hstack([self.priors, np.broadcast_to(variances, self.priors.shape)])

    def _candidates(self, table: Floats, threshold: float) -> tuple[Indices, Indices, Floats]:
        """Prior, class and score of each class's `top_k` above the threshold, best first."""
        hopeful = self._hopeful_priors(table, threshold)
        scores = _ACTIVATIONS[self.activation](table[hopeful]).ravel()
        found = np.flatnonzero((scores > threshold) & (scores < np.inf))
        found = found[found % self.num_classes != self.background_label_id]
        found = found[np.argsort(-scores[found], kind="stable")]
        if 0 < self.top_k < len(found):
            found = found[_rank_among_equals(found % self.num_classes) < self.top_k]
        rows, classes = np.divmod(found, self.num_classes)
        return hopeful[rows], classes, scores[found]

    def _hopeful_priors(self, table: Floats, threshold: float) -> Indices:
        """A cheap superset of the priors that have a score above the threshold."""
        background = self.background_label_id
        if self.activation == "none":
            passes = table > threshold
        elif threshold <= 0 or (self.activation == "softmax" and background == -1):
            return np.arange(len(table))
        else:
            # A softmax is at most the sigmoid of its lead over the background. The slack
            # covers the rounding of scores near 1, and of the subtraction.
            odds = threshold / (1 - threshold + 1e-5)
            lead = table - table[:, background, None] if self.activation == "softmax" else table
            passes = lead > np.log(odds) - 0.01
        if background != -1:
            passes[:, background] = False
        return np.unique(np.flatnonzero(passes) // self.num_classes)

    def _decode(self, offsets: Floats, priors: Indices) -> Floats:
        if self.priors is None:
            return offsets
        if not self.variance_encoded_in_target:
            offsets = offsets * np.broadcast_to(self.variances, self.priors.shape)[priors]
        corners = self.priors[priors]
        size = corners[:, 2:] - corners[:, :2]
        if self.code_type == "CORNER":
            return corners + offsets
        if self.code_type == "CORNER_SIZE":
            return corners + offsets * np.tile(size, 2)
        centre = offsets[:, :2] * size + (corners[:, :2] + corners[:, 2:]) / 2
        half = np.exp(offsets[:, 2:]) * size / 2
        return np.hstack([centre - half, centre + half])

    def _survivors(self, boxes: Floats, classes: Indices) -> Indices:
        """Greedy NMS of all classes at once, best first, so it can stop when the rows are full."""
        alive: Any = np.isfinite(boxes).all(axis=1)
        if not self._suppresses:
            return np.flatnonzero(alive)[: self.rows]
        limits = np.full(self.num_classes, self.nms_threshold, np.float32)
        worst = np.zeros(len(boxes), np.float32)  # each box's greatest overlap with a kept one
        kept: list[np.intp] = []
        while len(kept) < self.rows and alive.any():
            best = alive.argmax()
            kept.append(best)
            alive[best] = False
            label = classes[best]
            if limits[label] > 0.5:
                limits[label] *= self.eta
            if len(rivals := np.flatnonzero(alive & (classes == label))):
                worst[rivals] = np.fmax(worst[rivals], _overlaps(boxes[best], boxes[rivals]))
                alive[rivals] = worst[rivals] <= limits[label]
        return np.array(kept, np.intp)


def _softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


_ACTIVATIONS = {
    "none": lambda scores: scores,
    "softmax": _softmax,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
}


def _rank_among_equals(values: Indices) -> Indices:
    """How many times each value has come before."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return ranks


def _overlaps(box: Floats, others: Floats) -> Floats:
    """Intersection over union; NaN where both are empty."""
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides[:, 0] * sides[:, 1]
    areas = (others[:, 2] - others[:, 0]) * (others[:, 3] - others[:, 1])
    return shared / ((box[2] - box[0]) * (box[3] - box[1]) + areas - shared)
