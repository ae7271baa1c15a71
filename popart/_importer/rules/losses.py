"""Graphcore's losses. A reduction spans one micro-batch on one replica."""

from torch import Tensor

from ipu_dynamo.capture.replacements.ctc import padded_ctc_loss
from ipu_dynamo.frontend.ops.losses import Labels
from popart._importer.element_types import from_onnx, storage
from popart._importer.graph import GRAPHCORE
from popart._importer.rules.registry import require, rule
from popart._importer.values import NodeCall, Value

_REDUCTIONS = ("Sum", "Mean", "None")


@rule("IdentityLoss", domain=GRAPHCORE)
def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    require(reduction in _REDUCTIONS, f"{reduction!r} is not a reduction.")
    if reduction == "None":
        return x
    return x.sum() if reduction == "Sum" else (x if x.is_floating_point() else x.double()).mean()


@rule("L1", domain=GRAPHCORE, ignored=("lambda",))  # A Python keyword, so the rule fetches it.
def l1_loss(x: Tensor, *, reduction: str = "Mean", call: NodeCall) -> Tensor:
    return call.node.attributes["lambda"] * identity_loss(
        x.float().abs() if x.itemsize < 4 else x.abs(), reduction=reduction
    )


@rule("Nll", domain=GRAPHCORE)
def negative_log_likelihood(
    p: Tensor,
    labels: Tensor,
    *,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
) -> Tensor:
    targets, rows = labelled_rows(p, labels, reduction, ignoreIndex)
    return targets.loss(rows, bool(inputIsLogProbability))


def labelled_rows(
    scores: Tensor, labels: Tensor, reduction: str = "Mean", ignoreIndex: int | None = None
) -> tuple[Labels, Tensor]:
    require(not labels.is_floating_point(), "labels must be integers.")
    require(labels.numel() * scores.shape[-1] == scores.numel(), "it needs one label for each row of classes.")
    require(reduction in _REDUCTIONS, f"{reduction!r} is not a reduction.")
    return Labels(labels, ignoreIndex, reduction.lower()), scores.reshape(*labels.shape, scores.shape[-1])


@rule("Ctc", domain=GRAPHCORE, foldable=False)
def connectionist_temporal_classification(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int = 0,
    outDataType: int = 0,
    reduction: str = "Mean",
    zeroInfinity: int = 0,
) -> Value:
    loss = padded_ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, reduction.lower(), bool(zeroInfinity)
    )
    return Value.of(loss.to(storage(from_onnx(outDataType)) if outDataType else log_probs.dtype))
