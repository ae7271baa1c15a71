"""Stable sorting of integer keys along one axis, a row to a tile. The result is the positions, in order."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Constant,
    Expr,
    Load,
    apply,
    fold_lanes,
    index_of,
    minimum,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Axis, Index, extents, product, typical, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.tasks import KernelWork

# Up to this many results, keeping the best so far in order beats sorting the whole row.
_MOST_INSERTED = 64
_CYCLES_PER_KEY = 40
_FEWEST_BY_DIGITS = 128  # keys that are worth a count for every value of a byte
_DIGITS = 256
_FEWEST_NARROWED = 48  # keys that are worth thinning out before they are sorted
_FEWEST_BINS, _MOST_BINS = 64, 2048


class Sort(KernelWork):
    """Along `rank`, `target` gets the positions along `along` of the smallest keys, but for the first `skipped`."""

    rows: tuple[Axis, ...]
    along: Axis
    rank: Axis
    key: Expr
    target: Load
    skipped: Expr  # for each row

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return product(extents(self.rows)) * self.along.extent * _CYCLES_PER_KEY

    def cycles(self, target: Cpu) -> Index:
        return self.operations()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        row = dict(zip(self.rows, map(k.pinned, unflatten(tile, extents(self.rows)))))
        length, wanted = self.along.extent, self.rank.extent
        # Two halves, between which the passes of a sort go back and forth, and a spare to read past the end.
        keys, places = k.scratch(2 * length + 1, self.key.dtype), k.scratch(2 * length + 1, torch.int64)
        for position, _ in k.vector_loop(length, target.lanes()):
            k.store(keys, position, substitute(self.key, row | {self.along: position}))
        most = self.skipped.value + wanted if isinstance(self.skipped, Constant) else None
        skipped = k.size(substitute(self.skipped, row))
        if isinstance(most, int) and most <= _MOST_INSERTED:
            first = _insertion_sort(k, keys, places, length, most) + skipped
        else:
            for position, _ in k.vector_loop(length, target.lanes(torch.int64)):
                k.store(places, position, position)
            if typical(length) >= max(_FEWEST_NARROWED, 2 * typical(wanted)):
                count, skipped = _narrow_down(k, keys, places, length, (skipped, wanted), target.lanes())
                first = _sort_any_number(k, keys, places, count) + skipped
            else:
                sort = _radix_sort if typical(length) >= _FEWEST_BY_DIGITS else _merge_sort
                first = sort(k, keys, places, length) + skipped
        with k.loop(wanted) as rank:
            place = substitute(self.target, row | {self.rank: rank})
            k.store(place.buffer, place.index, places[first + rank])
        return product(extents(self.rows))


def _insertion_sort(k: Kernel, keys: Buffer, places: Buffer, length: Index, wanted: int) -> Index:
    """Sort the `wanted` smallest to the front. In a long row most keys cost one comparison. Returns their offset."""
    with k.loop(length) as position:
        key, gap = k.let(keys[position]), k.variable(minimum(value_of(position), wanted))
        with k.forever():
            k.break_if(gap.eq(0))
            here = k.size(gap)
            k.break_if(keys[here - 1] <= key)
            k.store(keys, here, keys[here - 1])
            k.store(places, here, places[here - 1])
            k.assign(gap, gap - 1)
        k.store(keys, index_of(gap), key)
        k.store(places, index_of(gap), position)
    return 0


def _narrow_down(
    k: Kernel, keys: Buffer, places: Buffer, length: Index, ranks: tuple[Index, Index], lanes: int
) -> tuple[Index, Index]:
    """Drop keys that cannot have one of the ranks, which are (first, how many). The others keep their order.

    Each round counts the keys in equal bins over their range. Returns how many are left, and the new first rank.
    """
    bins = min(max(typical(length) // 4, _FEWEST_BINS), _MOST_BINS)
    counts, left, first = k.scratch(bins, torch.int64), k.variable(value_of(length)), k.variable(value_of(ranks[0]))
    with k.forever():
        count = k.size(left)
        bin_of = _binning(k, keys, count, bins, lanes)
        for number, _ in k.vector_loop(bins, 8):
            k.store(counts, number, 0)
        with k.loop(count) as position:
            number = k.size(bin_of(keys[position]))
            k.store(counts, number, counts[number] + 1)
        low, dropped = _bin_with_rank(k, counts, first)
        high, _ = _bin_with_rank(k, counts, first + value_of(ranks[1] - 1))
        k.assign(first, first - dropped)
        k.assign(left, 0)
        with k.loop(count) as position:
            key, place, end = k.let(keys[position]), k.let(places[position]), k.size(left)
            k.store(keys, end, key)
            k.store(places, end, place)
            k.assign(left, left + ((bin_of(key) >= low) & (bin_of(key) <= high)).to(torch.int64))
        k.break_if((left <= value_of(2 * ranks[1] + 16)) | (left * 4 > value_of(3 * count)))
    return k.size(left), k.size(first)


def _binning(k: Kernel, keys: Buffer, count: Index, bins: int, lanes: int) -> Callable[[Expr], Expr]:
    """From a key to its bin, with the narrowest bins of a power of two that hold all the keys."""
    extremes = []
    for reduction in ("min", "max"):
        running = k.variable(keys[0], lanes)
        for position, _ in k.vector_loop(count, lanes):
            k.assign(running, apply(reduction, running, keys[position]))
        extremes.append(k.let(fold_lanes(reduction, running, lanes).to(torch.int64)))
    shift = k.variable(value_of(0))
    with k.forever():
        span = (extremes[1] >> shift) - (extremes[0] >> shift)
        k.break_if((span >= 0) & (span < bins))  # it may have wrapped around
        k.assign(shift, shift + 1)
    width, lowest = k.let(shift), k.let(extremes[0] >> shift)
    return lambda key: (key.to(torch.int64) >> width) - lowest


def _bin_with_rank(k: Kernel, counts: Buffer, rank: Expr) -> tuple[Expr, Expr]:
    """The bin, and how many keys are in those before it."""
    number, before = k.variable(value_of(0)), k.variable(value_of(0))
    with k.forever():
        through = k.let(before + counts[index_of(number)])
        k.break_if(through > rank)
        k.assign(before, through)
        k.assign(number, number + 1)
    return k.let(number), k.let(before)


def _sort_any_number(k: Kernel, keys: Buffer, places: Buffer, count: Index) -> Index:
    first, is_few = k.variable(value_of(0)), value_of(count) < _FEWEST_BY_DIGITS
    for condition, sort in ((is_few, _merge_sort), (~is_few, _radix_sort)):
        with k.when(condition):
            k.assign(first, sort(k, keys, places, count))
    return k.size(first)


def _radix_sort(k: Kernel, keys: Buffer, places: Buffer, length: Index) -> Index:
    """A byte at a time from the lowest, leaving out those in which all the keys agree."""
    starts, half = k.scratch(_DIGITS, torch.int64), k.variable(value_of(0))
    with k.loop(keys.dtype.itemsize) as byte:
        source, shift = k.size(half), k.let(value_of(8 * byte).to(keys.dtype))

        def digit(position: Index) -> Index:
            unsigned = keys[source + position] ^ torch.iinfo(keys.dtype).min
            return k.size(((unsigned >> shift) & (_DIGITS - 1)).to(torch.int64))

        for value, _ in k.vector_loop(_DIGITS, 8):
            k.store(starts, value, 0)
        with k.loop(length) as position:
            value = digit(position)
            k.store(starts, value, starts[value] + 1)
        with k.when(starts[digit(0)] < value_of(length)):
            end = k.variable(value_of(length) - half)
            with k.loop(_DIGITS) as value:
                count = k.let(starts[value])
                k.store(starts, value, end)
                k.assign(end, end + count)
            with k.loop(length) as position:
                value = digit(position)
                place = k.size(starts[value])
                k.store(starts, value, place + 1)
                k.store(keys, place, keys[source + position])
                k.store(places, place, places[source + position])
            k.assign(half, value_of(length) - half)
    return k.size(half)


def _merge_sort(k: Kernel, keys: Buffer, places: Buffer, length: Index) -> Index:
    """Merge runs of doubling width, with selects in place of branches that would be mispredicted."""
    width, half, end = k.variable(value_of(1)), k.variable(value_of(0)), value_of(length)
    with k.forever():
        k.break_if(width >= end)
        source, start = k.size(half), k.variable(value_of(0))
        with k.forever():
            k.break_if(start >= end)
            middle, stop = k.let(minimum(start + width, end)), k.let(minimum(start + width * 2, end))
            left, right = k.variable(start), k.variable(middle)
            with k.loop(k.size(stop), k.size(start)) as position:
                is_less = keys[source + index_of(right)] < keys[source + index_of(left)]
                takes_right = k.let((right < stop) & (is_less | (left >= middle)))
                taken = source + k.size(where(takes_right, right, left))
                k.store(keys, length - source + position, keys[taken])
                k.store(places, length - source + position, places[taken])
                k.assign(left, left + (~takes_right).to(torch.int64))
                k.assign(right, right + takes_right.to(torch.int64))
            k.assign(start, stop)
        k.assign(half, end - half)
        k.assign(width, width * 2)
    return k.size(half)
