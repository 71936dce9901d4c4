"""Holds a server's answers to those of detectd on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detectd import Detector
from tests.support import iou

Rows = NDArray[np.floating]  # [boxes, 6]: x1, y1, x2, y2 in pixels, score, class

THRESHOLD = 0.5
# FP16 and another JPEG decoder move a score by this much, and now and then turn a choice of NMS.
SCORE_SLACK = 0.05
LEAST_OVERLAP = 0.85
LEAST_AGREEMENT = 0.9


def expected(model: Path, samples: dict[str, list[bytes]]) -> dict[str, list[Rows]]:
    """For each sample, its images' boxes down to those that may just pass on a GPU."""
    with Detector(model, backend="cpu") as detector:

        def rows(image: bytes) -> Rows:
            found = detector.detect(image, THRESHOLD - SCORE_SLACK)
            return np.array([[*one.box, one.score, one.class_id] for one in found]).reshape(-1, 6)

        return {name: [*map(rows, images)] for name, images in samples.items()}


def agreement(found: Sequence[Rows], reference: Sequence[Rows]) -> float:
    """Of the boxes found and the boxes that had to be, the share that the other side has too."""
    matches = []
    for ours, theirs in zip(found, reference, strict=True):
        ours, theirs = _with_area(ours), _with_area(theirs)
        certain = theirs[theirs[:, 4] > THRESHOLD + SCORE_SLACK]
        matches += [_is_in(row, theirs) for row in ours] + [_is_in(row, ours) for row in certain]
    return float(np.mean(matches)) if matches else 1.0


def _with_area(rows: Rows) -> Rows:
    """A box outside the picture is clipped to nothing, and a server may leave it out."""
    return rows[(rows[:, 2:4] - rows[:, :2] >= 1).all(axis=1)]


def _is_in(row: Rows, others: Rows) -> bool:
    alike = others[(others[:, 5] == row[5]) & (abs(others[:, 4] - row[4]) <= SCORE_SLACK)]
    return any(iou(row, other) >= LEAST_OVERLAP for other in alike)
