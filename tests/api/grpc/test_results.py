"""Replies that are written field by field, against those that the protobuf library builds."""

from types import SimpleNamespace

import numpy as np
import pytest

from detectd.api.grpc import results
from detectd.detection import Answer
from detectd.protos import wire
from tests.api.helpers import pb

MODEL = SimpleNamespace(name="café", labels=["", "猫", "x" * 20_000, *map(str, range(300))])


@pytest.mark.parametrize("count", [0, 1, len(MODEL.labels)])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(("id", "time"), [(0, None), (1, 0.0), (2**64 - 1, 1.5)])
def test_a_result_holds_its_answer(count, tracked, id, time):
    rows = np.random.default_rng(0).random((count, 6))
    rows[:, 5] = range(count)
    answer = Answer(MODEL, 640, 70_000, rows, list(range(count)) if tracked else None)
    expected = pb.Result(id=id, time=time, **answer.to_json())
    assert pb.Result.FromString(results.found(id, answer, time)) == expected


@pytest.mark.parametrize("length", [0, 1, 127, 128, 16_383, 16_384, 1 << 21])
def test_a_field_of_bytes_is_written_as_the_library_writes_it(length):
    field = wire.delimited(pb.Frame.IMAGE_FIELD_NUMBER, bytes(length))
    assert field == pb.Frame(image=bytes(length)).SerializeToString()
