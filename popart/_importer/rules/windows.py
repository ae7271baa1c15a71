"""Convolutions and pools: operators that slide a window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from popart._importer.rules.reductions import value_range
from popart._importer.rules.registry import along, require, rule
from popart._importer.values import Call

Ints = Sequence[int]


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    # Further padding at the end, with which `ceil_mode` completes the last window.
    overhang: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.before + self.length + self.after + self.overhang - self.span) // self.stride + 1

    def taps(self, padded: Tensor, axis: int) -> list[Tensor]:
        """For each element of the window, the values that it meets."""
        extent = (self.count - 1) * self.stride + 1
        every_stride = (*[slice(None)] * axis, slice(None, None, self.stride))
        return [padded.narrow(axis, tap * self.dilation, extent)[every_stride] for tap in range(self.size)]


def _windows(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int = 0
) -> list[Window]:
    rank = x.dim() - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * (2 * rank)
    require(1 <= rank <= 3, "it needs a batch axis, a channel axis and one to three more.")
    require(
        len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank,
        f"its kernel, strides, dilations and pads do not all describe {rank} axes.",
    )
    require(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"{auto_pad!r} is not a value of auto_pad.")
    windows = []
    for window in map(Window, x.shape[2:], kernel, strides, dilations, pads, pads[rank:]):
        if auto_pad.startswith("SAME"):
            total = max((window.length - 1) // window.stride * window.stride + window.span - window.length, 0)
            before = _first_share(total, auto_pad)
            window = replace(window, before=before, after=total - before)
        elif ceil_mode:
            overhang = (window.span - window.before - window.length - window.after) % window.stride
            # A window may not start in the padding.
            if overhang and window.count * window.stride < window.before + window.length:
                window = replace(window, overhang=overhang)
        windows.append(window)
    return windows


def _first_share(total: int, auto_pad: str) -> int:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def _padded(x: Tensor, windows: Sequence[Window], value: float = 0) -> Tensor:
    amounts = [amount for each in reversed(windows) for amount in (each.before, each.after + each.overhang)]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _pools_natively(windows: Sequence[Window]) -> bool:
    return all(0 <= each.before == each.after <= each.size // 2 and not each.overhang for each in windows)


@rule("Conv", rounds=True)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    require(tuple(kernel_shape) in ((), weight.shape[2:]), f"kernel_shape {kernel_shape} is not that of its weights.")
    windows = _windows(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = [each.before for each in windows]
    if not all(0 <= each.before == each.after for each in windows):
        x, padding = _padded(x, windows), [0] * len(windows)
    strides, dilations = [each.stride for each in windows], [each.dilation for each in windows]
    return torch.convolution(x, weight, bias, strides, padding, dilations, False, [0] * len(windows), group)


@rule("ConvTranspose", rounds=True)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    require(tuple(kernel_shape) in ((), weight.shape[2:]), f"kernel_shape {kernel_shape} is not that of its weights.")
    windows = _windows(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    zeros = [0] * len(windows)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [each.length * each.stride for each in windows]
    margins: list[int] = []
    for axis, (window, extra) in enumerate(zip(windows, output_padding or zeros)):
        before, after = window.before, window.after
        if output_shape:
            total = (window.length - 1) * window.stride + window.span + extra - output_shape[axis - len(windows)]
            before = _first_share(max(total, 0), auto_pad)
            after = total - before
        margins = [-before, extra - after, *margins]
    strides, dilations = [each.stride for each in windows], [each.dilation for each in windows]
    y = F.pad(torch.convolution(x, weight, None, strides, zeros, dilations, True, zeros, group), margins)
    return y if bias is None else y + along(bias, 1, y.dim())


@rule("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    call: Call,
) -> list[Tensor]:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    native = _pools_natively(windows)
    data = x if x.is_floating_point() else x.float()
    data = data if native else _padded(data, windows, value_range(data.dtype)[0])
    y, found = getattr(F, f"max_pool{len(windows)}d_with_indices")(
        data,
        list(kernel_shape),
        [each.stride for each in windows],
        [each.before * native for each in windows],
        [each.dilation for each in windows],
    )
    if call.output_count == 1:
        return [y]
    # ONNX counts positions through the whole unpadded tensor, and PyTorch through one padded plane.
    lengths = x.shape[2:]
    positions = torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(windows)) * math.prod(lengths)
    for axis, window in enumerate(windows):
        coordinate = found // math.prod(data.shape[axis + 3 :]) % data.shape[axis + 2] - (
            0 if native else window.before
        )
        positions = positions + coordinate * math.prod(lengths[:axis] if storage_order else lengths[axis + 1 :])
    return [y, positions]


@rule("AveragePool", rounds=True)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    strides = [each.stride for each in windows]
    pool = (F.avg_pool1d, F.avg_pool2d, None)[len(windows) - 1] if set(dilations) <= {1} else None
    if pool and _pools_natively(windows):
        padding = [each.before for each in windows]
        return pool(x, list(kernel_shape), strides, padding, count_include_pad=bool(count_include_pad))

    def means(padded: Tensor) -> Tensor:
        if pool:
            return pool(padded, list(kernel_shape), strides)
        for axis, window in enumerate(windows, start=2):
            padded = sum(window.taps(padded, axis)) / window.size  # type: ignore[assignment]
        return padded

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    pads_only = [replace(each, overhang=0) for each in windows]
    overhang_only = [replace(each, before=0, after=0) for each in windows]
    counted = _padded(_padded(wide.new_ones(1, 1, *x.shape[2:]), pads_only, count_include_pad), overhang_only)
    return means(_padded(wide, windows)) / means(counted)


@rule("GlobalAveragePool", rounds=True)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@rule("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x
