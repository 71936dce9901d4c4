"""How convolution.cu cuts a layer into blocks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from detectd_plugins.launch import ceil_div

MULTIPROCESSORS = 132
SHARED_BYTES = 227 * 1024
REGISTERS = 64 * 1024
TILE_FILTERS = 64  # of one tensor-core instruction


class Layer(NamedTuple):
    """A convolution's geometry. With `depthwise`, the window is the depthwise one's."""

    height: int
    width: int
    channels: int
    filters: int
    window: int
    stride: int
    pad: int
    dilation: int
    depthwise: bool

    def out(self, size: int) -> int:
        return (size + 2 * self.pad - (self.window - 1) * self.dilation - 1) // self.stride + 1

    @property
    def halo(self) -> bool:
        same = (self.window, self.stride, self.pad, self.dilation) == (3, 1, 1, 1)
        return same and not self.depthwise and self.channels % 16 == 0

    @property
    def depth(self) -> int:
        """The channels of one slot of the tile."""
        return self.channels * (1 if self.halo or self.depthwise else self.window**2)

    @property
    def run(self) -> int:
        """How many neighbours a depthwise thread computes together."""
        return 1 if not self.depthwise else 4 if self.out(self.width) > 12 else 2

    def strips(self) -> tuple[int, int, int, int]:
        """Their number, real columns, pitch and rows. Narrow strips make tiles squarer."""
        width, height = self.out(self.width), self.out(self.height)
        if not (self.halo or self.depthwise):
            return 1, width, width, height
        count = ceil_div(width, 40)
        strip = ceil_div(ceil_div(width, count), self.run) * self.run
        # A halo's zeros serve the rows on both sides of them, and with one strip the columns too.
        return count, strip, strip + self.halo * min(count, 2), height + self.halo


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    pixels: int  # positions in a block
    groups: int  # warpgroups in a block
    passes: int  # tiles of filters for each warpgroup; more than one needs every slab resident
    slab: int  # channels
    stages: int  # slabs in shared memory at once

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.depth, self.slab)

    @property
    def filter_blocks(self) -> int:
        return ceil_div(self.layer.filters, TILE_FILTERS * self.groups * self.passes)

    @property
    def filled(self) -> int:
        """The slots that hold data."""
        _, _, pitch, _ = self.layer.strips()
        return self.pixels + self.layer.halo * (2 * pitch + 2)

    @property
    def lanes(self) -> int:
        """The threads that share a slot as they fill the tile."""
        if self.layer.depthwise:
            return math.gcd(self.slabs * self.slab // 8, 32)
        return 1 if self.layer.channels == 4 else math.gcd(self.slab // 8, 8)

    @property
    def slots(self) -> int:
        """Padded so that eight threads' chunks fall in different banks."""
        skew = 1 if self.layer.depthwise else 8 // self.lanes
        return self.filled + (skew - self.filled) % 8

    @property
    def shared_bytes(self) -> int:
        """struct Shared in convolution.cu"""
        chunks = self.stages * self.slab // 8 * self.slots + self.groups * 2 * 32 * 9
        return 16 * chunks + 8 * self.slots + 4 * self.pixels + 16

    @property
    def blocks_per_sm(self) -> int:
        """As many as shared memory holds, if that leaves each thread the registers it needs."""
        registers = max(self.pixels // 2 + self.slab // 2 + 32, 112 * self.layer.depthwise, 64)
        by_registers = REGISTERS // (128 * self.groups * registers)
        return min(SHARED_BYTES // (self.shared_bytes + 1024), by_registers)

    def blocks(self, batch: int) -> int:
        count, _, pitch, rows = self.layer.strips()
        return ceil_div(batch * count * rows * pitch, self.pixels) * self.filter_blocks

    def macros(self) -> dict[str, object]:
        layer = self.layer
        own = ("pixels", "groups", "passes", "slab", "slabs", "stages", "filled", "lanes", "slots")
        values = {
            **layer._asdict(),
            **{name: getattr(self, name) for name in (*own, "filter_blocks", "blocks_per_sm")},
            **dict(zip(("strips", "strip", "pitch", "rows"), layer.strips(), strict=True)),
            "out_height": layer.out(layer.height),
            "out_width": layer.out(layer.width),
            "halo": layer.halo,
            "run": layer.run,
        }
        return {name.upper(): value for name, value in values.items()}


def candidates(layer: Layer) -> list[Tiling]:
    """Every sensible tiling that fits a multiprocessor."""
    tiles = ceil_div(layer.filters, TILE_FILTERS)
    depth = ceil_div(layer.depth, 16) * 16
    slabs = {min(depth, 64), *(s for s in ((32,) if layer.halo else (128,)) if depth > s)}
    found = []
    for slab in slabs:
        count = ceil_div(depth, slab)
        for pixels in (32, 64, 96, 128, 192, 256):
            for groups in (g for g in (1, 2, 4) if g <= tiles):
                whole = Tiling(layer, pixels, groups, 1, slab, count)
                if layer.depthwise or count <= 4:
                    found += [whole, replace(whole, passes=ceil_div(tiles, groups))]
                if not layer.depthwise and count > 2:
                    found.append(replace(whole, stages=2 if layer.halo else 3))
    return [tiling for tiling in dict.fromkeys(found) if tiling.blocks_per_sm]


def choose(layer: Layer, batch: int) -> Tiling:
    return min(candidates(layer), key=lambda t: abs(t.pixels - 64) + t.groups + t.passes)
