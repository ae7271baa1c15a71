"""A depthwise convolution in one kernel with the products before and after it, a line of the image at a time.

The wide tensors between them are never whole: each thread keeps the few lines that it still needs, in its own cache.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Expr,
    Load,
    in_range,
    index_of,
    maximum,
    value_of,
)
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    ceil_divide,
    extents,
    flatten,
    positions,
    product,
    typical,
    unflatten,
)
from ipu_dynamo.codegen.loops.nodes import Node, substitute, transform
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.depthwise import Depthwise
from ipu_dynamo.lowering.kernels.gemm.product import Product
from ipu_dynamo.lowering.kernels.gemm.tiling import even_block
from ipu_dynamo.lowering.tasks import KernelWork

Work = TypeVar("Work", Product, Depthwise)


class Producer(Node):
    """The product that fills the depthwise convolution's input. Lines are counted from the top of the padding."""

    work: Product  # of one line
    image: Axis
    line: Axis
    buffer: Buffer
    fill: Expr
    line_size: int
    top: int  # lines of padding
    # Output line `y` reads the lines `first + y * stride + tap * dilation`.
    first: int
    stride: int
    dilation: int


class DepthFirst(KernelWork):
    producer: Producer | None
    depthwise: Depthwise
    consumer: Product | None  # of one line, at the first two of the depthwise convolution's axes
    band: int  # lines of a tile. The producer makes those between two bands twice

    def _members(self) -> list[tuple[KernelWork, Index]]:
        """Each with the times that it runs."""
        members: list[tuple[KernelWork, Index]] = [(self.depthwise, 1)]
        if self.producer is not None:
            members.append((self.producer.work, self.producer.image.extent * self.producer.line.extent))
        if self.consumer is not None:
            members.append((self.consumer, product(extents(self.depthwise.axes[:2]))))
        return members

    def outputs(self) -> set[Buffer]:
        return (self.consumer or self.depthwise).outputs()

    def buffers(self) -> set[Buffer]:
        inner = set().union(*(member.outputs() for member, _ in self._members())) - self.outputs()
        return set().union(*(member.buffers() for member, _ in self._members())) - inner

    def operations(self) -> Index:
        return sum(member.operations() * times for member, times in self._members())

    def flops(self) -> Index:
        return sum(member.flops() * times for member, times in self._members())

    def cycles(self, target: Cpu) -> Index:
        return sum(member.cycles(target) * times for member, times in self._members())

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        images, lines = extents(self.depthwise.axes[:2])
        grid = images, ceil_divide(lines, self.band)
        image, band = map(k.pinned, unflatten(tile, grid))
        ring = None if self.producer is None else _Ring(k, self.producer, self.depthwise, target)
        with k.loop(k.block_length(band * self.band, self.band, lines)) as offset:
            line = k.pinned(band * self.band + offset)
            depthwise, consumer = self.depthwise, self.consumer
            if ring is not None:
                ring.advance(image, line)
                depthwise = ring.read_by(depthwise)
            if consumer is not None:
                (between,), axes = depthwise.outputs(), depthwise.axes
                one_line = k.scratch(product(extents(axes[2:])), between.dtype)
                depthwise = _moved(depthwise, between, one_line, axes[:2])
                consumer = _moved(consumer, between, one_line, axes[:2])
            here = dict(zip(depthwise.axes[:2], (image, line)))
            _emit_whole(k, substitute(depthwise.with_(axes=depthwise.axes[2:]), here), target)
            if consumer is not None:
                _emit_whole(k, substitute(consumer, here), target)
        return product(grid)

    def __repr__(self) -> str:
        parts = self.producer and self.producer.work, self.depthwise, self.consumer
        return "\n".join([f"in bands of {self.band} lines:", *(repr(part) for part in parts if part)])


def by_lines(work: Product, image: Axis, line: Axis, width: int) -> Product:
    """A product whose rows are the pixels of some images, for one line of one of them."""
    pixel = Axis("pixel", width)
    row = flatten(positions((image, line, pixel)), extents((image, line, pixel)))
    tiling = replace(work.tiling, row_block=even_block(width, work.tiling.row_block, work.tiling.shape.rows))
    repeats = typical(image.extent * line.extent)
    return substitute(work.with_(axes=work.axes.with_(row=pixel), tiling=tiling, repeats=repeats), {work.axes.row: row})


def _emit_whole(k: Kernel, work: Product | Depthwise, target: Cpu) -> None:
    with k.loop(product(work.grid())) as tile:
        work.emit(k, tile, target)


def _moved(work: Work, old: Buffer, new: Buffer, dropped: tuple[Axis, ...], shift: Index = 0) -> Work:
    """The work with another buffer in place of one, at addresses that no longer depend on the `dropped` axes."""

    def move(node: Node) -> Node:
        if not (isinstance(node, Load) and node.buffer is old):
            return node
        return node.with_(buffer=new, index=substitute(node.index, dict.fromkeys(dropped, 0)) + shift)

    return transform(work, {old}, move)


class _Ring:
    """The lines of the padded input that one output line reads. Each new line takes the place of the oldest."""

    def __init__(self, k: Kernel, producer: Producer, depthwise: Depthwise, target: Cpu) -> None:
        self.k, self.producer, self.target, self.taps = k, producer, target, typical(depthwise.line_tap.extent)
        self.length = (self.taps - 1) * producer.dilation + 1
        self.memory = k.scratch(self.length * producer.line_size, producer.buffer.dtype)
        self.starts = k.scratch(self.taps, torch.int64)  # of the line under each tap
        self.made = k.variable(value_of(0))  # the lines before this one are done with, or in the ring
        self._fill(0, self.length * producer.line_size)  # for the margins at the sides

    def _fill(self, start: Index, size: int) -> None:
        for position, _ in self.k.vector_loop(size, self.target.lanes(self.memory.dtype)):
            self.k.store(self.memory, start + position, self.producer.fill)

    def _start_of(self, line: Index) -> Index:
        return self.k.pinned(line % self.length * self.producer.line_size)

    def advance(self, image: Index, output_line: Index) -> None:
        k, producer = self.k, self.producer
        first = producer.first + output_line * producer.stride
        with k.loop(first + self.length, k.size(maximum(self.made, first))) as padded_line:
            line, start = k.pinned(padded_line), self._start_of(k.pinned(padded_line))
            is_inside = k.let(in_range(line, producer.top, producer.top + producer.line.extent))
            with k.when(~is_inside):
                self._fill(start, producer.line_size)
            with k.when(is_inside):
                place = producer.image, producer.line
                work = _moved(
                    producer.work, producer.buffer, self.memory, place, start - producer.top * producer.line_size
                )
                _emit_whole(k, substitute(work, dict(zip(place, (image, k.pinned(line - producer.top))))), self.target)
        k.assign(self.made, first + self.length)
        for tap in range(self.taps):
            k.store(self.starts, tap, self._start_of(first + tap * producer.dilation))

    def read_by(self, depthwise: Depthwise) -> Depthwise:
        producer, tap = self.producer, depthwise.line_tap
        shift = index_of(self.starts[positions([tap])[0]]) - producer.first * producer.line_size
        return _moved(depthwise, producer.buffer, self.memory, (*depthwise.axes[:2], tap), shift)
