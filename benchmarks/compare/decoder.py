"""The hardware JPEG decoder alone, which is the ceiling of a server that has no other.

    python -m benchmarks.compare.decoder FOLDER...

Prints a JSON list: images/s on each folder's baseline JPEGs.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from threading import Barrier

import numpy as np
import pycuda.driver as cuda

from benchmarks.compare import inputs
from benchmarks.compare.peers.gpu import IMAGE_ROW
from benchmarks.compare.peers.nvjpeg import NvJpeg
from detectd.backends.tensorrt.device import Gpu, new_stream
from detectd.images.header import read_header
from detectd_plugins.launch import round_up

# It takes 7 images at a time, and is quickest with two batches in flight.
BATCH, IN_FLIGHT = 28, 2
SECONDS = 0.5


def rate(gpu: Gpu, files: list[bytes], together: Barrier, decoder: NvJpeg) -> float:
    headers = [read_header(file) for file in files]
    table = np.array([(0, one.width, one.height, 3 * one.width) for one in headers], IMAGE_ROW)
    slot = round_up(int((table["pitch"] * table["height"]).max()), 256)
    with gpu.current():
        stream, pixels, batches = new_stream(), cuda.mem_alloc(BATCH * slot), []
        for first in range(0, len(files), BATCH):
            chosen = np.arange(first, first + BATCH) % len(files)
            rows = table[chosen]
            rows["pixels"] = int(pixels) + slot * np.arange(BATCH)
            batches.append(([files[index] for index in chosen], rows))
        for batch in batches:  # its buffers grow
            decoder.decode(*batch, stream)
            stream.synchronize()
        together.wait(30)
        count, start, endless = 0, time.perf_counter(), cycle(batches)
        while (elapsed := time.perf_counter() - start) < SECONDS:
            decoder.decode(*next(endless), stream)
            stream.synchronize()
            count += BATCH
        pixels.free()
    return count / elapsed


def main() -> None:
    gpu, rates = Gpu(0), []
    with gpu.current():
        decoders = [NvJpeg() for _ in range(IN_FLIGHT)]
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        for folder in sys.argv[1:]:
            files = [file for file in inputs.read(Path(folder)) if read_header(file).baseline]
            rates.append(sum(pool.map(partial(rate, gpu, files, Barrier(IN_FLIGHT)), decoders)))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
