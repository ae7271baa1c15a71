"""Tensors that are mostly a formula, or mostly zeros."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.torch_internals import all_decompositions

aten = torch.ops.aten


@composite(aten.eye.default, aten.eye.m)
def eye(rows: int, columns: int | None = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Torch's decomposition counts in uint16 from 256 on, which its own `arange` refuses."""
    columns = rows if columns is None else columns
    if rows < 0 or columns < 0:
        return NotImplemented
    integer = torch.int32 if all(isinstance(n, int) and n < 2**31 for n in (rows, columns)) else torch.int64
    is_diagonal = torch.arange(rows, dtype=integer)[:, None] == torch.arange(columns, dtype=integer)
    return is_diagonal.to(dtype or torch.get_default_dtype())


def _single(value: float) -> float:
    return ctypes.c_float(value).value


@composite(aten.linspace.default)
def linspace(start: Any, end: Any, count: int, **options: Any) -> Tensor:
    """In float32, eager rounds the step, and then each point once. Torch's decomposition loses the digits near zero."""
    are_fixed = all(isinstance(x, int | float) and abs(x) < 1e38 for x in (start, end, count))
    if not are_fixed or count < 2 or (options.get("dtype") or torch.get_default_dtype()) != torch.float32:
        return all_decompositions[aten.linspace.default](start, end, count, **options)
    start, end, positions = _single(start), _single(end), torch.arange(count)
    step, wide = _single(_single(end - start) / _single(count - 1)), positions.double()
    return torch.where(positions < count // 2, start + wide * step, end - (count - 1 - wide) * step).float()


@composite(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Only the diagonal is visited. Torch's decomposition makes a choice for every element."""
    ndim = x.dim() + 1
    if ndim == 1 or not all(-ndim <= dim < ndim for dim in (dim1, dim2)) or dim1 % ndim == dim2 % ndim:
        return all_decompositions[aten.diag_embed.default](x, offset, dim1, dim2)
    shape = list(x.shape[:-1])
    for dim in sorted((dim1 % ndim, dim2 % ndim)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return x.new_zeros(shape).diagonal_scatter(x, offset, dim1, dim2)


@composite(aten.block_diag.default)
def block_diag(blocks: Sequence[Tensor]) -> Tensor:
    """Each block is padded as it is written. Torch's decomposition joins each to its zeros, and copies it again."""
    if not blocks or any(block.dim() > 2 for block in blocks):
        return all_decompositions[aten.block_diag.default](blocks)
    blocks = [torch.atleast_2d(block) for block in blocks]
    edges = list(itertools.accumulate((block.shape[1] for block in blocks), initial=0))
    margins = ((start, edges[-1] - stop) for start, stop in itertools.pairwise(edges))
    return torch.cat([aten.constant_pad_nd(block, margin) for block, margin in zip(blocks, margins)])
