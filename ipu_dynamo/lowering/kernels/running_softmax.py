"""Attention's softmax for a block of queries, over one slab of keys after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from ipu_dynamo.codegen.loops.builder import vector_widths
from ipu_dynamo.codegen.loops.expressions import (
    TRUE,
    Expr,
    Load,
    Local,
    apply,
    constant,
    fold_lanes,
    function,
    is_less,
    shuffle,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, lane, round_up
from ipu_dynamo.lowering.kernels.attention_head import Head
from ipu_dynamo.lowering.kernels.gemm.register_tile import Submatrix

_EXPONENTIALS = 4  # vectors that go through one together, since it is a long chain of steps
_MOST_RISE = 8.0  # of a score above the peak. The weights then round no worse than the scores did


def finite(peak: Expr) -> Expr:
    """What is taken from the scores. While every key has been masked, the weights are then zeros and not NaN."""
    return where(peak.eq(-math.inf), 0.0, peak)


class RunningSoftmax:
    """For each query: a peak, which is near its greatest score so far, and the sum of the weights relative to it."""

    def __init__(self, head: Head, slab: int, may_rise: Expr) -> None:
        """`may_rise` says that weights above one would not make the values overflow."""
        self.head, self.k, self.slab, self.may_rise = head, head.k, slab, may_rise
        # A row's weights replace the scores of the row before, so its own outlast a failed attempt.
        self.weights = head.matrix(head.block + 1, slab)
        self.scores = Submatrix(self.weights.buffer, self.weights.stride, self.weights.stride)
        self.mixed = head.matrix(head.block, head.features)
        self.peaks = self.k.scratch(head.block, head.dtype)
        self.is_settled = self.k.scratch(head.block, torch.bool)  # the last slab left the peak about where it was
        self.sums = self.k.scratch(head.block * head.lanes, head.dtype)  # a vector of partial sums for each

    def take(self, row: Index, query: Index, first_key: Index, count: Index) -> None:
        """Turn a row of products into weights."""
        k = self.k
        if first_key == 0:
            self._take_at_a_new_peak(row, query, first_key, count)
            return
        needs_a_peak = k.variable(TRUE)
        with (
            k.when(self.may_rise & is_less(0, first_key) & value_of(count).eq(self.slab)),
            k.when(self.is_settled[row]),
        ):
            k.assign(needs_a_peak, ~self._take_at_the_old_peak(row, query, first_key))
        with k.when(needs_a_peak):
            self._take_at_a_new_peak(row, query, first_key, count)

    def _take_at_the_old_peak(self, row: Index, query: Index, first_key: Index) -> Expr:
        """One pass where there would be two. It returns whether the scores were low enough for that."""
        head, k, lanes = self.head, self.k, self.head.lanes
        # Positive floats are in the order of their bits, and comparing integers leaves the float units to the weights.
        bits = torch.int64 if head.dtype == torch.float64 else torch.int32
        peak, sums = k.let(self.peaks[row]), k.variable(constant(0, head.dtype), lanes)
        highest = k.variable(constant(0, bits), lanes)
        for key, width in self._each_vector(self.slab):
            rise = k.let(head.score(self._score(row, key), query, first_key + key) - peak)
            k.assign(highest, apply("max", highest, self._in_one_vector("max", rise.bits_as(bits), width)))
            self._weigh(rise, (row, key), (query, first_key + key), sums, width)
        is_low = k.let(fold_lanes("max", highest, lanes).bits_as(head.dtype) <= _MOST_RISE)
        with k.when(is_low):
            k.store(self.sums, row * lanes + lane(lanes), self.sums[row * lanes + lane(lanes)] + sums)
        return is_low

    def _take_at_a_new_peak(self, row: Index, query: Index, first_key: Index, count: Index) -> None:
        """What earlier keys gave is brought to the same peak."""
        head, k, lanes = self.head, self.k, self.head.lanes
        peak, sums = (
            k.variable(self._scale_scores(row, query, first_key, count)),
            k.variable(constant(0, head.dtype), lanes),
        )
        if first_key != 0:
            k.store(self.is_settled, row, peak > -math.inf)
            with k.when(is_less(0, first_key)):
                k.assign(peak, apply("larger", peak, self.peaks[row]))
                k.store(self.is_settled, row, peak - self.peaks[row] <= _MOST_RISE)
                factor = k.let(function("exp_of_nonpositive", self.peaks[row] - finite(peak)))
                k.assign(sums, self.sums[row * lanes + lane(lanes)] * factor)
                for feature, _ in k.vector_loop(head.features, lanes):
                    place = row * self.mixed.stride + feature
                    k.store(self.mixed.buffer, place, self.mixed.buffer[place] * factor)
        k.store(self.peaks, row, peak)
        offset = k.let(finite(peak))
        for key, width in self._each_vector(round_up(count, lanes)):
            self._weigh(self._score(row, key) - offset, (row, key), (query, first_key + key), sums, width)
        k.store(self.sums, row * lanes + lane(lanes), sums)

    def _score(self, row: Index, key: Index) -> Load:
        return self.scores.buffer[self.scores.start + row * self.scores.stride + key]

    def _scale_scores(self, row: Index, query: Index, first_key: Index, count: Index) -> Expr:
        """Turn the products into scores, up to a whole vector, and return the greatest."""
        head, k, lanes = self.head, self.k, self.head.lanes
        peaks = {width: k.variable(constant(-math.inf, head.dtype), width) for width in vector_widths(count, lanes)}
        for key, width in k.vector_loop(count, lanes):
            score = k.let(head.score(self._score(row, key), query, first_key + key))
            k.store(self.scores.buffer, self._score(row, key).index, score)
            k.assign(peaks[width], apply("larger", peaks[width], score))
        if count % lanes != 0:
            k.store(self.scores.buffer, self._score(row, count + lane(lanes)).index, -math.inf)
        folded = [fold_lanes("larger", peak, width) for width, peak in peaks.items()]
        return apply("larger", folded[0], folded[-1])

    def _each_vector(self, keys: Index) -> Iterator[tuple[Index, int]]:
        lanes, wide = self.head.lanes, _EXPONENTIALS * self.head.lanes
        for done, extent, width in ((0, keys // wide * wide, wide), (keys // wide * wide, keys % wide, lanes)):
            if extent != 0:
                with self.k.loop(extent // width) as vector:
                    yield done + vector * width + lane(width), width

    def _weigh(self, rise: Expr, place: tuple[Index, Index], at: tuple[Index, Index], sums: Local, width: int) -> None:
        """`place` is the row and the key within the slab, and `at` the query and the key within the head."""
        k, (row, key), weight = self.k, place, self.k.let(function("attention_weight", rise))
        k.store(self.weights.buffer, row * self.weights.stride + key, self.head.dropped(weight, *at))
        k.assign(sums, sums + self._in_one_vector("add", weight, width))

    def _in_one_vector(self, reduction: str, wide: Expr, width: int) -> Expr:
        lanes = self.head.lanes
        parts = (shuffle(wide, wide, width, range(at, at + lanes)) for at in range(0, width, lanes))
        return functools.reduce(functools.partial(apply, reduction), parts)
