"""F(2, 3) on the values of one tile: its three transforms, and the magnitudes that guard it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Expr, apply, fma

POINTS, GUARDS, TAPS, OUTPUTS = 16, 2, 9, 4  # of a tile
# These keep an output within about 80 epsilons of its own terms, which a long direct sum can lose too.
_MOST_TERMS = 80  # `above` over `below`. In trained networks it is mostly 20 to 60
_MOST_SUM = 8  # the largest sum over `below` or, if that is more, over the smallest output
_GROWTH = 4  # a transformed input is at most this many times the largest
_HUGE = 1e37  # sums below this are far from overflowing
_WHOLE, _NOT_WHOLE = 1.6e7, 1.7e7  # float32 holds every integer up to 2^24, which lies between, with room for rounding

Grid = Sequence[Sequence[Expr]]


def of_inputs(k: Kernel, pixels: Grid) -> list[Expr]:
    return _both_ways(k, pixels, lambda a, b, c, d: [a - c, b + c, c - b, d - b])


def of_taps(k: Kernel, taps: Grid) -> list[Expr]:
    """The middle two are twice the usual, since halving their sums is free."""
    return _both_ways(k, taps, lambda a, b, c: [a, a + c + b, a + c - b, c])


def of_sums(k: Kernel, sums: Grid) -> list[Expr]:
    return _both_ways(k, sums, lambda a, b, c, d: [fma(b + c, 0.5, a), fma(b - c, 0.5, d)])


def guards_of(k: Kernel, pixels: Grid) -> tuple[Expr, Expr]:
    """The inputs' factors of `above` and `below`."""
    sizes = [[abs(pixel) for pixel in row] for row in pixels]
    windows = _both_ways(k, sizes, lambda a, b, c, d: [b + c + a, b + c + d])
    return _extreme("max", itertools.chain(*sizes)) * _GROWTH, _extreme("min", windows)


def terms_are_safe(above: Expr, below: Expr) -> Expr:
    keeps_integers = (above < _WHOLE) | (below > _NOT_WHOLE)  # they stay exact, or a direct sum may round them too
    return (above <= below * (_MOST_TERMS * _GROWTH)) & (above < _HUGE) & keeps_integers


def sums_are_safe(k: Kernel, sums: Grid, outputs: Sequence[Expr], below: Expr) -> Expr:
    sizes = [[abs(total) for total in row] for row in sums]
    (largest,) = _both_ways(k, sizes, lambda a, b, c, d: [_extreme("max", [a, d, _extreme("max", [b, c]) * 0.5])])
    return largest <= _extreme("max", [below, _extreme("min", map(abs, outputs))]) * _MOST_SUM


def _both_ways(k: Kernel, grid: Grid, transform: Callable[..., list[Expr]]) -> list[Expr]:
    """A transform of each row and then of each column, with the results row by row."""
    rows = [[k.let(value) for value in transform(*row)] for row in grid]
    return [value for row in zip(*(transform(*column) for column in zip(*rows))) for value in row]


def _extreme(which: str, magnitudes: Iterable[Expr]) -> Expr:
    """By their bits, which is quick and counts a NaN as the largest."""
    bits = (value.bits_as(torch.int32) for value in magnitudes)
    return functools.reduce(functools.partial(apply, which), bits).bits_as(torch.float32)
