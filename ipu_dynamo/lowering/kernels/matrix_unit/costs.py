"""When the matrix unit beats the vector unit, and how its work is cut up."""

from ipu_dynamo.lowering.kernels.matrix_unit.pieces import PRODUCTS, SIDE, steps_in_square
from ipu_dynamo.lowering.kernels.register_tile import TileShape
from ipu_dynamo.lowering.kernels.tiling import Reading, Sizes, Tiling, blocks_in, depth_block_for, even_block
from ipu_dynamo.lowering.llvm.target import Target

_SQUARE_CYCLES = 22  # to multiply two squares: 16 at best
_RESULT_SQUARES = 4  # storing a square of sums takes as long as multiplying so many
_SPLIT_CYCLES = 0.25  # for each piece of a value
_PACK_CYCLES = 1
_WAKING_CYCLES = 10_000  # a core turns its unit off when it is idle
_LEAST_PIECE = 1_000_000  # multiplications
_MOST_ROWS, _MOST_STEPS = 256, 768
_LEFT_SHARE, _SUMS_SHARE = 0.3, 0.25  # of L2


def tile_shape(pieces: int) -> TileShape:
    return TileShape(2 * SIDE, 2, SIDE, pieces)


def gain(sizes: Sizes, pieces: int, target: Target, must_pack: bool = False) -> float:
    """How many times faster the unit makes a product, with its splitting and padding. It is 1 where it is no use."""
    if not target.has_matrix_unit:
        return 1
    rows, columns, depth = min(sizes.rows, _MOST_ROWS), sizes.columns, sizes.runs * sizes.steps
    results = blocks_in(rows, SIDE) * blocks_in(columns, 2 * SIDE) * 2
    squares = results * (blocks_in(depth, steps_in_square(pieces)) * len(PRODUCTS[pieces]) + _RESULT_SQUARES)
    block = squares * _SQUARE_CYCLES + (rows + columns) * depth * pieces * _SPLIT_CYCLES
    packing = must_pack * columns * depth * _PACK_CYCLES
    cycles = sizes.batches * (block * sizes.rows / rows + packing) + _WAKING_CYCLES * target.threads
    # The vector unit multiplies two vectors in a cycle, and a step of bfloat16 is a pair.
    vector_cycles = sizes.work / target.lanes() / (1 if pieces == 1 else 2)
    return max(vector_cycles / cycles, 1)


def choose_tiling(sizes: Sizes, reading: Reading, depth_varies: bool, target: Target) -> Tiling:
    """Each piece of work splits its own operands, so pieces are few and square."""
    shape, square, depth = reading.shape, steps_in_square(reading.shape.pieces), sizes.runs * sizes.steps
    depth_block = depth_block_for(sizes, _MOST_STEPS, square)
    slab = depth if depth_block is None else depth_block * (sizes.steps if sizes.runs > 1 else 1)
    if depth_varies and depth_block is None:  # slabs also keep the rounding of a long sum small
        depth_block = max(_MOST_STEPS // sizes.steps, 1) if sizes.runs > 1 else _MOST_STEPS
    row_bytes = blocks_in(slab, square) * shape.pieces * SIDE * 4
    row_block = even_block(sizes.rows, min(target.l2_bytes * _LEFT_SHARE / row_bytes, _MOST_ROWS), shape.rows)
    column_block = even_block(sizes.columns, target.l2_bytes * _SUMS_SHARE / (4 * row_block), shape.columns)
    wanted = min(target.threads, sizes.work // _LEAST_PIECE)
    while target.threads > 1:
        pieces = sizes.blocks(row_block, column_block)
        if pieces >= wanted and (wanted < 2 or pieces % target.threads == 0 or pieces >= 4 * target.threads):
            break
        if column_block > max(row_block, shape.columns):
            column_block = even_block(sizes.columns, column_block - shape.columns, shape.columns)
        elif row_block > shape.rows:
            row_block = even_block(sizes.rows, row_block - shape.rows, shape.rows)
        else:
            break
    return Tiling(reading.mode, shape, False, row_block, column_block, depth_block, sizes.columns > 2 * sizes.rows)
