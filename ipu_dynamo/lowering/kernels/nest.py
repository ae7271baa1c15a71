"""Fused loops: elementwise statements and reductions over one set of axes."""

from __future__ import annotations

from collections.abc import Iterator

from ipu_dynamo.codegen.loops.builder import Kernel, vector_widths
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Expr,
    Load,
    apply,
    fold_lanes,
    in_range,
    loads_in,
    maximum,
    minimum,
    value_of,
)
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    ceil_divide,
    extents,
    flatten,
    lane,
    positions,
    product,
    stride_along,
    typical,
    unflatten,
)
from ipu_dynamo.codegen.loops.nodes import substitute, transform
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.ir.program import CYCLES_PER_SHARE
from ipu_dynamo.lowering.kernels.gemm.packing import pack_panel
from ipu_dynamo.lowering.kernels.gemm.register_tile import Submatrix, TileShape
from ipu_dynamo.lowering.kernels.sharing import divides_well
from ipu_dynamo.lowering.kernels.statements import Fused, Statement, check_ahead, run_statements, store_result
from ipu_dynamo.lowering.kernels.stretches import stretches, within
from ipu_dynamo.lowering.kernels.strides import reach
from ipu_dynamo.lowering.kernels.totals import Totals

_TILE_ELEMENTS = 2048  # enough to hide a tile's own cost, few enough to balance threads
_FEWEST_ELEMENTS = 128  # where a small tensor has to go round many threads
_TRANSPOSE_BLOCK = 64  # the cache lines of a square this wide stay in L1 while it is transposed
_SHORT_STRIDE = 4  # a row that is read at such steps uses its cache lines before the next row comes
_WIDEST_WINDOW = 32  # of a reduction that slides along a row: a vector of neighbouring windows needs no folding
_LIGHT_COST = 16  # heavier bodies overlap well enough without unrolling
_HOISTED_LOADS = 4  # with this many loads the same on every row, rows are the better inner loop
# Each stretch of a row has code of its own, which pays if they are few, one has several vectors, and the body is short.
_MOST_STRETCHES, _VECTORS_IN_STRETCH, _STRETCHED_COST = 7, 3, 128


class Nest(Fused):
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...] = ()

    def operations(self) -> Index:
        return product(extents(self.outer + self.inner)) * self.statement_cost()

    def vector_axis(self) -> Axis | None:
        """The last inner or outer axis, whichever more accesses are adjacent along."""

        def misses(axis: Axis, near: tuple[int, ...] = (0, 1)) -> tuple[int, bool]:
            swept = (statement for statement in self.statements if not statement.per_row)
            accesses = [access for s in swept for access in (s.value.loads if s.reduction else s.accesses())]
            return sum(stride_along(access.index, axis) not in near for access in accesses), typical(axis.extent) < 4

        axes = self.inner[-1:] + self.outer[-1:]
        if len(axes) == 2 and typical(axes[0].extent) < _WIDEST_WINDOW <= typical(axes[1].extent):
            # At a stride, the vectors that overhang a row's ends are gathered, so the row has to be long.
            is_long = isinstance(axes[1].extent, int) and axes[1].extent >= 4 * _WIDEST_WINDOW
            if misses(axes[1], (0, 1, 2) if is_long else (0, 1))[0] == 0:
                return axes[1]
        return min(axes, key=misses, default=None)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        axis = self.vector_axis()
        if axis is None or axis in self.inner:
            at = dict(zip(self.outer, unflatten(tile, extents(self.outer))))
            _Row(k, self, at, 1, self._width(axis, target) if axis else 1).emit()
            return product(extents(self.outer))
        return _OuterTile(k, self, tile, self._width(axis, target), target).emit()

    def _width(self, axis: Axis, target: Cpu) -> int:
        """A vector of several registers is an unrolled loop, and gives a reduction that many accumulators."""
        lanes = min(target.lanes(statement.value.dtype) for statement in self.statements)
        cost = self.statement_cost()
        most = 4 if self.inner and cost <= 2 * _LIGHT_COST else 2 if self.inner or cost <= _LIGHT_COST else 1
        for factor in (4, 2):
            long_enough = isinstance(axis.extent, int) and axis.extent >= 16 * lanes * factor
            if factor <= most and (long_enough or axis.extent % (lanes * factor) == 0):
                return lanes * factor
        return lanes

    def __repr__(self) -> str:
        axes = (", ".join(f"{axis} < {axis.extent}" for axis in axes) for axes in (self.outer, self.inner))
        return "\n  ".join(["for {} | {}:".format(*axes), *map(repr, self.statements)])


class _OuterTile:
    """A tile that is a block of two outer axes, with vectors along the last."""

    def __init__(self, k: Kernel, nest: Nest, tile: Index, width: int, target: Cpu) -> None:
        self.k, self.nest, self.width, self.lanes = k, nest, width, target.lanes()
        *others, self.columns = (Axis("unit", 1), *nest.outer) if len(nest.outer) == 1 else nest.outer
        accesses = [access for statement in nest.statements for access in statement.accesses()]
        strided = [access for access in accesses if stride_along(access.index, self.columns) not in (0, 1)]
        across = [axis for axis in others if strided and stride_along(strided[0].index, axis) == 1]
        self.rows = (across or others)[-1]
        self.leading = [axis for axis in others if axis is not self.rows]
        self.transposed = [load for load in dict.fromkeys(strided) if self._can_transpose(load)]

        same_on_each_row = sum(self.rows not in a.leaves and self.columns in a.leaves for a in accesses)
        self.rows_inside = not nest.inner and same_on_each_row >= _HOISTED_LOADS and len(accesses) >= 4 * _HOISTED_LOADS
        if nest.inner:
            self.row_block, self.column_block = 1, width
        elif across or any(reach(access.index, self.columns) > _SHORT_STRIDE for access in strided):
            self.row_block = self.column_block = _TRANSPOSE_BLOCK
        else:
            self.row_block, self.column_block = self._blocks_of(self._tile_elements(target))

        self.grid = self._grid(self.row_block, self.column_block)
        *self.point, row_tile, self.column_tile = map(k.pinned, unflatten(tile, self.grid))
        self.first_row, self.first_column = row_tile * self.row_block, self.column_tile * self.column_block
        self.row_count = k.block_length(self.first_row, self.row_block, self.rows.extent)

    def _grid(self, row_block: int, column_block: int) -> tuple[Index, ...]:
        blocks = ceil_divide(self.rows.extent, row_block), ceil_divide(self.columns.extent, column_block)
        return (*extents(self.leading), *blocks)

    def _blocks_of(self, elements: int) -> tuple[int, int]:
        return max(16 if self.rows_inside else 1, elements // max(typical(self.columns.extent), 1)), elements

    def _tile_elements(self, target: Cpu) -> int:
        """Fewer than usual if that gives equal work to all the threads that are worth waking."""
        elements, cycles = _TILE_ELEMENTS, self.nest.cycles(target)
        if not isinstance(cycles, int):
            return elements
        threads = max(min(target.threads, cycles // CYCLES_PER_SHARE), 1)
        while elements > _FEWEST_ELEMENTS:
            if divides_well(typical(product(self._grid(*self._blocks_of(elements)))), threads):
                break
            elements //= 2
        return elements

    def _can_transpose(self, load: Load) -> bool:
        is_plain = load.mask is None and load.buffer not in {s.target.buffer for s in self.nest.statements}
        is_large = min(typical(self.rows.extent), typical(self.columns.extent), self.lanes) >= 4
        return is_plain and is_large and not self.nest.inner and stride_along(load.index, self.rows) == 1

    def _at(self, row: Index, column: Index) -> dict[Axis, Index]:
        return dict(zip((*self.leading, self.rows, self.columns), (*self.point, self.first_row + row, column)))

    def _through_scratch(self, load: Load) -> Load:
        """Transpose the tile's part of a load in registers, which is several times faster than gathering it."""
        extent = self.columns.extent
        widest = min(_TRANSPOSE_BLOCK, extent) if isinstance(extent, int) else _TRANSPOSE_BLOCK
        vectors = -(-widest // self.lanes)
        shape = TileShape(1, vectors, self.lanes)
        block = Submatrix(self.k.scratch(self.row_block * shape.columns, load.dtype), 0, shape.columns)
        columns = self.first_column, extent
        pack_panel(self.k, shape, lambda _, i, j: substitute(load, self._at(i, j)), (1, self.row_count), columns, block)
        return block.buffer[(self.rows.index - self.first_row) * block.stride + self.columns.index - self.first_column]

    def _stretches(self, nest: Nest) -> list[range]:
        """Of the columns, if they are worth telling apart."""
        if not isinstance(self.columns.extent, int) or nest.statement_cost() > _STRETCHED_COST:
            return []
        parts = stretches(nest.statements, self.columns)
        pays = 1 < len(parts) <= _MOST_STRETCHES and max(map(len, parts)) >= _VECTORS_IN_STRETCH * self.lanes
        return parts if pays else []

    def _vectors_of(self, stretch: range) -> Iterator[tuple[Index, int]]:
        """Cover this tile's part of a stretch."""
        start: Index = stretch.start
        length: Index = len(stretch)
        if self.grid[-1] != 1:
            first = value_of(self.first_column)
            start = self.k.size(maximum(first, stretch.start))
            length = self.k.size(maximum(minimum(first + self.column_block, stretch.stop) - value_of(start), 0))
        for position, width in self.k.vector_loop(length, self.width if len(stretch) >= self.lanes else len(stretch)):
            yield start + position, width

    def emit(self) -> Index:
        k, staged = self.k, {load: self._through_scratch(load) for load in self.transposed}
        nest = transform(self.nest, {load.buffer for load in staged}, lambda node: staged.get(node, node))  # type: ignore[call-overload]
        parts = self._stretches(nest)
        if not parts:
            self._whole_rows(nest)
        elif nest.inner:  # a tile is one vector wide, and most lie in the longest stretch
            longest = max(parts, key=len)
            is_inside = in_range(self.first_column, longest.start, longest.stop - self.column_block + 1)
            with k.when(is_inside), k.loop(self.row_count) as row:
                at = self._at(row, self.first_column + lane(self.width))
                _Row(k, within(nest, self.columns, longest), at, self.width, 1).emit()
            with k.when(~is_inside):
                self._whole_rows(nest)
        else:
            with k.loop(self.row_count) as row:
                for stretch in parts:
                    simpler = within(nest, self.columns, stretch)
                    for column, width in self._vectors_of(stretch):
                        _Row(k, simpler, self._at(row, column), width, 1).emit()
        return product(self.grid)

    def _whole_rows(self, nest: Nest) -> None:
        k = self.k
        for column_count in k.blocks(self.column_tile, self.column_block, self.columns.extent):
            if self.rows_inside:
                for column, width in k.vector_loop(column_count, self.width):
                    with k.loop(self.row_count) as row:
                        _Row(k, nest, self._at(row, self.first_column + column), width, 1).emit()
            else:
                with k.loop(self.row_count) as row:
                    if not nest.inner:
                        written = {statement.target.buffer for statement in nest.statements}
                        check_ahead(k, nest.statements, self.columns, self._at(row, 0), written)
                    for column, width in k.vector_loop(column_count, self.width):
                        _Row(k, nest, self._at(row, self.first_column + column), width, 1).emit()


class _Row:
    """The code for one point of the outer axes, or for a vector of them."""

    def __init__(self, k: Kernel, nest: Nest, at: dict[Axis, Index], outer_width: int, inner_width: int) -> None:
        self.k, self.nest, self.at = k, nest, at
        self.outer_width, self.inner_width = outer_width, inner_width
        self.row_values: dict[Buffer, Expr] = {}
        self.kept: dict[Buffer, Load] = {}  # where earlier passes left their values

    def emit(self) -> None:
        nest, numbers = self.nest, self.nest.passes()
        if not nest.inner:
            run_statements(self.k, nest.statements, self.at, {})
            return
        for number in range(max(numbers) + 1):
            current = [statement for statement, n in zip(nest.statements, numbers) if n == number]
            later = [statement.value for statement, n in zip(nest.statements, numbers) if n > number]
            self.row_values = run_statements(self.k, [s for s in current if s.per_row], self.at, self.row_values)
            if swept := [statement for statement in current if not statement.per_row]:
                self._sweep(swept, {load.buffer for load in loads_in(tuple(later))})

    def _sweep(self, statements: list[Statement], needed_later: set[Buffer]) -> None:
        k, inner = self.k, self.nest.inner
        reductions = [statement for statement in statements if statement.reduction]
        totals = {
            width: Totals(k, reductions, width * self.outer_width, self._terms(width))
            for width in vector_widths(inner[-1].extent, self.inner_width)
        }
        earlier = dict(self.kept)
        spilled = [s for s in statements if s.target.buffer in needed_later and not s.reduction]
        for statement in spilled:
            self.kept[statement.target.buffer] = (
                statement.target if statement.is_stored else self._scratch_for(statement)
            )

        with k.loops(extents(inner[:-1])) as point:
            for position, width in k.vector_loop(inner[-1].extent, self.inner_width):
                at = self.at | dict(zip(inner, (*point, position)))
                known = self.row_values | {buffer: substitute(load, at) for buffer, load in earlier.items()}
                values = run_statements(k, statements, at, known)
                for statement in spilled:
                    if not statement.is_stored:
                        place = substitute(self.kept[statement.target.buffer], at)
                        k.store(place.buffer, place.index, values[statement.target.buffer])
                totals[width].add(values)

        for statement in reductions:
            reduction = str(statement.reduction)
            parts = [fold_lanes(reduction, k.let(total[statement]), width) for width, total in totals.items()]
            result = parts[0] if len(parts) == 1 else apply(reduction, *parts)
            self.row_values[statement.target.buffer] = value = k.let(result.to(statement.target.dtype))
            if statement.is_stored:
                store_result(k, statement, self.at, value)

    def _terms(self, width: int) -> Index:
        """How many vectors of a width one sweep meets, at most."""
        *leading, last = extents(self.nest.inner)
        return product(leading) * (1 if isinstance(last, int) and width < self.inner_width else last // width)

    def _scratch_for(self, statement: Statement) -> Load:
        shape = extents(self.nest.inner)
        row = self.k.scratch(product(shape) * self.outer_width, statement.target.dtype)
        return row[flatten(positions(self.nest.inner), shape) * self.outer_width + lane(self.outer_width)]
