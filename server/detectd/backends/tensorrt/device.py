"""Finds the GPUs, and makes one current."""

import ctypes
from importlib.util import find_spec

from detectd.errors import BackendError

_CUDA_ERROR_NO_DEVICE = 100


def count_gpus(required: bool) -> int:
    """0 when the host has no GPU. A GPU whose driver fails is an error, never a reason for 0."""
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        raise BackendError("TensorRT is not installed; add the tensorrt or tensorrt-rtx extra")
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        missing = "there is no NVIDIA driver (libcuda.so.1)"
    else:
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        if status not in (0, _CUDA_ERROR_NO_DEVICE):
            raise BackendError(
                f"the NVIDIA driver failed with CUDA error {status}; "
                "check nvidia-smi, or pass --backend cpu"
            )
        missing = "the NVIDIA driver sees no GPU"
    if required and not count.value:
        raise BackendError(f"{missing}; in Docker pass --gpus all, or else use --backend cpu")
    return count.value
