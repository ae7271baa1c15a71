"""What both directions of attention need for one head: its matrices in scratch memory, their products, its mask."""

from __future__ import annotations

import math

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, vector_widths
from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    Load,
    Local,
    Operand,
    all_of,
    constant,
    fold_lanes,
    maximum,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, lane, round_up, typical
from ipu_dynamo.codegen.loops.nodes import Node, substitute
from ipu_dynamo.lowering.counting import smaller
from ipu_dynamo.lowering.kernels.gemm.packing import pack_panel
from ipu_dynamo.lowering.kernels.gemm.register_tile import Left, Submatrix, TileShape, multiply
from ipu_dynamo.lowering.kernels.gemm.tiling import even_block
from ipu_dynamo.lowering.kernels.sharing import divides_well

_QUERY_TILES = 8  # register tiles in a block of queries
_HUGE = 1e15  # products of smaller values are far from overflowing


class AttentionInputs(Node):
    """Each tensor is its element at the axes. Values have as many features as queries and keys."""

    axes: tuple[Axis, Axis, Axis, Axis, Axis]  # batch, head, query position, key position, feature
    query: Expr
    key: Expr
    value: Expr
    score: Expr  # in terms of `product_of(dtype)`
    scale: Expr  # its slope, for the gradient
    is_causal: bool
    shape: TileShape
    dropout: Expr | None = None  # each weight's factor: zero, or what makes up for the zeros
    is_safe: bool = True  # a row with every key masked gives zeros, not NaN
    reach: Expr | None = None  # for each query, how many keys it takes to pass the last that is not masked

    @property
    def block(self) -> int:
        """How many queries are taken together."""
        queries, most = self.axes[2].extent, _QUERY_TILES * self.shape.rows
        if self.is_causal or self.reach is not None or not isinstance(queries, int):
            return most
        return even_block(queries, most * 1.5, self.shape.rows)  # no keys are skipped, so larger blocks waste nothing

    def pieces(self, threads: int, per_thread: int) -> int:
        """Into how many to cut each head's queries. Each packs the keys again, so no more than the threads need."""
        batches, heads, queries, _, _ = extents(self.axes)
        whole = max(typical(batches * heads), 1)
        pieces = -(-threads * per_thread // whole) if threads > 1 else 1
        while not divides_well(whole * pieces, threads):
            pieces += 1
        return max(min(pieces, -(-queries // self.block)), 1) if isinstance(queries, int) else pieces

    def multiply_adds(self) -> Index:
        """Of one product, without the keys that a causal mask skips. Zero if a mask's data decide which are skipped."""
        batches, heads, queries, keys, features = extents(self.axes)
        if self.reach is not None:
            return 0
        side = smaller(queries, keys)
        pairs = queries * side - side * (side - 1) // 2 if self.is_causal else queries * keys
        return batches * heads * pairs * features


def product_of(dtype: torch.dtype) -> Local:
    """Stands for the product of a query and a key."""
    return Local(dtype, "product")


class Head:
    def __init__(self, k: Kernel, inputs: AttentionInputs, batch: Index, head: Index) -> None:
        self.k, self.inputs, self.shape = k, inputs, inputs.shape
        self.point = k.pinned(batch), k.pinned(head)
        _, _, self.queries, self.keys, self.features = extents(inputs.axes)
        self.dtype, self.lanes = inputs.scale.dtype, inputs.shape.lanes
        self.block = inputs.block
        self._row_offsets = k.scratch(self.block + self.keys, torch.int64)
        self._run_offsets = k.scratch(1, torch.int64)
        k.store(self._run_offsets, 0, 0)
        if inputs.reach is not None:
            self._unchecked = k.variable(value_of(self.keys))

    def at(self, element: Expr, query: Index = 0, key: Index = 0, feature: Index = 0) -> Expr:
        return substitute(element, dict(zip(self.inputs.axes, (*self.point, query, key, feature))))

    def put(self, place: Load, value: Expr, **position: Index) -> None:
        located = self.at(place, **position)
        assert isinstance(located, Load)
        self.k.store(located.buffer, located.index, value)

    def matrix(self, rows: Index, columns: Index) -> Submatrix:
        # The spare vector takes the padding of a row, and keeps rows out of each other's cache sets.
        stride = round_up(columns, self.shape.columns) + self.lanes
        return Submatrix(self.k.scratch(rows * stride, self.dtype), 0, stride)

    def copy_rows(self, element: Expr, axis: str, first: Index, count: Index, most: Index) -> Submatrix:
        k, rows = self.k, self.matrix(most, self.features)
        with k.loop(count) as row:
            for feature, _ in k.vector_loop(self.features, self.lanes):
                k.store(
                    rows.buffer, row * rows.stride + feature, self.at(element, **{axis: first + row}, feature=feature)
                )
        return rows

    def transposed_keys(self, element: Expr) -> Submatrix:
        """Panels of `[feature][key]`."""
        k, width = self.k, self.shape.columns
        panels = k.scratch(round_up(self.keys, width) * self.features, self.dtype)
        with k.loop(ceil_divide(self.keys, width)) as panel:
            pack_panel(
                k,
                self.shape,
                lambda _, feature, key: self.at(element, key=key, feature=feature).widened(),
                (1, self.features),
                (panel * width, self.keys),
                Submatrix(panels, panel * width * self.features, width),
            )
        return Submatrix(panels, 0, width)

    def value_panels(self, element: Expr) -> Submatrix:
        """Panels of `[key][feature]`, one after another."""
        k, width = self.k, self.shape.columns
        panels = k.scratch(round_up(self.features, width) * self.keys, self.dtype)
        with k.loop(ceil_divide(self.features, width)) as panel:
            pack_panel(
                k,
                self.shape,
                lambda _, key, feature: self.at(element, key=key, feature=feature).widened(),
                (1, self.keys),
                (panel * width, self.features),
                Submatrix(panels, panel * width * self.keys, width),
            )
        return Submatrix(panels, 0, width)

    def are_ordinary(self, values: Submatrix) -> Expr:
        """Whether what `value_panels` gave is far from overflowing."""
        k, size = self.k, self.k.variable(constant(0, self.dtype), self.shape.columns)
        with k.loop(ceil_divide(self.features, self.shape.columns) * self.keys) as row:
            k.assign(size, size + abs(values.buffer[row * self.shape.columns + lane(self.shape.columns)]))
        return k.let(fold_lanes("add", size, self.shape.columns) < _HUGE)

    def mix(
        self, weights: Submatrix, values: Submatrix, out: Submatrix, rows: Index, keys: tuple[Index, Index]
    ) -> None:
        """Add `weights @ values` to `out`, for `keys` = (first, count). The first of all overwrites it."""
        k, width, (first, count) = self.k, self.shape.columns, keys
        with k.loop(rows) as row:
            k.store(self._row_offsets, row, row * weights.stride)
        left = Left(weights.buffer, self._row_offsets, self._run_offsets, rows, 1, count, 1)
        with k.loop(ceil_divide(self.features, width)) as panel:
            right, ahead = (
                Submatrix(values.buffer, (at * self.keys + first) * width, width) for at in (panel, panel + 1)
            )
            multiply(k, self.shape, left, right, out.from_column(panel * width), first, ahead)

    def multiply(
        self,
        a: Submatrix,
        b: Submatrix,
        out: Submatrix,
        sizes: tuple[Index, Index, Index],
        transpose: bool = False,
        add: Operand = 0,
    ) -> None:
        """`out (+)= a @ b` for `sizes` = (rows, columns, depth), with `a` transposed on request."""
        k, width, (rows, columns, depth) = self.k, self.shape.columns, sizes
        row_stride, step_stride = (1, a.stride) if transpose else (a.stride, 1)
        with k.loop(rows) as row:
            k.store(self._row_offsets, row, row * row_stride)
        left = Left(a.buffer, self._row_offsets, self._run_offsets, rows, 1, depth, step_stride)
        with k.loop(ceil_divide(columns, width)) as panel:
            start = b.start + panel * width * (depth if b.stride == width else 1)
            ahead = Submatrix(b.buffer, start + width * depth, width) if b.stride == width else None
            multiply(
                k, self.shape, left, Submatrix(b.buffer, start, b.stride), out.from_column(panel * width), add, ahead
            )

    def visible_keys(self, first: Index, count: Index) -> Index:
        """The keys up to the last that matters to any of a block of queries."""
        k, unit = self.k, math.gcd(self.lanes, self.keys) if isinstance(self.keys, int) else 1
        if self.inputs.reach is None:
            return k.shorter(self.keys, first + count) if self.inputs.is_causal else self.keys
        reach = k.variable(value_of(1))
        with k.loop(count) as row:
            k.assign(reach, maximum(reach, self.at(self.inputs.reach, first + row).to(torch.int64)))
        needed = k.shorter(round_up(k.size(reach), self.lanes), self.keys)
        return k.size(where(self._are_ordinary_from(needed), value_of(needed), value_of(self.keys))) // unit * unit

    def _are_ordinary_from(self, first: Index) -> Expr:
        """A NaN or an overflow shows through a mask, so such a key or value cannot be left out."""
        k, stop = self.k, self.k.size(self._unchecked)
        widths = vector_widths(self.features, self.lanes)
        sizes = {width: k.variable(constant(0, self.dtype), width) for width in widths}
        with k.loop(stop, first) as key:
            for feature, width in k.vector_loop(self.features, self.lanes):
                for element in (self.inputs.key, self.inputs.value):
                    k.assign(sizes[width], sizes[width] + abs(self.at(element, key=key, feature=feature).widened()))
        are_ordinary = k.let(all_of(fold_lanes("add", size, width) < _HUGE for width, size in sizes.items()))
        k.assign(self._unchecked, where(are_ordinary, k.shorter(first, stop), stop))
        return are_ordinary

    def score(self, product: Expr, query: Index, key: Index) -> Expr:
        score = substitute(self.at(self.inputs.score, query, key), {product_of(self.dtype): product})
        if self.inputs.is_causal:
            score = where(value_of(key).to(torch.int32) <= value_of(query).to(torch.int32), score, -math.inf)
        return score

    def dropped(self, weight: Expr, query: Index, key: Index) -> Expr:
        return weight if self.inputs.dropout is None else weight * self.at(self.inputs.dropout, query, key)
