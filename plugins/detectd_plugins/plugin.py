"""What every plugin is: validated fields, a NumPy reference, and a CUDA launch."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from detectd_plugins.launch import Loaded, Program

DOMAIN = "detectd"  # in ONNX, and as the TensorRT plugin namespace
VERSION = 1  # of that domain's operator set, and of each plugin
FLOATS = (np.dtype(np.float32), np.dtype(np.float16))

_TYPES: dict[str, type["Plugin"]] = {}  # by name, and by alias


def _finite_float32(value: Any) -> NDArray[np.float32]:
    with np.errstate(over="ignore"), suppress(TypeError, ValueError):
        array = np.array(value, np.float32, order="C", ndmin=1)
        if array.size and np.isfinite(array).all():
            return array
    raise ValueError("must hold finite numbers")


# Field types. ONNX and TensorRT store floats in 32 bits, so these are rounded from the start, and
# a plugin computes the same before and after it is saved. TensorRT hands arrays back flat.
Array = Annotated[np.ndarray, BeforeValidator(_finite_float32)]
Float = Annotated[float, AfterValidator(lambda value: _finite_float32(value).item())]


class TensorType(NamedTuple):
    """A dense, row-major tensor whose first dimension is the batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Launcher(NamedTuple):
    """A plugin's kernels, compiled for one set of input shapes.

    `launch(inputs, outputs, workspace, stream)` takes device addresses and a stream handle. It
    only enqueues, so a CUDA graph can capture it. The caller owns every buffer, and the
    workspace holds garbage on entry; with a workspace each, several streams may launch at once.
    Buffers start on multiples of 16 bytes, as every CUDA allocator's do.
    """

    launch: Callable[[Sequence[int], Sequence[int], int, int], None]
    workspace: int = 0  # bytes; never more for a smaller batch


class Plugin(BaseModel):
    """Subclasses declare their fields, and are known by their class name.

    A field is a bool, int, str, Float or Array. One that may be None must default to None.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    aliases: ClassVar[tuple[str, ...]] = ()
    output_count: ClassVar[int] = 1

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in (cls.__name__, *vars(cls).get("aliases", ())):
            if (owner := _TYPES.get(name, cls).__module__) != cls.__module__:
                raise TypeError(f"{owner} already has a plugin named {name}; choose another name")
            _TYPES[name] = cls

    def fields(self) -> dict[str, Any]:
        """Ints, floats, strings and arrays, from which `create` makes this plugin again."""
        return {k: int(v) if isinstance(v, bool) else v for k, v in self if v is not None}

    def outputs(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Raises ValueError for inputs that this plugin cannot take."""
        raise NotImplementedError

    def fixed_outputs(self) -> list[TensorType] | None:
        """The outputs at batch 1, if no input can change them.

        TensorRT asks for types without giving shapes. Failing this, each is the first input's.
        """
        return None

    def reference(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        """The definition: what the CPU runs, and what the kernels are tested against."""
        raise NotImplementedError

    def program(self, inputs: Sequence[TensorType]) -> Program:
        """The kernel calls for inputs that `outputs` accepts. Needs no GPU."""
        raise NotImplementedError

    def compile(self, inputs: Sequence[TensorType]) -> Launcher:
        """Needs a current CUDA context, which then holds the plugin's weights.

        Override this in place of `program` where launches need more than that can say.
        """
        self.outputs(inputs)
        program = self.program(inputs)
        return Launcher(Loaded(program), program.workspace)

    def _float_input(self, inputs: Sequence[TensorType], ranks: Sequence[int]) -> TensorType:
        """The input of a plugin that takes one floating-point tensor."""
        if len(inputs) != 1 or inputs[0].dtype not in FLOATS or len(inputs[0].shape) not in ranks:
            raise ValueError(
                f"{type(self).__name__} takes one float32 or float16 tensor of "
                f"{' or '.join(map(str, ranks))} dimensions, but was given {describe(inputs)}"
            )
        return inputs[0]


def describe(tensors: Sequence[TensorType]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) or "nothing"


@cache
def known_types() -> Mapping[str, type[Plugin]]:
    """A live view of every subclass, those of installed packages included."""
    for entry in entry_points(group="detectd.plugins"):
        entry.load()
    return _TYPES


def create(type_or_alias: str, fields: Mapping[str, Any]) -> Plugin:
    """Raises a ValueError that names the unknown type, or each bad field."""
    types = known_types()
    if type_or_alias not in types:
        raise ValueError(
            f"no plugin is named {type_or_alias!r}; there are {', '.join(sorted(types))}. "
            "Import the module that defines yours, or give it a detectd.plugins entry point"
        )
    kind = types[type_or_alias]
    try:
        return kind.model_validate(dict(fields))
    except ValidationError as error:
        faults = (_explain(kind, fault) for fault in error.errors())
        raise ValueError(f"{kind.__name__}: {'; '.join(faults)}") from None


def _explain(kind: type[Plugin], fault: Mapping[str, Any]) -> str:
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not fault["loc"]:  # a check across fields, which names them itself
        return message
    name, found = fault["loc"][0], fault["input"]
    if fault["type"] == "missing":
        return f"field {name} is required"
    if fault["type"] == "extra_forbidden":
        return f"field {name} is unknown (there are {', '.join(kind.model_fields)})"
    shown = f"an array of shape {found.shape}" if isinstance(found, np.ndarray) else repr(found)
    return f"field {name} {message}, but is {shown:.80}"
