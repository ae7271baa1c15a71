"""`interpolate` as one operator. Torch would trace it as lookups, whose gradient is a scatter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ipu_dynamo.ir.interpolation import ATEN_NAMES, NEAREST_MODES
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.torch_internals import is_traceable_wrapper_subclass, is_under_transform, require

__all__ = ["REPLACEMENTS", "settings_of"]

_ORIGINAL = F.interpolate


def settings_of(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> tuple[list[int], str, bool, list[float]] | None:
    """Our operator's arguments. None for a call that torch is to take, or to refuse."""
    before, given = input.shape[2:], scale_factor if size is None else size
    if (mode, len(before)) not in ATEN_NAMES or antialias or not input.is_floating_point():
        return None
    if is_traceable_wrapper_subclass(input) or is_under_transform():
        return None
    if (mode in NEAREST_MODES and align_corners is not None) or (
        size is not None and (scale_factor is not None or recompute_scale_factor)
    ):
        return None
    values = list(given) if isinstance(given, Sequence) else [given] * len(before)
    kinds = (int, torch.SymInt, float, torch.SymFloat) if size is None else (int, torch.SymInt)
    if len(values) != len(before) or not all(isinstance(v, kinds) and not isinstance(v, bool) for v in values):
        return None
    scales = [0.0] * len(before)
    if size is None:
        scales = scales if recompute_scale_factor else [float(factor) for factor in values]
        values = list(map(_scaled, before, values if recompute_scale_factor else scales))
    return values, mode, bool(align_corners), scales


def _scaled(extent: int, factor: float) -> int:
    """A whole factor keeps a symbolic size a plain multiple."""
    is_whole = isinstance(factor, float) and factor.is_integer()
    return torch.sym_int(extent * (int(factor) if is_whole else factor))


def interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    settings = settings_of(input, *args, **kwargs)
    if settings is None:
        return _ORIGINAL(input, *args, **kwargs)
    for extent in (*input.shape[1:], *settings[0]):
        require(extent > 0, lambda: "The channels, and the sizes before and after `interpolate`, must be over 0.")
    return ops.interpolate.default(input, *settings)


REPLACEMENTS: dict[Any, Callable] = {_ORIGINAL: interpolate}
