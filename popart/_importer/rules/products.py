"""Matrix products."""

import torch
from torch import Tensor

from popart._importer.rules.registry import require, rule


@rule("MatMul", rounds=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    if a_zero is not None:
        a = a.int() - (a_zero[:, None] if a_zero.dim() == 1 else a_zero).int()
    return a.int() @ (b.int() if b_zero is None else b.int() - b_zero.int())


@rule("Gemm", rounds=True, ignored=("broadcast",))
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.dim() >= 1 and b.dim() == 2, "its second input must be a matrix.")
    a, b = a.mT if transA and a.dim() > 1 else a, b.T if transB else b
    if c is not None and alpha == beta == 1 and a.dim() == 2:
        return torch.addmm(c, a, b)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if c is None or beta == 0 else product + (c if beta == 1 else beta * c).expand_as(product)


@rule("Einsum", rounds=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
