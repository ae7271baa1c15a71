"""The gradients of functions that are flat within a margin: shrinkages and hinge losses."""

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite

aten = torch.ops.aten

_MEAN = 1  # PyTorch's code for the reduction


@composite(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(gradient: Tensor, x: Tensor, margin: float) -> Tensor:
    return torch.where(x.abs() <= margin, 0, gradient)


def _per_class(gradient: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """A loss is the mean over the classes."""
    samples, classes = scores.shape
    return gradient.reshape(-1, 1) / (classes * samples if reduction == _MEAN else classes)


@composite(aten.multi_margin_loss_backward.default)
def multi_margin_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    is_label, excess = torch.arange(scores.shape[1]) == labels, margin - scores.gather(1, labels) + scores
    slopes = torch.where((excess > 0) & ~is_label, torch.ones_like(excess) if p == 1 else 2 * excess, 0)
    slopes = slopes if weight is None else slopes * weight[labels]
    slopes = torch.where(is_label, -slopes.sum(1, keepdim=True), slopes)
    return (slopes * _per_class(gradient, scores, reduction)).view(x.shape)


@composite(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """A sample's labels end at its first negative one."""
    scores = torch.atleast_2d(x)
    is_listed = (target.reshape(scores.shape) < 0).cumsum(1) == 0
    labels = torch.where(is_listed, target.reshape(scores.shape), 0)
    excess = 1 - scores.gather(1, labels)[:, :, None] + scores[:, None]  # [sample, label, class]
    is_close = (excess > 0) & is_listed[:, :, None] & (is_target.reshape(scores.shape) == 0)[:, None]
    counts = is_close.sum(1).scatter_add(1, labels, -is_close.sum(2))
    return (counts * _per_class(gradient, scores, reduction)).view(x.shape)
