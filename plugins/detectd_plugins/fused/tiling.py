"""How convolution.cu cuts a layer into blocks."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from detectd_plugins.fused.base import resident_blocks
from detectd_plugins.fused.cost import CONVOLUTION_PRICES, LOAD_LATENCY, MULTIPLY, Work, clocks
from detectd_plugins.launch import ceil_div
from detectd_plugins.target import Target

TILE_FILTERS = 64  # of one tensor-core instruction
PIXELS = (32, 64, 96, 128, 192, 256)
_ENOUGH_BLOCKS = 0.72  # for each multiprocessor


class Geometry(NamedTuple):
    """A convolution's geometry. With `depthwise`, the window is the depthwise one's."""

    height: int
    width: int
    channels: int
    filters: int
    window: int
    stride: int
    pad: int
    pad_end: int
    dilation: int
    depthwise: bool

    def out(self, size: int) -> int:
        reach = (self.window - 1) * self.dilation + 1
        return (size + self.pad + self.pad_end - reach) // self.stride + 1

    @property
    def halo(self) -> bool:
        same = (self.window, self.stride, self.pad, self.pad_end, self.dilation) == (3, 1, 1, 1, 1)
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
    target: Target
    layer: Geometry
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
    def packed_tiles(self) -> int:
        """For any tiling: it may round them up to four warpgroups, and prefetches past them."""
        return ceil_div(self.layer.filters, 4 * TILE_FILTERS) * 4 + 1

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
        return 1 if self.layer.channels == 4 else self.row

    @property
    def row(self) -> int:
        """The chunks of eight channels in a row of the tile."""
        return math.gcd(self.slab // 8, 8)

    @property
    def slots(self) -> int:
        """Whole periods of the swizzle."""
        return ceil_div(self.filled, 8) * 8

    @property
    def shared_bytes(self) -> int:
        """struct Shared in convolution.cu"""
        chunks = self.stages * self.slab // 8 * self.slots + self.groups * 2 * 32 * 9
        return 16 * chunks + 8 * self.slots + 4 * self.pixels + 16

    @property
    def blocks_per_sm(self) -> int:
        """As many as shared memory holds, if that leaves each thread the registers it needs."""
        registers = max(self.pixels // 2 + self.slab // 2 + 32, 112 * self.layer.depthwise, 64)
        return resident_blocks(self.target, 128 * self.groups, registers, self.shared_bytes)

    def blocks(self, batch: int) -> int:
        count, _, pitch, rows = self.layer.strips()
        return ceil_div(batch * count * rows * pitch, self.pixels) * self.filter_blocks

    def work(self, residual: bool) -> Work:
        """What one block does."""
        layer, tiles = self.layer, self.groups * self.passes
        steps = self.slabs * self.slab // 16 * (9 if layer.halo else 1)
        multiplies = tiles * steps * self.pixels // 2  # counted as mma.sync's
        hopper = self.target.architecture == 90
        filled = 2 * self.filled * layer.depth * (5 if layer.depthwise else 1)
        values = self.pixels * min(layer.filters, TILE_FILTERS * tiles)
        stored = layer.height * layer.width * layer.channels
        stored += layer.out(layer.height) * layer.out(layer.width) * layer.filters * (1 + residual)
        return Work(
            tensor=multiplies * (1 if hopper else MULTIPLY),
            shared=multiplies * (0.5 if hopper else 2) + tiles * steps * 16 + filled / 64,
            instructions=filled / 30 + values / 3 + (0 if hopper else 1.5 * multiplies),
            cache_bytes=filled + 2048 * tiles * steps,
            memory_bytes=2 * stored * 64 / self.blocks(64),
            latency=LOAD_LATENCY + self.passes * (steps * (self.pixels / 2 + 40) + 8 * self.pixels),
        )

    def clocks(self, batch: int, residual: bool = False) -> float:
        return clocks(
            self.work(residual),
            CONVOLUTION_PRICES,
            self.blocks(batch),
            self.blocks_per_sm,
            self.target,
        )

    def macros(self) -> dict[str, object]:
        layer = self.layer
        own = ("pixels", "groups", "passes", "slab", "slabs", "stages", "filled", "lanes", "slots")
        values = {
            **layer._asdict(),
            **{
                name: getattr(self, name)
                for name in (*own, "row", "filter_blocks", "blocks_per_sm")
            },
            **dict(zip(("strips", "strip", "pitch", "rows"), layer.strips(), strict=True)),
            "out_height": layer.out(layer.height),
            "out_width": layer.out(layer.width),
            "target": self.target.architecture,
            "halo": layer.halo,
            "run": layer.run,
        }
        return {name.upper(): value for name, value in values.items()}


@cache
def choose(layer: Geometry, batch: int, target: Target) -> Tiling:
    """The tiling that is quickest on a full GPU, in smaller blocks until the batch fills it."""
    tiling = _preferred(layer, target)
    while (
        not tiling.blocks_per_sm or tiling.blocks(batch) < _ENOUGH_BLOCKS * target.multiprocessors
    ):
        if tiling.passes > 1 and tiling.blocks_per_sm:
            fewer = max(n for n in range(1, tiling.passes) if tiling.passes % n == 0)
            tiling = replace(tiling, passes=fewer)
        elif tiling.groups > 2 and not layer.depthwise:
            tiling = replace(tiling, groups=2)
        elif tiling.pixels > PIXELS[0]:
            tiling = replace(tiling, pixels=PIXELS[PIXELS.index(tiling.pixels) - 1])
        else:
            tiling = replace(tiling, groups=min(tiling.groups, 2))
            break
    # A block that has its multiprocessor to itself waits on memory once a slab: take long ones.
    alone = tiling.blocks(batch) <= (1 + layer.depthwise) * target.multiprocessors
    if alone and tiling.slab == 64 and not layer.halo:
        slabs = ceil_div(layer.depth, 128)
        stages = slabs if tiling.stages == tiling.slabs else min(slabs, tiling.stages)
        longer = replace(tiling, slab=128, stages=stages)
        if slabs > 1 and longer.blocks_per_sm and tiling.groups * tiling.pixels <= 256:
            return longer
    return tiling


def _preferred(layer: Geometry, target: Target) -> Tiling:
    """These rules come from timing tilings of SSD, YOLO and ResNet layers on an H100."""
    tiles = ceil_div(layer.filters, TILE_FILTERS)
    slab = min(64, ceil_div(layer.depth, 16) * 16)
    slabs = ceil_div(layer.depth, slab)

    def resident(pixels: int, groups: int) -> Tiling:
        return Tiling(target, layer, pixels, groups, ceil_div(tiles, groups), slab, slabs)

    if layer.depthwise:
        return resident(
            64 if layer.filters > 512 else 96, 1 if tiles <= 2 else 2 if tiles < 8 else 4
        )
    if slabs == 1:
        return resident(192 if layer.halo or layer.depth < 64 else 64, 1)
    if layer.halo:
        return Tiling(target, layer, 128, min(tiles, 2), 1, slab, 2)
    # The more filters share a tile of pixels, the fewer times it is read.
    groups = 4 if tiles % 4 == 0 else min(tiles, 2)
    pixels = 128 if tiles >= 4 or (tiles > 1 and layer.window > 1) else 64
    # Four warpgroups have their multiprocessor to themselves, and so its memory for more slabs.
    deep = Tiling(target, layer, pixels, groups, 1, slab, min(slabs, 4))
    return deep if groups == 4 and deep.blocks_per_sm else replace(deep, stages=min(slabs, 3))
