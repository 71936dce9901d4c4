"""The last layer of every detector, which decodes boxes, filters them by score and runs NMS."""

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
_STAGED_BYTES = 32 * 1024  # the scores that a block holds in shared memory
_CHUNK = 512
_FEW_CLASSES = 8
_REFERENCE_CHUNK = 128

# These list their values in the order of the enums in detection_output.cu.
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
    conf [N, priors * classes], in any shape of that size; threshold, float32 [N]. A threshold of
    shape [N, 2] also gives each image an IoU, which replaces `nms_threshold` unless it is 0.
    Outputs: detections, float32 [N, rows, 6] as x1, y1, x2, y2, score, class, best first and
    zeros after the last; count, int32 [N].

    Ties go to the lower prior, then the lower class. A score or box that is not finite is never
    kept, and nothing is kept of an image whose threshold is 1 or more.
    """

    output_count = 2

    num_classes: int = Field(gt=0, le=_MAX_CLASSES)
    background_label_id: int = Field(default=0, ge=-1)  # -1 if there is no background
    priors: Fours | None = None  # as corners; None if loc already holds corners
    variances: Fours = np.array([[0.1, 0.1, 0.2, 0.2]], np.float32)  # for all priors, or for each
    code_type: CodeType = "CENTER_SIZE"
    variance_encoded_in_target: bool = False
    share_location: bool = True
    nms_threshold: Float = Field(default=0.45, ge=0, le=1, validate_default=True)  # 1 is no NMS
    eta: Float = Field(default=1.0, gt=0, le=1)
    top_k: Limit = -1
    keep_top_k: Limit = -1
    clip: bool = False
    activation: Activation = "none"
    sparse: bool = False  # A prior whose loc starts with NaN has no scores, so they are not read.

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

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        batch = inputs[0].shape[:1] if inputs else ()
        if (
            len(inputs) != 3
            or any(x.dtype not in FLOATS or x.shape[:1] != batch for x in inputs[:2])
            or inputs[2].dtype != np.float32
            or inputs[2].shape not in (batch, (*batch, 2))
        ):
            raise ValueError(
                "DetectionOutput takes loc [N, ...] and conf [N, ...] in float32 or float16, "
                f"and threshold [N] or [N, 2] in float32, but was given {describe(inputs)}"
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
        loc, conf, limits = inputs
        thresholds, ious = limits.T if limits.ndim == 2 else (limits, np.zeros_like(limits))
        detections = np.zeros((len(loc), self.rows, 6), np.float32)
        counts = np.zeros(len(loc), np.int32)
        for image in np.flatnonzero(thresholds < 1):
            table = conf[image].reshape(-1, self.num_classes).astype(np.float32, copy=False)
            if self.sparse:
                table = np.where(np.isnan(loc[image].reshape(len(table), -1)[:, :1]), np.nan, table)
            priors, classes, scores = self._candidates(table, thresholds[image])
            if not len(priors):
                continue
            where = priors if self.share_location else priors * self.num_classes + classes
            boxes = self._decode(loc[image].reshape(-1, 4)[where].astype(np.float32), priors)
            kept = self._survivors(boxes, classes, ious[image] or self.nms_threshold)
            rows = detections[image, : len(kept)]
            rows[:, :4] = boxes[kept].clip(0, 1) if self.clip else boxes[kept]
            rows[:, 4], rows[:, 5] = scores[kept], classes[kept]
            counts[image] = len(kept)
        return [detections, counts]

    def possible_priors(self, conf: Floats, threshold: float) -> Indices:
        """Cheaply find a superset of one image's priors that score above the threshold.

        `reference` reads no other prior's values in loc.
        """
        table, background = conf.reshape(-1, self.num_classes), self.background_label_id
        least: Any = threshold
        if self.activation != "none":
            if threshold <= 0 or (self.activation == "softmax" and background == -1):
                return np.arange(len(table))
            # A softmax is at most the sigmoid of its lead over the background. The slack
            # covers the rounding of scores near 1, and of the sum.
            least = math.log(threshold / (1 - threshold + 1e-5)) - 0.01
            if self.activation == "softmax":
                least = table[:, background] + least
        # NumPy is slow over short rows, so it is made to run along the priors if classes are few.
        few = self.num_classes <= _FEW_CLASSES
        passes = np.greater_equal(table.T, least, order="C" if few else "K")
        if background != -1:
            passes[background] = False
        if few:
            return passes.any(axis=0).nonzero()[0]
        return np.unique(np.flatnonzero(passes.T) // self.num_classes)

    def program(self, inputs: Sequence[TensorType]) -> Program:
        loc, conf, thresholds = inputs
        batch, scores = conf.shape[0], math.prod(conf.shape[1:])
        priors = scores // self.num_classes
        tile = min(256, _STAGED_BYTES // (self.num_classes * conf.dtype.itemsize))
        # At threshold 0 every score is a candidate, so each image's list has room for them all.
        lists, lengths = Workspace(), Workspace(8 * batch * scores)
        shared = (Input(2), lists, lengths)
        activation = get_args(Activation).index(self.activation)
        per_prior = math.prod(loc.shape[1:]) // priors if self.sparse else 0
        finding = (
            Input(1),
            *shared,
            priors,
            self.background_label_id,
            activation,
            Input(0),
            per_prior,
        )
        decoding = (
            priors,
            activation,
            get_args(CodeType).index(self.code_type),
            self.share_location,
        )
        limits = (priors if self.top_k == -1 else min(self.top_k, priors), self.rows)
        nms = (self.nms_threshold, self.eta, self.clip)
        keeping = (Input(0), *shared, Output(0), Output(1), self._table(), *decoding, *limits, *nms)
        defines = {"LOC_T": loc.dtype, "CONF_T": conf.dtype, "CLASSES": self.num_classes}
        return Program(
            Path(__file__).with_suffix(".cu"),
            defines | {"TILE": tile, "CHUNK": _CHUNK, "WITH_IOU": len(thresholds.shape) == 2},
            [
                Call("empty_lists", batch, 1, (lengths,)),
                Call("find_candidates", batch * ceil_div(priors, tile), tile, finding),
                Call("keep_best", batch, _CHUNK, keeping),
            ],
            workspace=lengths.offset + 4 * batch,
        )

    def _table(self) -> Floats | int:
        """Return each prior's corners and variances, or a null pointer if there are no priors."""
        if self.priors is None:
            return 0
        variances = np.float32(1) if self.variance_encoded_in_target else self.variances
        return np.hstack([self.priors, np.broadcast_to(variances, self.priors.shape)])

    def _candidates(self, table: Floats, threshold: float) -> tuple[Indices, Indices, Floats]:
        """Return the priors, classes and scores that pass the threshold and top_k, best first."""
        possible = self.possible_priors(table, threshold)
        # As in `possible_priors`, few classes are laid out so that NumPy runs along the priors.
        few = self.num_classes <= _FEW_CLASSES
        logits = np.asarray(table.take(possible, axis=0), order="F" if few else "C")
        scores = _ACTIVATIONS[self.activation](logits).ravel()
        found = np.flatnonzero((scores > threshold) & (scores < np.inf))
        found = found[found % self.num_classes != self.background_label_id]
        found = found[np.argsort(-scores[found], kind="stable")]
        if 0 < self.top_k < len(found):
            found = found[_rank_among_equals(found % self.num_classes) < self.top_k]
        rows, classes = np.divmod(found, self.num_classes)
        return possible[rows], classes, scores[found]

    def _decode(self, offsets: Floats, priors: Indices) -> Floats:
        if self.priors is None:
            return offsets
        if not self.variance_encoded_in_target:
            offsets = offsets * (
                self.variances[priors] if len(self.variances) > 1 else self.variances
            )
        corners = self.priors[priors]
        size = corners[:, 2:] - corners[:, :2]
        if self.code_type == "CORNER":
            return corners + offsets
        if self.code_type == "CORNER_SIZE":
            return corners + offsets * np.tile(size, 2)
        centre = offsets[:, :2] * size + (corners[:, :2] + corners[:, 2:]) / 2
        half = np.exp(offsets[:, 2:]) * size / 2
        return np.concatenate([centre - half, centre + half], axis=1)

    def _survivors(self, boxes: Floats, classes: Indices, iou: float) -> Indices:
        """Run greedy NMS on all classes at once, best first, and stop when the output is full."""
        finite = np.nonzero(np.isfinite(boxes).all(axis=1))[0]
        if (iou >= 1 and self.eta == 1) or len(finite) == 1:
            return finite[: self.rows]
        limits = np.full(self.num_classes, iou, np.float32)
        kept: list[int] = []
        for start in range(0, len(finite), _REFERENCE_CHUNK):
            chunk = finite[start : start + _REFERENCE_CHUNK]
            # There is a row for each box of the chunk, and then for each box that is already kept.
            rivals = np.array([*chunk.tolist(), *kept])
            overlaps = np.fmax(_overlaps(boxes[rivals], boxes[chunk]), 0)
            overlaps *= classes[rivals, None] == classes[chunk]
            worst = overlaps[len(chunk) :].max(axis=0, initial=0)  # the most with any kept box
            for place, label in enumerate(classes[chunk].tolist()):
                if worst[place] <= limits[label]:
                    kept.append(chunk[place])
                    if len(kept) == self.rows:
                        return np.array(kept, np.intp)
                    np.maximum(worst, overlaps[place], out=worst)
                    if self.eta < 1 and limits[label] > 0.5:
                        limits[label] *= self.eta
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
    """For each value, count how many times it occurs earlier in the array."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return ranks


def _overlaps(a: Floats, b: Floats) -> Floats:
    """The intersection over union of each box of `a` with each of `b`; NaN if both are empty."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.T[..., None], np.ascontiguousarray(b.T)
    width = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    shared = width * np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared)
