"""Cut an axis where a test of the position changes its answer, as at the edge of a margin or the seam of a roll.

Within a stretch the answers are known, so its vectors need no masks and no gathers.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeVar

import torch

from ipu_dynamo.codegen.loops.expressions import TRUE, Apply, Checked, Constant, IndexValue, Load, constant, where
from ipu_dynamo.codegen.loops.indices import Atom, Axis, Index, Poly, Quotient, bounds, product, stride_along, total
from ipu_dynamo.codegen.loops.nodes import Node, descendants, transform

T = TypeVar("T")

_FALSE = constant(False, torch.bool)


class _Step(NamedTuple):
    """Between the two positions, the answer depends on other axes, such as the taps of a window."""

    earliest: int
    latest: int
    before: int
    after: int


def stretches(tree: Any, axis: Axis) -> list[range]:
    """They cover an axis of fixed extent, in order."""
    assert isinstance(axis.extent, int)
    seams = {seam for node in descendants(tree) if (step := _step(node, axis)) for seam in (step.earliest, step.latest)}
    edges = sorted({0, axis.extent} | {seam for seam in seams if 0 < seam < axis.extent})
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def within(tree: T, axis: Axis, stretch: range) -> T:
    """The tree as it is along one of its stretches."""

    def answer(node: Node) -> int | None:
        step = _step(node, axis)
        if step is None:
            return None
        return step.before if stretch.stop <= step.earliest else step.after if stretch.start >= step.latest else None

    def factor(atom: Atom) -> Index:
        known = answer(atom)
        return atom.index if known is None else known

    def visit(node: Node) -> Any:
        if isinstance(node, Poly):
            return total(product(map(factor, atoms)) * coefficient for atoms, coefficient in node.terms)
        known = answer(node) if isinstance(node, Apply) else None
        return _folded(node) if known is None else constant(known, torch.bool)

    return transform(tree, {axis}, visit)


def _step(node: Node, axis: Axis) -> _Step | None:
    """Of a comparison or a quotient that changes at most once along the axis."""
    if axis not in node.leaves:
        return None
    if isinstance(node, Apply) and node.op == "lt" and node.operands[0].dtype == torch.int64:
        low, high = (x.index if isinstance(x, IndexValue) else getattr(x, "value", None) for x in node.operands)
        if isinstance(low, Index) and isinstance(high, Index) and (line := _line(high - low, axis)):
            slope, *starts = line
            seams = [-start // slope + 1 if slope > 0 else -(start // slope) for start in starts]
            return _Step(min(seams), max(seams), slope < 0, slope > 0)
    if isinstance(node, Quotient) and isinstance(node.denominator, int) and (line := _line(node.numerator, axis)):
        slope, lowest, highest = line
        first, last = (position // node.denominator for position in (lowest, highest + slope * (axis.extent - 1)))
        if slope > 0 and last <= first + 1:
            seams = [-((start - (first + 1) * node.denominator) // slope) for start in (highest, lowest)]
            return _Step(seams[0], seams[1], first, first + 1)
    return None


def _line(index: Index, axis: Axis) -> tuple[int, int, int] | None:
    """The slope of an index along the axis, and its lowest and highest start over the other axes."""
    slope = stride_along(index, axis)
    if not isinstance(slope, int) or slope == 0:
        return None
    lowest, highest = bounds(index - slope * axis.index) or (None, None)
    return (slope, lowest, highest) if isinstance(lowest, int) and isinstance(highest, int) else None


def _folded(node: Node) -> Node:
    """Without the choices that have become constant."""
    if isinstance(node, Load | Checked) and isinstance(node.mask, Constant):
        unread = constant(0, node.dtype) if isinstance(node, Load) else node.safe
        return node.with_(mask=None) if node.mask is TRUE else unread
    if isinstance(node, Apply) and node.op == "where":
        return where(*node.operands)
    if isinstance(node, Apply) and node.op == "and" and node.dtype == torch.bool:
        return _FALSE if _FALSE in node.operands else node.operands[0] & node.operands[1]
    return node
