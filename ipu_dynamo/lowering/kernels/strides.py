"""How an address moves along an axis, also where it is looked up or divided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipu_dynamo.codegen.loops.indices import Axis, Computed, Index, stride_along, terms_of, typical
from ipu_dynamo.codegen.loops.nodes import descendants, of_type, remembered

FAR = 1 << 62


@remembered
def reach(index: Index, axis: Axis) -> float:
    """About how far `index` moves per step of `axis`. A looked-up position counts as moving by one."""
    steps = [
        abs(typical(_term([atom for atom in atoms if axis not in atom.leaves], factor))) or FAR
        for atoms, factor in terms_of(index)
        if any(axis in atom.leaves for atom in of_type(Computed, descendants(atoms)))
    ]
    last = max(typical(axis.extent) - 1, 1)
    return max([abs(typical(index, {axis: last}) - typical(index)) / last, *steps])


@remembered
def direct_stride(index: Index, axis: Axis) -> Index | None:
    """A looked-up part of an index has indices of its own, which are tested separately."""
    direct = (term for term in terms_of(index) if not of_type(Computed, term[0]))
    return stride_along(sum(_term(*term) for term in direct), axis)


def _term(factors: Sequence[Any], coefficient: Index) -> Index:
    for factor in factors:
        coefficient *= getattr(factor, "index", factor)
    return coefficient
