"""Splitting 32 columns of the right operand, as `[square of the depth][piece][16 columns]`.

The work comes in small jobs, so that the tile can do those of the next panel while the unit multiplies this one.
Each job also prefetches its share of the panel after that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ipu_dynamo.lowering.kernels.matrix_unit.pieces import SIDE, SQUARE, steps_in_square, words_of
from ipu_dynamo.lowering.kernels.packing import transposed_quads
from ipu_dynamo.lowering.kernels.register_tile import PAIR, matrix_parameter
from ipu_dynamo.lowering.loops.builder import CACHE_LINE, Kernel, address_of
from ipu_dynamo.lowering.loops.expressions import Expr, guarded, value_of
from ipu_dynamo.lowering.loops.indices import Index, lane

JOBS_PER_SQUARE = 8
_Words = tuple[Index, Index, list[Expr]]  # a row of a square, which half of the columns, and the steps that it holds


@dataclass(frozen=True)
class PanelFormat:
    dtype: torch.dtype
    pieces: int
    is_transposed: bool  # its steps are adjacent, not its columns


@functools.cache
def splitting_routine(form: PanelFormat, at_edge: bool = False) -> Kernel:
    """Takes `(panel, stride, squares, bytes to the panel ahead, first job, end)`, and at an edge `(depth, columns)`."""
    return _Splitting(form, at_edge).k


class _Splitting:
    def __init__(self, form: PanelFormat, at_edge: bool) -> None:
        self.k = k = Kernel()
        self.form, self.size = form, steps_in_square(form.pieces)
        self.panel, self.stride = matrix_parameter(k, "panel", form.dtype), k.parameter("stride")
        squares, self.ahead = matrix_parameter(k, "squares", PAIR), k.parameter("ahead")
        first, end = k.parameter("first"), k.parameter("end")
        self.limits = (k.parameter("depth"), k.parameter("columns")) if at_edge else None
        with k.loop(end, first) as job:
            number, part = k.pinned(job // JOBS_PER_SQUARE), k.pinned(job % JOBS_PER_SQUARE)
            read = self._four_rows_of_a_half if form.is_transposed else self._two_rows
            for row, half, steps in read(number * self.size, part):
                for piece, words in enumerate([k.let(words) for words in words_of(steps, form.pieces)]):
                    square = (number * form.pieces + piece) * 2 + half
                    k.store(squares, square * SQUARE + row * SIDE + lane(SIDE), words)

    def _two_rows(self, start: Index, part: Index) -> Iterator[_Words]:
        for row in (2 * part, 2 * part + 1):
            steps = [start + row + offset for offset in range(0, self.size, SIDE)]
            for step in steps:
                self._fetch(step * self.stride, 2 * SIDE)
            for half in range(2):
                yield row, half, [self._read(step, half * SIDE + lane(SIDE)) for step in steps]

    def _four_rows_of_a_half(self, start: Index, part: Index) -> Iterator[_Words]:
        half, quad = part // 4, part % 4
        for column in range(4):
            self._fetch((4 * part + column) * self.stride + start, self.size)
        columns = [half * SIDE + i for i in range(SIDE)]
        quads = [start + 4 * quad + offset + lane(4) for offset in range(0, self.size, SIDE)]
        rows = [transposed_quads([self._read(steps, column) for column in columns]) for steps in quads]
        for i, steps in enumerate(zip(*rows)):
            yield 4 * quad + i, half, list(steps)

    def _read(self, step: Index, column: Index) -> Expr:
        index = column * self.stride + step if self.form.is_transposed else step * self.stride + column
        if self.limits is None:
            return self.panel[index].widened()
        depth, columns = map(value_of, self.limits)
        return guarded((value_of(step) < depth) & (value_of(column) < columns), self.panel[index], 0).widened()

    def _fetch(self, start: Index, length: int) -> None:
        for offset in range(0, length * self.form.dtype.itemsize, CACHE_LINE):
            self.k.call("prefetch", address_of(self.panel, start) + (self.ahead + offset))
