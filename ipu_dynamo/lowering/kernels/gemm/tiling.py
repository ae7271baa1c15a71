"""The cost model that cuts a product into register tiles, cache blocks and pieces for threads."""

import math
from dataclasses import dataclass, replace

import torch

from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.gemm.register_tile import DOT_COLUMNS, TileShape
from ipu_dynamo.lowering.kernels.sharing import divides_well

# How a product reads its right operand.
PACKED = "packed"  # from panels that an earlier task packed
LOCAL = "local"  # each thread packs the panel that it is about to use
DIRECT = "direct"  # where it lies; its columns are adjacent
STREAMED = "streamed"  # likewise, but a few of its long rows at a time, as hardware prefetchers like it
DOT = "dot"  # where it lies; its depth is adjacent

LEAST_PIECE = 100_000  # multiplications that are worth a thread's while
LOCAL_ROWS = 288  # the most rows that share a locally packed panel; beyond it, all share one packing

_SUMS_IN_FLIGHT = 10  # two FMA units, each five cycles deep
_MANY_ROWS, _FEW_ROWS_WEIGHT = 240, 2  # calls with few rows are bound by memory, so their tile matters less
_TALLEST_TILE = 8  # each row takes a general register
_STREAMS = 8  # rows of a streamed operand in flight; more would collide in L1 where the stride is a power of two
_PIECES_PER_THREAD = 4
_LEAST_USE = 0.94  # work is split until the threads would be this busy
_THIN_BLOCK = 4  # register tiles. With fewer, a panel is hardly used before the next must be fetched
_CROSSING_COST = 4  # passing a value between cores costs this many times as much as both reading it
_ROW_TILES = 16  # a packed panel is read from beyond L2 once for this many register tiles, at most
# The parts of L2 that are given to a block of the left operand, a panel, and the block of sums.
_LEFT_SHARE, _PANEL_SHARE, _SUMS_SHARE, _NARROW_SHARE = 3 / 8, 1 / 8, 1 / 4, 1 / 16


@dataclass(frozen=True)
class Sizes:
    batches: int
    rows: int
    columns: int
    runs: int
    steps: int
    fewest_rows: int | None = None  # if the rows are a run-time size, which may turn out as small as this

    @property
    def work(self) -> int:
        return self.batches * self.rows * self.columns * self.runs * self.steps

    def blocks(self, row_block: int, column_block: int) -> int:
        return self.batches * blocks_in(self.rows, row_block) * blocks_in(self.columns, column_block)


@dataclass(frozen=True)
class Reading:
    """How a product reads its operands."""

    mode: str
    shape: TileShape
    stages_left: bool = False  # its rows are adjacent, not its steps, so each block is first copied into strips
    can_cut_depth: bool = True
    depth_unit: int = 4  # steps that a cut must leave together


@dataclass(frozen=True)
class Tiling:
    mode: str
    shape: TileShape
    stages_left: bool
    row_block: int
    column_block: int
    # The depth is cut along the runs if there are several, else along the steps. None leaves it whole.
    depth_block: int | None
    columns_first: bool  # threads divide the columns between them, not the rows


def blocks_in(extent: int, size: int) -> int:
    return -(-extent // size)


def even_block(extent: int, most: float, multiple: int = 1) -> int:
    """The size that cuts an extent into as few nearly equal blocks as `most` allows."""
    units = blocks_in(extent, multiple)
    return blocks_in(units, blocks_in(units, max(int(most) // multiple, 1))) * multiple


def depth_block_for(sizes: Sizes, deepest: float, multiple: int) -> int | None:
    if sizes.runs * sizes.steps <= deepest * 1.25:
        return None
    if sizes.runs > 1:
        return even_block(sizes.runs, deepest / sizes.steps)
    return even_block(sizes.steps, deepest, multiple)


def choose_tile(rows: int, columns: int, dtype: torch.dtype, target: Cpu) -> TileShape:
    return min(_tile_shapes(dtype, target), key=lambda shape: _cycles(shape, rows, columns))


def tile_for_any_rows(columns: int, dtype: torch.dtype, target: Cpu) -> TileShape:
    """For a weight that is packed once, and then serves calls of every size."""
    shapes = _tile_shapes(dtype, target)

    def cycles(shape: TileShape) -> float:
        return _cycles(shape, _MANY_ROWS, columns) + _cycles(shape, 1, columns) * _FEW_ROWS_WEIGHT

    return min(shapes, key=cycles)


def _tile_shapes(dtype: torch.dtype, target: Cpu) -> list[TileShape]:
    """Besides the sums, a tile keeps a row of the panel and one broadcast value in registers."""
    heights = {vectors: min((target.registers - vectors - 1) // vectors, _TALLEST_TILE) for vectors in (2, 3, 4, 1)}
    return [TileShape(height, vectors, target.lanes(dtype)) for vectors, height in heights.items()]


def _cycles(shape: TileShape, rows: int, columns: int) -> float:
    tiles = blocks_in(rows, shape.rows)
    height = rows / tiles
    # A panel's vectors come from L2 and the broadcast values from L1, so of equal tiles the taller wins.
    step = max(height * shape.vectors, height + shape.vectors, _SUMS_IN_FLIGHT) + shape.vectors / 4
    return step * tiles * blocks_in(columns, shape.columns)


def tile_cost(shape: TileShape, rows: int) -> float:
    """Of one step of these rows, for each vector of columns, in multiplications."""
    return _cycles(shape, rows, shape.columns) / shape.vectors


def dot_tile(dtype: torch.dtype, target: Cpu) -> TileShape:
    return TileShape(min((target.registers - 1) // (DOT_COLUMNS + 1), 4), 1, target.lanes(dtype))


def choose_tiling(sizes: Sizes, reading: Reading, itemsize: int, target: Cpu) -> Tiling:
    mode, shape, l2 = reading.mode, reading.shape, target.l2_bytes / itemsize
    row_unit = math.lcm(shape.rows, shape.lanes) if reading.stages_left else shape.rows
    if mode == PACKED and sizes.fewest_rows is not None:
        sizes = replace(sizes, rows=_ROW_TILES * shape.rows)  # tuned for a large call
    most_rows = LOCAL_ROWS if mode == LOCAL else _ROW_TILES * shape.rows
    if mode == PACKED and sizes.runs == 1 and not reading.stages_left:
        # Each cut of the depth is another pass over the sums, so up to half of the rows go before the depth is cut.
        most_rows = int(min(max(l2 * _LEFT_SHARE / sizes.steps, most_rows / 2), most_rows))
    row_block = even_block(sizes.rows, most_rows, row_unit)
    rows = min(row_block, sizes.rows)

    deepest = min(l2 * _LEFT_SHARE / rows, l2 * _PANEL_SHARE / shape.columns if rows > shape.rows else math.inf)
    deepest = _STREAMS if mode == STREAMED else deepest
    depth_block = depth_block_for(sizes, deepest, reading.depth_unit) if reading.can_cut_depth and mode != DOT else None
    # Wide blocks spare staging or fetching the left operand again. If it stays in cache, narrow ones are faster.
    is_resident = mode == PACKED and depth_block is None and not reading.stages_left
    column_block = even_block(sizes.columns, l2 * (_NARROW_SHARE if is_resident else _SUMS_SHARE) / rows, shape.columns)

    # Dividing the rows has each thread read all of the right operand. Dividing the columns has it read all of the
    # left, and sends the result from core to core, since the kernels around this one divide by rows.
    if mode == PACKED and sizes.fewest_rows is not None:
        sizes = replace(sizes, rows=max(sizes.fewest_rows, shape.rows))  # even the smallest call must fill the threads
    depth = sizes.runs * sizes.steps
    is_wide = depth * sizes.columns > sizes.rows * (depth + _CROSSING_COST * sizes.columns)
    columns_first = mode == LOCAL or (is_wide and not reading.stages_left)
    work = sizes.batches * max(sizes.rows, 4) * sizes.columns * sizes.runs * sizes.steps
    per_thread = 1 if mode == STREAMED or reading.stages_left else _PIECES_PER_THREAD
    wanted = min(target.threads * per_thread, work // LEAST_PIECE)
    while target.threads > 1:
        pieces = sizes.blocks(row_block, column_block)
        if pieces >= wanted and (wanted < 2 or divides_well(pieces, target.threads, _LEAST_USE)):
            break
        can_cut_rows = min(row_block, sizes.rows) > row_unit and (mode != LOCAL or pieces < target.threads)
        row_blocks = blocks_in(sizes.rows, row_block)
        rows_are_shared_out = sizes.batches * row_blocks % target.threads == 0
        rows_are_thin = row_blocks > 2 and row_block <= _THIN_BLOCK * shape.rows < column_block
        if column_block > shape.columns and (columns_first or rows_are_shared_out or rows_are_thin or not can_cut_rows):
            column_block = even_block(sizes.columns, column_block - shape.columns, shape.columns)
        elif can_cut_rows:
            row_block = even_block(sizes.rows, row_block - row_unit, row_unit)
        else:
            break
    return Tiling(mode, shape, reading.stages_left, row_block, column_block, depth_block, columns_first)
