"""Embedding bags. The rows are gathered by the kernel that adds them to their bags, and never stored."""

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.ir.primitives import ops

aten = torch.ops.aten


_SUM, _MEAN, _MAX = range(3)


@composite(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the bags, the bag of each index, the size of each bag, and the row that each maximum came from."""
    indices, count, width = indices.long(), offsets.shape[0] - has_last_offset, table.shape[1]
    if count == 0 or indices.shape[0] == 0:
        zeros = indices.new_zeros(count, width)
        return zeros.to(table.dtype), torch.zeros_like(indices), indices.new_zeros(count), zeros
    starts, stops = (
        offsets[:count].long(),
        torch.cat([offsets[1:count].long(), indices.new_full((1,), indices.shape[0])]),
    )
    is_valid = (offsets[0] == 0) & (offsets[-1] <= indices.shape[0]) & (starts <= stops).all()
    aten._assert_async.msg(is_valid, "The offsets of an embedding bag must rise from 0, and stay within its indices.")
    bags = torch.searchsorted(offsets[1:count], torch.arange(indices.shape[0]), right=True)
    live, rows = (indices != padding)[:, None], _widened(table.index_select(0, indices))
    sizes = stops - starts if padding < 0 else ops.sum_ranges(live.long(), starts, stops)[:, 0]
    zeros = rows.new_zeros(count, width)
    if mode != _MAX:
        terms = rows if weights is None else rows * weights[:, None]
        terms = terms if padding < 0 else torch.where(live, terms, 0)
        is_fixed = isinstance(width, int) and width > 0
        sums = ops.sum_ranges(terms, starts, stops) if is_fixed else zeros.index_add(0, bags, terms)
        return (
            (sums if mode == _SUM else sums / sizes.clamp(min=1)[:, None]).to(table.dtype),
            bags,
            sizes,
            sizes.clone(),
        )

    spread, last = bags[:, None].expand(rows.shape), indices.shape[0] - 1
    peaks = (zeros - torch.inf).scatter_reduce(0, spread, torch.where(live, rows, -torch.inf), "amax")
    candidates = torch.where(live & (rows == peaks[bags]), torch.arange(last + 1)[:, None], last)
    firsts = indices.new_full(zeros.shape, last).scatter_reduce(0, spread, candidates, "amin")
    return torch.where(sizes[:, None] > 0, peaks, 0).to(table.dtype), bags, sizes, indices[firsts]


@composite(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if sparse or scale_by_frequency:
        return NotImplemented
    wide = _widened(gradient)
    zeros = wide.new_zeros(rows, gradient.shape[1])
    if gradient.shape[0] == 0:
        return zeros.to(gradient.dtype)
    if mode == _MAX:
        return zeros.scatter_add(0, winners, torch.where(sizes[:, None] > 0, wide, 0)).to(gradient.dtype)
    shares = (wide if mode == _SUM else wide / sizes.clamp(min=1)[:, None])[bags]
    shares = torch.where((indices != padding)[:, None], shares if weights is None else shares * weights[:, None], 0)
    return zeros.index_add(0, indices, shares).to(gradient.dtype)


@composite(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return torch.where(indices != padding, (_widened(gradient[bags]) * table[indices]).sum(1), 0).to(gradient.dtype)


@composite(aten.embedding_renorm.default)
def limit_row_norms(table: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    """Rescale the indexed rows whose norm is over `most`. A repeated index only writes the same row again."""
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    return table.index_put([indices.flatten()], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
