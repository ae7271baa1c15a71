"""Attention and its gradient, a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import math

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import (
    TRUE,
    Buffer,
    Expr,
    Load,
    constant,
    fold_lanes,
    function,
    where,
)
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    ceil_divide,
    extents,
    lane,
    product,
    round_up,
    typical,
    unflatten,
)
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.attention_head import AttentionInputs, Head
from ipu_dynamo.lowering.kernels.gemm.register_tile import Submatrix
from ipu_dynamo.lowering.kernels.running_softmax import RunningSoftmax, finite
from ipu_dynamo.lowering.tasks import KernelWork

_PIECES_PER_THREAD = 2
_SLAB_KEYS = 256  # at a time, so that their scores and each panel of their values stay near the core


class Attention(KernelWork):
    problem: AttentionInputs
    out: Load
    logsumexp: tuple[Load, ...]  # whole, or as two terms: a huge peak would swallow the logarithm of the sum
    is_trained: bool  # only the gradient needs `logsumexp`

    def outputs(self) -> set[Buffer]:
        return {self.out.buffer, self.logsumexp[0].buffer}

    def operations(self) -> Index:
        return product(extents(self.problem.axes)) * 4

    def flops(self) -> Index:
        return 4 * self.problem.multiply_adds()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        batches, heads, *_ = extents(self.problem.axes)
        pieces = self.problem.pieces(target.threads, _PIECES_PER_THREAD)
        batch, number, piece = unflatten(tile, (batches, heads, pieces))
        head = Head(k, self.problem, batch, number)
        blocks = ceil_divide(head.queries, head.block)
        keys = head.transposed_keys(self.problem.key)
        values = head.value_panels(self.problem.value)
        slab = typical(round_up(_SLAB_KEYS, head.shape.columns))
        is_short = isinstance(head.keys, int) and head.keys <= 2 * slab
        slab = max(typical(head.keys), 1) if is_short else slab
        softmax = RunningSoftmax(head, slab, TRUE if is_short else head.are_ordinary(values))

        # Pieces take blocks in turn, which evens out a causal mask's triangle.
        with k.loop(k.pinned(ceil_divide(blocks - piece, pieces))) as turn:
            first = (turn * pieces + piece) * head.block
            count = k.block_length(first, head.block, head.queries)
            visible = head.visible_keys(first, count)
            queries = head.copy_rows(self.problem.query, "query", first, count, head.block)
            with k.loop(1 if is_short else k.pinned(ceil_divide(visible, slab))) as number:
                span = number * slab, visible if is_short else k.block_length(number * slab, slab, visible)
                panels = Submatrix(keys.buffer, span[0] * head.features, keys.stride)
                head.multiply(queries, panels, softmax.scores, (count, span[1], head.features))
                with k.loop(count) as row:
                    softmax.take(row, first + row, *span)
                head.mix(softmax.weights, values, softmax.mixed, count, span)
            with k.loop(count) as row:
                self._finish(head, softmax, row, first + row)
        return batches * heads * pieces

    def _finish(self, head: Head, softmax: RunningSoftmax, row: Index, query: Index) -> None:
        k, mixed = head.k, softmax.mixed
        total = fold_lanes("add", softmax.sums[row * head.lanes + lane(head.lanes)], head.lanes)
        total = k.let(where(total.eq(0.0), 1.0, total))
        factor = k.let(
            1.0 / total if self.problem.is_safe else where(softmax.peaks[row].eq(-math.inf), math.nan, 1.0 / total)
        )
        for feature, _ in k.vector_loop(head.features, head.lanes):
            head.put(self.out, mixed.buffer[row * mixed.stride + feature] * factor, query=query, feature=feature)
        if self.is_trained:
            peak, rest = finite(softmax.peaks[row]), function("log", total)
            for place, term in zip(self.logsumexp, (peak + rest,) if len(self.logsumexp) == 1 else (peak, rest)):
                head.put(place, term, query=query)


class AttentionGradient(KernelWork):
    problem: AttentionInputs
    upstream: Expr
    logsumexp: tuple[Expr, ...]
    row_terms: Expr  # the sum over features of upstream * output
    gradients: tuple[Load, Load, Load]  # of the queries, keys and values
    piece: Axis  # of a head's blocks of queries. Each gives its own part of the last two gradients

    def outputs(self) -> set[Buffer]:
        return {gradient.buffer for gradient in self.gradients}

    def operations(self) -> Index:
        return product(extents(self.problem.axes)) * 10

    def flops(self) -> Index:
        return 10 * self.problem.multiply_adds()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        inputs, grid = self.problem, extents((*self.problem.axes[:2], self.piece))
        *point, piece = unflatten(tile, grid)
        head, pieces = Head(k, inputs, *point), self.piece.extent
        of_queries, of_keys, of_values = substitute(self.gradients, {self.piece: piece})
        block, features = head.block, head.features
        keys, values = head.transposed_keys(inputs.key), head.transposed_keys(inputs.value)
        key_rows = head.copy_rows(inputs.key, "key", 0, head.keys, head.keys)
        zero = constant(0, head.dtype)
        key_sums, value_sums = (head.copy_rows(zero, "key", 0, head.keys, head.keys) for _ in range(2))
        weights, slopes, query_sums = (
            head.matrix(block, head.keys),
            head.matrix(block, head.keys),
            head.matrix(block, features),
        )

        with k.loop(k.pinned(ceil_divide(ceil_divide(head.queries, block) - piece, pieces))) as turn:
            first = (turn * pieces + piece) * block
            count = k.block_length(first, block, head.queries)
            visible = head.visible_keys(first, count)
            queries, upstream = (head.copy_rows(x, "query", first, count, block) for x in (inputs.query, self.upstream))
            head.multiply(queries, keys, weights, (count, visible, features))
            head.multiply(upstream, values, slopes, (count, visible, features))
            with k.loop(count) as row:
                for key, _ in k.vector_loop(visible, head.lanes):
                    place, query = row * weights.stride + key, first + row
                    score = head.score(weights.buffer[place], query, key)
                    for term in self.logsumexp:
                        score -= head.at(term, query)
                    weight = k.let(function("attention_weight", score))
                    slope = head.dropped(slopes.buffer[place], query, key) - head.at(self.row_terms, query)
                    kept, slope = k.let(head.dropped(weight, query, key)), k.let(weight * slope * inputs.scale)
                    k.store(weights.buffer, place, kept)
                    k.store(slopes.buffer, place, slope)
            head.multiply(weights, upstream, value_sums, (visible, features, count), transpose=True, add=1)
            head.multiply(slopes, queries, key_sums, (visible, features, count), transpose=True, add=1)
            head.multiply(slopes, key_rows, query_sums, (count, features, visible))
            _write_rows(head, of_queries, query_sums, "query", first, count)
        _write_rows(head, of_keys, key_sums, "key", 0, head.keys)
        _write_rows(head, of_values, value_sums, "key", 0, head.keys)
        return product(grid)


def _write_rows(head: Head, place: Load, rows: Submatrix, axis: str, first: Index, count: Index) -> None:
    with head.k.loop(count) as row:
        for feature, _ in head.k.vector_loop(head.features, head.lanes):
            head.put(place, rows.buffer[row * rows.stride + feature], **{axis: first + row}, feature=feature)
