"""Statements, and the kernels that run them: loop nests, and others as their epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Checked, Expr, Load, loads_in
from ipu_dynamo.codegen.loops.indices import Axis, Index, stride_along
from ipu_dynamo.codegen.loops.nodes import Leaf, Node, descendants, leaves_of, of_type, substitute, transform
from ipu_dynamo.lowering.counting import flops_in
from ipu_dynamo.lowering.tasks import KernelWork

_LIGHT_EPILOGUE = 12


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

    def flops(self) -> Index:
        sums = tuple(statement.value for statement in self.statements if statement.reduction == "add")
        return flops_in(tuple(statement.value for statement in self.statements), sums)

    def statement_cost(self) -> int:
        return sum(statement.value.cost + len(statement.accesses()) for statement in self.statements)


class WithEpilogue(Fused):
    """A kernel that runs its statements on each of its results. The first one's value is a load of `sums`."""

    sums: Buffer  # stands for the result, and is never in memory

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        """Vectors run along the last."""
        raise NotImplementedError

    def buffers(self) -> set[Buffer]:
        return super().buffers() - {self.sums}

    def operands(self) -> frozenset[Leaf]:
        """What the kernel proper reads, at any index."""
        return leaves_of(self.parts[2:])

    def has_light_epilogue(self) -> bool:
        """Whether its statements are cheap enough to run on several vectors at once."""
        return self.statement_cost() <= _LIGHT_EPILOGUE


def strides_in_vector(indices: Sequence[Index], axis: Axis, width: int = 1) -> list[Index | None]:
    """How far each index moves from lane to lane of a vector along `axis`. `width` is what vectors are aligned to."""
    probe = Axis("probe", width) if width > 1 else axis
    if width > 1:
        indices = substitute(tuple(indices), {axis: Axis("vector", axis.extent).index * width + probe.index})
    return [stride_along(index, probe) for index in indices]


def is_adjacent_along(indices: Sequence[Index], axis: Axis, width: int = 1) -> bool:
    """Whether vectors along `axis` need no gather or scatter."""
    return all(stride in (0, 1) for stride in strides_in_vector(indices, axis, width))


def reads_along(element: Expr, axis: Axis) -> bool:
    """Whether vectors of an expression along `axis` need no gather."""
    return is_adjacent_along([load.index for load in loads_in(element)], axis)


def forward(value: Expr, known: Mapping[Buffer, Expr]) -> Expr:
    """Replace loads of values that the kernel has at hand."""
    return transform(value, set(known), lambda node: known.get(node.buffer, node) if isinstance(node, Load) else node)


def check_ahead(
    k: Kernel, tree: Any, along: Axis, at: Mapping[Axis, Index], unready: Set[Buffer] = frozenset()
) -> None:
    """Check the indices that a whole row shares, before its loop. The emitter reuses a check, but never moves one."""
    for check in of_type(Checked, descendants(tree)):
        if along not in check.leaves and check.leaves.isdisjoint(unready):
            k.let(substitute(check, at))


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


def store_result(k: Kernel, statement: Statement, at: Mapping[Any, Index], value: Expr) -> None:
    k.store(statement.target.buffer, substitute(statement.target.index, at), value)
