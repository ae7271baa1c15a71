"""Sums whose range of terms differs from row to row, as in a product with a banded matrix."""

from __future__ import annotations

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, constant, fma
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, product, typical, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.tasks import KernelWork

_TILE_ELEMENTS = 2048
_VECTORS = 4  # sums that are under way at once, and share a term's weight


class BandedSum(KernelWork):
    """`target` gets the sum of `weight * value` for `term` from `start` up to `stop`.

    Vectors run along the last axis, on which only `value` and `target` depend.
    """

    axes: tuple[Axis, ...]  # at least two
    term: Axis
    start: Expr
    stop: Expr
    weight: Expr
    value: Expr
    target: Load
    typical_terms: int

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return product(extents(self.axes)) * (self.typical_terms * (self.value.cost + 2) + 1)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        *leading, rows, columns = self.axes
        row_block = max(_TILE_ELEMENTS // max(typical(columns.extent), 1), 1)
        grid = (*extents(leading), ceil_divide(rows.extent, row_block), ceil_divide(columns.extent, _TILE_ELEMENTS))
        *point, row_tile, column_tile = map(k.pinned, unflatten(tile, grid))
        width = _VECTORS * target.lanes(self.value.dtype)
        if not isinstance(columns.extent, int) and columns.extent % width != 0:
            width //= _VECTORS  # the tail is taken one element at a time

        for count in k.blocks(column_tile, _TILE_ELEMENTS, columns.extent):
            with k.loop(k.block_length(row_tile * row_block, row_block, rows.extent)) as row:
                at = dict(zip((*leading, rows), (*point, row_tile * row_block + row)))
                start, stop = (k.size(substitute(bound, at)) for bound in (self.start, self.stop))
                for column, lanes in k.vector_loop(count, width):
                    here = at | {columns: column_tile * _TILE_ELEMENTS + column}
                    total = k.variable(constant(0, self.value.dtype), lanes)
                    with k.loop(stop, start) as term:
                        weight, value = substitute((self.weight, self.value), here | {self.term: term})
                        k.assign(total, fma(weight, value, total))
                    k.store(self.target.buffer, substitute(self.target.index, here), total)
        return product(grid)
