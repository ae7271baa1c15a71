"""Gradients that are not plain memory: sparse ones, those that Jacobians batch, and the lazy zeros of `sgn`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.torch_internals import (
    is_batched_by_autograd,
    is_lazy_zero,
    keeping_saved_tensors,
    map_over_autograd_batch,
)

Boxed = Callable[[list[Any]], Sequence[Any]]

_DENSE = (torch.strided, torch.jagged)


def with_plain_gradients(
    backward: Boxed, gradients: list[Any], zeros_like: Callable[[Tensor], Tensor] = torch.zeros_like
) -> tuple[Any, ...]:
    """`zeros_like` makes the results that only lazy zeros reach."""
    gradients[:] = [x.to_dense() if isinstance(x, Tensor) and x.layout not in _DENSE else x for x in gradients]
    given = [x for x in gradients if isinstance(x, Tensor)]
    if any(map(is_batched_by_autograd, given)):
        with keeping_saved_tensors():
            return tuple(map_over_autograd_batch(backward, gradients))
    if any(map(is_lazy_zero, given)):
        return _skipping_lazy_zeros(backward, gradients, zeros_like)
    del given  # the backward graph frees each gradient once it has read it
    return tuple(backward(gradients))


def _skipping_lazy_zeros(
    backward: Boxed, gradients: list[Any], zeros_like: Callable[[Tensor], Tensor]
) -> tuple[Any, ...]:
    """Eager skips products with the all-zero gradient of `sgn`, so what it reaches gets zeros, and never a NaN."""
    with keeping_saved_tensors():
        reached = backward(list(gradients))
    values = backward([None if isinstance(x, Tensor) and is_lazy_zero(x) else x for x in gradients])
    return tuple(zeros_like(x) if value is None and x is not None else value for x, value in zip(reached, values))
