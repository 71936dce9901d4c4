"""Serializes the `Result` messages of protos/detectd.proto."""

import struct
from functools import lru_cache

from detectd import protos
from detectd.api import failures
from detectd.detection import Answer
from detectd.errors import DetectdError
from detectd.protos import wire
from detectd.protos.codes import code_of

pb = protos.load("detectd")

# A detection ends with its score and its box, each after its key. They always have the same size.
_SCORE = wire.key(pb.Detection.SCORE_FIELD_NUMBER, wire.FIXED_64)
_BOX = wire.delimiter(pb.Detection.BOX_FIELD_NUMBER, struct.calcsize("<4d"))
_NUMBERS = struct.Struct(f"<{len(_SCORE)}sd{len(_BOX)}s4d")


def found(id: int, answer: Answer, time: float | None = None) -> bytes:
    if answer.track_ids:
        return _serialize(id=id, time=time, **answer.to_json())
    model, pack = answer.model, _NUMBERS.pack
    labels = model.labels
    fields = [_start(model.name, answer.width, answer.height), _serialize(id=id, time=time)]
    for x1, y1, x2, y2, score, class_id in answer.rows.tolist():
        index = int(class_id)
        fields += _detection_start(labels[index], index), pack(_SCORE, score, _BOX, x1, y1, x2, y2)
    return b"".join(fields)


def failed(id: int, error: DetectdError, time: float | None = None) -> bytes:
    cause = pb.Error(code=code_of(error).value[0], message=failures.message(error))
    return _serialize(id=id, time=time, error=cause)


def dropped(id: int, time: float | None = None) -> bytes:
    return _serialize(id=id, time=time, dropped=True)


def _serialize(**fields: object) -> bytes:
    return pb.Result(**fields).SerializeToString()


@lru_cache(256)
def _start(model: str, width: int, height: int) -> bytes:
    return _serialize(model=model, width=width, height=height)


@lru_cache(4096)
def _detection_start(label: str, class_id: int) -> bytes:
    """Return all of a result's field for one detection, up to its `_NUMBERS`."""
    named = pb.Detection(label=label, class_id=class_id).SerializeToString()
    return wire.delimiter(pb.Result.DETECTIONS_FIELD_NUMBER, len(named) + _NUMBERS.size) + named
