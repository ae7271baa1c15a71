"""Sums of consecutive ranges of rows, as in embedding bags. Threads divide the ranges, and each stays in registers."""

from __future__ import annotations

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, constant, maximum, minimum, value_of
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, lane, typical
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.lookups import prefetch_rows
from ipu_dynamo.lowering.tasks import KernelWork

_VECTORS = 8  # of a row at a time


class RangeSums(KernelWork):
    ranges: Axis
    row: Axis
    column: Axis  # its extent is known
    ends: tuple[Expr, Expr]  # of a range: its first row, and the one after its last
    term: Expr
    target: Load

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return (self.row.extent + self.ranges.extent) * self.column.extent * (self.term.cost + 4)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        lanes, rows = target.lanes(self.term.dtype), value_of(self.row.extent)
        start, stop = (k.size(maximum(minimum(end, rows), 0)) for end in substitute(self.ends, {self.ranges: tile}))
        with k.loop(ceil_divide(self.column.extent, _VECTORS * lanes)) as block:
            for count in map(typical, k.blocks(block, _VECTORS * lanes, self.column.extent)):
                first, widths = block * _VECTORS * lanes, {at: min(lanes, count - at) for at in range(0, count, lanes)}
                zero = constant(0, self.term.dtype)
                totals = {first + at + lane(width): k.variable(zero, width) for at, width in widths.items()}
                with k.loop(stop, start) as row:
                    prefetch_rows(k, self.term.loads, {self.row: row, self.column: first}, self.row, self.column, count)
                    for column, total in totals.items():
                        k.assign(total, total + substitute(self.term, {self.row: row, self.column: column}))
                for column, total in totals.items():
                    place = substitute(self.target, {self.ranges: tile, self.column: column})
                    k.store(place.buffer, place.index, total)
        return self.ranges.extent
