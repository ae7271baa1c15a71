"""Weighted sums of looked-up elements, where all the channels share the places and the weights."""

from __future__ import annotations

import functools
import operator

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, index_of, where
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, product, stride_along, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.tasks import KernelWork

LEFT_OUT = -1.0  # no real weight is so low
_POINTS_PER_TILE = 240  # their places and weights stay in L1, and this is no power of two, so in different sets


class Sampling(KernelWork):
    """`target` gets the sum, over the taps, of `source` at the tap's place times its weight."""

    axes: tuple[Axis, Axis, Axis]  # batch, channel, point
    taps: tuple[tuple[Expr, Expr], ...]  # an offset from `source`, and a weight, or `LEFT_OUT`
    source: Load
    target: Load

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return product(extents(self.axes)) * len(self.taps) * 16

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        batches, channels, points = self.axes
        grid, lanes = (batches.extent, ceil_divide(points.extent, _POINTS_PER_TILE)), target.lanes(self.source.dtype)
        batch, block = map(k.pinned, unflatten(tile, grid))
        tables = [tuple(k.scratch(_POINTS_PER_TILE, value.dtype) for value in tap) for tap in self.taps]

        def at(point: Index) -> dict[Axis, Index]:
            return {batches: batch, points: block * _POINTS_PER_TILE + point}

        def sample(channel: Index, point: Index) -> None:
            source, place = substitute((self.source, self.target), at(point) | {channels: channel})
            terms = (
                where(
                    weights[point] <= LEFT_OUT,
                    0.0,
                    source.buffer[source.index + index_of(offsets[point])] * weights[point],
                )
                for offsets, weights in tables
            )
            k.store(place.buffer, place.index, functools.reduce(operator.add, terms))

        for count in k.blocks(block, _POINTS_PER_TILE, points.extent):
            for point, _ in k.vector_loop(count, lanes):
                values = [k.let(value) for tap in substitute(self.taps, at(point)) for value in tap]
                for table, value in zip((table for pair in tables for table in pair), values):
                    k.store(table, point, value)
            if stride_along(self.target.index, channels) == 1:
                with k.loop(count) as point:
                    for channel, _ in k.vector_loop(channels.extent, lanes):
                        sample(channel, point)
            else:
                with k.loop(channels.extent) as channel:
                    for point, _ in k.vector_loop(count, lanes):
                        sample(channel, point)
        return product(grid)
