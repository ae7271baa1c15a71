"""Print a tensor while the program runs. That is a host call, and is counted as one."""

import sys
from typing import Any

import numpy as np
import torch

from popxl._values import Tensor
from popxl.ops._building import apply, require_one_of

_FORMATS = {"auto": "g", "fixed": "f", "scientific": "e", "none": "g"}

_library = torch.library.Library("popxl", "FRAGMENT")
_library.define("print_tensor(Tensor x, str title, str number, int[] limits, str[] punctuation) -> ()")


def _print(x: torch.Tensor, title: str, number: str, limits: list[int], punctuation: list[str]) -> None:
    (threshold, edge_items, width), (separator, opening, closing) = limits, punctuation
    formatter: Any = {"float_kind": lambda value: format(value, number)}
    text = np.array2string(
        x.numpy(), width or sys.maxsize, separator=separator, formatter=formatter,
        threshold=threshold or sys.maxsize, edgeitems=edge_items,
    )  # fmt: skip
    print(f"{title}: {text.translate({ord('['): opening, ord(']'): closing})}", file=sys.stderr)


_library.impl("print_tensor", _print, "CompositeExplicitAutograd")
torch.library.register_fake("popxl::print_tensor", lambda *args: None)
torch.fx.node.has_side_effect(torch.ops.popxl.print_tensor.default)


class _Printed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, title: str | None, gradient_title: str | None, style: tuple) -> Any:
        context.title, context.style = gradient_title, style
        if title is not None:
            torch.ops.popxl.print_tensor(x, title, *style)
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple:
        if context.title is not None:
            torch.ops.popxl.print_tensor(gradient, context.title, *context.style)
        return gradient, None, None, None


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print `t`, its gradient or both to standard error, and return its value."""
    require_one_of("float_format", float_format, _FORMATS)
    title = title or f"print_{t.name}"
    limits = [summarise_threshold, edge_items, max_line_width]
    style = f".{digits}{_FORMATS[float_format]}", limits, [separator, open_bracket, close_bracket]
    titles = title if print_self else None, f"{title}_gradient" if print_gradient else None
    return apply("PrintTensor", _Printed.apply, t, *titles, style)
