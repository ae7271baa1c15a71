"""Which convolutions gain by the guarded Winograd kernel, how they are cut up for it, and its packed weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ipu_dynamo.codegen.loops.expressions import Buffer, Load, compute_type
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    axes_for,
    dense_strides,
    extents,
    positions,
    product,
    typical,
)
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.gemm import tiling
from ipu_dynamo.lowering.kernels.gemm.operands import ProductAxes
from ipu_dynamo.lowering.kernels.gemm.register_tile import TileShape
from ipu_dynamo.lowering.kernels.gemm.tiling import Sizes, blocks_in, even_block
from ipu_dynamo.lowering.kernels.statements import Statement
from ipu_dynamo.lowering.kernels.winograd.guarded import GuardedWinograd, tiles_along
from ipu_dynamo.lowering.kernels.winograd.panel import MOST_TILES
from ipu_dynamo.lowering.kernels.winograd.points import GUARDS, POINTS, TAPS
from ipu_dynamo.lowering.products.contract import note_whole, packed
from ipu_dynamo.lowering.products.window_product import channels_second
from ipu_dynamo.lowering.products.winograd import direct_gain
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import FROZEN, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, stored
from ipu_dynamo.lowering.tensors.reduce import reduce
from ipu_dynamo.lowering.tensors.windows import Window, windows_of, with_halo

# Costs for each vector, in the multiplications that the register tile does in the same time.
_INPUT_COST, _WEIGHT_COST, _OUTPUT_COST = 80, 60, 130
_STARTING_STEPS, _STARTING_COST = 3, 1500  # of each register tile, and of each panel
_PACKING_COST = 100  # of a filter's taps, where the weights change from call to call
_SPILL_COST = 0.05  # of each multiplication, once a block's inputs have outgrown L2
_LEAST_GAIN = 1.05
_LARGEST_INPUTS = 4  # times L2, in each thread's scratch memory


class Blocks(NamedTuple):
    shape: TileShape
    tiles: int
    columns: int


def choose_blocks(x: Lazy, weight: Lazy, windows: Sequence[Window], groups: Index) -> Blocks | None:
    """None if the convolution does not suit the kernel, or is as fast without it."""
    if len(windows) < 2 or any((w.taps, w.stride) != (3, 1) for w in windows[-2:]):
        return None
    if compute_type(x.dtype) != torch.float32 or not all(isinstance(extent, int) for extent in (*weight.shape, groups)):
        return None
    lowering, leaves, (outs, ins, *taps) = current(), weight.sample().leaves, map(typical, weight.shape)
    batch = x.shape[0] if isinstance(x.shape[0], int) else 1  # even the smallest call must fill the threads
    target, images, outs = lowering.target, _images(batch, windows), outs // typical(groups)
    tiles = max(typical(images * product(tiles_along(w.outputs, w.dilation) for w in windows[-2:])), 1)
    sizes = Sizes(typical(groups), tiles, outs, math.prod(taps[:-2]), ins)
    if lowering.level_of(leaves) == FROZEN:
        shape = tiling.tile_for_any_rows(outs, torch.float32, target)
    else:
        shape = tiling.choose_tile(tiles, outs, torch.float32, target)
    best = min(_ways_to_cut(sizes, shape, target), key=lambda blocks: _cost(sizes, blocks, target))

    filters = sizes.batches * sizes.runs * ins * blocks_in(outs, shape.columns) * shape.vectors
    pixels = typical(images * product(w.outputs for w in windows[-2:]))
    cost = _cost(sizes, best, target) + (0 if lowering.is_reused(leaves) else filters * _PACKING_COST)
    return best if cost * _LEAST_GAIN < TAPS * filters * pixels / direct_gain(pixels, ins, outs, x.dtype) else None


def _bytes_of_each_tile(sizes: Sizes) -> int:
    return (POINTS + GUARDS) * sizes.runs * sizes.steps * torch.float32.itemsize


def _ways_to_cut(sizes: Sizes, shape: TileShape, target: Cpu) -> list[Blocks]:
    """The `sizes` have a batch for each group, and a row for each tile."""
    tallest = min(max(_LARGEST_INPUTS * target.l2_bytes // _bytes_of_each_tile(sizes), shape.rows), MOST_TILES)
    heights = {even_block(sizes.rows, most) for most in range(shape.rows, tallest + 1, shape.rows)}
    panels = range(1, blocks_in(sizes.columns, shape.columns) + 1)
    widths = {even_block(sizes.columns, count * shape.columns, shape.columns) for count in panels}
    return [Blocks(shape, height, width) for height in sorted(heights) for width in sorted(widths)]


def _cost(sizes: Sizes, blocks: Blocks, target: Cpu) -> float:
    """Of all the threads, until the busiest has finished."""
    shape, depth = blocks.shape, sizes.runs * sizes.steps
    spills = blocks.tiles * _bytes_of_each_tile(sizes) > target.l2_bytes
    steps = depth * (1 + _SPILL_COST * spills) + _STARTING_STEPS
    multiplying = (POINTS + GUARDS) * steps * tiling.tile_cost(shape, blocks.tiles)
    each_vector = _STARTING_COST + multiplying + depth * _WEIGHT_COST + blocks.tiles * _OUTPUT_COST
    inputs = blocks.tiles * sizes.runs * blocks_in(sizes.steps, shape.lanes) * _INPUT_COST
    turns = blocks_in(sizes.blocks(blocks.tiles, blocks.columns), target.threads)
    return turns * target.threads * (inputs + blocks.columns // shape.lanes * each_vector)


def _images(batch: Index, windows: Sequence[Window]) -> Index:
    return batch * product(w.outputs for w in windows[:-2])


def correlate(x: Lazy, weight: Lazy, windows: Sequence[Window], groups: Index, blocks: Blocks) -> Lazy:
    """`[batch, in, *space]` with `[out, in / groups, *taps]`, as `[batch, out, *outputs]`."""
    lowering, (outs, ins, *taps), count = current(), weight.shape, len(windows)
    patches, group = windows_of(with_halo(x, windows), windows), Axis("group", groups)
    grouped = patches.reshape((x.shape[0], groups, ins, *patches.shape[2:]))
    patches = grouped.permute([1, 0, *range(3, 3 + 2 * count), 2])
    place, runs = (_images(x.shape[0], windows), *(w.outputs for w in windows[-2:])), product(taps[:-2])
    axes, tap_axes = axes_for((*place, outs), "o"), axes_for((runs, 3, 3, ins), "t")
    patch = patches.reshape((groups, *place, *extents(tap_axes)))[positions((group, *axes[:3], *tap_axes))]
    assert isinstance(patch, Load)

    panels = _panels(weight, groups, blocks.shape)
    result, sums = lowering.allocate(extents(axes), torch.float32), lowering.stand_in(torch.float32)
    store, dilation = Statement(result[positions(axes)], sums[0]), tuple(w.dilation for w in windows[-2:])
    magnitudes = _magnitudes(panels, runs, ins, blocks.shape.columns)
    lowering.add(GuardedWinograd((store,), sums, axes, group, tap_axes, patch, panels, magnitudes, dilation, *blocks))
    return channels_second(stored(result).reshape((x.shape[0], *(w.outputs for w in windows), outs)))


def _panels(weight: Lazy, groups: Index, shape: TileShape) -> Buffer:
    outs, ins, *taps = weight.shape
    right = weight.reshape((groups, outs // groups, ins, product(taps))).permute([0, 3, 2, 1])
    batch, run, step, column = map(Axis, ("batch", "run", "step", "column"), right.shape)
    axes = ProductAxes(batch, Axis("row", 1), column, run, step)
    panels = packed(right[positions((batch, run, step, column))], axes, shape).buffer
    note_whole(panels, right, shape.columns, 1)
    return panels


def _magnitudes(panels: Buffer, runs: Index, ins: Index, width: int) -> Buffer:
    """They only decide which way a tile is summed, so bfloat16 is exact enough."""
    count = panels.size // (runs * TAPS * ins * width)
    shape = count, runs, TAPS, ins * width
    sizes = stored(View(panels, shape, dense_strides(shape))).map(lambda weight: abs(weight.widened()))
    table = current().allocate((count, GUARDS, runs, ins * width), torch.bfloat16)
    for guard, reduction in enumerate(("add", "min")):
        part = stored(table).narrow(1, guard, 1).permute([0, 2, 1, 3]).store()
        assign(part, reduce(sizes, [2], reduction, TAPS))
    return table.buffer
