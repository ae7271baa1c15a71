"""The two recursions of connectionist temporal classification, in logarithms, a sample to a tile.

A path moves along the target, which has a blank before, between and after its labels. A frame's states are two rows:
blank `i` follows label `i`, where labels count from 1. Label 0 and all past the target's end are impossible.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Expr,
    constant,
    fma,
    fold_lanes,
    function,
    index_of,
    maximum,
    minimum,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, ceil_divide, lane
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.tasks import KernelWork, View

_BLANKS, _LABELS = range(2)
_OPERATIONS_PER_LABEL = 160


class _Recursion(KernelWork):
    log_probs: View  # [frame, sample, class]
    targets: View  # [sample, label]
    frames: View  # how many each sample has
    lengths: View
    blank: int
    alphas: View  # [sample, frame, row, state]: the likelihood of getting there. A row has room for a vector's overrun
    losses: View

    def operations(self) -> Index:
        frames, samples, _ = self.log_probs.shape
        return frames * samples * self.alphas.shape[-1] * _OPERATIONS_PER_LABEL


class CtcLoss(_Recursion):
    """Writes `losses`, and as much of `alphas` as the lengths reach. Its frame 0 is the start, before any emission."""

    def outputs(self) -> set[Buffer]:
        return {self.losses.buffer, self.alphas.buffer}

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        sample, alphas = _Sample(k, self, tile, target), self.alphas

        def store(frame: Index, row: int, state: Index, value: Expr | float) -> None:
            k.store(alphas.buffer, alphas[tile, frame, row, state].index, value)

        store(0, _LABELS, 0, -math.inf)
        for state in sample.states():
            store(0, _BLANKS, state, where(value_of(state).eq(0), 0.0, -math.inf))
            store(0, _LABELS, state + 1, -math.inf)
        with k.loop(sample.frames) as frame:
            store(frame + 1, _LABELS, 0, -math.inf)
            for state in sample.states():
                before, after = (alphas[tile, frame, _LABELS, state + side] for side in (0, 1))
                blank, label = sample.arrivals(state, alphas[tile, frame, _BLANKS, state], before, after)
                store(frame + 1, _BLANKS, state, blank + sample.blank_emission(frame))
                store(frame + 1, _LABELS, state + 1, label + sample.label_emission(frame, state + 1))
        ends = (alphas[tile, sample.frames, row, sample.length] for row in (_BLANKS, _LABELS))
        k.store(self.losses.buffer, self.losses[(tile,)].index, -_log_sum(*ends))
        return self.log_probs.shape[1]


class CtcGradient(_Recursion):
    """Adds the losses' gradient to `gradient`: for each class, minus the share of the paths that emit it there."""

    upstream: View
    gradient: View

    def outputs(self) -> set[Buffer]:
        return {self.gradient.buffer}

    def inputs(self) -> set[Buffer]:
        return self.buffers()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        sample, width, dtype = _Sample(k, self, tile, target), self.alphas.shape[-1], self.log_probs.dtype
        # The likelihood of finishing from each state of the next frame. The labels' row is replaced a vector at a
        # time, from the front, and each vector reads no label before its own.
        blanks, labels, shares = (k.scratch(width, dtype) for _ in range(3))
        for state in sample.states():
            k.store(blanks, state, where(value_of(state).eq(sample.length), 0.0, -math.inf))
            k.store(labels, state + 1, -math.inf)
        k.store(labels, 0, -math.inf)

        loss = k.let(self.losses[(tile,)])
        with k.when(loss.ne(math.inf)), k.loop(sample.frames) as remaining:
            frame = k.pinned(sample.frames - 1 - remaining)
            of_blanks, of_labels = (k.variable(constant(0, dtype), sample.lanes) for _ in range(2))
            for state in sample.states():
                betas = sample.arrivals(state, blanks[state], labels[state + 1], labels[state])
                # A share is at most one, but for rounding, which huge logarithms could make overflow.
                blank_share, label_share = (
                    k.let(function("exp", minimum(self.alphas[tile, frame + 1, row, state] + loss + beta, 1.0)))
                    for row, beta in enumerate(betas)
                )
                k.assign(of_blanks, of_blanks + blank_share)
                k.assign(of_labels, of_labels + label_share)
                k.store(shares, state, label_share)
                k.store(blanks, state, betas[_BLANKS] + sample.blank_emission(frame))
                k.store(labels, state, betas[_LABELS] + sample.label_emission(frame, state))
            k.store(shares, 0, fold_lanes("add", k.let(of_blanks), sample.lanes))
            # The shares add up to one. Dividing by their sum takes out the rounding that long recursions gather.
            total = maximum(fold_lanes("add", k.let(of_blanks + of_labels), sample.lanes), torch.finfo(dtype).eps)
            factor = k.let(-self.upstream[(tile,)] / total)
            with k.loop(sample.length + 1) as state:
                place = self.gradient[frame, tile, k.size(sample.classes[state])]
                k.store(place.buffer, place.index, fma(shares[state], factor, place))
        return self.log_probs.shape[1]


class _Sample:
    """One sample's target, in scratch memory. Lengths and labels are clamped, so bad ones lead nowhere outside."""

    def __init__(self, k: Kernel, work: _Recursion, number: Index, target: Cpu) -> None:
        self.k, self.work, self.number = k, work, number
        (frames, _, classes), dtype = work.log_probs.shape, work.log_probs.dtype
        self.lanes = target.lanes(dtype)
        self.frames = k.size(_clamped(work.frames[(number,)], frames))
        self.length = k.size(_clamped(work.lengths[(number,)], work.targets.shape[1]))
        self._vectors = k.pinned(ceil_divide(self.length + 1, self.lanes))

        width = work.alphas.shape[-1]
        self.classes = k.scratch(width, torch.int64)  # with the blank's where there is no label
        self._exists, self._may_skip = k.scratch(width, dtype), k.scratch(width, dtype)
        with k.loop(self._vectors * self.lanes + 1) as state:
            k.store(self.classes, state, work.blank)
            k.store(self._exists, state, 0)
        with k.loop(self.length) as label:
            k.store(self.classes, label + 1, _clamped(work.targets[number, label], classes - 1))
            k.store(self._exists, label + 1, 1)
        for state in self.states():
            k.store(self._may_skip, state, self.classes[state].ne(self.classes[state + 1]))

    def states(self) -> Iterator[Index]:
        """A loop over the blanks, in whole vectors."""
        with self.k.loop(self._vectors) as vector:
            yield vector * self.lanes + lane(self.lanes)

    def arrivals(self, state: Index, blank: Expr, behind: Expr, ahead: Expr) -> tuple[Expr, Expr]:
        """The likelihoods of moving into a blank and into the label ahead of it, from those two and the label behind.

        A path may skip the blank between two labels that differ.
        """
        into_blank = self.k.let(_log_sum(blank, behind))
        return into_blank, self.k.let(_log_sum(ahead, where(self._may_skip[state] > 0, into_blank, blank)))

    def blank_emission(self, frame: Index) -> Expr:
        return self.work.log_probs[frame, self.number, self.work.blank]

    def label_emission(self, frame: Index, state: Index) -> Expr:
        emitted = self.work.log_probs[frame, self.number, index_of(self.classes[state])]
        return where(self._exists[state] > 0, emitted, -math.inf)


def _clamped(value: Expr, most: Index) -> Expr:
    return minimum(maximum(value, 0), most)


def _log_sum(a: Expr, b: Expr) -> Expr:
    peak = maximum(a, b)
    return where(peak.eq(-math.inf), peak, peak + function("log1p", function("exp_of_nonpositive", -abs(a - b))))
