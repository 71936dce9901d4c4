"""A stream's results, its pace and its limits. The test itself plays the part of the lanes."""

import ctypes
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue

import numpy as np
import pytest

from detectd.detection import Query
from detectd.errors import BackendError, BadImage, Overloaded, Unavailable
from detectd.media.frames import FRAME, Kind, fitted_frame
from detectd.media.video.packets import StreamOptions
from detectd.models.info import InputSpec, ModelInfo
from detectd.runtime.interface import Outcome
from detectd.streams import queue, session, usage
from detectd.streams.decoders import Decoders, Limits
from detectd.streams.local import LocalStreams
from harness.clips import FPS, encode_clip, gray_level, grays, with_format
from harness.server import wait_until
from tests.media.video.decoding import decode

LIVE = StreamOptions(live=True)


class Brightness:
    """A backend whose one box has the frame's gray level, in thousandths, as its score."""

    name, max_batch, batch_sizes = "cpu", 2, ()

    def __init__(self, name="gray"):
        spec = InputSpec(width=8, height=8, channels="rgb", mean=(0,) * 3, scale=(1,) * 3)
        self.info = ModelInfo(name=name, labels=("gray",), input=spec)
        self.lanes = [self, self]

    def run(self, frames):
        levels = [ctypes.string_at(int(address), 1)[0] for address in frames["address"]]
        rows = np.array([[(0, 0, 1, 1, level / 1000, 0)] for level in levels], np.float32)
        return Outcome(rows, np.ones(len(frames), np.int32), np.zeros(len(frames), np.uint8))


@cache
def clip():
    return encode_clip(grays(30), key_interval=10, b_frames=2)


def local(backend):
    idle = SimpleQueue()
    for lane in backend.lanes:
        idle.put(lane)
    return LocalStreams(backend, None, idle)


@pytest.fixture
def streams():
    streams = local(Brightness())
    yield streams
    streams.close()


def answered(results):
    """The ids of the results that have answers, having checked that each is for its own frame."""
    found = [result for result in results if result.answer]
    for result in found:
        assert result.answer.rows[0, 4] * 1000 == pytest.approx(gray_level(result.id), abs=3)
    return [result.id for result in found]


class ByHand:
    """Sessions on one queue, which moves only when the test calls `run_batch`."""

    def __init__(self, limits=None):
        self.backend, self.decoders = Brightness(), Decoders(None, limits or Limits())
        self.decoders.cores = 1  # so that no thread of the decoder holds a frame back
        self.queue = queue.FrameQueue(self.backend, lambda: None)
        self._readers = ThreadPoolExecutor()

    def start(self, packets, options=None):
        options = options or StreamOptions()
        stream = session.VideoSession(self.decoders, lambda: self.queue, Query(), options)
        return self._readers.submit(list, stream.run(packets))

    def run_batch(self, jobs):
        outcome = self.backend.run(queue.frames_of(jobs))
        queue.finish(jobs, outcome.rows, outcome.counts)

    def results(self, stream):
        def done():
            while jobs := self.queue.take(99):
                self.run_batch(jobs)
            return stream.done()

        wait_until(done)
        return stream.result()


def then(packets, action):
    yield from packets
    action()


def test_each_frame_has_one_result_in_display_order(streams):
    results = list(streams.run(clip(), Query(), StreamOptions()))
    assert answered(results) == [result.number for result in results] == list(range(30))
    assert [result.time for result in results] == [index / FPS for index in range(30)]
    assert {(r.answer.width, r.answer.height, r.decoder) for r in results} == {(192, 160, "cpu")}


def test_frames_with_no_time_are_counted_from_the_frame_rate(streams):
    untimed = [packet._replace(time=None) for packet in clip()]
    results = streams.run(untimed + untimed, Query(), StreamOptions())
    assert [result.time for result in results] == pytest.approx(np.arange(60) / FPS)


@pytest.mark.parametrize(
    ("fps", "kept"), [(5, range(0, 30, 6)), (30, range(30)), (99, range(30)), (0.5, [0])]
)
def test_fps_thins_the_frames_even_if_their_times_are_rounded(streams, fps, kept):
    packets = [packet._replace(time=round(7 + packet.time, 3)) for packet in clip()]
    results = list(streams.run(packets, Query(), StreamOptions(fps=fps)))
    assert answered(results) == list(kept)
    assert len(results) == 30
    assert not any(result.skipped or result.error for result in results)


def test_a_tracked_stream_keeps_its_ids_when_the_decoder_starts_afresh(streams):
    results = streams.run(clip() + clip(), Query(threshold=0.01), StreamOptions(track=True))
    assert [result.answer.track_ids for result in results] == [[1]] * 60


def test_a_failing_source_raises_after_the_frames_that_it_gave(streams):
    def fail():
        raise BadImage("the disk is gone")

    results = streams.run(then(clip(), fail), Query(), StreamOptions())
    assert answered(itertools.islice(results, 30)) == list(range(30))
    with pytest.raises(BadImage, match="disk"):
        next(results)


def test_a_failing_lane_ends_the_stream_with_its_error():
    class Broken(Brightness):
        def run(self, frames):
            raise BackendError("the GPU fell off the bus")

    streams = local(Broken())
    with pytest.raises(BackendError, match="bus"):
        list(streams.run(clip(), Query(), StreamOptions()))
    streams.close()


def test_closing_the_results_stops_the_reading_and_closing_the_model_ends_the_stream(streams):
    before = set(threading.enumerate())
    results = streams.run(itertools.cycle(clip()), Query(), StreamOptions())
    next(results)
    results.close()
    wait_until(lambda: set(threading.enumerate()) <= before)

    results = streams.run(itertools.cycle(clip()), Query(), StreamOptions())
    next(results)
    streams.close()
    with pytest.raises(Unavailable):
        list(results)


def test_a_stream_that_nobody_reads_stops_decoding_and_holds_up_no_other(streams):
    taken = itertools.count()
    endless = (packet for packet, _ in zip(itertools.cycle(clip()), taken, strict=False))
    unread = streams.run(endless, Query(), StreamOptions())
    next(unread)
    for _ in range(20):
        assert len(answered(streams.run(clip(), Query(), StreamOptions()))) == 30
    assert next(taken) < 300
    unread.close()


@pytest.mark.parametrize(
    ("options", "arrived", "detected"),
    [(LIVE, -math.inf, [0]), (LIVE, math.inf, [0, 1, 2]), (StreamOptions(), -math.inf, [0, 1, 2])],
)
def test_a_live_stream_with_a_backlog_of_packets_seldom_detects(
    options, arrived, detected, monkeypatch
):
    monkeypatch.setattr(session, "_BACKLOG_SECONDS", 1000)
    monkeypatch.setattr(session, "LATE_SECONDS", 1000)
    rig, packets = ByHand(), [each._replace(arrived=arrived) for each in encode_clip(grays(3))]
    results = rig.results(rig.start(packets, options))
    assert answered(results) == detected
    assert [result.skipped for result in results] == [id not in detected for id in range(3)]


def test_waiting_frames_fill_up_a_batch_of_still_images():
    backend, idle = Brightness(), SimpleQueue()  # With no idle lane, frames run only with stills.
    backend.batch_sizes = (1, 2)
    streams, still = LocalStreams(backend, None, idle), np.full((8, 8, 3), 7, np.uint8)
    frames = np.array([fitted_frame(Kind.PIXELS, still.ctypes.data, 8, 8, 0.5)], FRAME)
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(list, streams.run(clip()[:4], Query(), StreamOptions()))

        def still_keeps_its_own_result():
            outcome = streams.run_with_video(backend, frames)
            assert outcome.rows[:, 0, 4].tolist() == pytest.approx([0.007])
            return stream.done()

        wait_until(still_keeps_its_own_result)
    assert answered(stream.result()) == [0, 1, 2, 3]
    idle.put(backend)
    streams.close()


def test_streams_share_batches_whose_order_does_not_matter():
    rig = ByHand()
    streams = [rig.start(clip()), rig.start(with_format(clip()[10:], clip()[0].format))]
    wait_until(lambda: len(rig.queue) == 2 * rig.queue.window)
    jobs = rig.queue.take(99)
    rig.run_batch(jobs[::-2])
    rig.run_batch(jobs[-2::-2])
    assert [answered(rig.results(each)) for each in streams] == [[*range(30)], [*range(10, 30)]]


def test_a_live_stream_that_falls_behind_goes_on_decoding_and_keeps_its_newest_frame(monkeypatch):
    monkeypatch.setattr(session, "LATE_SECONDS", 0)
    rig, decoded = ByHand(), threading.Event()
    camera = encode_clip(grays(30))
    stream = rig.start(then(camera, decoded.set), LIVE)
    assert decoded.wait(60)
    results = rig.results(stream)
    assert answered(results) == [29]
    assert [result.skipped for result in results] == [True] * 29 + [False]


def test_a_burst_on_a_live_stream_is_detected_as_far_as_its_window_goes(monkeypatch):
    monkeypatch.setattr(session, "LATE_SECONDS", 999)
    rig, decoded = ByHand(), threading.Event()
    stream = rig.start(then(encode_clip(grays(30)), decoded.set), LIVE)
    assert decoded.wait(60)
    assert answered(rig.results(stream)) == list(range(rig.queue.window))


def test_a_stream_goes_on_with_the_model_that_replaces_its_own():
    rig, halfway, go_on = ByHand(), threading.Event(), threading.Event()
    camera = encode_clip(grays(8))
    stream = rig.start(itertools.chain(then(then(camera[:4], halfway.set), go_on.wait), camera[4:]))
    assert halfway.wait(60)
    old, rig.queue = rig.queue, queue.FrameQueue(Brightness("new"), lambda: None)
    old.close()
    go_on.set()
    rig.run_batch(old.take(99))
    assert [r.answer.model.name for r in rig.results(stream)] == ["gray"] * 4 + ["new"] * 4


@pytest.mark.parametrize("limit", ["streams", "memory"])
def test_a_stream_past_a_limit_is_refused_until_another_ends(limit):
    rig = ByHand(Limits(streams=1) if limit == "streams" else Limits(host_bytes=1))
    first = rig.start(clip())
    wait_until(lambda: len(rig.queue))
    with pytest.raises(Overloaded, match=limit):
        rig.start(clip()).result()
    assert len(rig.results(first)) == len(rig.results(rig.start(clip()))) == 30


def test_processes_that_share_a_usage_table_share_its_budget():
    table = usage.table(usage.create(devices=1))[0]
    ours, theirs = (Decoders(None, Limits(host_bytes=60 << 20), table, row) for row in (0, 1))
    with theirs.lease(live=True) as lease:
        lease.accelerator(clip()[0].format)
        with pytest.raises(Overloaded, match="memory"):
            decode(clip(), ours)
    assert len(decode(clip(), ours)) == 30
    assert not table["bytes"].any()
