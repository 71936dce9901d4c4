"""`Detector.video` with a real network, on the CPU and on the GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

import pytest

from detectd import Detector
from detectd.detection import Query
from detectd.media.video.decoder import VideoDecoder
from detectd.media.video.packets import StreamOptions
from detectd.streams import decoders
from harness.clips import BT601, BT709, encode_clip, grays, moving_face
from harness.samples import iou, res10
from tests.media.sheets import assert_finds_each_face_once, sheet
from tests.media.video.decoding import decode, decoder_for
from tests.support import BACKENDS


@pytest.fixture(scope="module")
def detector():
    """Gives the Detector of a backend, which it opens on first use."""
    with ExitStack() as stack:
        options = {"max_batch": 4, "fuse": False}
        yield cache(lambda name: stack.enter_context(Detector(res10(), backend=name, **options)))


def assert_same_face(found, expected):
    [face], [other] = found, expected
    assert face.score == pytest.approx(other.score, abs=0.05)
    assert iou(face.box, other.box) > 0.9


@pytest.mark.parametrize("backend", BACKENDS)
def test_streams_and_stills_at_once_each_get_their_own_boxes(detector, backend):
    pictures = moving_face(24)[::4]
    clips = [encode_clip(pictures[::step], b_frames=2) for step in (1, -1)]
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(list, detector(backend).video(clip)) for clip in clips]
        stills = [detector(backend).detect(picture) for picture in pictures]
    for stream, step in zip(streams, (1, -1), strict=True):
        for result, expected in zip(stream.result(), stills[::step], strict=True):
            assert result.decoder == ("cpu" if backend == "cpu" else "nvdec")
            assert_same_face(result.answer.detections(), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_video_is_tiled_as_a_still_is(detector, backend):
    results = list(detector(backend).video(encode_clip([sheet()] * 2), Query(tile=400)))
    assert [result.decoder for result in results] == ["cpu" if backend == "cpu" else "nvdec"] * 2
    for result in results:
        assert_finds_each_face_once([each.box for each in result.answer.detections()])


@pytest.mark.gpu
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [BT601, BT709])
@pytest.mark.parametrize(
    ("codec", "pixel_format"),
    [("h264", "yuv420p"), ("hevc", "yuv420p"), ("hevc", "yuv420p10le"), ("av1", "yuv420p10le")],
)
def test_nvdec_and_the_cpu_give_the_same_boxes(detector, codec, pixel_format, matrix, full_range):
    colours = {"pixel_format": pixel_format, "matrix": matrix, "full_range": full_range}
    clip = encode_clip(moving_face(3, 512, 384), codec, **colours)
    on_gpu, on_cpu = (list(detector(name).video(clip)) for name in ("tensorrt", "cpu"))
    assert [result.decoder for result in on_gpu + on_cpu] == [decoder_for(0, codec)] * 3 + [
        "cpu"
    ] * 3
    for found, expected in zip(on_gpu, on_cpu, strict=True):
        assert_same_face(found.answer.detections(), expected.answer.detections())


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_stream_that_outgrows_the_gpus_budget_moves_to_the_cpu_and_loses_nothing(codec):
    small, large = (encode_clip(moving_face(4, *size), codec) for size in [(192, 160), (512, 384)])
    tight = decoders.Decoders(0, decoders.Limits(gpu_bytes=50 << 20))
    frames = decode([*small, large[0]._replace(format=None), *large[1:]], tight)
    assert [(frame.error, frame.on_gpu) for frame in frames] == [(None, True)] * 4 + [
        (None, False)
    ] * 4


@pytest.mark.gpu
def test_idle_cores_take_the_cameras_that_would_crowd_nvdec(detector, monkeypatch):
    monkeypatch.setattr(decoders, "_CAMERAS_PER_ENGINE", 0)
    clip, video = encode_clip(moving_face(2)), detector("tensorrt").video
    for live, decoder in (True, "cpu"), (False, "nvdec"):
        assert {r.decoder for r in video(clip, options=StreamOptions(live=live))} == {decoder}


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "on_gpu"), [((320, 256), True), ((1920, 1080), False)])
def test_a_camera_crowds_nvdec_by_its_size(size, on_gpu, monkeypatch):
    shared = decoders.Decoders(0, decoders.Limits())
    monkeypatch.setattr(decoders, "_CAMERAS_PER_ENGINE", 0.5 / shared.engines)
    with shared.lease(live=True) as lease, closing(VideoDecoder(lease)) as first:
        for packet in encode_clip(grays(2, *size)):
            first.decode(packet)
        second = decode(encode_clip(moving_face(2)), shared, live=True)
    assert [frame.on_gpu for frame in second] == [on_gpu] * 2
