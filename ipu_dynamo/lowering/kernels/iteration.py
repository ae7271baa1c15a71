"""A `while` loop for each element of a tensor: searches, recurrences and series."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, Local, Operand, as_expr, fold_lanes, where
from ipu_dynamo.codegen.loops.indices import Axis, Index, axes_for, ceil_divide, extents, positions, product, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.tasks import KernelWork
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, stored

_ELEMENTS_PER_TILE = 128
_TYPICAL_TRIPS = 10


class Iteration(KernelWork):
    """From `initial`, replace `state` by `following` while `condition` holds, then store it in `targets`.

    Each lane of a vector has an element, and one that has finished keeps its state until all have.
    """

    axes: tuple[Axis, ...]
    state: tuple[Local, ...]
    initial: tuple[Expr, ...]
    fixed: tuple[tuple[Local, Expr], ...]  # worked out once
    condition: Expr
    following: tuple[Expr, ...]
    targets: tuple[Load, ...]
    by_vector: bool

    def outputs(self) -> set[Buffer]:
        return {target.buffer for target in self.targets}

    def operations(self) -> Index:
        return product(extents(self.axes)) * _TYPICAL_TRIPS * sum(value.cost + 1 for value in self.following)

    def cycles(self, target: Cpu) -> Index:
        return self.operations() // (target.lanes(torch.float64) if self.by_vector else 1)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        *rows, columns = [axis for axis in self.axes if axis.extent != 1] or [Axis("unit", 1)]
        grid = (*extents(rows), ceil_divide(columns.extent, _ELEMENTS_PER_TILE))
        *point, block = map(k.pinned, unflatten(tile, grid))
        for count in k.blocks(block, _ELEMENTS_PER_TILE, columns.extent):
            for position, width in k.vector_loop(count, target.lanes() if self.by_vector else 1):
                self._run(k, dict(zip((*rows, columns), (*point, block * _ELEMENTS_PER_TILE + position))), width)
        return product(grid)

    def _run(self, k: Kernel, here: dict, width: int) -> None:
        variables = [k.variable(value, width) for value in substitute(self.initial, here)]
        here |= {name: k.let(substitute(value, here)) for name, value in self.fixed} | dict(zip(self.state, variables))
        with k.forever():
            goes_on = k.let(substitute(self.condition, here))
            k.break_if(fold_lanes("or", goes_on.to(torch.int32), width).eq(0))
            following = [k.let(where(goes_on, *pair)) for pair in zip(substitute(self.following, here), variables)]
            for variable, value in zip(variables, following):
                k.assign(variable, value)
        for place, variable in zip(substitute(self.targets, here), variables):
            k.store(place.buffer, place.index, variable)


Step = Callable[..., tuple[Expr, Sequence[Operand]]]


def iterate(
    step: Step, initial: Sequence[Lazy], fixed: Sequence[Lazy] = (), results: int = 1, by_vector: bool = True
) -> list[Lazy]:
    """The first `results` of the final state. `step(*state, *fixed)` gives whether to go on, and the next state.

    All the tensors have one shape. The next state is also computed, and dropped, where the loop has ended.
    So a step that calls C's math library, lane by lane, is better not taken `by_vector`.
    """
    shape = initial[0].shape
    if 0 in shape:
        return [full(shape, 0, x.dtype) for x in initial[:results]]
    axes, views = axes_for(shape), [current().allocate(shape, x.dtype) for x in initial[:results]]
    state = tuple(Local(x.dtype, f"state{number}") for number, x in enumerate(initial))
    named = tuple((Local(x.dtype, f"fixed{number}"), x.sample()) for number, x in enumerate(fixed))
    condition, following = step(*state, *(name for name, _ in named))
    updates = tuple(as_expr(value, variable.dtype) for value, variable in zip(following, state, strict=True))
    targets = tuple(view[positions(axes)] for view in views)
    current().add(
        Iteration(axes, state, tuple(x.sample() for x in initial), named, condition, updates, targets, by_vector)
    )
    return [stored(view) for view in views]
