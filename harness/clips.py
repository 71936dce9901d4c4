"""Makes video streams in memory, as the packets that a demuxer would give."""

import math
import os
from contextlib import contextmanager
from fractions import Fraction
from queue import SimpleQueue

import av
import grpc
import numpy as np

from detectd import protos
from detectd.client.grpc_transport import _with_packet
from detectd.media.video.packets import Packet, VideoFormat
from harness.samples import photo

os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder would print its settings

pb = protos.load("detectd")
METHOD = "/detectd.v1.Detector/DetectStream"
FPS = 30
BT709, BT601 = 1, 6  # as ITU-T H.273 numbers them
_ENCODERS = {"h264": "libx264", "hevc": "libx265", "av1": "libsvtav1", "vp9": "libvpx-vp9"}


@contextmanager
def scheduling_restored():
    """Undo what the AV1 encoder does as root: it gives its caller the highest real-time priority.

    The thread, and each process that it later starts, would then starve all others.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, priority)


@scheduling_restored()
def encode_clip(
    pictures,
    codec="h264",
    *,
    key_interval=250,
    b_frames=0,
    pixel_format="yuv420p",
    matrix=BT601,
    full_range=False,
    bit_rate=None,
    preset="ultrafast",
):
    """Encode RGB pictures into packets in decoding order. Each `id` is its picture's index.

    Every key frame carries the parameter sets, as a camera's does.
    """
    encoder = av.CodecContext.create(_ENCODERS.get(codec, codec), "w")
    encoder.pix_fmt, encoder.time_base, encoder.framerate = pixel_format, Fraction(1, FPS), FPS
    encoder.gop_size, encoder.max_b_frames = key_interval, b_frames
    encoder.colorspace, encoder.color_range = matrix, 1 + full_range
    encoder.thread_type = "FRAME"  # the default would cut each frame into slices
    fixed = f"scenecut=0:b-adapt=0:bframes={b_frames}"
    encoder.options = {
        "h264": {"preset": preset, "x264-params": fixed},
        "hevc": {"preset": preset, "x265-params": f"{fixed}:log-level=0:repeat-headers=1"},
        "av1": {"preset": "12"},
        "vp9": {"deadline": "realtime", "cpu-used": "8"},
    }.get(codec, {})
    if bit_rate:
        encoder.bit_rate = bit_rate  # It is constant, as a camera's is.
        encoder.options |= {"maxrate": str(bit_rate), "bufsize": str(bit_rate // 2)}
    elif codec in _ENCODERS:
        encoder.options["crf"] = "16"

    coded = []
    for index, rgb in enumerate(pictures):
        if not index:
            encoder.height, encoder.width = rgb.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(
            format=pixel_format,
            dst_colorspace="ITU709" if matrix == BT709 else "ITU601",
            dst_color_range="JPEG" if full_range else "MPEG",
        )
        frame.pts = index
        coded += encoder.encode(frame)
    packets = [Packet(bytes(each), each.pts / FPS, each.pts) for each in coded + encoder.encode()]
    return with_format(packets, VideoFormat(codec, encoder.extradata or b"", frame_rate=FPS))


def with_format(packets, format):
    """Return the same packets as a stream of their own, which begins with this format."""
    first, *rest = packets
    return [first._replace(format=format), *rest]


def grays(count, width=192, height=160):
    """Make flat pictures, each a step brighter than the last, so a frame shows its own index."""
    return [np.full((height, width, 3), gray_level(index), np.uint8) for index in range(count)]


def gray_level(index):
    return 20 + 6 * (index % 36)


def moving_face(count, width=320, height=256):
    """Make pictures of the astronaut, who moves to the right by 2 pixels a frame."""
    scene = photo("astronaut")
    return [np.roll(scene, 2 * index - 80, axis=1)[:height, :width] for index in range(count)]


def as_messages(packets, **fields):
    """Make DetectStream's messages for these packets. The first has `fields`, such as `track`."""
    first, *rest = packets
    return [
        _with_packet(pb.Frame(**fields), first, math.inf),
        *(_with_packet(pb.Frame(), packet, math.inf) for packet in rest),
    ]


def detect_stream(channel, messages, metadata=()):
    """Start a DetectStream call, which is an iterator of results."""
    method = channel.stream_stream(METHOD, pb.Frame.SerializeToString, pb.Result.FromString)
    return method(iter(messages), timeout=120, metadata=metadata)


class OpenStream:
    """A stream that the test feeds a little at a time."""

    def __init__(self, server):
        self._channel, self._outbox = grpc.insecure_channel(server.grpc_address), SimpleQueue()
        self._call = detect_stream(self._channel, iter(self._outbox.get, None))

    def send(self, messages):
        for message in messages:
            self._outbox.put(message)

    def receive(self, count):
        return [next(self._call) for _ in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()
        self._outbox.put(None)
