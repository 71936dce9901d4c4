"""Defines what a video stream takes, a demuxer's packets, and what it gives for each frame."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from detectd.detection import Answer
from detectd.errors import BadRequest, DetectdError

# The codecs that a server decodes, by FFmpeg's names. In process, any of FFmpeg's will do.
SERVED_CODECS = ("h264", "hevc", "av1")
UNSPECIFIED = 2  # as a colour matrix


@dataclass(frozen=True, slots=True)
class VideoFormat:
    """Holds what the container says of a stream, which its packets may not say themselves."""

    codec: str  # FFmpeg's name for the format, not for a decoder: "av1", not "libdav1d"
    extradata: bytes = b""  # avcC, hvcC, av1C, or parameter sets with start codes
    orientation: int = 1  # how to turn the frames upright, numbered as in EXIF
    frame_rate: float = 0  # 0: unknown. It gives a time to the frames whose packets have none
    # The stream's own word on its colours overrides these two.
    matrix: int = UNSPECIFIED  # numbered as in ITU-T H.273: 1 is BT.709, 5 and 6 are BT.601
    full_range: bool = False
    # Only for codecs whose packets do not describe themselves, such as raw video, and so only
    # in process.
    width: int = 0
    height: int = 0
    pixel_format: str | None = None
    codec_tag: str | None = None
    bits_per_sample: int = 0


class Packet(NamedTuple):
    """A packet is one coded frame, as a demuxer gives it. Packets come in decoding order."""

    data: bytes
    time: float | None = None  # when the frame is shown, in seconds; None if nothing says
    id: int = 0  # any number, which the frame's result repeats
    # The first packet must have a format. A later one that has it starts the decoder afresh, as
    # is right after a camera has reconnected.
    format: VideoFormat | None = None
    hidden: bool = False  # later frames need it, but the file's edit list cuts it: it has no result
    damaged: bool = False  # the demuxer knows that some of it is missing
    arrived: float = math.inf  # when a live packet reached this host, by the monotonic clock
    # Only a few of the codecs that are not served need these two, such as PNG and 8-bit video.
    key: bool = False
    palette: bytes = b""  # in a packet that sets or changes it


@dataclass(frozen=True, slots=True)
class StreamOptions:
    fps: float | None = None  # detect in at most this many frames for each second of video
    live: bool = False  # when detection falls behind, skip frames instead of making packets wait
    track: bool = False

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise BadRequest(f"fps is {self.fps}; give a number above 0")


class FrameResult(NamedTuple):
    """Tells what became of one frame. With no answer or error, it was thinned out or skipped."""

    number: int  # counts the stream's frames from 0, in display order, the lost ones too
    id: int  # its packet's
    time: float
    answer: Answer | None = None
    error: DetectdError | None = None  # the frame is lost or damaged, and the stream goes on
    skipped: bool = False  # a live stream had no time for it, as opposed to `fps` leaving it out
    decoder: str | None = None  # "nvdec" or "cpu"; None with an error
