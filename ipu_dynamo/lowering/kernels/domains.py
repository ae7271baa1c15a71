"""Reshaping the axes of loops: splitting them until addresses are linear, merging them until loops are long."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ipu_dynamo.codegen.loops.expressions import IndexValue, Load, loads_in
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    Quotient,
    axes_for,
    exact_quotient,
    extents,
    flatten,
    positions,
    product,
    stride_along,
    terms_of,
    typical,
)
from ipu_dynamo.codegen.loops.nodes import descendants, leaves_of, of_type, remembered, substitute
from ipu_dynamo.lowering.kernels.nest import Nest
from ipu_dynamo.lowering.kernels.strides import FAR, direct_stride, reach


def widest_load(tree: Any, axes: Sequence[Axis]) -> Load | None:
    """The first of the loads that depend on the most axes."""
    return max(loads_in(tree), key=lambda load: len(leaves_of(load.index).intersection(axes)), default=None)


def in_memory_order(axes: Sequence[Axis], index: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: -(reach(index, axis) or FAR)))


def replace_axes(nest: Nest, parts: Mapping[Axis, Sequence[Axis]]) -> Nest:
    """Replace each given axis by several that count through it."""
    values = {axis: flatten(positions(pieces), extents(pieces)) for axis, pieces in parts.items()}
    outer, inner = (
        tuple(part for axis in axes for part in parts.get(axis, (axis,))) for axes in (nest.outer, nest.inner)
    )
    return Nest(substitute(nest.statements, values), outer, inner)


def linearized(nest: Nest) -> Nest:
    """Split each axis that is divided by a factor of its extent."""
    for quotient in of_type(Quotient, descendants(nest.statements)):
        match terms_of(quotient.numerator):
            case (((Axis() as axis,), 1),) if (blocks := exact_quotient(axis.extent, quotient.denominator)) is not None:
                pieces = Axis(f"{axis.name}h", blocks), Axis(f"{axis.name}l", quotient.denominator)
                return linearized(replace_axes(nest, {axis: pieces}))
    return nest


def normalized(nest: Nest) -> Nest:
    """One statement's loops, linear where they can be, and in the order of the memory that they walk."""
    nest = linearized(
        nest.with_(**{name: tuple(a for a in getattr(nest, name) if a.extent != 1) for name in ("outer", "inner")})
    )
    statement = nest.statements[0]
    guide = widest_load(statement.value, nest.outer + nest.inner) if nest.inner else None
    guide = statement.target if guide is None else guide
    return nest.with_(outer=in_memory_order(nest.outer, guide.index), inner=in_memory_order(nest.inner, guide.index))


def merged(nest: Nest) -> Nest:
    """Merge neighbouring axes that every index steps through as one, and give the axes their standard names."""
    indices = [node.index for node in descendants(nest.statements) if isinstance(node, (Load, IndexValue))]
    divided = leaves_of(tuple(of_type(Quotient, descendants(nest.statements))))

    def are_one(a: Axis, b: Axis) -> bool:
        strides = ((direct_stride(index, a), direct_stride(index, b)) for index in indices)
        return divided.isdisjoint((a, b)) and all(
            s is not None and t is not None and s == t * b.extent for s, t in strides
        )

    values: dict[Axis, Index] = {}
    renamed = []
    for prefix, axes in (("i", nest.outer), ("r", nest.inner)):
        groups: list[list[Axis]] = []
        for axis in axes:
            if not groups or not are_one(groups[-1][-1], axis):
                groups.append([])
            groups[-1].append(axis)
        renamed.append(axes_for([product(extents(group)) for group in groups], prefix))
        for group, axis in zip(groups, renamed[-1]):
            values |= dict.fromkeys(group, 0) | {group[-1]: axis.index}
    return Nest(substitute(nest.statements, values), *renamed)


@dataclass(frozen=True)
class Piece:
    """A stretch of strides that one axis of each of two loops covers."""

    first: Axis
    second: Axis
    extent: Index


@remembered
def common_pieces(
    first: Index, first_axes: tuple[Axis, ...], second: Index, second_axes: tuple[Axis, ...]
) -> tuple[Piece, ...] | None:
    """Cut two loops that walk the same addresses into shared pieces, innermost first. None if they do not."""
    stacks = []
    for index, axes in ((first, first_axes), (second, second_axes)):
        spans = [(axis, stride_along(index, axis) or 0, axis.extent) for axis in axes if axis.extent != 1]
        if any(typical(stride) <= 0 for _, stride, _ in spans):
            return None
        stacks.append(sorted(spans, key=lambda span: -typical(span[1])))
    pieces = []
    while all(stacks):
        (a, stride, a_extent), (b, b_stride, b_extent) = spans = [stack.pop() for stack in stacks]
        extent = b_extent if exact_quotient(a_extent, b_extent) is not None else a_extent
        for stack, (axis, _, whole) in zip(stacks, spans):
            rest = exact_quotient(whole, extent)
            if rest is None or stride != b_stride:
                return None
            if rest != 1:
                stack.append((axis, stride * extent, rest))
        pieces.append(Piece(a, b, extent))
    return None if any(stacks) else tuple(pieces)
