"""Loops whose iterations depend on each other along some axes: scattered updates and running totals."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager

import torch

from ipu_dynamo.codegen.loops.builder import CACHE_LINE, Kernel
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Expr,
    Load,
    apply,
    compute_type,
    constant,
    function,
    identity_of,
    shuffle,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    Lane,
    ceil_divide,
    extents,
    lane,
    product,
    stride_along,
    typical,
    unflatten,
)
from ipu_dynamo.codegen.loops.nodes import leaves_of, of_type, substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.lookups import prefetch_rows
from ipu_dynamo.lowering.kernels.routing import Routes
from ipu_dynamo.lowering.kernels.sharing import divides_well
from ipu_dynamo.lowering.kernels.statements import check_ahead
from ipu_dynamo.lowering.kernels.strides import direct_stride
from ipu_dynamo.lowering.tasks import KernelWork

_VECTORS_PER_TILE = 8  # they fit in registers, beside what is added to them
_SCANNED_TOGETHER = 4
_FEWEST_BYTES = 128  # of a row for one thread: CPUs fetch cache lines in pairs
_FEWEST_OWNERS, _FEWEST_UPDATES = 4, 16  # with fewer, or fewer for each thread, sorting the updates does not pay


class Ordered(KernelWork):
    """Different points of the `parallel` axes write different elements. The `serial` axes run in order."""

    parallel: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    target: Load
    value: Expr
    combine: str | None

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return product(extents(self.parallel + self.serial)) * (self.value.cost + 4)

    def _vector_axes(self) -> list[Axis]:
        return [axis for axis in self.parallel if direct_stride(self.target.index, axis) == 1]

    def _tile(self, tile: Index, block: int) -> tuple[dict[Axis, Index], Axis, Index, Index]:
        """(the tile's point, the axis that vectors run along, the tile's block of that axis, the number of tiles)."""
        along = next(iter(self._vector_axes()), Axis("unit", 1))
        others = [axis for axis in self.parallel if axis is not along]
        grid = (*extents(others), ceil_divide(along.extent, block))
        *point, number = unflatten(tile, grid)
        return dict(zip(others, point)), along, number, product(grid)


class Scatter(Ordered):
    """`target = combine(target, value)`, or without `combine` an overwrite where the last one wins."""

    routes: Routes | None = None

    def inputs(self) -> set[Buffer]:
        return self.buffers()

    def owners_wanted(self, target: Cpu) -> int:
        """Long sequences of short rows, as in a graph network, give threads little to divide but their destinations."""
        _, along, _, tiles = self._tile(0, self._longest_block(target))
        has_rows = typical(along.extent) * self.value.dtype.itemsize >= CACHE_LINE  # else owners would share lines
        has_rows &= self._moves_rows(along)
        is_long = typical(product(extents(self.serial))) >= _FEWEST_UPDATES * target.threads
        is_shared_out = divides_well(typical(self._tile(0, self._block(target))[3]), target.threads)
        if is_shared_out or not (has_rows and is_long and isinstance(tiles, int)):
            return 1
        owners = target.threads // math.gcd(target.threads, tiles)
        return owners if owners >= _FEWEST_OWNERS else 1

    def _moves_rows(self, along: Axis) -> bool:
        """Otherwise each element along the axis has a destination of its own."""
        return stride_along(self.target.index, along) == 1

    def rows(self) -> tuple[tuple[Axis, ...], Expr]:
        """The parallel axes but for the one along a row, and where in memory the row of an update starts."""
        at, along, _, _ = self._tile(0, 1)
        return tuple(at), value_of(substitute(self.target.index, {along: 0}))

    def _longest_block(self, target: Cpu) -> int:
        return target.lanes(self.value.dtype) * _VECTORS_PER_TILE

    def _block(self, target: Cpu) -> int:
        """Without routes, threads divide the rows themselves."""
        block, shortest = self._longest_block(target), _FEWEST_BYTES // self.value.dtype.itemsize
        while self.routes is None and block > shortest and typical(self._tile(0, block)[3]) < target.threads:
            block //= 2
        return block

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        block, owners = self._block(target), self.routes.owners if self.routes else 1
        at, along, number, tiles = self._tile(tile // owners, block)
        lanes = target.lanes(self.value.dtype)
        for count in k.blocks(number, block, along.extent):
            updates = self.routes.loop(k, at, tile % owners) if self.routes else k.loops(extents(self.serial))
            if isinstance(count, int) and count >= lanes and self.combine and self.serial and self._moves_rows(along):
                columns = [number * block + start + lane(min(lanes, count - start)) for start in range(0, count, lanes)]
                self._in_registers(k, updates, at, along, columns)
                continue
            with updates as point:
                row = at | dict(zip(self.serial, point))
                check_ahead(k, self.value, along, row)
                for position, _ in k.vector_loop(count, lanes if self._moves_rows(along) else 1):
                    place, value = substitute((self.target, self.value), row | {along: number * block + position})
                    k.store(place.buffer, place.index, apply(self.combine, place, value) if self.combine else value)
        return tiles * owners

    def _in_registers(
        self,
        k: Kernel,
        updates: AbstractContextManager[tuple[Index, ...]],
        at: dict[Axis, Index],
        along: Axis,
        columns: list[Index],
    ) -> None:
        """A row stays in registers for as long as the updates go to it, as those of an embedding's bag do."""
        buffer, held = self.target.buffer, k.variable(value_of(-1))
        widths = [max((each.extent for each in of_type(Lane, leaves_of(column))), default=1) for column in columns]
        totals = [k.variable(constant(0, buffer.dtype), width) for width in widths]

        def put_back() -> None:
            with k.when(held >= 0):
                start = k.size(held)
                for column, total in zip(columns, totals):
                    k.store(buffer, start + column, total)

        with updates as point:
            row = at | dict(zip(self.serial, point))
            if self.routes is None:
                first = row | {along: columns[0] - lane(widths[0])}
                prefetch_rows(k, (self.target, *self.value.loads), first, self.serial[-1], along, sum(widths))
            start = k.size(value_of(substitute(self.target.index, row | {along: 0})))
            with k.when(held.ne(value_of(start))):
                put_back()
                k.assign(held, start)
                for column, total in zip(columns, totals):
                    k.assign(total, buffer[start + column])
            for column, total in zip(columns, totals):
                k.assign(total, apply(str(self.combine), total, substitute(self.value, row | {along: column})))
        put_back()


class RunningTotal(Ordered):
    """`target` gets the `combine` of every value so far."""

    def _combined(self, total: Expr, value: Expr) -> Expr:
        return apply(str(self.combine), total, value)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        dtype, block = self._total_type(), target.lanes()
        at, along, number, tiles = self._tile(tile, block)
        if along not in self.parallel and self._may_regroup():
            self._along_memory(k, at, dtype)
            return tiles
        for count in k.blocks(number, block, along.extent):
            for position, width in k.vector_loop(count, block):
                total = k.variable(identity_of(str(self.combine), dtype), width)
                with k.loops(extents(self.serial)) as point:
                    here = at | dict(zip(self.serial, point)) | {along: number * block + position}
                    place, value = substitute((self.target, self.value), here)
                    k.assign(total, self._combined(total, value.to(dtype)))
                    k.store(place.buffer, place.index, total)
        return tiles

    def _total_type(self) -> torch.dtype:
        """Sums and products of floats are kept in float64, as eager's are."""
        rounds = self.value.dtype.is_floating_point and self.combine in ("add", "mul")
        return torch.float64 if rounds else compute_type(self.value.dtype)

    def _may_regroup(self) -> bool:
        """Float64 has no spare digits or range to hide another order of its terms."""
        return self.value.dtype != torch.float64 and stride_along(self.target.index, self.serial[0]) == 1

    def _along_memory(self, k: Kernel, at: dict[Axis, Index], dtype: torch.dtype) -> None:
        """A few values are totalled among themselves first, so that only one step for each few waits for the last.

        Each lane takes its terms in the same order, so totals of terms that are not negative never decrease.
        """
        (axis,), identity = self.serial, identity_of(str(self.combine), dtype)
        total = k.variable(identity)
        together = 1 if dtype == torch.int64 else _SCANNED_TOGETHER  # a lone step of these takes one cycle
        for position, width in k.vector_loop(axis.extent, together):
            place, value = substitute((self.target, self.value.to(dtype)), at | {axis: position})
            terms = (
                shuffle(value, identity, width, [width] * first + [first] * (width - first)) for first in range(width)
            )
            totals = k.let(self._combined(total, functools.reduce(self._combined, terms)))
            k.store(place.buffer, place.index, totals)
            k.assign(total, shuffle(totals, totals, width, [width - 1]))


class RunningLogSumExp(RunningTotal):
    """A smooth running maximum, so its `combine` is "max"."""

    def _vector_axes(self) -> list[Axis]:
        """A step is so long that it pays to gather a vector from several rows."""
        return super()._vector_axes() or [axis for axis in reversed(self.parallel) if axis.extent != 1]

    def _total_type(self) -> torch.dtype:
        return torch.float64

    def _may_regroup(self) -> bool:
        return False

    def _combined(self, total: Expr, value: Expr) -> Expr:
        gap = where(total.eq(value), 0.0, abs(total - value))  # equal infinities have no difference
        return super()._combined(total, value) + function("log1p", function("exp", -gap))
