"""A folder of models on one server: each is added, replaced, broken and removed by itself."""

import hashlib
import shutil
import signal
import socket
import struct
import time
from contextlib import ExitStack

import grpc
import pytest

from detectd import Client, Detector, protos
from harness.server import Server, wait_until
from harness.wire import Wire, portrait, request, steady_load
from tests.models.support import TINY_SSD, write_model
from tests.serving import rig
from tests.serving.reloads import reload, write
from tests.support import BACKENDS

SMALL = portrait(64, 64)


def served(server):
    return {model["name"]: model["labels"][1] for model in listing(server)["models"]}


def failed(server):
    return {failure["name"]: failure["error"] for failure in listing(server)["failed"]}


def listing(server):
    return server.http.get("/models").raise_for_status().json()


def label(server, model):
    """The name that the model's answer gives to class 1."""
    reply = server.detect(SMALL, model=model, threshold=0.01).raise_for_status().json()
    (name,) = {found["label"] for found in reply["detections"] if found["class_id"] == 1}
    return name


def loads(server):
    """The models that have been read from their files so far."""
    return [line["message"].split()[0] for line in server.log() if " runs on " in line["message"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_models_are_added_broken_replaced_and_removed_under_load(tmp_path, backend):
    for name in ("steady", "swapped", "unwanted"):
        write(tmp_path / name)
    (write(tmp_path / "bad") / "model.toml").write_text("not toml")
    with Server(tmp_path, backend=backend, frontends=2, max_batch=2) as server:
        assert served(server) == {"steady": "cat", "swapped": "cat", "unwanted": "cat"}
        assert "model.toml" in failed(server)["bad"]
        assert "failed to load" in server.detect(SMALL, model="bad").json()["error"]
        (worker,), expected = server.workers(), server.detect(SMALL, threshold=0.01).json()
        assert expected["detections"]

        with (
            steady_load(server, 2, SMALL, threshold=0.01) as of_default,
            steady_load(server, 2, SMALL, model="swapped", threshold=0.01) as of_swapped,
        ):
            wait_until(lambda: of_default and of_swapped)
            write(tmp_path / "added")
            write(tmp_path / "swapped", "lion")
            shutil.rmtree(tmp_path / "unwanted")
            shutil.rmtree(tmp_path / "bad")
            assert reload(server)
            assert served(server) == {"steady": "cat", "swapped": "lion", "added": "cat"}
            assert (label(server, "added"), label(server, "swapped")) == ("cat", "lion")
            assert server.detect(SMALL, model="unwanted").status_code == 404
            assert failed(server) == {}

            (tmp_path / "swapped" / "model.caffemodel").write_bytes(b"half a copy")
            assert not reload(server)
            assert server.workers() == [worker]
            assert loads(server) == ["steady", "swapped", "unwanted", "added", "swapped"]
        assert {reply.status_code for reply in of_default + of_swapped} == {200}
        assert {(r.json()["model"], len(r.json()["detections"])) for r in of_default} == {
            ("steady", len(expected["detections"]))
        }

        assert "model.caffemodel" in failed(server)["swapped"]
        assert any("last good version stays" in line["message"] for line in server.log())
        states = [s for s in server.samples() if s.name == "detectd_model_failed"]
        assert [s.labels["model"] for s in states if s.value] == ["swapped"]
        assert server.metric("detectd_model_info", model="unwanted") == 0

        worker.kill()
        wait_until(lambda: server.metric("detectd_restarts_total") and server.ready(), 300)
        assert [label(server, name) for name in served(server)] == ["cat", "lion", "cat"]
        assert list(failed(server)) == ["swapped"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / "busy")
    (write(folder / "crashing") / rig.CRASH).touch()
    write(folder / "quiet", settings="threshold = 0.02\n")
    return folder


@pytest.fixture(scope="module")
def rig_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rig")


@pytest.fixture(scope="module")
def rigged(folder, rig_folder):
    """Its first worker dies of the model `crashing`, which is then removed from the folder."""
    options = {"frontends": 1, "max_queue": 4, "hang_timeout": 3, "access_log": True}
    options["memory_budget_mb"] = 16  # This leaves 2 MB for uploads that are being answered.
    with Server(folder, env=rig.environment(rig_folder), **options) as server:
        shutil.rmtree(folder / "crashing")
        yield server


def test_a_model_that_crashes_the_first_worker_leaves_the_others_to_start(rigged):
    assert "crashing failed to load: worker 0 died of" in rigged.output()
    assert list(served(rigged)) == ["busy", "quiet"]


@pytest.mark.parametrize(("fault", "cause"), [(rig.CRASH, "died of"), (rig.HANG, "no progress")])
def test_a_load_that_crashes_or_hangs_fails_alone(rigged, folder, fault, cause):
    workers = rigged.workers()
    (write(folder / "new") / fault).touch()
    assert not reload(rigged)
    assert cause in failed(rigged)["new"]
    assert rigged.workers() == workers
    assert label(rigged, "busy") == "cat"
    shutil.rmtree(folder / "new")


def test_a_long_build_is_no_hang_and_does_not_hold_up_the_next_reload(rigged, folder, rig_folder):
    (write(folder / "new") / rig.BUILD).touch()
    rigged.process.send_signal(signal.SIGHUP)
    wait_until((rig_folder / "built-for-4-seconds").exists)
    (folder / "new" / rig.BUILD).unlink()
    assert reload(rigged)
    assert label(rigged, "new") == "cat"
    shutil.rmtree(folder / "new")
    assert reload(rigged)


def test_a_model_whose_queue_is_full_does_not_hold_up_another(rigged, rig_folder):
    (rig_folder / "hold").touch()
    path = f"/detect?model=busy&threshold={rig.HOLD}"
    wires = [Wire(rigged, request(SMALL, path)) for _ in range(4)]
    wait_until(lambda: rigged.metric("detectd_queue_depth", model="busy") == 4)
    statuses = [rigged.detect(SMALL, model=name).status_code for name in ("busy", "quiet")]
    (rig_folder / "hold").unlink()
    assert statuses == [503, 200]
    for wire in wires:
        with wire:
            assert wire.reply().status_code == 200


def test_large_uploads_for_a_slow_model_do_not_hold_up_another(rigged, rig_folder):
    (rig_folder / "hold").touch()
    path, large = f"/detect?model=busy&threshold={rig.HOLD}", SMALL + bytes(900_000)

    def upload(path):
        wire = stack.enter_context(Wire(rigged, request(large, path)))
        for _ in range(20):  # In each round trip, the only front end reads some of the upload.
            rigged.ready()
        return wire

    with ExitStack() as stack:
        stack.callback((rig_folder / "hold").unlink, missing_ok=True)
        held = upload(path)
        wait_until(lambda: rigged.metric("detectd_queue_depth", model="busy") == 1)
        time.sleep(1)  # Now its queue counts as slow.
        leaving = upload(path)
        wait_until(lambda: rigged.metric("detectd_queue_depth", model="busy") == 2)
        waiting, quiet = upload(path), upload("/detect?model=quiet")
        leaving.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        leaving.socket.close()  # The memory that this frees is offered to `waiting` first.
        assert (waiting.reply().status_code, quiet.reply().status_code) == (503, 200)
        (rig_folder / "hold").unlink()
        assert held.reply().status_code == 200


def test_a_manifests_threshold_is_the_default_on_every_interface(rigged, folder):
    def over_http(**query):
        return len(rigged.detect(SMALL, model="quiet", **query).json()["detections"])

    low, usual = over_http(threshold=0.02), over_http(threshold=0.5)
    assert over_http() == low > max(usual, over_http(threshold=0.4))
    assert len(rigged.detect(SMALL, model="busy").json()["detections"]) == usual
    for address in (rigged.url, rigged.grpc_address):
        with Client(address) as client:
            assert len(client.detect(SMALL, model="quiet")) == low
            assert len(next(client.stream([SMALL], model="quiet")).detections) == low
    with Detector(folder / "quiet", backend="cpu") as detector:
        assert len(detector.detect(SMALL)) == low
    tensor = {"name": "image", "datatype": "UINT8", "shape": [len(SMALL)], "data": list(SMALL)}
    kserve = {"inputs": [tensor], "outputs": [{"name": "count"}]}
    reply = rigged.http.post("/v2/models/quiet/infer", json=kserve).json()
    assert reply["outputs"][0]["data"] == [low]

    def over_deepstack(model, **fields):
        reply = rigged.http.post(f"/v1/vision/custom/{model}", files={"image": SMALL}, data=fields)
        return reply.json()["predictions"]

    assert over_deepstack("quiet") == over_deepstack("quiet", min_confidence="0.02")
    assert over_deepstack("quiet") != over_deepstack("busy")
    assert over_deepstack("busy") == over_deepstack("busy", min_confidence="0.4")


def test_requests_are_counted_and_logged_with_their_model_and_trace(rigged):
    def counts():
        return [
            rigged.metric(f"detectd_{name}", model=model)
            for name in ("requests_total", "request_duration_seconds_count", "images_total")
            for model in ("quiet", "")
        ]

    trace, before, pb = "4bf92f3577b34da6a3ce929d0e0e4736", counts(), protos.load("detectd")
    traced = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01", "x-request-id": "traced"}
    rigged.http.post("/detect?model=quiet", content=SMALL, headers=traced)
    with grpc.insecure_channel(rigged.grpc_address) as channel:
        frame = pb.Frame(image=SMALL, model="quiet").SerializeToString()
        channel.unary_unary("/detectd.v1.Detector/Detect")(frame, metadata=list(traced.items()))
    rigged.http.post("/detect?model=other", content=SMALL, headers=traced | {"traceparent": "00-x"})

    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 2, 1, 2, 0]
    lines = [line for line in rigged.log() if line.get("request_id") == "traced"]
    assert [(line.get("model"), line.get("trace_id"), line["status"]) for line in lines] == [
        ("quiet", trace, 200),
        ("quiet", trace, 200),
        (None, None, 404),
    ]


def test_the_client_lists_the_models_over_either_protocol(rigged):
    with Client(rigged.url) as over_http, Client(rigged.grpc_address) as over_grpc:
        busy, quiet = over_grpc.models()
        assert over_http.models() == [busy, quiet]
    assert (busy.name, busy.threshold, quiet.name, quiet.threshold) == ("busy", 0.5, "quiet", 0.02)
    assert (quiet.labels, quiet.width, quiet.height) == (("background", "cat", "dog"), 16, 16)


def test_an_input_of_48_mb_is_answered_and_its_model_is_freed_when_removed(rigged, folder):
    def tables():
        """Each model that the worker holds keeps a metric table mapped."""
        (worker,) = rigged.workers()
        return sum("detectd-metrics" in part.path for part in worker.memory_maps(grouped=False))

    before = tables()
    network = TINY_SSD.replace("dim: 16 dim: 16", "dim: 4096 dim: 4096")
    write_model(folder / "huge", network.replace("stride: 4", "stride: 1024"))
    assert reload(rigged)
    assert rigged.detect(portrait(64, 64, "PNG"), model="huge").status_code == 200
    assert tables() > before
    shutil.rmtree(folder / "huge")
    assert reload(rigged)
    wait_until(lambda: tables() <= before)


def test_models_and_metrics_carry_the_digest_of_the_weights(rigged, folder):
    digest = hashlib.sha256((folder / "busy" / "model.caffemodel").read_bytes()).hexdigest()
    assert listing(rigged)["models"][0]["digest"] == f"sha256:{digest}"
    assert rigged.metric("detectd_model_info", model="busy", digest=f"sha256:{digest}") == 1
