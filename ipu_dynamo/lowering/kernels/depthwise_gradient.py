"""The weights' gradient of a convolution with narrow groups. Vectors run along the input channels.

A tile sums one part of the pixels for a block of channels. It takes a few pixels at a time, which stay in cache while
each set of taps that fits in registers passes over them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, Local, constant, shuffle
from ipu_dynamo.codegen.loops.indices import Axis, Index, Lane, ceil_divide, extents, product, typical, unflatten
from ipu_dynamo.codegen.loops.nodes import Node, substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.depthwise import add_products
from ipu_dynamo.lowering.kernels.gemm.register_tile import LONGEST_SUM
from ipu_dynamo.lowering.kernels.gemm.tiling import blocks_in, even_block
from ipu_dynamo.lowering.kernels.sharing import divides_well
from ipu_dynamo.lowering.tasks import KernelWork

_SEGMENT_PIXELS = 64
_CHANNEL_BLOCK = 256
_NEIGHBOURS = 2  # pixels that share the loads of their inputs
_PIECES_PER_THREAD = 2

Place = dict[Axis, Index]


class Segments(Node):
    """The output pixels in rectangles of a few `lines`, or of part of one. Lines run on from one image to the next."""

    space: tuple[Axis, ...]  # the batch, and the outputs in each dimension
    lines: int
    pixels: int

    @staticmethod
    def of(space: tuple[Axis, ...]) -> Segments:
        width = space[-1].extent
        pixels = even_block(width, _SEGMENT_PIXELS, _NEIGHBOURS) if isinstance(width, int) else _SEGMENT_PIXELS
        return Segments(space, max(_SEGMENT_PIXELS // pixels, 1), pixels)

    @property
    def line_count(self) -> Index:
        return product(extents(self.space[:-1]))

    @property
    def grid(self) -> tuple[Index, Index]:
        return ceil_divide(self.line_count, self.lines), ceil_divide(self.space[-1].extent, self.pixels)

    def in_each_part(self, channels: Index, threads: int) -> int:
        """Few enough that the threads have work, and that no sum is long."""
        count, blocks = max(typical(product(self.grid)), 1), blocks_in(typical(channels), _CHANNEL_BLOCK)
        parts = max(
            blocks_in(count, LONGEST_SUM), blocks_in(threads * _PIECES_PER_THREAD, blocks) if threads > 1 else 1
        )
        while parts < count and not divides_well(parts * blocks, threads):
            parts += 1
        return blocks_in(count, parts)


class DepthwiseGradient(KernelWork):
    segments: Segments
    in_each_part: int
    part: Axis
    channel: Axis
    taps: tuple[Axis, ...]  # the first is the output channel within the group
    patch: Load
    upstream: Load
    sums: Load  # at the part, the taps and the channel
    # Whether a vector holds several groups, with as many outputs as inputs. Then `upstream` is at the channel itself,
    # and each output is spread over its group in registers.
    spreads: bool

    @property
    def _is_depthwise(self) -> bool:
        return self.taps[0].extent == 1

    def outputs(self) -> set[Buffer]:
        return {self.sums.buffer}

    def flops(self) -> Index:
        return 2 * product(extents((*self.segments.space, self.channel, *self.taps)))

    def operations(self) -> Index:
        return self.flops()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        segments, lanes = self.segments, target.lanes(self.sums.dtype)
        grid = self.part.extent, ceil_divide(self.channel.extent, _CHANNEL_BLOCK)
        part, block = map(k.pinned, unflatten(tile, grid))

        def each_vector() -> Iterator[tuple[dict[Axis, Index], int]]:
            for channels in k.blocks(block, _CHANNEL_BLOCK, self.channel.extent):
                for position, width in k.vector_loop(channels, lanes):
                    yield {self.part: part, self.channel: block * _CHANNEL_BLOCK + position}, width

        with k.loops(extents(self.taps)) as taps:
            for at, _ in each_vector():
                k.store(self.sums.buffer, substitute(self.sums.index, at | dict(zip(self.taps, taps))), 0)
        first = part * self.in_each_part
        with k.loop(k.block_length(first, self.in_each_part, product(segments.grid))) as number:
            down, across = map(k.pinned, unflatten(first + number, segments.grid))
            for at, width in each_vector():
                for places in self._each_set_of_taps(k, at, target.registers):
                    self._add_segment(k, places, (down * segments.lines, across * segments.pixels), width)
        return product(grid)

    def _each_set_of_taps(self, k: Kernel, at: Place, registers: int) -> Iterator[list[Place]]:
        """Yield the places of as many sums as the registers hold, inside a loop."""
        within, *outer, last = self.taps
        sizes = [typical(size) for size in (within.extent, product(extents(outer)), last.extent)]
        # Several outputs share the inputs, which are kept in registers. One output keeps its neighbours' instead.
        together = sizes[0] if self.spreads else even_block(sizes[0], registers // 4)
        most_taps = registers - 1 - _NEIGHBOURS if self._is_depthwise else (registers - 1) // (together + 1)
        length = even_block(sizes[2], most_taps)
        block = together, even_block(sizes[1], most_taps // length), length

        def ranges(dim: int) -> Iterator[list[Index]]:
            with k.loop(blocks_in(sizes[dim], block[dim])) as number:
                for count in k.blocks(number, block[dim], sizes[dim]):
                    yield [number * block[dim] + offset for offset in range(typical(count))]

        for outputs in ranges(0):
            for rows in ranges(1):
                for columns in ranges(2):
                    taps = ((i, *unflatten(row, extents(outer)), j) for i in outputs for row in rows for j in columns)
                    yield [at | dict(zip(self.taps, tap)) for tap in taps]

    def _add_segment(self, k: Kernel, places: list[Place], corner: tuple[Index, Index], width: int) -> None:
        segments, (first_line, first_pixel) = self.segments, corner
        (*leading, column), together = segments.space, _NEIGHBOURS if self._is_depthwise else 1
        totals = [k.variable(constant(0, self.sums.dtype), width) for _ in places]
        pixels = k.block_length(first_pixel, segments.pixels, column.extent)
        with k.loop(k.block_length(first_line, segments.lines, segments.line_count)) as line:
            start, later = (
                dict(zip(leading, map(k.pinned, unflatten(first_line + line + ahead, extents(leading)))))
                for ahead in (0, segments.lines)
            )
            with k.loop(pixels // together) as turn:
                columns = [first_pixel + turn * together + offset for offset in range(together)]
                self._add_pixels(k, [start | {column: position} for position in columns], places, totals)
                for position in columns if self._is_depthwise else ():  # it does so little that memory is the limit
                    self._prefetch(k, later | {column: position} | places[-1], width)
            if pixels % together != 0:
                with k.loop(pixels, pixels // together * together) as position:
                    self._add_pixels(k, [start | {column: first_pixel + position}], places, totals)
        for place, total in zip(places, totals):
            sums = substitute(self.sums, place)
            k.store(sums.buffer, sums.index, sums + total)

    def _add_pixels(self, k: Kernel, pixels: list[Place], places: list[Place], totals: list[Local]) -> None:
        uses: defaultdict[Expr, list[tuple[Expr, Local]]] = defaultdict(list)
        for pixel in pixels:
            for place, total in zip(places, totals):
                upstream: Expr
                patch, upstream = substitute((self.patch, self.upstream), pixel | place)
                if self.spreads:
                    group, width = typical(self.taps[0].extent), k.widths[total]
                    picks = [lane // group * group + place[self.taps[0]] for lane in range(width)]
                    upstream = shuffle(upstream, upstream, width, picks)
                passing, kept = (patch, upstream) if self._is_depthwise else (upstream, patch)
                uses[passing].append((k.let(kept), total))
        add_products(k, uses)

    def _prefetch(self, k: Kernel, at: Place, width: int) -> None:
        for load in substitute((self.patch, self.upstream), at):
            k.call("prefetch", address_of(load.buffer, substitute(load.index, {Lane("lane", width): 0})))
