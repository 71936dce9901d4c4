"""A server adds a worker when the others are full of video streams."""

from contextlib import ExitStack

import grpc
import pytest

from detectd.serving import sizing
from detectd.serving.settings import MB, Settings
from harness.clips import OpenStream, as_messages, encode_clip, grays
from harness.server import Server, wait_until
from harness.wire import portrait
from tests.serving.reloads import reload, write
from tests.support import BACKENDS


@pytest.mark.parametrize(
    ("gigabytes", "cores", "option", "added"),
    [
        ([], 64, None, []),
        ([12], 16, None, []),
        ([24], 16, None, [1]),
        ([80], 16, None, [1, 2, 3]),
        ([80], 4, None, []),
        ([80], 16, 1, []),
        ([12], 4, 2, [1]),
        ([12, 80], 24, None, [3, 5]),
    ],
)
def test_the_gpus_memory_and_the_cores_limit_the_workers(
    gigabytes, cores, option, added, monkeypatch
):
    monkeypatch.setattr(sizing.resources, "cores", lambda: cores)
    monkeypatch.setattr(sizing.resources, "memory", lambda: 64_000 * MB)
    monkeypatch.setattr(sizing, "total_memory", lambda gpu: gigabytes[gpu] * 1000 * MB)
    assert (
        sizing.video_workers(Settings(("model",), workers_per_gpu=option), len(gigabytes)) == added
    )


def label_from(stream, message):
    """Send one key frame, and return the name that its result gives to class 1."""
    stream.send([message])
    [result] = stream.receive(1)
    return next((found.label for found in result.detections if found.class_id == 1), None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_added_worker_takes_streams_follows_reloads_and_may_die(tmp_path, backend):
    write(tmp_path / "tiny")
    [key] = as_messages(encode_clip(grays(1)), threshold=0.01, live=True)
    options = {"backend": backend, "workers_per_gpu": 2, "frontends": 1, "max_batch": 2}
    with Server(tmp_path, hang_timeout=300, **options) as server, ExitStack() as stack:
        cameras = [stack.enter_context(OpenStream(server)) for _ in range(33)]
        assert {label_from(camera, key) for camera in cameras[:32]} == {"cat"}
        [first] = server.workers()

        # The first worker is stopped, so only the added one can answer the last camera.
        first.suspend()
        assert label_from(cameras[32], key) == "cat"
        first.resume()
        [added] = set(server.workers()) - {first}

        write(tmp_path / "tiny", "lion")
        assert reload(server)
        assert {label_from(camera, key) for camera in cameras} == {"lion"}

        added.suspend()
        assert {server.detect(portrait(64, 64)).status_code for _ in range(4)} == {200}
        added.kill()
        wait_until(lambda: "worker 1 is back" in server.output())
        assert label_from(cameras[32], key) == "lion"


def test_streams_that_have_ended_make_room(tmp_path):
    file = as_messages(encode_clip(grays(1)), threshold=0.01)
    with Server(write(tmp_path), workers_per_gpu=2, frontends=1) as server:
        for _ in range(8):
            with OpenStream(server) as stream:
                stream.send([*file, None])
                assert stream.receive(1)[0].detections
            wait_until(lambda: not server.metric("detectd_video_streams"))
        assert "starting worker" not in server.output()


def test_a_stream_that_no_worker_takes_ends_with_the_cause(tmp_path):
    [key] = as_messages(encode_clip(grays(1)), live=True)
    with Server(write(tmp_path), request_timeout=0.5, frontends=1) as server:
        [worker] = server.workers()
        worker.suspend()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        with OpenStream(server) as stream, pytest.raises(grpc.RpcError) as caught:
            stream.send([key] * 2000)  # The front end is still writing when the stream ends.
            stream.receive(1)
        worker.resume()
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "has not come back" in caught.value.details()
