"""Closed-loop load on gRPC streams: detectd's DetectStream, or any server's ModelStreamInfer.

    python -m benchmarks.grpc_load 127.0.0.1:8001 frames/ --streams 16 --window 32

Each stream has a connection of its own, and keeps `window` frames in flight. Frames are
serialized beforehand, so that the load takes little of the CPU that it shares with the server.
Prints one JSON object. Only replies without an error count, after the warm-up.
"""

import argparse
import itertools
import json
import multiprocessing
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from detectd import protos

GRACE_SECONDS = 30  # for the frames still in flight when the time is up


@dataclass(frozen=True)
class Load:
    address: str
    images: Path  # a file, or a folder of them
    protocol: str = "detectd"  # or "kserve"
    model: str = ""
    streams: int = 16
    window: int = 32
    processes: int = 4
    seconds: float = 3.0
    warmup: float = 0.5
    datatype: str = "BYTES"  # of kserve's input: BYTES [1, 1], or UINT8 [1, length]
    max_detections: int = 0  # 0 leaves it to the server


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    detections: int = 0
    errors: list[str] = field(default_factory=list)


class DetectStream:
    method = "/detectd.v1.Detector/DetectStream"

    def __init__(self, load: Load) -> None:
        self.load, self.pb = load, protos.load("detectd")

    def request(self, id: int, image: bytes) -> Any:
        limit = self.load.max_detections or None
        return self.pb.Frame(id=id, image=image, model=self.load.model, max_detections=limit)

    def reply(self, data: bytes) -> tuple[int, int, str]:
        """Its id, its number of boxes, and its error if any."""
        result = self.pb.Result.FromString(data)
        return result.id, len(result.detections), "" if result.width else result.error.message


class ModelStreamInfer:
    method = "/inference.GRPCInferenceService/ModelStreamInfer"

    def __init__(self, load: Load) -> None:
        self.load, self.pb = load, protos.load("inference")

    def request(self, id: int, image: bytes) -> Any:
        load = self.load
        whole = load.datatype == "UINT8"
        request = self.pb.ModelInferRequest(id=str(id), model_name=load.model)
        request.inputs.add(
            name="image", datatype=load.datatype, shape=[1, len(image) if whole else 1]
        )
        request.raw_input_contents.append(image if whole else struct.pack("<I", len(image)) + image)
        if load.max_detections:
            request.parameters["max_detections"].int64_param = load.max_detections
        return request

    def reply(self, data: bytes) -> tuple[int, int, str]:
        reply = self.pb.ModelStreamInferResponse.FromString(data)
        response = reply.infer_response
        id, raw = int(response.id or -1), response.raw_output_contents
        if reply.error_message or not raw:
            return id, 0, reply.error_message or "a reply with no outputs"
        counts = (raw[i] for i, output in enumerate(response.outputs) if output.name == "count")
        return id, int.from_bytes(next(counts, b"")[:4], "little"), ""


PROTOCOLS = {"detectd": DetectStream, "kserve": ModelStreamInfer}


def run(load: Load) -> dict[str, Any]:
    processes = min(load.processes, load.streams)
    shares = [len(range(first, load.streams, processes)) for first in range(processes)]
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(processes, timeout=60)
    with ProcessPoolExecutor(processes, context, _keep, (together,)) as pool:
        parts = list(pool.map(_process, itertools.repeat(load), shares))
    tallies = [tally for part, _ in parts for tally in part]
    latencies = np.concatenate([tally.latencies for tally in tallies]) * 1000
    errors = [error for tally in tallies for error in tally.errors]
    good = len(latencies)
    median, p99 = np.percentile(latencies, [50, 99]).round(2).tolist() if good else (None, None)
    rates = [round(len(tally.latencies) / load.seconds) for tally in tallies]
    return {
        "protocol": load.protocol,
        "streams": load.streams,
        "window": load.window,
        "images_per_second": round(good / load.seconds, 1),
        "median_ms": median,
        "p99_ms": p99,
        "replies": good,
        "detections": sum(tally.detections for tally in tallies),
        "errors": len(errors),
        "first_error": errors[0] if errors else None,
        "slowest_stream": min(rates),
        "fastest_stream": max(rates),
        "load_cores": round(sum(cpu for _, cpu in parts) / (load.warmup + load.seconds), 2),
    }


def _keep(barrier: Any) -> None:
    """A barrier can reach a worker only as it starts."""
    global _together
    _together = barrier


def _process(load: Load, streams: int) -> tuple[list[Tally], float]:
    protocol = PROTOCOLS[load.protocol](load)
    paths = sorted(load.images.iterdir()) if load.images.is_dir() else [load.images]
    images = itertools.cycle([path.read_bytes() for path in paths])
    # Ids repeat, but seldom enough that no two in flight are the same.
    ids = range(max(len(paths), 4 * load.window))
    requests = [protocol.request(id, next(images)).SerializeToString() for id in ids]
    _together.wait()
    start, cpu = time.perf_counter() + load.warmup, time.process_time()
    with ThreadPoolExecutor(streams) as pool:
        tallies = list(pool.map(lambda _: _stream(load, protocol, requests, start), range(streams)))
    return tallies, time.process_time() - cpu


def _stream(load: Load, protocol: Any, requests: list[bytes], start: float) -> Tally:
    end = start + load.seconds
    room = threading.Semaphore(load.window)
    sent: dict[int, float] = {}
    tally = Tally()

    def send() -> Iterator[bytes]:
        for id, request in itertools.cycle(enumerate(requests)):
            room.acquire(timeout=load.warmup + load.seconds + GRACE_SECONDS)
            if (now := time.perf_counter()) >= end:
                return
            if sent.setdefault(id, now) is now:
                yield request
            else:  # a server that answers out of order still has this id
                room.release()

    with grpc.insecure_channel(load.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        timeout = load.warmup + load.seconds + GRACE_SECONDS
        try:
            for data in channel.stream_stream(protocol.method)(send(), timeout):
                now = time.perf_counter()
                id, boxes, error = protocol.reply(data)
                asked = sent.pop(id, None)
                room.release()
                if error or asked is None:
                    tally.errors.append(error or f"a reply to {id}, which was not in flight")
                elif start <= now < end:
                    tally.latencies.append(now - asked)
                    tally.detections += boxes
        except grpc.RpcError as error:
            tally.errors.append(f"{error.code().name}: {error.details()}")
    tally.errors += ["a frame with no reply"] * len(sent)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for option in fields(Load):
        if option.name in ("address", "images"):
            parser.add_argument(option.name, type=option.type)
        else:
            flag = "--" + option.name.replace("_", "-")
            parser.add_argument(flag, type=option.type, default=option.default, help="%(default)r")
    result = run(Load(**vars(parser.parse_args())))
    print(json.dumps(result))
    raise SystemExit(bool(result["errors"]))


if __name__ == "__main__":
    main()
