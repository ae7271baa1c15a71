"""Matrix products, convolutions and pooling. Pads are listed as all the beginnings, then all the ends."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from popxl import dtypes
from popxl._values import Tensor
from popxl.context import noting
from popxl.ops._building import alike, apply, require_one_of

Sizes = Sequence[int] | None


def matmul(
    lhs: Any,
    rhs: Any,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Like `np.matmul`. The memory proportion and the partials' type reach estimates; sums always run in float32."""
    lhs, rhs = alike("matmul", lhs, rhs)
    wide = torch.promote_types(lhs.dtype._held_as, (output_type or lhs.dtype)._held_as)
    partials = None if partials_type is None else partials_type.as_torch()
    with noting(available_memory_proportion=available_memory_proportion, partials=partials):
        return apply("MatMul", lambda a, b: a.to(wide) @ b.to(wide), lhs, rhs, dtype=output_type)


def _per_axis(what: str, values: Sizes, count: int, default: int) -> list[int]:
    """Defaults serve any number of axes."""
    if values is None or all(value == default for value in values):
        return [default] * count
    if len(values) != count:
        raise ValueError(f"Expected {count} values for {what}, but got {tuple(values)}.")
    return [int(value) for value in values]


class _Window:
    """How a kernel moves over the axes after the first two."""

    def __init__(
        self, t: Tensor, kernel: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes, pad_type: str
    ) -> None:
        require_one_of("The type of padding", pad_type, ("not_set", "valid", "same_upper", "same_lower"))
        self.axes = axes = t.rank - 2
        if not 1 <= axes <= 3 or len(kernel) != axes:
            raise ValueError(f"A kernel of size {tuple(kernel)} does not fit {t}: [batch, channels, 1 to 3 axes].")
        self.kernel = list(kernel)
        self.stride, self.dilation = _per_axis("stride", stride, axes, 1), _per_axis("dilation", dilation, axes, 1)
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilation)]
        pads = _per_axis("padding", padding if pad_type == "not_set" else None, 2 * axes, 0)
        self.before, self.after = pads[:axes], pads[axes:]
        self.pad_type = pad_type
        if pad_type.startswith("same"):
            sizes = zip(t.shape[2:], self.stride, self.spans)
            self.share([max((-(-size // step) - 1) * step + span - size, 0) for size, step, span in sizes])

    def share(self, totals: list[int]) -> None:
        self.before = [(total + (self.pad_type == "same_lower")) // 2 for total in totals]
        self.after = [total - first for total, first in zip(totals, self.before)]

    def pad(self, x: torch.Tensor, value: float = 0.0) -> torch.Tensor:
        return F.pad(x, [pad for pair in zip(self.before[::-1], self.after[::-1]) for pad in pair], value=value)

    @property
    def torch_can_pool(self) -> bool:
        return self.before == self.after and all(2 * pad <= size for pad, size in zip(self.before, self.kernel))


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    window = _Window(t, weight.shape[2:], stride, padding, dilation, pad_type)
    convolve = getattr(F, f"conv{window.axes}d")

    def mathematics(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        x, pads = (x, window.before) if window.before == window.after else (window.pad(x), 0)
        return convolve(x, w, None, window.stride, pads, window.dilation, groups)

    with noting(available_memory_proportion=next(iter(available_memory_proportions or ()), None)):
        return apply("Conv", mathematics, *alike("conv", t, weight))


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """As in ONNX: the padding is cut from the result."""
    window = _Window(t, weight.shape[2:], stride, padding, dilation, pad_type)
    extra = _per_axis("output_padding", output_padding, window.axes, 0)
    if output_shape or pad_type.startswith("same"):
        sizes = list(zip(t.shape[2:], window.stride, window.spans, extra))
        wanted = output_shape[-window.axes :] if output_shape else [size * step for size, step, *_ in sizes]
        window.pad_type = "same_upper" if pad_type == "same_upper" else "same_lower"
        window.share([(size - 1) * step + span + more - want for (size, step, span, more), want in zip(sizes, wanted)])
    window.before, window.after = (
        [-pad for pad in window.before],
        [more - pad for more, pad in zip(extra, window.after)],
    )
    convolve = getattr(F, f"conv_transpose{window.axes}d")

    def mathematics(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return window.pad(convolve(x, w, None, window.stride, 0, 0, groups, window.dilation))

    with noting(available_memory_proportion=next(iter(available_memory_proportions or ()), None)):
        return apply("ConvTranspose", mathematics, *alike("conv_transpose", t, weight))


def _pooling_window(t: Tensor, out_pads: Sizes, *geometry: Any) -> _Window:
    if out_pads and any(out_pads):
        raise NotImplementedError("Padding the result of a pooling (`out_pads`) is not supported.")
    return _Window(t, *geometry)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    storage_order: str = "row",
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The stride is 1 by default."""
    window = _pooling_window(t, out_pads, kernel_size, stride, padding, dilation, auto_pad)
    pool = getattr(F, f"max_pool{window.axes}d")

    def mathematics(x: torch.Tensor) -> torch.Tensor:
        x, pads = (x, window.before) if window.torch_can_pool else (window.pad(x, -torch.inf), 0)
        return pool(x, window.kernel, window.stride, pads, window.dilation, ceil_mode)

    return apply("MaxPool", mathematics, t)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The stride is 1 by default, and padding does not count towards an average."""
    if any(gap != 1 for gap in [*(dilation or ()), *(in_dilations or ())]):
        raise NotImplementedError("A dilated average_pool is not supported.")
    window = _pooling_window(t, out_pads, kernel_size, stride, padding, None, auto_pad)

    def pool(x: torch.Tensor, pads: Any = 0) -> torch.Tensor:
        return getattr(F, f"avg_pool{window.axes}d")(x, window.kernel, window.stride, pads, ceil_mode, False)

    def mathematics(x: torch.Tensor) -> torch.Tensor:
        if window.torch_can_pool:
            return pool(x, window.before)
        return pool(window.pad(x)) / pool(window.pad(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype)))

    return apply("AveragePool", mathematics, t)
