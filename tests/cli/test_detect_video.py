"""`detectd detect` on video files."""

import json
import os
import threading
from contextlib import suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import psutil
import pytest

from detectd.errors import BadRequest, Overloaded
from detectd.media.video.demux import Demuxer
from detectd.pipeline.helpers import Slot
from detectd.pipeline.runners import InProcess, OnServer, processes_for
from harness.clips import grays, moving_face
from harness.samples import photo
from harness.server import shared_server
from harness.video_files import damage, read_video, write_video
from tests.cli.helpers import detect, lines


def drifting(count):
    """Pictures in which the face moves 8 pixels to the right each time."""
    return [np.roll(photo("astronaut")[:400], 8 * i, axis=1) for i in range(count)]


@pytest.mark.parametrize("encoder", ["mjpeg", "libx264"])
def test_a_video_gives_a_line_and_a_drawn_frame_for_each_frame(where, encoder, tmp_path):
    b_frames = 2 if encoder == "libx264" else 0
    path = write_video(tmp_path / "walk.avi", drifting(6), encoder, max_b_frames=b_frames)
    result = detect(path, "--draw", tmp_path / "out", *where)
    assert result.exit_code == 0
    assert [(line["frame"], line["time"]) for line in lines(result)] == [
        (i, i / 10) for i in range(6)
    ]
    boxes = np.array([line["detections"][0]["box"] for line in lines(result)])
    assert boxes[:, 0] - boxes[0, 0] == pytest.approx(8 * np.arange(6), abs=4)
    assert "track_id" not in result.stdout
    assert "wall_time" not in result.stdout

    drawn = cv2.VideoCapture(str(tmp_path / "out" / "walk.avi.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (6, 10)
    for original, (x1, y1, _, y2) in zip(drifting(6), boxes.round().astype(int), strict=True):
        change = np.abs(drawn.read()[1][..., ::-1] - original.astype(int))
        assert change[300:].mean() < 10 < change[y1:y2, x1].mean() / 3


@pytest.mark.parametrize("name", ["libsvtav1.mp4", "libvpx-vp9.webm", "mpeg4.avi"])
def test_other_codecs_are_thinned_by_fps(where, name, tmp_path):
    path = write_video(tmp_path / name, moving_face(8), name.partition(".")[0])
    found = lines(detect(path, "--fps", 2, *where))
    assert [(line["frame"], line["time"], len(line["detections"])) for line in found] == [
        *((0, 0, 1), (5, 0.5, 1))
    ]


def test_damage_costs_its_own_frames_and_the_exit_status(where, tmp_path):
    path = damage(write_video(tmp_path / "a.mp4", grays(20), gop_size=5), 9)
    result = detect(path, "--fps", 1, "--draw", tmp_path / "out", *where)
    assert result.exit_code == 1
    assert [(line["frame"], "error" in line) for line in lines(result)] == [
        *((0, False), (9, True), (10, False))
    ]
    assert f"error: {path}: frame 9: " in result.stderr
    assert [time for time, _ in read_video(tmp_path / "out" / "a.mp4")] == [0, 1]


def test_a_file_that_is_cut_short_gives_its_frames_and_an_error(where, tmp_path):
    path = write_video(tmp_path / "a.mp4", grays(20), muxer={"movflags": "faststart"})
    with av.open(path) as container:
        os.truncate(path, container.streams.video[0].index_entries[12].pos)
    result = detect(path, "--fps", 1, *where)
    *frames, last = lines(result)
    assert (result.exit_code, [line["frame"] for line in frames]) == (1, [0, 10])
    assert last == {
        "source": str(path),
        "error": "the file is cut short: it has 12 of its 20 frames",
    }


def test_each_video_has_its_own_tracks(where, tmp_path):
    paths = [
        write_video(tmp_path / f"{encoder}.mkv", moving_face(3), encoder)
        for encoder in ("libx264", "mjpeg")
    ]
    if where[1] == shared_server().url:
        with pytest.raises(BadRequest, match="needs gRPC"):
            detect(*paths, "--track", *where)
        return
    found = lines(detect(*paths, "--track", *where))
    assert [[each["track_id"] for each in line["detections"]] for line in found] == [[1]] * 6


def test_coco_results_name_the_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_face(2))
    entries = json.loads(detect(path, "--format", "coco", "--track").stdout)
    assert [(each["image_id"], each["track_id"]) for each in entries] == [
        *((f"{path}#0", 1), (f"{path}#1", 1))
    ]


def test_videos_are_read_at_the_same_time(tmp_path):
    data = write_video(tmp_path / "a.mkv", grays(1)).read_bytes()
    pipes = [tmp_path / f"{number}.mkv" for number in range(3)]
    for pipe in pipes:
        os.mkfifo(pipe)
    # Nothing comes through a pipe until those after it have been read.
    writer = threading.Thread(target=lambda: [pipe.write_bytes(data) for pipe in pipes[::-1]])
    writer.start()
    assert {line["source"] for line in lines(detect(*pipes))} == set(map(str, pipes))


@pytest.mark.parametrize("room", [0, 1])
def test_a_file_waits_for_room_while_others_are_using_it(room, tmp_path, monkeypatch):
    places, video = threading.Semaphore(room), InProcess.video

    def limited(runner, source):
        if not places.acquire(blocking=False):
            raise Overloaded("no room")
        yield from video(runner, source)
        places.release()

    monkeypatch.setattr(InProcess, "video", limited)
    paths = [write_video(tmp_path / f"{number}.mp4", grays(1)) for number in range(5)]
    outcomes = [line.get("error") for line in lines(detect(*paths, "--draw", tmp_path / "out"))]
    assert outcomes == [None if room else "no room"] * 5
    assert sorted(path.name for path in tmp_path.glob("out/*")) == [p.name for p in paths] * room


def test_files_give_the_same_lines_when_child_processes_demux_them(tmp_path, monkeypatch):
    words = [write_video(tmp_path / f"{number}.mp4", grays(2)) for number in range(2)]
    words += ["--server", shared_server().grpc_address]
    expected = sorted(detect(*words).stdout.splitlines())
    monkeypatch.setattr(OnServer, "demuxes_apart", True)  # as the runner of a local GPU does
    monkeypatch.delattr(Demuxer, "packets")
    assert sorted(detect(*words).stdout.splitlines()) == expected
    assert len(expected) == 4


def test_odd_file_names_are_read_and_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"cam1:front.mp4", "caf\udce9.mp4"}
    result = detect(*(write_video(name, grays(1)) for name in names), "--draw", "out:1")
    assert (result.exit_code, {line["source"] for line in lines(result)}) == (0, names)
    assert {path.name for path in (tmp_path / "out:1").iterdir() if read_video(path)} == names


@pytest.mark.parametrize(("degrees", "drawn_shape"), [(0, Fraction(2)), (90, Fraction(1, 2))])
def test_a_drawing_keeps_the_timing_and_pixel_shape(degrees, drawn_shape, tmp_path):
    times = [0, 0.1, 2, 5]
    path = write_video(
        tmp_path / "a.mp4",
        grays(4),
        times=times,
        sample_aspect_ratio=Fraction(2),
        prepare=lambda _, stream: stream.set_display_rotation(degrees),
    )
    assert detect(path, "--draw", tmp_path / "out").exit_code == 0
    assert [time for time, _ in read_video(tmp_path / "out" / "a.mp4")] == times
    with av.open(path) as original, av.open(tmp_path / "out" / "a.mp4") as drawn:
        assert drawn.duration == original.duration
        assert drawn.streams.video[0].sample_aspect_ratio == drawn_shape


def test_a_full_disk_fails_the_command_and_stops_no_detection(tmp_path):
    paths = [write_video(tmp_path / name, grays(3)) for name in ("a.mp4", "b.mp4")]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a.mp4").symlink_to("/dev/full")
    result = detect(*paths, "--draw", tmp_path / "out")
    assert (result.exit_code, len(lines(result))) == (1, 6)
    assert result.stderr.count("No space left on device") == 1
    assert len(read_video(tmp_path / "out" / "b.mp4")) == 3


@pytest.fixture
def with_a_helper(tmp_path, monkeypatch):
    """A pipe, on which this process waits until its helper is done with the second file."""
    monkeypatch.setenv("DETECTD_PROCESSES", "2")
    pipe, path = tmp_path / "a.mkv", write_video(tmp_path / "b.mp4", grays(6), gop_size=3)
    data = write_video(tmp_path / "data.mkv", grays(1)).read_bytes()
    os.mkfifo(pipe)
    play = Slot.play

    def play_and_release(slot, task, report):
        try:
            return play(slot, task, report)
        finally:
            pipe.write_bytes(data)

    monkeypatch.setattr(Slot, "play", play_and_release)
    return pipe, damage(path, 2)


def test_a_helper_process_reports_and_draws_as_this_one_does(with_a_helper, tmp_path, monkeypatch):
    pipe, path = with_a_helper
    options = "--track", "--threshold", 0.05, "--draw", tmp_path / "out"
    result = detect(pipe, path, *options)
    assert len(read_video(tmp_path / "out" / "b.mp4")) == 5
    monkeypatch.undo()
    alone = detect(path, *options)
    assert lines(result)[:-1] == lines(alone)
    assert (result.exit_code, result.stderr) == (1, alone.stderr)


@pytest.mark.parametrize(
    ("engines", "cores", "files", "processes"),
    [(0, 16, 16, 1), (2, 16, 16, 1), (7, 16, 2, 1), (7, 16, 4, 2), (7, 16, 16, 4), (7, 4, 16, 2)],
)
def test_a_process_is_added_for_every_two_busy_decoders(engines, cores, files, processes):
    assert processes_for(files, engines, cores) == processes


@pytest.mark.gpu
def test_a_helper_process_decodes_on_the_gpu_as_this_one_does(with_a_helper, monkeypatch):
    pipe, path = with_a_helper
    options = "--backend", "tensorrt", "--threshold", 0.9
    write_video(path, moving_face(6))
    helped = lines(detect(pipe, path, *options))[:-1]
    monkeypatch.undo()
    alone = lines(detect(path, *options))
    assert len(helped) == len(alone) == 6
    for ours, theirs in zip(helped, alone, strict=True):
        [face], [other] = ours["detections"], theirs["detections"]
        assert face["box"] == pytest.approx(other["box"], abs=1)


def test_a_helper_that_dies_costs_only_its_own_file(with_a_helper, monkeypatch):
    play = Slot.play

    def kill_helper_first(*arguments):
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if "detectd.pipeline.helpers" in child.cmdline():
                    child.kill()
        return play(*arguments)

    monkeypatch.setattr(Slot, "play", kill_helper_first)
    result = detect(*with_a_helper)
    last = {line["source"]: line.get("error") for line in lines(result)}
    assert result.exit_code == 1
    assert last[str(with_a_helper[0])] is None
    assert "has died" in last[str(with_a_helper[1])]
