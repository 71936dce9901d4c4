"""Finds the GPUs, refuses those that are too old, and makes a GPU's CUDA context current."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from detectd.errors import BackendError

# TensorRT and NVRTC come from CUDA 13, which needs driver 580 and dropped the cards before Turing.
_OLDEST_CUDA, _OLDEST_DRIVER = 13_000, 580
_OLDEST_CAPABILITY = (7, 5)

_CUDA_ERROR_NO_DEVICE = 100
_CU_STREAM_NON_BLOCKING = 1
_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY = (75, 76)  # major and minor


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int = 0  # bytes


class Driver(NamedTuple):
    cuda: int  # the newest CUDA version that it supports: 12040 is 12.4
    cards: list[Card]


def count_gpus(required: bool) -> int:
    """Return 0 if the host has no GPU. A GPU that cannot be used is an error, and never a 0."""
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        raise BackendError("TensorRT is not installed; add the tensorrt or tensorrt-rtx extra")
    driver = _query_driver()
    if driver and driver.cards:
        # An old card beside a newer one is refused only when it is opened.
        _refuse_if_too_old(max(driver.cards, key=lambda card: card.capability), driver.cuda)
        return len(driver.cards)
    if required:
        missing = "the NVIDIA driver sees no GPU" if driver else "there is no NVIDIA driver"
        raise BackendError(f"{missing}; in Docker pass --gpus all, or else use --backend cpu")
    return 0


def total_memory(index: int) -> int:
    """Return the bytes of memory of one of the GPUs that `count_gpus` counted."""
    driver = _query_driver()
    assert driver
    return driver.cards[index].memory


def _query_driver() -> Driver | None:
    """Ask the driver itself, which needs no CUDA package and creates no context."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int(0)
        getattr(library, function)(ctypes.byref(value), *arguments)
        return value.value

    def card(index: int) -> Card:
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        parts = _CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY
        major, minor = (number("cuDeviceGetAttribute", part, device) for part in parts)
        memory = ctypes.c_size_t(0)
        library.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        return Card(name.value.decode(), (major, minor), memory.value)

    if (status := library.cuInit(0)) not in (0, _CUDA_ERROR_NO_DEVICE):
        raise BackendError(
            f"the NVIDIA driver failed with CUDA error {status}; "
            "check nvidia-smi, or pass --backend cpu"
        )
    return Driver(number("cuDriverGetVersion"), [*map(card, range(number("cuDeviceGetCount")))])


def _refuse_if_too_old(card: Card, cuda: int) -> None:
    if card.capability < _OLDEST_CAPABILITY:
        found, needed = ("{}.{}".format(*each) for each in (card.capability, _OLDEST_CAPABILITY))
        raise BackendError(
            f"the {card.name} has compute capability {found}, and TensorRT needs {needed} (T4, "
            "RTX 20) or newer; use --backend cpu, or choose another card with CUDA_VISIBLE_DEVICES"
        )
    if cuda < _OLDEST_CUDA:
        raise BackendError(
            f"the NVIDIA driver of the {card.name} supports CUDA {cuda // 1000}."
            f"{cuda % 1000 // 10}, and detectd needs CUDA {_OLDEST_CUDA // 1000}; "
            f"install driver {_OLDEST_DRIVER} or newer, or use --backend cpu"
        )


def out_of_memory(gpu: str, detail: object) -> BackendError:
    return BackendError(
        f"the {gpu} is out of memory ({detail}); stop other programs that use it (nvidia-smi "
        "lists them), serve fewer or smaller models, or use --backend cpu"
    )


class Gpu:
    """A device and its primary CUDA context, which TensorRT uses too."""

    def __init__(self, index: int) -> None:
        driver = _query_driver() or Driver(0, [])
        if index not in range(len(driver.cards)):
            raise BackendError(f"there is no GPU {index}: the driver sees {len(driver.cards)}")
        _refuse_if_too_old(driver.cards[index], driver.cuda)
        self.index, self.name = index, driver.cards[index].name

        import pycuda.driver as cuda

        from detectd_plugins.cuda import CudaError
        from detectd_plugins.target import Target

        self._errors = (cuda.Error, CudaError)
        try:
            self._context = _primary_context(index)
        except cuda.Error as error:
            raise self._explain(error) from error
        with self.current():
            self.target = Target.current()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's context, and turn CUDA's errors into BackendError."""
        self._context.push()
        try:
            yield
        except self._errors as error:
            raise self._explain(error) from error
        finally:
            self._context.pop()

    def _explain(self, error: Exception) -> BackendError:
        if "out of memory" in str(error).lower().replace("_", " "):
            return out_of_memory(self.name, error)
        return BackendError(f"CUDA failed on the {self.name}: {error}")


@cache
def _primary_context(index: int) -> Any:
    """The context is never released, since loaded kernels and pinned memory outlive any model."""
    import pycuda.driver as cuda
    from cuda.bindings import driver

    from detectd_plugins.cuda import check

    cuda.init()
    _, already_in_use = check(driver.cuDevicePrimaryCtxGetState(index))
    context = cuda.Device(index).retain_primary_context()
    if not already_in_use:
        # CUDA sets aside 1 KB of stack for every thread that the GPU can hold, which on a large
        # card is over 250 MB. It enlarges the stacks by itself for a kernel that needs them.
        context.push()
        driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 0)
        context.pop()
    return context


def new_stream() -> Any:
    """Create a stream that never waits for the default stream."""
    import pycuda.driver as cuda

    return cuda.Stream(_CU_STREAM_NON_BLOCKING)
