"""One operator for every way to resize `[batch, channel, *space]` without antialiasing, and one for its gradient.

Tracing takes PyTorch's own apart into lookups and scatters, before any table of decompositions is asked.
A scale of 0 means that the sizes give it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.torch_internals import suggest_memory_format

__all__ = ["ATEN_NAMES", "NEAREST_MODES"]

NEAREST_MODES = ("nearest", "nearest-exact")
# By mode and number of resized dimensions. The gradient's name ends in `_backward`.
ATEN_NAMES = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}

_library = torch.library.Library("ipu_dynamo", "FRAGMENT")
_SETTINGS = "SymInt[] size, str mode, bool align_corners, float[] scales"  # the size is that of the op's own result
_library.define(f"interpolate(Tensor x, {_SETTINGS}) -> Tensor")
_library.define(f"interpolate_backward(Tensor gradient, {_SETTINGS}) -> Tensor")


def _in_eager(
    suffix: str, x: Tensor, sizes: Sequence[Sequence[int]], mode: str, align_corners: bool, scales: Sequence[float]
) -> Tensor:
    op = getattr(torch.ops.aten, ATEN_NAMES[mode, len(scales)] + suffix).default
    corners = () if mode in NEAREST_MODES else (align_corners,)
    result = op(x, *sizes, *corners, *(scale or None for scale in scales))
    return result.contiguous(memory_format=suggest_memory_format(x))


def _interpolate(x: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    return _in_eager("", x, [size], *settings)


def _interpolate_backward(gradient: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    return _in_eager("_backward", gradient, [gradient.shape[2:], (*gradient.shape[:2], *size)], *settings)


def _result_like(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.settings = inputs[0].shape[2:], *inputs[2:]


def _register(op: Any, function: Any, transpose: Any) -> None:
    _library.impl(op, function, "CompositeExplicitAutograd")
    torch.library.register_fake(op, _result_like)
    torch.library.register_autograd(
        op, lambda ctx, gradient: (transpose(gradient, *ctx.settings), *[None] * 4), setup_context=_remember
    )


_register(ops.interpolate.default, _interpolate, ops.interpolate_backward.default)
_register(ops.interpolate_backward.default, _interpolate_backward, ops.interpolate.default)
