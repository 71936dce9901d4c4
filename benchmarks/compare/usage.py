"""What processes use of the machine."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

MB = 1 << 20


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def host_mb(processes: Iterable[psutil.Process]) -> float:
    """Proportional set size, so that a page which several of them map counts once."""
    return sum(process.memory_full_info().pss for process in processes) / MB


def gpu_mb(processes: Iterable[psutil.Process]) -> float | None:
    """None without a GPU, and in containers where the driver lists other process ids."""
    if not (gpu := _gpu()):
        return None
    nvml, handle = gpu
    pids = {process.pid for process in processes}
    users = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return sum(user.usedGpuMemory or 0 for user in users if user.pid in pids) / MB or None


def gpu_name() -> str | None:
    gpu = _gpu()
    return gpu and gpu[0].nvmlDeviceGetName(gpu[1])


@cache
def _gpu() -> Any:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)
    return None
