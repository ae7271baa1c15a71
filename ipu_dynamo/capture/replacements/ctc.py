"""The loss of connectionist temporal classification, with fixed shapes. Torch's sizes its buffers by the lengths."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ipu_dynamo.ir.primitives import check, ops

__all__ = ["REPLACEMENTS", "ctc_loss", "padded_ctc_loss"]

Lengths = Tensor | Sequence[int] | int


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        log_probs: Tensor,
        targets: Tensor,
        frames: Tensor,
        lengths: Tensor,
        blank: int,
        zero_infinity: bool,
        has_torchs_gradient: bool,
    ) -> Tensor:
        losses, alphas = ops.ctc(log_probs, targets, frames, lengths, blank)
        context.save_for_backward(losses, alphas, log_probs, targets, frames, lengths)
        context.settings = blank, zero_infinity, has_torchs_gradient
        return torch.where(losses == math.inf, 0, losses) if zero_infinity else losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        losses, alphas, log_probs, targets, frames, lengths = context.saved_tensors
        blank, zero_infinity, has_torchs_gradient = context.settings
        start = log_probs.new_zeros(log_probs.shape)
        if has_torchs_gradient:
            is_counted = torch.arange(log_probs.shape[0])[:, None] < frames
            if zero_infinity:
                is_counted = is_counted & (losses != math.inf)
            factors = torch.where(losses == math.inf, math.nan, upstream)
            start = torch.where(is_counted[..., None], log_probs.exp() * factors[:, None], 0)
        gradient = ops.ctc_backward(start, upstream, losses, alphas, log_probs, targets, frames, lengths, blank)
        return gradient, *[None] * 6


def padded_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    has_torchs_gradient: bool = False,
) -> Tensor:
    """For `[T, N, C]` log-probabilities and padded `[N, S]` targets, in float32 or better.

    Torch's gradient is larger than the true one by the probabilities themselves, which a `log_softmax` before the loss
    cancels. For an infinite loss it is NaN.
    """
    if log_probs.dim() != 3 or targets.dim() != 2:
        raise ValueError(f"Expected [T, N, C] and [N, S], but got {list(log_probs.shape)} and {list(targets.shape)}.")
    (steps, batch, classes), longest = log_probs.shape, targets.shape[1]
    if not targets.shape[:1] == input_lengths.shape == target_lengths.shape == (batch,):
        raise ValueError(f"The targets and both lengths need one entry for each of the {batch} samples.")
    if not 0 <= blank < classes:
        raise ValueError(f"The CTC loss has {classes} classes, so its blank cannot be {blank}.")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    targets, frames, lengths = targets.long(), input_lengths.long(), target_lengths.long()
    check((frames >= 0) & (frames <= steps), "An input length of the CTC loss is out of range.")
    check((lengths >= 0) & (lengths <= longest), "A target length of the CTC loss is out of range.")
    is_padding = torch.arange(longest) >= lengths[:, None]
    check(is_padding | ((targets >= 0) & (targets < classes)), "A label of the CTC loss is not one of its classes.")

    widened = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    losses = _Losses.apply(widened, targets, frames, lengths, blank, zero_infinity, has_torchs_gradient)
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`torch.nn.functional.ctc_loss`."""
    is_lone = log_probs.dim() == 2
    batched = log_probs.unsqueeze(1) if is_lone else log_probs
    frames, lengths = _as_vector(input_lengths), _as_vector(target_lengths)
    if targets.dim() == 1:
        targets, lengths = _as_rows(targets, lengths, batched.shape[0])
    loss = padded_ctc_loss(batched, targets, frames, lengths, blank, reduction, zero_infinity, has_torchs_gradient=True)
    loss = loss[0] if is_lone and reduction == "none" else loss
    return loss if torch.is_autocast_enabled("cpu") else loss.to(log_probs.dtype)


def _as_vector(lengths: Lengths) -> Tensor:
    tensor = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    if tensor.is_floating_point():
        raise TypeError(f"The lengths of the CTC loss must be integers, and are {tensor.dtype}.")
    return tensor.long().reshape(-1)


def _as_rows(targets: Tensor, lengths: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Targets that are laid end to end, as one row each, with their lengths.

    One with more labels than there are steps is impossible however long it is, so the rows end there.
    """
    total = targets.shape[0]
    check(lengths.sum() == total, "The target lengths of the CTC loss do not add up to the number of labels.")
    width = torch.sym_min(total, steps + 1)
    positions = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(width)
    return F.pad(targets, (0, 1))[positions.clamp(0, total)], lengths.clamp(max=width)


REPLACEMENTS: dict[Any, Any] = {F.ctc_loss: ctc_loss}
