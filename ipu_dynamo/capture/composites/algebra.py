"""Products, distances, and the real cases of complex functions."""

import string
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.torch_internals import all_decompositions

aten = torch.ops.aten


@composite(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@composite(aten.addmv.default)
def addmv(bias: Tensor, matrix: Tensor, vector: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if alpha == 0:  # As in BLAS, a term that is scaled by zero is not read, so its NaNs do not spread.
        return matrix.new_zeros(len(matrix)) + (bias * beta if beta != 0 else 0)
    return all_decompositions[aten.addmv.default](bias, matrix, vector, beta=beta, alpha=alpha)


@composite(aten._trilinear.default)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """`dims` holds the dimensions that each operand lacks, and then those that are summed."""
    letters = string.ascii_lowercase[: a.dim() + len(dims[0])]
    *operands, result = ("".join(x for dim, x in enumerate(letters) if dim not in lacks) for lacks in dims[:4])
    return torch.einsum(f"{','.join(operands)}->{result}", a, b, c)


@composite(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    if a.shape[-1] == 0:
        return NotImplemented
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _distance_gradients(gradient: Tensor, differences: Tensor, p: float, norms: Tensor) -> Tensor:
    """The gradient with respect to `differences`, given that of `norms`, their `p`-norms over the last dimension.

    The differences come first in each formula, so that loops follow their order in memory.
    """
    gradient, norms, signs, sizes = gradient[..., None], norms[..., None], differences.sign(), differences.abs()
    if p == 0:
        return torch.zeros_like(differences)
    if p == 1:
        return signs * gradient
    if p == torch.inf:
        return signs * gradient * (sizes == norms)
    if p == 2:
        return differences * torch.where(norms == 0, 0, gradient / norms)
    slopes = signs * (sizes / norms) ** (p - 1)
    return torch.where((sizes == 0) | (norms == 0), 0, slopes * gradient)


@composite(aten._cdist_backward.default)
def distances_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, norms: Tensor) -> Tensor:
    return _distance_gradients(gradient, a.unsqueeze(-2) - b.unsqueeze(-3), p, norms).sum(-2)


@composite(aten._pdist_backward.default)
def pair_distances_backward(gradient: Tensor, x: Tensor, p: float, norms: Tensor) -> Tensor:
    """Each row gathers from all its pairs, which is quicker than to scatter each pair to its two rows."""
    count = x.shape[0]
    if count < 2:
        return torch.zeros_like(x)
    rows, others = torch.arange(count)[:, None], torch.arange(count - 1)
    others = others + (others >= rows)
    first, second = torch.minimum(rows, others), torch.maximum(rows, others)
    pairs = ((2 * count - 3 - first) * first >> 1) + second - 1
    gradient, norms = (ops.row_major(each[pairs]) for each in (gradient, norms))
    return _distance_gradients(gradient, x[:, None] - x[ops.row_major(others)], p, norms).sum(1)


@composite(aten._pdist_forward.default)
def pair_distances(x: Tensor, p: float = 2) -> Tensor:
    if x.shape[-1] == 0:
        return NotImplemented
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1).unbind()
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@composite(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [other for other in range(direction.dim()) if other != dim]
    along = gradient.to(norm.dtype) * direction / norm
    along = along.sum(others, keepdim=True) if others else along
    return (gain / norm * (gradient - direction * along / norm)).to(direction.dtype), along.to(gain.dtype)


@composite(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return NotImplemented
    real = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(real.isnan(), real, (real < 0).to(real.dtype) * torch.pi)


@composite(aten._conj_physical.default)
def conjugate(x: Tensor) -> Tensor:
    return NotImplemented if x.is_complex() else x.clone()
