"""Places an executable's tensors in one workspace, reusing the space of those no longer needed."""

from collections.abc import Sequence
from typing import NamedTuple

from detectd.compiler.executable import Executable
from detectd_plugins.launch import round_up

_ALIGNMENT = 256  # as TensorRT requires


class Layout(NamedTuple):
    """Byte offsets into a workspace, and the size that it must have."""

    tensors: dict[str, int]
    scratch: list[int]  # one for each step
    size: int


class _Buffer(NamedTuple):
    key: str | int  # a tensor's name, or the index of the step whose scratch memory this is
    size: int
    first: int  # the first and the last step during which it is in use
    last: int


def lay_out(executable: Executable, batch: int, scratch: Sequence[int]) -> Layout:
    """`scratch` has the bytes that each step needs for itself while it runs."""
    steps = executable.steps
    written = {name: index for index, step in enumerate(steps) for name in step.outputs}
    last_read = {name: index for index, step in enumerate(steps) for name in step.inputs}
    # The inputs and outputs outlive a run, and so do the tensors that the self-check reads.
    kept = {
        *executable.checked,
        *executable.head.outputs,
        *(set(executable.tensors) - set(written)),
    }

    buffers = [_Buffer(index, size, index, index) for index, size in enumerate(scratch)]
    for name, tensor in executable.tensors.items():
        first = written.get(name, 0)
        last = len(steps) if name in kept else last_read.get(name, first)
        buffers.append(_Buffer(name, tensor.nbytes * batch, first, last))

    # The largest go first, each into the lowest gap that is free for as long as it is in use.
    placed: list[tuple[int, int, _Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        size, offset = round_up(buffer.size, _ALIGNMENT), 0
        for start, end, other in sorted(placed, key=lambda span: span[0]):
            if other.first <= buffer.last and buffer.first <= other.last and start < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, buffer))
    offsets = {buffer.key: start for start, _, buffer in placed}
    return Layout(
        {name: offsets[name] for name in executable.tensors},
        [offsets[index] for index in range(len(steps))],
        max(end for _, end, _ in placed),
    )
