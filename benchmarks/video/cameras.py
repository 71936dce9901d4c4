"""Live cameras through a server: how long from each packet to its tracked result?

    python -m benchmarks.video.cameras [--cameras 120] [--seconds 5]

It starts its own server on loopback. Each camera is a gRPC connection that sends 1080p H.264 at
30 frames/s, whether or not results come back. A packet's time counts from when it was due.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

from benchmarks import usage
from benchmarks.video import clips
from detectd.media.video.packets import Packet
from harness.clips import FPS, METHOD, as_messages, pb
from harness.samples import SHARED_DATA
from harness.server import Server

PROCESSES = 4
# The cameras start one after another over this time, so their key frames do not come together.
STAGGER_SECONDS = clips.KEY_INTERVAL / FPS
WARM_UP_SECONDS = STAGGER_SECONDS + 0.5
GRACE_SECONDS = 30
LATEST_SECONDS = 2  # What has no result this long after the last packet counts as unanswered.


class Load(NamedTuple):
    address: str
    packets: list[Packet]
    cameras: int
    seconds: float
    barrier: Any  # It is passed once every camera's stream is open.


class Camera:
    def __init__(self, load: Load, index: int) -> None:
        self._load, self._delay = (
            load,
            STAGGER_SECONDS * (index + index / load.cameras) / load.cameras,
        )
        self._channel = grpc.aio.insecure_channel(
            load.address, [("grpc.use_local_subchannel_pool", 1)]
        )
        self._call = self._channel.stream_stream(METHOD, None, pb.Result.FromString)(
            timeout=2 * GRACE_SECONDS + load.seconds
        )
        self.latencies: list[float] = []
        self.counts: Counter[str] = Counter()

    async def open(self) -> None:
        first = as_messages(self._load.packets[:1], live=True, track=True)[0]
        await self._call.write(first.SerializeToString())
        await self._call.read()

    async def run(self, start: float, messages: list[bytes]) -> None:
        """`messages` are the clip's packets, with no id and no time."""
        measured = start + WARM_UP_SECONDS
        due = np.arange(start + self._delay, measured + self._load.seconds, 1 / FPS).tolist()
        self.counts["sent"] = sum(when >= measured for when in due)
        sender = asyncio.create_task(self._send(due, messages))
        with suppress(TimeoutError):
            async with asyncio.timeout(due[-1] + LATEST_SECONDS - time.monotonic()):
                for _ in due:
                    result = await self._call.read()
                    if due[result.id - 1] >= measured:
                        self._count(result, time.monotonic() - due[result.id - 1])
        sender.cancel()

    async def close(self) -> None:
        await self._channel.close()

    def _count(self, result: Any, seconds: float) -> None:
        if result.dropped or result.HasField("error"):
            self.counts["skipped" if result.dropped else "errors"] += 1
        else:
            self.latencies.append(seconds)
            self.counts["tracked boxes"] += sum(each.track_id > 0 for each in result.detections)

    async def _send(self, due: list[float], messages: list[bytes]) -> None:
        for number, when in enumerate(due, 1):
            await asyncio.sleep(when - time.monotonic())
            # Protobuf merges messages that follow each other.
            stamp = pb.Frame(id=number, packet=pb.Packet(time=number / FPS)).SerializeToString()
            await self._call.write(messages[number % len(messages)] + stamp)


def play(load: Load, indices: range) -> tuple[list[float], Counter[str]]:
    """Run some of the cameras, in a process of their own."""
    messages = [pb.Frame(packet=pb.Packet(data=p.data)).SerializeToString() for p in load.packets]

    async def run() -> list[Camera]:
        cameras = [Camera(load, index) for index in indices]
        await asyncio.gather(*(camera.open() for camera in cameras))
        await asyncio.to_thread(load.barrier.wait, GRACE_SECONDS)
        start = time.monotonic()
        await asyncio.gather(*(camera.run(start, messages) for camera in cameras))
        await asyncio.gather(*(camera.close() for camera in cameras))
        return cameras

    cameras = asyncio.run(run())
    latencies = itertools.chain.from_iterable(camera.latencies for camera in cameras)
    return list(latencies), sum((camera.counts for camera in cameras), Counter())


def measure(server: Server, packets: list[Packet], cameras: int, seconds: float) -> dict[str, Any]:
    def decoded() -> Counter[str]:
        frames = (s for s in server.samples() if s.name == "detectd_video_frames_total")
        return Counter({sample.labels["decoder"]: int(sample.value) for sample in frames})

    context, processes = multiprocessing.get_context("spawn"), min(PROCESSES, cameras)
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        load = Load(server.grpc_address, packets, cameras, seconds, manager.Barrier(processes + 1))
        before, began = decoded(), time.monotonic()
        parts = [pool.submit(play, load, range(n, cameras, processes)) for n in range(processes)]
        load.barrier.wait(GRACE_SECONDS)
        opening = time.monotonic() - began
        time.sleep(WARM_UP_SECONDS)
        groups = {"worker cores": server.workers(), "front end cores": server.frontends()}
        cpu = {name: usage.cpu_seconds(group) for name, group in groups.items()}
        time.sleep(seconds / 2)
        busy = usage.gpu_busy()
        time.sleep(seconds / 2)
        used = {
            name: round((usage.cpu_seconds(groups[name]) - cpu[name]) / seconds, 1) for name in cpu
        }
        used |= busy
        results = [part.result() for part in parts]
    latencies = 1000 * np.concatenate([each for each, _ in results])
    counts = sum((each for _, each in results), Counter())
    percentiles = np.percentile(latencies if len(latencies) else [np.nan], (50, 99, 100)).round(1)
    return {
        "cameras": cameras,
        "Mbit/s each": clips.megabits(packets),
        "seconds to open": round(opening, 1),
        "answered": len(latencies),
        **{name: counts[name] for name in ("sent", "skipped", "errors", "tracked boxes")},
        **dict(zip(("p50 ms", "p99 ms", "most ms"), percentiles.tolist(), strict=True)),
        "decoded by": dict(decoded() - before),
        **used,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, default=SHARED_DATA / "onnx/yolo11n.onnx")
    parser.add_argument("--backend", choices=("tensorrt", "cpu"), default="tensorrt")
    parser.add_argument("--cameras", type=int, nargs="+", default=[120])
    parser.add_argument("--workers-per-gpu", type=int)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the clip for reuse")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        packets = clips.clip("h264", 0, options.keep or Path(scratch))
    settings = {"backend": options.backend, "workers_per_gpu": options.workers_per_gpu}
    with Server(options.model, **settings) as server:
        for cameras in options.cameras:
            report = measure(server, packets, cameras, options.seconds)
            print(json.dumps(report | {"gpu": usage.gpu_name()}), flush=True)


if __name__ == "__main__":
    main()
