"""A request's parameters and its detections, in the form that all interfaces share."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from detectd.errors import BadRequest
from detectd.models.info import ModelInfo

MAX_DETECTIONS = 10_000
MAX_TILE = 1_000_000  # no image has a longer side
_LEAST_IOU = 1e-30  # suppresses at any overlap, as an IoU of 0 would
# Corners are rounded to a tenth of a pixel, and scores to six places: the rest is float32's noise.
_UNITS = np.array([[10, 10, 10, 10, 1e6, 1]])
_FEW_ROWS = 32

Box = tuple[float, float, float, float]


class _DetectionFields(NamedTuple):
    label: str
    class_id: int
    score: float
    box: Box  # x1, y1, x2, y2 in pixels of the upright image


class Detection(_DetectionFields):
    """One object. It is a tuple of four fields, and `track_id` is an attribute beside them."""

    track_id: int | None = None  # None outside a tracked stream

    def __new__(
        cls, label: str, class_id: int, score: float, box: Box, track_id: int | None = None
    ) -> Self:
        self = tuple.__new__(cls, (label, class_id, score, box))
        if track_id is not None:
            self.track_id = track_id
        return self

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"Detection({fields})"

    def _asdict(self) -> dict[str, Any]:
        label, class_id, score, box = self
        fields = {"label": label, "class_id": class_id, "score": score, "box": box}
        if self.track_id is not None:
            fields["track_id"] = self.track_id
        return fields

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)


@dataclass(frozen=True, slots=True)
class Query:
    """A request's parameters, whichever interface they came by."""

    model: str | None = None  # None selects the server's default model
    threshold: float | None = None  # None takes the model's own
    labels: tuple[str, ...] = ()  # empty keeps every class
    max_detections: int = 100
    iou: float | None = None  # the most overlap that NMS allows; None takes the model's own
    tile: int | None = None  # the side of square tiles, in the image's pixels

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise BadRequest(f"threshold is {self.threshold}; give a number from 0 to 1")
        if not 1 <= self.max_detections <= MAX_DETECTIONS:
            raise BadRequest(f"max_detections is {self.max_detections}; give 1 to {MAX_DETECTIONS}")
        if self.iou is not None and not 0 <= self.iou <= 1:
            raise BadRequest(f"iou is {self.iou}; give a number from 0 to 1")
        if self.tile is not None and not (
            isinstance(self.tile, Integral) and 1 <= self.tile <= MAX_TILE
        ):
            raise BadRequest(f"tile is {self.tile}; give a tile's side in pixels, such as 640")

    def threshold_for(self, model: ModelInfo) -> float:
        """Return the threshold that was asked for, or else the model's default."""
        return model.threshold if self.threshold is None else self.threshold

    def iou_for(self, model: ModelInfo) -> float:
        """Return the IoU as a frame carries it, where 0 stands for the model's own."""
        if self.iou is None:
            return 0.0
        if model.fixed_iou:
            raise BadRequest(
                f"{model.name} is an engine file from before requests could set iou; "
                "leave iou out, or build the file again with `detectd build`"
            )
        return max(self.iou, _LEAST_IOU)

    def class_ids(self, model: ModelInfo) -> list[int]:
        """Return the ids of the classes that `labels` names, or raise if the model lacks one."""
        for label in self.labels:
            if label not in model.labels:
                known = ", ".join(dict.fromkeys(model.labels))
                raise BadRequest(f"{model.name} has no label {label!r}; use any of: {known}")
        return [index for index, label in enumerate(model.labels) if label in self.labels]


@dataclass(slots=True)
class Answer:
    """The detections in one image, and that image's upright size."""

    model: ModelInfo
    width: int
    height: int
    rows: NDArray[np.float64]  # [count, 6]: x1, y1, x2, y2 in pixels, score, class; best first
    track_ids: list[int] | None = None  # one for each row, in a tracked stream

    @classmethod
    def select(
        cls, model: ModelInfo, query: Query, width: int, height: int, rows: NDArray[np.float32]
    ) -> "Answer":
        """Filter a backend's rows as the query asks, and scale their corners to pixels."""
        # A box that lay outside the image has been clipped to nothing.
        if _has_empty_box(rows):
            rows = rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]
        if query.labels:
            rows = rows[np.isin(rows[:, 5], query.class_ids(model))]
        count = min(len(rows), query.max_detections)
        scales, units = _scales(width, height, count if count <= _FEW_ROWS else 1)
        return cls(model, width, height, np.rint(rows[:count].astype(float) * scales) / units)

    def detections(self) -> list[Detection]:
        labels, new = self.model.labels, tuple.__new__  # This skips a Python call for each box.
        detections = [
            new(Detection, (labels[int(class_id)], int(class_id), score, (x1, y1, x2, y2)))
            for x1, y1, x2, y2, score, class_id in self.rows.tolist()
        ]
        for detection, track_id in zip(detections, self.track_ids or (), strict=False):
            detection.track_id = track_id
        return detections

    def to_json(self) -> dict[str, Any]:
        labels = self.model.labels
        detections = [
            {"label": labels[id := int(c)], "class_id": id, "score": score, "box": [x1, y1, x2, y2]}
            for x1, y1, x2, y2, score, c in self.rows.tolist()
        ]
        if self.track_ids:
            for detection, track_id in zip(detections, self.track_ids, strict=True):
                detection["track_id"] = track_id
        return {
            "model": self.model.name,
            "width": self.width,
            "height": self.height,
            "detections": detections,
        }


def _has_empty_box(rows: NDArray[np.float32]) -> bool:
    """On so few rows, NumPy compares all of the numbers much sooner than some of the columns."""
    numbers = rows.ravel()
    grows = (numbers[2:] > numbers[:-2]).tobytes()
    return 0 in grows[0::6] or 0 in grows[1::6]


@lru_cache(1024)
def _scales(width: int, height: int, rows: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return what turns a backend's rows into `_UNITS`, and those.

    They are repeated for each row, since on a few rows broadcasting takes most of NumPy's time.
    """
    units = _UNITS.repeat(rows, axis=0)
    return units * (width, height, width, height, 1, 1), units
