"""What became of one image of a stream."""

from dataclasses import dataclass, field

from detectd.detection import Detection
from detectd.errors import DetectdError


@dataclass(frozen=True, slots=True)
class Result:
    index: int  # of the image in its stream, from 0
    width: int = 0
    height: int = 0
    detections: list[Detection] = field(default_factory=list)
    error: DetectdError | None = None  # this image's own; the stream goes on
    dropped: bool = False  # from a live stream, for a newer image
