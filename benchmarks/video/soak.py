"""A bounded soak of video streams that are opened, damaged and cut.

    python -m benchmarks.video.soak --backend tensorrt --rounds 10 --streams 100

It starts its own server with res10, on loopback. Some streams show a face, and are held to the box
that they gave alone. The others show none and are damaged, and no face may ever appear in them. It
fails on a wrong or missing result, and on growth in memory or descriptors between rounds.
"""

import argparse
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
import numpy as np

from benchmarks import usage
from benchmarks.soak import settled
from detectd.media.video.packets import Packet
from harness.clips import as_messages, detect_stream, encode_clip, moving_face, with_format
from harness.samples import iou
from harness.server import Server, wait_until

FRAMES, KEY_INTERVAL = 8, 4
SIZES = (320, 256), (448, 320)
AT_ONCE = 16
THRESHOLD = 0.9  # res10 gives the face more than this, and damage far less.
SLACK = {"host_mb": 96, "gpu_mb": 16, "descriptors": 2}


class Clip(NamedTuple):
    face: list[Packet]
    blank: list[Packet]  # It has the face's codec and size, so it gets the same decoder memory.
    boxes: list[Any]


def make_clips(channel: grpc.Channel) -> list[Clip]:
    clips = []
    for codec, b_frames in ("h264", 0), ("h264", 2), ("hevc", 2), ("av1", 0):
        for width, height in SIZES:
            noise = np.random.default_rng(0).integers(90, 110, (FRAMES, height, width, 3), np.uint8)
            face, blank = (
                encode_clip(pictures, codec, key_interval=KEY_INTERVAL, b_frames=b_frames)
                for pictures in (moving_face(FRAMES, width, height), noise)
            )
            results = detect_stream(channel, as_messages(face, threshold=THRESHOLD))
            clips.append(Clip(face, blank, [result.detections[0].box for result in results]))
    return clips


def damaged(packets: list[Packet], chance: random.Random) -> list[Packet]:
    """Cut short, overwrite or leave out some packets, which may include the first key frame."""
    format, packets = packets[0].format, list(packets)
    for index in sorted({0, *chance.sample(range(FRAMES), 3)}, reverse=True):
        data = packets[index].data
        at = chance.randrange(len(data))
        choices = data, data[:at], data[:at] + chance.randbytes(64) + data[at + 64 :], None
        if (data := chance.choice(choices)) is None:
            del packets[index]
        else:
            packets[index] = packets[index]._replace(data=data)
    return with_format(packets, format)


def run_stream(channel: grpc.Channel, clips: list[Clip], seed: int) -> str:
    """Run one stream of a kind that the seed picks. Returns that kind, or what went wrong."""
    chance = random.Random(seed)
    clip, kind = chance.choice(clips), chance.choice(["whole", "damaged", "damaged", "cut"])
    packets = damaged(clip.blank, chance) if kind == "damaged" else clip.face
    call = detect_stream(channel, as_messages(packets, threshold=THRESHOLD))
    try:
        if kind == "cut":
            next(call)
            call.cancel()
            return kind
        results = list(call)
    except grpc.RpcError as error:
        # Damage can turn a stream's header into that of a huge picture.
        return "refused" if "megapixels" in str(error) else f"fault: {error.details()}"
    if sorted(result.id for result in results) != sorted(packet.id for packet in packets):
        return f"fault: a {kind} stream did not get one result for each frame"
    if kind == "damaged":
        return "fault: a face in a blank stream" if any(r.detections for r in results) else kind
    pairs = zip(results, clip.boxes, strict=True)
    right = all(r.detections and iou(r.detections[0].box, box) > 0.95 for r, box in pairs)
    return kind if right else "fault: a whole stream's boxes changed"


def soak(server: Server, rounds: int, streams: int) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    readings = []
    with grpc.insecure_channel(server.grpc_address) as channel, ThreadPoolExecutor(AT_ONCE) as pool:
        clips = make_clips(channel)
        for first in range(0, rounds * streams, streams):
            seeds = range(first, first + streams)
            outcomes.update(pool.map(lambda seed: run_stream(channel, clips, seed), seeds))
            wait_until(lambda: not server.metric("detectd_video_streams"))
            readings.append(settled(server)._asdict())
            if own := usage.gpu_mb(server.workers()):  # It leaves out the GPU's other users.
                readings[-1]["gpu_mb"] = round(own)
    faults = [outcome for outcome in outcomes if outcome.startswith("fault")]
    if server.metric("detectd_restarts_total"):
        faults.append("fault: a process died")
    middle, last = readings[(len(readings) - 1) // 2], readings[-1]
    faults += [f"fault: {name} grew" for name in SLACK if last[name] > middle[name] + SLACK[name]]
    workers = len(server.workers())
    return {"streams": outcomes, "workers": workers, "readings": readings, "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=("tensorrt", "cpu"), default="tensorrt")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--streams", type=int, default=100, help="in each round")
    options = parser.parse_args()
    with Server(backend=options.backend, frontends=2, max_batch=4) as server:
        report = soak(server, options.rounds, options.streams)
    print(json.dumps(report))
    raise SystemExit(bool(report["faults"]))


if __name__ == "__main__":
    main()
