"""Join a depthwise convolution with the products around it, where the tensors between them would leave the cache."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeGuard

from ipu_dynamo.codegen.loops.expressions import Buffer, Constant, Expr, Load, as_expr
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    dot,
    extents,
    flatten,
    is_within,
    positions,
    product,
    stride_along,
    typical,
)
from ipu_dynamo.codegen.loops.nodes import descendants, leaves_of, of_type
from ipu_dynamo.lowering.kernels.depth_first import DepthFirst, Producer, by_lines
from ipu_dynamo.lowering.kernels.depthwise import Depthwise
from ipu_dynamo.lowering.kernels.gemm.product import Product
from ipu_dynamo.lowering.kernels.gemm.tiling import PACKED, blocks_in
from ipu_dynamo.lowering.kernels.nest import Nest
from ipu_dynamo.lowering.kernels.sharing import divides_well
from ipu_dynamo.lowering.schedule.fusion import combined
from ipu_dynamo.lowering.tasks import KernelWork, Task, View, Work
from ipu_dynamo.lowering.tensors.context import Lowering

_TENSOR_SHARE = 1 / 2  # of L2. If a thread's part of a tensor is larger, it is gone before it is read
_WEIGHTS_SHARE = 1 / 4  # of L2, for a product's weights, which each line reads again
_MOST_REPEATED = 0.2  # of the producer's lines, between bands
_LEAST_USE = 0.94  # of the threads' time, when they share the bands
_FLOAT_UNITS = ("vector float32", "vector float64")


def join_depth_first(tasks: Sequence[Task], owned: set[Buffer], lowering: Lowering) -> Sequence[Task]:
    if not any(isinstance(task.work, Depthwise) for task in tasks):
        return tasks
    block = _Block(tasks, owned, lowering)
    for number, task in enumerate(tasks):
        work = task.work
        if isinstance(work, Depthwise) and len(work.axes) == 4 and _are_static(extents(work.axes[1:])):
            block.join_around(number, work)
    return list(block.tasks.values())


class _Block:
    def __init__(self, tasks: Sequence[Task], owned: set[Buffer], lowering: Lowering) -> None:
        self.tasks, self.owned, self.lowering = dict(enumerate(tasks)), owned, lowering
        self.users: defaultdict[Buffer, list[int]] = defaultdict(list)
        for number, task in enumerate(tasks):
            for buffer in task.work.buffers():
                self.users[buffer].append(number)

    def join_around(self, number: int, depthwise: Depthwise) -> None:
        before, producer = self._producer(number, depthwise)
        after, consumer = self._consumer(number, depthwise)
        band = _band(depthwise, self.lowering.target.threads)
        if producer is not None and _repeated_share(producer, depthwise, band) > _MOST_REPEATED:
            before, producer = [], None
        members, joined = [*before, number, *after], DepthFirst(producer, depthwise, consumer, band)
        if members == [number] or not self._can_run_last(joined, members):
            return
        origin = functools.reduce(combined, (self.tasks[member].origin for member in members))
        for member in members[:-1]:
            del self.tasks[member]
        self.tasks[members[-1]] = Task(joined, origin)

    def _can_run_last(self, joined: DepthFirst, members: Sequence[int]) -> bool:
        """Whether all the members can run together where the last one stands. A check is never put off."""
        waiting: set[Buffer] = set()  # what the members that have been put off read
        for number in filter(self.tasks.__contains__, range(members[0], members[-1])):
            work = self.tasks[number].work
            if not isinstance(work, KernelWork):
                return False
            if number in members:
                if work.can_fail():
                    return False
                waiting |= work.buffers()
            elif not waiting.isdisjoint(work.outputs()):
                return False
        return waiting.isdisjoint(joined.outputs())

    def _others(self, buffer: Buffer, number: int) -> list[int]:
        """The other tasks that use a large temporary. None do if one has been joined to something else already."""
        others = [user for user in self.users[buffer] if user != number]
        target = self.lowering.target
        is_large = typical(buffer.size) * buffer.dtype.itemsize > target.l2_bytes * target.threads * _TENSOR_SHARE
        return others if is_large and buffer in self.owned and all(user in self.tasks for user in others) else []

    def _is_light(self, work: Work, pixels: Index) -> TypeGuard[Product]:
        """Whether it is a product for these pixels that loses nothing by taking a line of them at a time."""
        if not isinstance(work, Product) or work.decoding or work.unit() not in _FLOAT_UNITS:
            return False
        batches, rows, *weights = extents(work.axes.parts)
        is_small = typical(product(weights)) * 4 <= self.lowering.target.l2_bytes * _WEIGHTS_SHARE
        is_in_place = work.tiling.mode == PACKED and not work.tiling.stages_left
        return (batches, rows) == (1, pixels) and _are_static(weights) and is_small and is_in_place

    def _producer(self, number: int, depthwise: Depthwise) -> tuple[list[int], Producer | None]:
        """With the tasks that it stands for: the product, and those that fill the margins."""
        (patch, *rest) = depthwise.patch.loads
        others = self._others(patch.buffer, number)
        if rest or patch.buffer not in self.lowering.padded or _accesses(depthwise, patch.buffer) != [patch]:
            return [], None
        inside, fill = self.lowering.padded[patch.buffer]
        works = [work for other in others if not _fills(work := self.tasks[other].work, patch.buffer)]
        images, channels, *space = inside.shape
        if len(works) != 1 or others[-1] > number or len(space) != 2 or not _are_static((channels, *space)):
            return [], None
        if not self._is_light(work := works[0], images * product(space)) or images != depthwise.axes[0].extent:
            return [], None
        producer = _as_producer(work, inside, as_expr(fill, inside.dtype), depthwise)
        return others if producer else [], producer

    def _consumer(self, number: int, depthwise: Depthwise) -> tuple[list[int], Product | None]:
        (between, *rest), (image, line, pixel, channel) = depthwise.outputs(), depthwise.axes
        others = self._others(between, number)
        if rest or len(others) != 1 or others[0] < number:
            return [], None
        if not self._is_light(work := self.tasks[others[0]].work, product(extents(depthwise.axes[:3]))):
            return [], None
        consumer = by_lines(work, image, line, pixel.extent)
        read_at = image, line, consumer.axes.row, consumer.axes.step
        is_dense = all(
            _accesses(member, between) == [between[flatten(positions(axes), extents(depthwise.axes))]]
            for member, axes in ((depthwise, depthwise.axes), (consumer, read_at))
        )
        is_operand = consumer.left.buffer is between and consumer.axes.step.extent == channel.extent
        return (others, consumer) if is_dense and is_operand else ([], None)


def _are_static(sizes: Sequence[Index]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _accesses(work: Work, buffer: Buffer) -> list[Load]:
    return [load for load in of_type(Load, descendants(work)) if load.buffer is buffer]


def _fills(work: Work, buffer: Buffer) -> bool:
    is_constant = isinstance(work, Nest) and all(isinstance(each.value, Constant) for each in work.statements)
    return is_constant and work.buffers() == {buffer}


def _as_producer(work: Product, inside: View, fill: Expr, depthwise: Depthwise) -> Producer | None:
    """None unless the product writes just the tensor `inside` its margins, and the convolution reads whole lines."""
    (images, channels, lines, width), (image_size, _, line_size, _) = inside.shape, map(typical, inside.strides)
    if line_size <= 0:  # as in a view of a single line
        return None
    image, line = Axis("image", images), Axis("line", lines)
    work = by_lines(work, image, line, typical(width))
    written = inside[positions((image, work.axes.column, line, work.axes.row))]
    if (
        work.outputs() != {inside.buffer}
        or _accesses(work, inside.buffer) != [written]
        or work.axes.column.extent != channels
    ):
        return None
    # The convolution's address is whole lines, from its image, line and tap, and a rest that stays within one line.
    index, outer = depthwise.patch.loads[0].index, (*depthwise.axes[:2], depthwise.line_tap)
    first = typical(index) // line_size
    stride, dilation = (typical(stride_along(index, axis) or 0) // line_size for axis in outer[1:])
    along_line = (
        index - first * line_size - dot(positions(outer), (image_size, stride * line_size, dilation * line_size))
    )
    top = typical(inside.offset) // line_size
    places = along_line, written.index - top * line_size - dot(positions((image, line)), (image_size, line_size))
    if not all(is_within(place, line_size) and leaves_of(place).isdisjoint((*outer, image, line)) for place in places):
        return None
    return Producer(work, image, line, inside.buffer, fill, line_size, top, first, stride, dilation)


def _band(depthwise: Depthwise, threads: int) -> int:
    """The longest that keeps the threads busy, even if a run-time batch turns out to be one image."""
    images, lines = (max(extent, 1) if isinstance(extent, int) else 1 for extent in extents(depthwise.axes[:2]))
    lengths = (blocks_in(lines, count) for count in range(1, lines + 1))
    return next((n for n in lengths if divides_well(images * blocks_in(lines, n), threads, _LEAST_USE)), 1)


def _repeated_share(producer: Producer, depthwise: Depthwise, band: int) -> float:
    shared = (typical(depthwise.line_tap.extent) - 1) * producer.dilation + 1 - producer.stride
    return shared * (blocks_in(typical(depthwise.axes[1].extent), band) - 1) / typical(producer.line.extent)
