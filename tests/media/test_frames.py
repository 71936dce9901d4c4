"""What is worked out from a batch's table of frames."""

import numpy as np
import pytest

from detectd.media.frames import FRAME, Kind, Payload, by_shape, starts_a_file

JPEG = Payload(b"1234", 640, 480, Kind.JPEG, 1, (640, 480))


@pytest.mark.parametrize("field", FRAME.names)
def test_a_result_is_remembered_unless_the_shape_differs(field):
    frames = np.array([JPEG.frame(16, 0.5)] * 2, FRAME)
    remembered = by_shape(lambda _: object())
    first = remembered(frames)
    frames[field][1] += 1
    assert (remembered(frames) is first) == (field in ("address", "length"))


def test_tiles_of_one_file_and_of_two_files_differ_in_shape():
    remembered = by_shape(starts_a_file)
    for second, starts in (16, [True, False]), (32, [True, True]):
        tiles = [JPEG.frame(address, 0.5, crop=(0, 0, 64, 64)) for address in (16, second)]
        assert remembered(np.array(tiles, FRAME)).tolist() == starts
