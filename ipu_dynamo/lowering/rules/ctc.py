"""The loss of connectionist temporal classification, and its gradient."""

import torch

from ipu_dynamo.errors import CompileError
from ipu_dynamo.ir.primitives import ctc_alphas_shape, ops
from ipu_dynamo.lowering.kernels.ctc import CtcGradient, CtcLoss
from ipu_dynamo.lowering.registry import READS_MEMORY, expected, lowers
from ipu_dynamo.lowering.rules.joining import updatable
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, require_shape, stored


def _operands(log_probs: Lazy, targets: Lazy, frames: Lazy, lengths: Lazy, blank: int) -> tuple[View, View, View, View]:
    _, samples, classes = log_probs.shape
    if log_probs.dtype not in (torch.float32, torch.float64):
        raise CompileError(f"The CTC loss cannot be computed in {log_probs.dtype}.")
    if blank < 0 or (isinstance(classes, int) and blank >= classes):
        raise CompileError(f"The CTC loss has {classes} classes, so its blank cannot be {blank}.")
    require_shape(targets, (samples, targets.shape[-1]))
    require_shape(frames, (samples,))
    require_shape(lengths, (samples,))
    targets, frames, lengths = (x.to(torch.int64) for x in (targets, frames, lengths))
    return log_probs.store(), targets.store(), frames.store(), lengths.store()


@lowers(ops.ctc, kind=READS_MEMORY)
def ctc(log_probs: Lazy, targets: Lazy, frames: Lazy, lengths: Lazy, blank: int) -> tuple[Lazy, Lazy]:
    operands = _operands(log_probs, targets, frames, lengths, blank)
    losses, alphas = (current().allocate(*expected(number)) for number in range(2))
    current().add(CtcLoss(*operands, blank, alphas, losses))
    return stored(losses), stored(alphas)


@lowers(ops.ctc_backward, kind=READS_MEMORY)
def ctc_backward(
    start: Lazy,
    upstream: Lazy,
    losses: Lazy,
    alphas: Lazy,
    log_probs: Lazy,
    targets: Lazy,
    frames: Lazy,
    lengths: Lazy,
    blank: int,
) -> Lazy:
    operands = _operands(log_probs, targets, frames, lengths, blank)
    require_shape(start, log_probs.shape)
    require_shape(upstream, frames.shape)
    require_shape(losses, frames.shape)
    require_shape(alphas, ctc_alphas_shape(log_probs.shape, targets.shape))
    alphas, losses, upstream = (x.to(log_probs.dtype) for x in (alphas, losses, upstream))
    known = alphas.store(), losses.store(), upstream.store()
    gradient = updatable(start.to(log_probs.dtype))
    current().add(CtcGradient(*operands, blank, *known, gradient))
    return stored(gradient)
