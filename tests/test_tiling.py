"""Tiles cover the image, and a detector that sees only tiles reports each object once."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detectd import Detector
from detectd.detection import Query
from detectd.errors import BadImage, BadRequest
from detectd.tiling import Crop, crops_for, merge, merge_each
from harness.samples import encode, res10
from tests.media.cases import turned
from tests.media.sheets import FACES, assert_finds_each_face_once, sheet
from tests.support import BACKENDS

WIDTH, HEIGHT = 1000, 700


@settings(deadline=None, max_examples=50)
@given(st.integers(1, 2000), st.integers(1, 2000), st.integers(200, 2000))
def test_tiles_lie_inside_the_image_and_overlap_by_a_fifth(width, height, side):
    crops = crops_for(width, height, side)
    if max(width, height) <= side:
        assert crops == []
        return
    assert crops[0] == Crop(0, 0, width, height)
    for axis, length in enumerate((width, height)):
        starts = sorted({tile[axis] for tile in crops[1:]})
        assert {tile[axis + 2] for tile in crops[1:]} == {min(side, length)}
        assert (starts[0], starts[-1]) == (0, max(length - side, 0))
        assert (np.diff(starts) <= 0.8 * side + 1).all()


def test_too_many_tiles_are_refused_with_their_count():
    with pytest.raises(BadRequest, match="4000x3000 image into 1,900 tiles, over the limit of 256"):
        crops_for(4000, 3000, 100)


def seen_in(crop, objects):
    """What a perfect detector finds: the part of each (x1, y1, x2, y2, class) in the crop."""
    objects = np.array(objects, np.float32).reshape(-1, 5)
    boxes = ((objects[:, :4] - crop[:2] * 2) / (crop[2:] * 2)).clip(0, 1)
    shown = (boxes[:, 2:] - boxes[:, :2] > 0.02).all(axis=1)
    return np.column_stack([boxes, np.full(len(boxes), 0.9), objects[:, 4]])[shown].astype("f4")


def merged(in_tiles, in_whole=()):
    whole, *tiles = crops = crops_for(WIDTH, HEIGHT, 300)
    rows = merge(crops, [seen_in(whole, in_whole), *(seen_in(tile, in_tiles) for tile in tiles)])
    boxes = np.rint(rows[:, :4] * ((WIDTH, HEIGHT) * 2))
    return sorted(map(tuple, np.column_stack([boxes, rows[:, 5]]).tolist()))


@settings(deadline=None, max_examples=100)
@given(st.integers(0, 500), st.integers(0, 300), st.integers(25, 500), st.integers(25, 400))
def test_an_object_is_reported_once_wherever_the_borders_cut_it(x, y, width, height):
    thing = (x, y, x + width, y + height, 1)
    assert merged([thing]) == merged([thing], in_whole=[thing]) == [thing]


def test_neighbours_and_objects_in_front_of_others_stay_apart():
    objects = [
        (100, 100, 700, 600, 1),  # large
        (240, 210, 280, 260, 1),  # in front of it, where four tiles overlap
        (240, 210, 280, 260, 2),  # of another class
        (720, 50, 760, 400, 1),  # these two stand side by side
        (755, 50, 795, 400, 1),
    ]
    assert merged(objects) == merged(objects, in_whole=objects[:1]) == sorted(objects)


def test_a_fragment_is_dropped_if_a_tile_that_shows_it_whole_finds_nothing():
    crops = crops_for(WIDTH, HEIGHT, 300)
    found = [seen_in(crop, []) for crop in crops]
    assert len(merge(crops, found)) == 0
    found[1] = seen_in(crops[1], [(280, 50, 340, 100, 1)])
    assert len(found[1]) == 1
    assert len(merge(crops, found)) == 0


def test_images_that_are_merged_together_get_what_each_gets_alone():
    crops = crops_for(WIDTH, HEIGHT, 300)
    # The last two hold the halves of one box, which would match if they were in one image.
    scenes = [[(100, 100, 700, 600, 1), (5, 5, 50, 50, 0)], [], *[[(200, 50, 400, 90, 1)]] * 2]
    images = [[seen_in(crop, objects) for crop in crops] for objects in scenes]
    images[2][1] = images[3][2] = seen_in(crops[0], [])
    together = merge_each(crops, images)
    assert [rows.tolist() for rows in together] == [merge(crops, one).tolist() for one in images]
    assert [len(rows) for rows in together] == [2, 0, 1, 1]


@pytest.fixture(scope="module", params=BACKENDS)
def detector(request):
    with Detector(res10(), backend=request.param, max_batch=2, fuse=True) as opened:
        yield opened


@pytest.mark.parametrize(
    "form",
    [lambda pixels: turned("JPEG", 6, pixels), lambda pixels: encode(pixels, "BMP"), np.copy],
)
def test_tiles_show_the_faces_that_are_too_small_for_the_whole_image(detector, form):
    assert len(detector.detect(form(sheet()))) < len(FACES)
    assert_finds_each_face_once([each.box for each in detector.detect(form(sheet()), tile=400)])


def test_an_image_that_fits_one_tile_is_run_as_it_is(detector):
    corner = sheet()[:400, :400]
    assert detector.detect(corner, tile=400) == detector.detect(corner) != []


def test_a_bad_image_or_tile_is_refused(detector):
    for image in (encode(sheet())[:-900], np.zeros(900, np.uint8)):
        with pytest.raises(BadImage):
            detector.detect(image, tile=400)
    for tile in (0, 2.5, 5):
        with pytest.raises(BadRequest, match="tile"):
            detector.detect(sheet(), tile=tile)


def test_images_that_share_a_batch_of_tiles_get_their_own_answers_in_order(detector):
    corner = encode(sheet()[:400, :400])  # It comes first, so that the batch is a full one.
    images = [corner, encode(sheet()), b"not an image", encode(sheet()[:, ::-1])]
    answers = list(detector.answers(images, Query(tile=400)))
    assert isinstance(answers.pop(2), BadImage)
    for image, answer in zip(images[:2] + images[3:], answers, strict=True):
        alone = [each.box for each in detector.detect(image, tile=400)]
        assert alone and np.allclose(
            sorted(each.box for each in answer.detections()), sorted(alone), atol=1
        )


def test_a_higher_iou_keeps_more_overlapping_boxes(detector):
    corner = sheet()[:400, :400]
    counts = [len(detector.detect(corner, 0.1, iou=iou)) for iou in (0, None, 1)]
    assert counts[0] <= counts[1] < counts[2]
