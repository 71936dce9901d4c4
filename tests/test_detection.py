from types import SimpleNamespace

import numpy as np
import pytest

from detectd.detection import MAX_DETECTIONS, Answer, Query

MODEL = SimpleNamespace(name="pets", labels=["cat", "dog"])


def select(rows, **query):
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return Answer.select(MODEL, Query(**query), 640, 480, rows).rows.tolist()


@pytest.mark.parametrize("count", [0, 1, MAX_DETECTIONS + 1])
def test_rows_are_scaled_to_tenths_of_a_pixel(count):
    found = select([[0.1234, 0.5, 0.9, 1, 0.12345678, 1]] * count, max_detections=MAX_DETECTIONS)
    assert found == [[79.0, 240, 576, 480, 0.123457, 1]] * min(count, MAX_DETECTIONS)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("box", [(1, 0, 1, 1), (0, 0, 1, 0), (0, np.nan, 1, 1)])
def test_a_box_with_no_extent_is_left_out(box, place):
    rows = [[0, 0, 1, 1, 0.5, 0]] * 2
    rows.insert(place, [*box, 0.5, 1])
    assert select(rows) == [[0, 0, 640, 480, 0.5, 0]] * 2
