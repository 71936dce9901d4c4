"""Cuts a large image into overlapping tiles, and merges what a model finds in them.

A network shrinks its input, so small objects in a large image vanish. A tile is shrunk far less.
The whole image is run as well, for the objects that are too large for any tile.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectd.errors import BadRequest

MAX_TILES = 256  # enough for 64 megapixels in tiles of 640
_OVERLAP = 0.2  # the least share of its side that a tile has in common with the next
_MARGIN = 0.01  # a box within this share of a tile's side from its border is cut by that border
_SAME_OBJECT = 0.5  # the IoU of two boxes, within the part of the image that both their tiles show
_PARTS_AT_ONCE = 512  # bounds the memory that comparing a crowd's boxes takes
_INWARD = np.array([[1], [1], [-1], [-1]])  # the way into a rectangle from each of its sides

Rows = NDArray[np.float32]  # [count, 6]: x1, y1, x2, y2, score, class
Array = NDArray[Any]


class Crop(NamedTuple):
    """A rectangle of the upright image, in pixels."""

    left: int
    top: int
    width: int
    height: int

    def of(self, pixels: Array) -> Array:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def crops_for(width: int, height: int, side: int | None, most: int = MAX_TILES) -> list[Crop]:
    """Returns the whole image and then its tiles, or nothing if one tile would hold it all."""
    if not side or max(width, height) <= side:
        return []
    across, down = _count(width, side), _count(height, side)
    if across * down > most:
        raise BadRequest(
            f"tile={side} cuts a {width}x{height} image into {across * down:,} tiles, over the "
            f"limit of {most}; give a larger tile"
        )
    size = min(side, width), min(side, height)
    lefts, tops = _spread(width - size[0], across), _spread(height - size[1], down)
    return [Crop(0, 0, width, height), *(Crop(x, y, *size) for y in tops for x in lefts)]


def merge(crops: Sequence[Crop], found: Sequence[Rows]) -> Rows:
    """Returns one row for each object, best first, with its corners as fractions of the image.

    `found` has the rows of each of `crops_for`'s crops, with corners as fractions of that crop.
    """
    return merge_each(crops, [found])[0]


def merge_each(crops: Sequence[Crop], images: Sequence[Sequence[Rows]]) -> list[Rows]:
    """Does `merge` for images of one size together, since most of its time is the same for many."""
    found = [rows for image in images for rows in image]
    rows = np.concatenate(found)
    # Rectangles are held as [4, count], since NumPy is slow along an axis of four.
    regions = np.array([(x, y, x + width, y + height) for x, y, width, height in crops], float).T
    sizes = (regions[2:] - regions[:2])[[0, 1, 0, 1]]
    # A box that reaches past these is cut off. The image's own edges cut nothing.
    limits = regions + _MARGIN * sizes * _INWARD
    limits = np.where(regions == regions[:, :1], -np.inf * _INWARD, limits)

    image_of, crop_of = np.divmod(np.arange(len(found)).repeat([*map(len, found)]), len(crops))
    boxes = rows.T[:4] * sizes.take(crop_of, axis=1) + regions[[0, 1, 0, 1]].take(crop_of, axis=1)
    # Each image has classes of its own, so that its boxes match no other's.
    classes = rows[:, 5].astype(int) * len(images) + image_of
    group_of = _group(crop_of.tolist(), _matches(boxes, classes, crop_of, regions))

    # An object's box is its best one that no border cuts, or else the union of its fragments.
    cut = ~_inside(boxes, limits.take(crop_of, axis=1))
    order = np.lexsort((-rows[:, 4], cut, group_of))
    starts = np.flatnonzero(np.diff(group_of[order], prepend=-1))
    leaders = order[starts]
    unions = np.minimum.reduceat(boxes[:, order] * _INWARD, starts, axis=1) * _INWARD
    merged = rows[leaders]
    merged[:, :4] = (np.where(cut[leaders], unions, boxes[:, leaders]) / sizes[:, :1]).T
    merged[:, 4] = np.maximum.reduceat(rows[order, 4], starts)
    # A fragment is dropped if a tile shows all of it, since that tile found no such object.
    kept = ~cut[leaders]
    kept[~kept] = ~_inside(unions[:, ~kept, None], limits[:, None, 1:]).any(axis=1)
    merged, image_of = merged[kept], image_of[leaders[kept]]
    merged = merged[np.lexsort((-merged[:, 4], image_of))]
    ends = np.bincount(image_of, minlength=len(images)).cumsum().tolist()
    return [merged[start:end] for start, end in pairwise([0, *ends])]


def _count(length: int, side: int) -> int:
    """Returns how many tiles it takes to cover one side of the image."""
    return 1 + math.ceil(max(length - side, 0) / (side * (1 - _OVERLAP)))


def _spread(last: int, count: int) -> list[int]:
    """Returns so many whole numbers, evenly spaced from 0 to `last`."""
    return [round(index * last / max(count - 1, 1)) for index in range(count)]


def _matches(
    boxes: Array, classes: Array, crop_of: Array, regions: Array
) -> Iterator[tuple[float, int, int]]:
    """Yields the pairs of rows from two crops that show one object, each with a weight.

    Boxes are compared only where both crops can see them. So two halves of an object match, and a
    small object does not match a large one that it lies in front of.
    """
    shared = _intersection(regions[:, :, None], regions[:, None])
    own, other = (_area(shared) * (1 - np.eye(shared.shape[1])) > 0).nonzero()
    shared = shared[:, own, other]
    # A part is what one row's box has in common with one of its crop's neighbours.
    row_of, neighbours = _equal_pairs(crop_of, own)
    own, other = own[neighbours], other[neighbours]
    parts = _intersection(boxes.take(row_of, axis=1), shared.take(neighbours, axis=1))
    areas = _area(parts)
    # Two parts can match if they have the same class and the same two crops.
    count = regions.shape[1]
    keys = (classes[row_of] * count + np.minimum(own, other)) * count
    keys += np.maximum(own, other)
    firsts, seconds = (((areas > 0) & side).nonzero()[0] for side in (own < other, own > other))
    seconds = seconds[keys[seconds].argsort(kind="stable")]
    rival_keys = keys[seconds]
    for start in range(0, len(firsts), _PARTS_AT_ONCE):
        some = firsts[start : start + _PARTS_AT_ONCE]
        i, j = _equal_pairs(keys[some], rival_keys)
        a, b = some[i], seconds[j]
        common = _area(_intersection(parts.take(a, axis=1), parts.take(b, axis=1)))
        iou = common / (areas[a] + areas[b] - common)
        same = iou > _SAME_OBJECT
        columns = iou[same], row_of[a[same]], row_of[b[same]]
        yield from zip(*(column.tolist() for column in columns), strict=True)


def _equal_pairs(values: Array, ordered: Array) -> tuple[Array, Array]:
    """Returns every i and j for which `values[i] == ordered[j]`. `ordered` must be sorted."""
    starts = ordered.searchsorted(values)
    counts = ordered.searchsorted(values, side="right") - starts
    i = np.arange(len(values)).repeat(counts)
    return i, np.arange(len(i)) + (starts + counts - counts.cumsum())[i]


def _group(crop_of: list[int], matches: Iterator[tuple[float, int, int]]) -> Array:
    """Numbers each row's object, joining the best match first. One crop's rows never join."""
    numbers = list(range(len(crop_of)))
    # By an object's number, these are its rows, and a bit for each of their crops.
    members, seen_in = [[row] for row in numbers], [1 << crop for crop in crop_of]
    for _, first, second in sorted(matches, reverse=True):
        ours, theirs = numbers[first], numbers[second]
        if not seen_in[ours] & seen_in[theirs]:
            seen_in[ours] |= seen_in[theirs]
            members[ours] += members[theirs]
            for row in members[theirs]:
                numbers[row] = ours
    return np.array(numbers, int)


def _intersection(a: Array, b: Array) -> Array:
    return np.concatenate([np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:])])


def _area(boxes: Array) -> Array:
    width, height = np.maximum(boxes[2:] - boxes[:2], 0)
    return np.asarray(width * height)


def _inside(boxes: Array, limits: Array) -> Array:
    return np.asarray(((boxes[:2] > limits[:2]) & (boxes[2:] < limits[2:])).all(axis=0))
