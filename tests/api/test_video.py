"""DetectStream with packets, on a real server."""

import signal
from dataclasses import replace
from functools import cache

import grpc
import pytest

from harness.clips import (
    FPS,
    OpenStream,
    as_messages,
    detect_stream,
    encode_clip,
    grays,
    moving_face,
    pb,
    with_format,
)
from harness.samples import encode, iou
from harness.server import Server, wait_until
from tests.media.video.decoding import decoder_for

Code = grpc.StatusCode


@cache
def face(codec="h264", b_frames=2):
    return encode_clip(moving_face(8), codec, key_interval=4, b_frames=b_frames)


def run(server, messages):
    with grpc.insecure_channel(server.grpc_address) as channel:
        return list(detect_stream(channel, messages))


def refusal(server, messages):
    with pytest.raises(grpc.RpcError) as caught:
        run(server, messages)
    return caught.value.code(), caught.value.details()


@pytest.fixture(scope="module")
def limited():
    with Server(frontends=2, max_video_streams=1, max_video_megapixels=0.1) as server:
        yield server


@pytest.fixture
def idle(limited):
    """The limited server, once its worker has let go of the last test's stream."""

    def admits():
        try:
            return run(limited, as_messages(encode_clip(grays(1))))
        except grpc.RpcError:
            return False

    wait_until(admits)
    return limited


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1"])
def test_each_frame_gets_the_boxes_of_its_picture_in_display_order(any_server, codec):
    decoder = decoder_for(None if any_server.options["backend"] == "cpu" else 0, codec)
    before = any_server.metric("detectd_video_frames_total", decoder=decoder)
    results = run(any_server, as_messages(face(codec), track=True))
    assert [(result.id, result.time) for result in results] == [(n, n / FPS) for n in range(8)]
    assert {(r.model, r.width, r.height) for r in results} == {("res10", 320, 256)}
    assert [[each.track_id for each in result.detections] for result in results] == [[1]] * 8
    [still] = any_server.detect(encode(moving_face(8)[-1], "PNG")).json()["detections"]
    assert iou(results[-1].detections[0].box, still["box"]) > 0.9
    assert any_server.metric("detectd_video_frames_total", decoder=decoder) == before + 8


def test_fps_drops_frames_and_untimed_packets_get_times(server):
    results = run(server, as_messages([p._replace(time=None) for p in face()], fps=10))
    assert [result.id for result in results if not result.dropped] == [0, 3, 6]
    assert [result.time for result in results] == pytest.approx([n / FPS for n in range(8)])
    assert not results[0].detections[0].HasField("track_id")


def test_frames_before_the_first_key_frame_are_reported_and_counted(server):
    before, packets = server.metric("detectd_video_frames_damaged_total"), face(b_frames=0)
    results = run(server, as_messages(with_format(packets[2:6], packets[0].format)))
    assert [(r.id, len(r.detections)) for r in results] == [(2, 0), (3, 0), (4, 1), (5, 1)]
    assert results[0].error.code == Code.INVALID_ARGUMENT.value[0]
    assert "key frame" in results[0].error.message
    assert server.metric("detectd_video_frames_damaged_total") == before + 2


def test_a_live_stream_that_outruns_the_network_is_decoded_whole_and_skips_detection(server):
    before = server.metric("detectd_video_frames_skipped_total")
    results = run(server, as_messages(encode_clip(grays(200)), live=True))
    assert [result.id for result in results if not result.HasField("error")] == list(range(200))
    skipped = sum(result.dropped for result in results)
    assert 0 < skipped == server.metric("detectd_video_frames_skipped_total") - before


def test_a_stream_of_images_is_tracked_too(server):
    pictures = moving_face(3)
    images = [pb.Frame(id=n, image=encode(each), track=not n) for n, each in enumerate(pictures)]
    results = run(server, [*images[:2], pb.Frame(image=b"junk"), images[2]])
    assert [[each.track_id for each in r.detections] for r in results] == [[1], [1], [], [1]]


def test_a_wrong_stream_is_refused_with_the_cause(server):
    packets, image = face()[:1], pb.Frame(image=encode(grays(1)[0]))
    vp9 = replace(packets[0].format, codec="vp9")
    for messages, code, cause in [
        (as_messages(with_format(packets, None)), Code.INVALID_ARGUMENT, "no format"),
        (as_messages(with_format(packets, vp9)), Code.INVALID_ARGUMENT, "send h264, hevc, av1"),
        (as_messages(packets, fps=-1), Code.INVALID_ARGUMENT, "fps is -1"),
        (as_messages(packets, labels=["yeti"]), Code.INVALID_ARGUMENT, "no label 'yeti'"),
        (as_messages(packets, model="other"), Code.NOT_FOUND, "no model 'other'"),
        ([*as_messages(packets), image], Code.INVALID_ARGUMENT, "only packets"),
    ]:
        found, details = refusal(server, messages)
        assert (found, cause in details) == (code, True), details
    _, misplaced = run(server, [image, *as_messages(packets)])
    assert "first message" in misplaced.error.message


def test_a_stream_past_a_limit_is_refused_and_the_open_one_goes_on(idle):
    camera = as_messages(face(b_frames=0), live=True)
    code, details = refusal(idle, as_messages(encode_clip(grays(2, 640, 480))))
    assert (code, "640x480" in details) == (Code.OUT_OF_RANGE, True)
    with OpenStream(idle) as stream:
        stream.send(camera[:1])
        stream.receive(1)
        assert idle.metric("detectd_video_streams") == 1
        assert "--max-video-streams" in refusal(idle, camera)[1]
        stream.send(camera[1:2])
        assert stream.receive(1)[0].detections
    wait_until(lambda: idle.metric("detectd_video_streams") == 0)


def test_a_killed_worker_costs_the_frames_up_to_the_next_key_frame_and_no_track_id(idle):
    """The face is gone for long enough to end its track, so it must come back with a new id."""
    later = [p._replace(time=p.time + 60 * (p.id >= 4)) for p in face(b_frames=0)]
    camera, [worker] = as_messages(later, live=True, track=True), idle.workers()
    with OpenStream(idle) as stream:
        stream.send(camera[:1])
        [first] = stream.receive(1)
        worker.suspend()
        stream.send(camera[1:2])
        idle.ready()  # This gives the packet time to reach the worker. It need not have.
        worker.kill()
        wait_until(lambda: idle.metric("detectd_restarts_total", process="worker"))
        stream.send(camera[2:5])
        *lost, key = stream.receive(4)
    assert [(each.id, each.HasField("error")) for each in lost] == [(1, True), (2, True), (3, True)]
    assert [(r.id, r.detections[0].track_id) for r in (first, key)] == [(0, 1), (4, 2)]


def test_a_reload_costs_a_stream_nothing(idle):
    camera = as_messages(face(b_frames=0), live=True)
    with OpenStream(idle) as stream:
        stream.send(camera[:1])
        stream.receive(1)
        idle.process.send_signal(signal.SIGHUP)
        wait_until(lambda: idle.metric("detectd_reloads_total", result="ok"))
        stream.send(camera[1:2])
        assert stream.receive(1)[0].detections
