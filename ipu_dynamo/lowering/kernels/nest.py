"""Fused loops: elementwise statements and reductions over one set of axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ipu_dynamo.lowering.llvm.target import Target
from ipu_dynamo.lowering.loops.builder import Kernel, vector_widths
from ipu_dynamo.lowering.loops.expressions import Buffer, Expr, Load, apply, fold_lanes, identity_of, loads_in
from ipu_dynamo.lowering.loops.indices import (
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
from ipu_dynamo.lowering.loops.nodes import Node, substitute, transform
from ipu_dynamo.lowering.work import KernelWork

_TILE_ELEMENTS = 2048  # enough to hide a tile's own cost, few enough to balance threads
_TRANSPOSE_BLOCK = 64  # the cache lines of a square this wide stay in L1 while it is transposed
_LIGHT_COST = 16  # heavier bodies overlap well enough without unrolling
_HOISTED_LOADS = 4  # with this many loads the same on every row, rows are the better inner loop


class Statement(Node):
    """`target = value`, or with a `reduction`, that of `value` over the inner axes."""

    target: Load
    value: Expr
    reduction: str | None = None
    per_row: bool = False  # it runs once for each point of the outer axes
    is_stored: bool = True  # false if only its own kernel reads it

    def accesses(self) -> list[Load]:
        return [self.target] * self.is_stored + loads_in(self.value)

    def __repr__(self) -> str:
        value = f"{self.reduction} of {self.value}" if self.reduction else self.value
        return f"{'' if self.is_stored else 'let '}{self.target} = {value}"


class Fused(KernelWork):
    """A kernel that runs statements. One that reads another's buffer reads it at the index where it is written."""

    statements: tuple[Statement, ...]

    def outputs(self) -> set[Buffer]:
        return {statement.target.buffer for statement in self.statements if statement.is_stored}

    def buffers(self) -> set[Buffer]:
        return super().buffers() - {statement.target.buffer for statement in self.statements if not statement.is_stored}

    def passes(self) -> list[int]:
        """The sweep over the inner axes that each statement belongs to. What reads a reduction waits for the next."""
        ready: dict[Buffer, int] = {}
        numbers = []
        for statement in self.statements:
            numbers.append(max([0, *(ready.get(load.buffer, 0) for load in loads_in(statement.value))]))
            ready[statement.target.buffer] = numbers[-1] + (statement.reduction is not None)
        return numbers

    def statement_cost(self) -> int:
        return sum(statement.value.cost + len(statement.accesses()) for statement in self.statements)


def forward(value: Expr, known: Mapping[Buffer, Expr]) -> Expr:
    """Replace loads of values that the kernel has at hand."""
    return transform(value, set(known), lambda node: known.get(node.buffer, node) if isinstance(node, Load) else node)


def run_statements(
    k: Kernel, statements: Sequence[Statement], at: Mapping[Axis, Index], known: Mapping[Buffer, Expr]
) -> dict[Buffer, Expr]:
    """Evaluate statements at one point. All loads come before any store, which is what makes updates in place safe."""
    values = dict(known)
    for statement in statements:
        values[statement.target.buffer] = k.let(forward(substitute(statement.value, at), values))
    for statement in statements:
        if statement.is_stored and not statement.reduction:
            store_result(k, statement, at, values[statement.target.buffer])
    return values


class Nest(Fused):
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...] = ()

    def operations(self) -> Index:
        return product(extents(self.outer + self.inner)) * self.statement_cost()

    def vector_axis(self) -> Axis | None:
        """The last inner or outer axis, whichever more accesses are adjacent along."""

        def misses(axis: Axis) -> tuple[int, bool]:
            accesses = [a for s in self.statements if not s.per_row for a in s.accesses()[s.reduction is not None :]]
            return sum(stride_along(access.index, axis) not in (0, 1) for access in accesses), typical(axis.extent) < 4

        return min(self.inner[-1:] + self.outer[-1:], key=misses, default=None)

    def emit(self, k: Kernel, tile: Index, target: Target) -> Index:
        axis = self.vector_axis()
        if axis is None or axis in self.inner:
            at = dict(zip(self.outer, unflatten(tile, extents(self.outer))))
            _Row(k, self, at, 1, self._width(axis, target) if axis else 1).emit()
            return product(extents(self.outer))
        return self._emit_across_outer(k, tile, self._width(axis, target))

    def _width(self, axis: Axis, target: Target) -> int:
        """A vector of several registers is an unrolled loop, and gives a reduction that many accumulators."""
        lanes = min(target.lanes(statement.value.dtype) for statement in self.statements)
        cost = self.statement_cost()
        most = 4 if self.inner and cost <= 2 * _LIGHT_COST else 2 if self.inner or cost <= _LIGHT_COST else 1
        for factor in (4, 2):
            long_enough = isinstance(axis.extent, int) and axis.extent >= 16 * lanes * factor
            if factor <= most and (long_enough or axis.extent % (lanes * factor) == 0):
                return lanes * factor
        return lanes

    def _emit_across_outer(self, k: Kernel, tile: Index, width: int) -> Index:
        """A tile is a block of the last two outer axes, and vectors run along the last."""
        *leading, rows, columns = (Axis("unit", 1), *self.outer) if len(self.outer) == 1 else self.outer
        accesses = [access for statement in self.statements for access in statement.accesses()]
        if self.inner:
            row_block, column_block = 1, width
        elif any(stride_along(access.index, columns) not in (0, 1) for access in accesses):
            row_block = column_block = _TRANSPOSE_BLOCK
        else:
            row_block, column_block = max(1, _TILE_ELEMENTS // max(typical(columns.extent), 1)), _TILE_ELEMENTS
        same_on_each_row = sum(rows not in access.leaves and columns in access.leaves for access in accesses)
        rows_inside = not self.inner and same_on_each_row >= _HOISTED_LOADS and len(accesses) >= 4 * _HOISTED_LOADS
        if rows_inside:
            row_block = max(row_block, 16)
        grid = (*extents(leading), ceil_divide(rows.extent, row_block), ceil_divide(columns.extent, column_block))
        *point, row_tile, column_tile = unflatten(tile, grid)
        row_count = k.block_length(row_tile * row_block, row_block, rows.extent)

        def emit_point(row: Index, column: Index, lanes: int) -> None:
            place = (*point, row_tile * row_block + row, column_tile * column_block + column)
            _Row(k, self, dict(zip((*leading, rows, columns), place)), lanes, 1).emit()

        for column_count in k.blocks(column_tile, column_block, columns.extent):
            if rows_inside:
                for column, lanes in k.vector_loop(column_count, width):
                    with k.loop(row_count) as row:
                        emit_point(row, column, lanes)
            else:
                with k.loop(row_count) as row:
                    for column, lanes in k.vector_loop(column_count, width):
                        emit_point(row, column, lanes)
        return product(grid)

    def __repr__(self) -> str:
        axes = (", ".join(f"{axis} < {axis.extent}" for axis in axes) for axes in (self.outer, self.inner))
        return "\n  ".join(["for {} | {}:".format(*axes), *map(repr, self.statements)])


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
            (statement, width): k.variable(self._start(statement), width * self.outer_width)
            for statement in reductions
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
                for statement in reductions:
                    total = totals[statement, width]
                    k.assign(total, apply(str(statement.reduction), total, values[statement.target.buffer]))

        for statement in reductions:
            reduction = str(statement.reduction)
            parts = [fold_lanes(reduction, total, width) for (s, width), total in totals.items() if s is statement]
            result = parts[0] if len(parts) == 1 else apply(reduction, *parts)
            self.row_values[statement.target.buffer] = value = k.let(result.to(statement.target.dtype))
            if statement.is_stored:
                store_result(k, statement, self.at, value)

    def _start(self, statement: Statement) -> Expr:
        """Static sums are split into short ones. One of run-time length may be any length, so it runs in float64."""
        dtype = statement.value.dtype
        if statement.reduction == "add" and dtype == torch.float32:
            dtype = dtype if isinstance(product(extents(self.nest.inner)), int) else torch.float64
        return identity_of(str(statement.reduction), dtype)

    def _scratch_for(self, statement: Statement) -> Load:
        shape = extents(self.nest.inner)
        row = self.k.scratch(product(shape) * self.outer_width, statement.target.dtype)
        return row[flatten(positions(self.nest.inner), shape) * self.outer_width + lane(self.outer_width)]


def store_result(k: Kernel, statement: Statement, at: Mapping[Any, Index], value: Expr) -> None:
    k.store(statement.target.buffer, substitute(statement.target.index, at), value)
