"""A convolution whose groups are no wider than a vector, with a fused epilogue. Vectors run along the channels.

A strip of neighbouring outputs is summed together, so that they share the loads of both inputs and weights.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Expr, Local, constant, fma, shuffle
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, product, typical, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.gemm.tiling import even_block
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements

_LONGEST_STRIP = 8  # sums in flight, enough for two FMA units
_HEAVY_EPILOGUE = 16  # is not worth repeating in the code for every output of a long strip


class Depthwise(WithEpilogue):
    axes: tuple[Axis, ...]  # the batch, the outputs in each dimension, and the channel
    taps: tuple[Axis, ...]
    patch: Expr
    weight: Expr
    # Where a vector holds several groups, each lane multiplies only its own input. The first tap then counts turns:
    # after each, the sums move on by a lane within their group.
    turns: bool = False

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes

    def operations(self) -> Index:
        return product(extents(self.axes)) * (2 * product(extents(self.taps)) + self.statement_cost())

    def flops(self) -> Index:
        return 2 * product(extents(self.axes + self.taps)) + super().flops()

    @property
    def _strip_length(self) -> int:
        longest = _LONGEST_STRIP // (2 if self.statement_cost() > _HEAVY_EPILOGUE else 1)
        return even_block(typical(self.axes[-2].extent), longest)

    def grid(self) -> tuple[Index, ...]:
        return *extents(self.axes[:-2]), ceil_divide(self.axes[-2].extent, self._strip_length)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        (*leading, column, channel), length, grid = self.axes, self._strip_length, self.grid()
        *point, strip = map(k.pinned, unflatten(tile, grid))
        for count in k.blocks(strip, length, column.extent):
            for position, width in k.vector_loop(channel.extent, target.lanes(self.sums.dtype)):
                here = dict(zip(leading, point)) | {channel: position}
                places = [here | {column: strip * length + offset} for offset in range(typical(count))]
                for place, total in zip(places, self._sums(k, places, width)):
                    run_statements(k, self.statements, place, {self.sums: total})
        return product(grid)

    def _sums(self, k: Kernel, places: list[dict[Axis, Index]], width: int) -> list[Expr]:
        totals = [k.variable(constant(0, self.sums.dtype), width) for _ in places]
        if not self.turns:
            self._add_taps(k, places, totals, self.taps)
            return list(totals)
        group = typical(self.taps[0].extent)
        turned = [lane // group * group + (lane + 1) % group for lane in range(width)]
        with k.loop(group) as turn:
            self._add_taps(k, [place | {self.taps[0]: turn} for place in places], totals, self.taps[1:])
            for total in totals:
                k.assign(total, shuffle(total, total, width, turned))
        return list(totals)

    def _add_taps(self, k: Kernel, places: list[dict[Axis, Index]], totals: list[Local], axes: Sequence[Axis]) -> None:
        *outer, last = axes
        with k.loops(extents(outer)) as point:
            uses = defaultdict(list)
            for tap in range(typical(last.extent)):
                taps = dict(zip(outer, point)) | {last: tap}
                weight = k.let(substitute(self.weight, places[0] | taps))
                for place, total in zip(places, totals):
                    uses[substitute(self.patch, place | taps)].append((weight, total))
            add_products(k, uses)

    @property
    def line_tap(self) -> Axis:
        """The tap of the first dimension."""
        return self.taps[self.turns]


def add_products(k: Kernel, uses: Mapping[Expr, Sequence[tuple[Expr, Local]]]) -> None:
    """Add each input, times its factors, to their sums. It is used up at once, which leaves the registers to those."""
    for load, pairs in uses.items():
        value = k.let(load)
        for factor, total in pairs:
            k.assign(total, fma(value, factor, total))
