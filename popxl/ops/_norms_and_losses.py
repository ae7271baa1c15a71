"""Normalisation, and the negative log likelihood."""

from typing import Any

import torch
import torch.nn.functional as F

from popxl._values import Tensor
from popxl.ops._building import alike, apply, apply_many, require_integers, require_one_of, widened


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise each row of a matrix."""
    if t.rank != 2:
        raise ValueError(f"layer_norm takes a matrix, but got {t}. Reshape it to [rows, features].")
    operands = alike("layer_norm", t, weight, bias)
    return apply("LayerNorm", lambda x, w, b: F.layer_norm(x, x.shape[1:], w, b, eps), *operands)


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5) -> Tensor:
    operands = alike("group_norm", t, weight, bias)
    return apply("GroupNorm", lambda x, w, b: torch.group_norm(x.contiguous(), num_groups, w, b, eps), *operands)


def batch_norm_inference(
    t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> Tensor:
    def mathematics(x: torch.Tensor, *statistics: torch.Tensor) -> torch.Tensor:
        gain, shift, centre, variance = (widened(s).reshape(-1, *[1] * (x.dim() - 2)) for s in statistics)
        return (x - centre) * (gain * torch.rsqrt(variance + epsilon)) + shift

    return apply("BatchNorm", mathematics, t, scale, bias, mean, var)


class Labels:
    """Class numbers, one for each row of scores, some of which may not count."""

    def __init__(self, labels: torch.Tensor, ignore_index: Any, reduction: str) -> None:
        self.reduction = reduction
        self.counts = torch.ones_like(labels, dtype=torch.bool) if ignore_index is None else labels != ignore_index
        self.classes = torch.where(self.counts, labels.long(), 0)[..., None]

    @staticmethod
    def check(scores: Tensor, labels: Tensor, reduction: str) -> None:
        require_integers("A loss", labels)
        require_one_of("reduction", reduction, ("mean", "sum", "none"))
        if scores.shape[:-1] != labels.shape:
            raise ValueError(f"Expected a label for each row of {scores}, but got {labels}.")

    def pick(self, scores: torch.Tensor) -> torch.Tensor:
        return widened(scores.gather(-1, self.classes).squeeze(-1))

    def reduce(self, losses: torch.Tensor) -> torch.Tensor:
        losses = torch.where(self.counts, losses, 0)
        return losses if self.reduction == "none" else losses.sum() / self._divisor()

    def softmax_gradient(self, probabilities: torch.Tensor, loss_gradient: Any) -> torch.Tensor:
        """The gradient of the reduced loss with respect to the logits."""
        chosen = self.classes == torch.arange(probabilities.shape[-1])
        probabilities = widened(probabilities)
        scale = self.counts.to(probabilities.dtype) * widened(loss_gradient) / self._divisor()
        return (probabilities - chosen.to(probabilities.dtype)) * scale[..., None]

    def _divisor(self) -> Any:
        return self.counts.sum().clamp(min=1) if self.reduction == "mean" else 1


def nll_loss(
    probs: Tensor, labels: Tensor, ignore_index: Any = None, reduction: str = "mean", log_prob: bool = False
) -> Tensor:
    """From probabilities over the last axis or, with `log_prob`, their logarithms."""
    Labels.check(probs, labels, reduction)

    def mathematics(p: torch.Tensor, classes: torch.Tensor, ignored: Any) -> torch.Tensor:
        targets = Labels(classes, ignored, reduction)
        picked = torch.where(targets.counts, targets.pick(p), 1)
        return targets.reduce(-(picked if log_prob else picked.log()))

    return apply("Nll", mathematics, probs, labels, ignore_index)


def nll_loss_with_softmax_grad(
    probs: Tensor, labels: Tensor, loss_grad: float | Tensor = 1, ignore_index: Any = None, reduction: str = "mean"
) -> tuple[Tensor, ...]:
    """The loss, and `loss_grad` times its gradient with respect to the logits that `probs` is the softmax of."""
    Labels.check(probs, labels, reduction)

    def mathematics(p: torch.Tensor, classes: torch.Tensor, scale: Any, ignored: Any) -> list[torch.Tensor]:
        targets = Labels(classes, ignored, reduction)
        return [targets.reduce(-targets.pick(p).log()), targets.softmax_gradient(p, scale)]

    return apply_many("NllWithGrad", mathematics, probs, labels, loss_grad, ignore_index, types=[probs.dtype] * 2)
