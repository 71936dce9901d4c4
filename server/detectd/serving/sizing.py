"""Chooses how many processes to run, and how many cores and how much memory each may use."""

import math
from typing import NamedTuple

from detectd.host import resources
from detectd.runtime.gpu.device import total_memory
from detectd.serving.settings import MAX_FRONTENDS, MB, Settings
from detectd.streams.usage import MOST_PROCESSES

# Beside a GPU, front ends get this share of the cores. The worker and the kernel need the rest.
_CORE_SHARE = 12 / 16
# On the CPU backend, running the model takes far longer than handling HTTP does.
_CORES_PER_CPU_FRONT_END = 16
_MAX_FRONT_ENDS_PER_GPU = 12
# This covers a front end's libraries, its region of the arena, and decoding the largest image.
_MEMORY_PER_FRONT_END = 1536 * MB
# There may be one worker for so many cores, so much host memory, and so much of its GPU's.
_CORES_PER_WORKER, _MEMORY_PER_WORKER, _GPU_MEMORY_PER_WORKER = 4, 4000 * MB, 10_000 * MB


class Sizing(NamedTuple):
    frontends: int
    cores: float  # Each front end decodes images on this many cores.
    memory_budget: int  # Each has this many bytes for uploads and decoding.


def size(settings: Settings, gpus: int) -> Sizing:
    cores, memory = resources.cores(), resources.memory()
    if gpus:
        useful = min(int(cores * _CORE_SHARE), gpus * _MAX_FRONT_ENDS_PER_GPU)
    else:
        useful = math.ceil(cores / _CORES_PER_CPU_FRONT_END)
    frontends = settings.frontends or max(
        1, min(useful, MAX_FRONTENDS, memory // _MEMORY_PER_FRONT_END)
    )
    budget = (settings.memory_budget_mb or 0) * MB or min(memory // 4, frontends * 1024 * MB)
    return Sizing(frontends, cores / frontends, budget // frontends)


def video_workers(settings: Settings, gpus: int) -> list[int]:
    """Return the numbers of the workers that video may add. Numbers go round the devices."""
    by_host = min(resources.cores() // _CORES_PER_WORKER, resources.memory() // _MEMORY_PER_WORKER)
    by_gpu = [total_memory(gpu) // _GPU_MEMORY_PER_WORKER for gpu in range(gpus)] or [1]
    return [
        rank * len(by_gpu) + device
        for rank in range(1, MOST_PROCESSES)
        for device, most in enumerate(by_gpu)
        if rank < (settings.workers_per_gpu or min(most, by_host // len(by_gpu)))
    ]
