"""The cost model that cuts a product into register tiles, cache blocks and pieces for threads."""

from dataclasses import dataclass

import torch

from ipu_dynamo.lowering.kernels.register_tile import DOT_COLUMNS, TileShape
from ipu_dynamo.lowering.llvm.target import Target

# How a product reads its right operand.
PACKED = "packed"  # from panels that an earlier task packed
LOCAL = "local"  # each thread packs the panel that it is about to use
DIRECT = "direct"  # where it lies; its columns are adjacent
DOT = "dot"  # where it lies; its depth is adjacent

_SUMS_IN_FLIGHT = 10  # two FMA units, each five cycles deep
_TALLEST_TILE = 8  # each row takes a general register
_STREAMED_ROWS = 16  # of an operand that is read in place with a long stride: about what hardware prefetchers follow
_PIECES_PER_THREAD = 4
_LEAST_PIECE = 100_000  # multiplications


@dataclass(frozen=True)
class Sizes:
    batches: int
    rows: int
    columns: int
    runs: int
    steps: int


@dataclass(frozen=True)
class Tiling:
    mode: str
    shape: TileShape
    row_block: int
    column_block: int
    # The depth is cut along the runs if there are several, else along the steps. None leaves it whole.
    depth_block: int | None
    columns_first: bool  # threads divide the columns between them, not the rows


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even_block(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts an extent into as few nearly equal blocks as `most` allows."""
    units = _ceil(extent, multiple)
    return _ceil(units, _ceil(units, max(most // multiple, 1))) * multiple


def choose_tile(rows: int, columns: int, dtype: torch.dtype, target: Target) -> TileShape:
    lanes = target.lanes(dtype)

    def cycles(shape: TileShape) -> float:
        tiles = _ceil(rows, shape.rows)
        height = rows / tiles
        loads = height + shape.vectors
        step = max(height * shape.vectors, loads, _SUMS_IN_FLIGHT) + loads / 8
        return step * tiles * _ceil(columns, shape.columns)

    # Besides the sums, a tile keeps a row of the panel and one broadcast value in registers.
    heights = {vectors: min((target.registers - vectors - 1) // vectors, _TALLEST_TILE) for vectors in (2, 3, 4, 1)}
    return min((TileShape(height, vectors, lanes) for vectors, height in heights.items()), key=cycles)


def dot_tile(dtype: torch.dtype, target: Target) -> TileShape:
    return TileShape(min((target.registers - 1) // (DOT_COLUMNS + 1), 4), 1, target.lanes(dtype))


def choose_tiling(
    sizes: Sizes, mode: str, shape: TileShape, itemsize: int, can_cut_depth: bool, is_streamed: bool, target: Target
) -> Tiling:
    """`is_streamed` says that the right operand is read in place, with a long stride between its rows."""
    elements = target.l2_bytes // itemsize
    depth = sizes.runs * sizes.steps
    deepest = _STREAMED_ROWS if is_streamed else elements // (DEPTH_DIVISOR * shape.columns)
    depth_block = None
    if can_cut_depth and mode != DOT and depth > deepest * 3 // 2:
        depth_block = (
            _even_block(sizes.steps, deepest, 4) if sizes.runs == 1 else _even_block(sizes.runs, deepest // sizes.steps)
        )
        depth = depth_block * (1 if sizes.runs == 1 else sizes.steps)

    # A block of the left operand stays in L2 while panels pass it. Packing a panel is repaid by many rows.
    most_rows = max(elements // (ROW_DIVISOR * depth), LOCAL_ROWS if mode == LOCAL else 8 * shape.rows)
    row_block = _even_block(
        sizes.rows, min(most_rows, LOCAL_ROWS if mode == LOCAL or depth_block else 16 * shape.rows), shape.rows
    )
    column_block = _even_block(sizes.columns, elements // (SUM_DIVISOR * min(row_block, sizes.rows)), shape.columns)

    # Each thread reads all of one operand and its part of the other, so the larger is the one to divide.
    columns_first = sizes.columns > sizes.rows or mode == LOCAL
    work = sizes.batches * max(sizes.rows, 4) * sizes.columns * sizes.runs * sizes.steps
    wanted = min(target.threads * (1 if is_streamed else _PIECES_PER_THREAD), work // _LEAST_PIECE)
    while target.threads > 1:
        row_blocks, column_blocks = _ceil(sizes.rows, row_block), _ceil(sizes.columns, column_block)
        pieces = sizes.batches * row_blocks * column_blocks
        if pieces >= wanted and (wanted < 2 or pieces % target.threads == 0 or pieces >= 8 * target.threads):
            break
        can_cut_rows = row_block > shape.rows and (mode != LOCAL or pieces < target.threads)
        if column_block > shape.columns and (columns_first or not can_cut_rows):
            column_block = _even_block(sizes.columns, column_block - shape.columns, shape.columns)
        elif can_cut_rows:
            row_block = _even_block(sizes.rows, row_block - shape.rows, shape.rows)
        else:
            break
    return Tiling(mode, shape, row_block, column_block, depth_block, columns_first)


DEPTH_DIVISOR = 8
ROW_DIVISOR = 2
SUM_DIVISOR = 8
LOCAL_ROWS = 288
