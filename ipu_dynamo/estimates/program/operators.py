"""What sort of operator a node is. Operators go by name, which covers all of their overloads."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Poplar's tensors are lists of regions, so being contiguous means nothing and a clone needs no copy.
_VIEWS = names("getitem copy_ _unsafe_view clone opaque lift_fresh_copy unsafe_split unsafe_split_with_sizes flip")
_VIEWS |= names("row_major")
# These use only their operand's shape, and never read its data.
FILLS = names(
    """full full_like zeros zeros_like ones ones_like empty empty_like empty_strided empty_permuted new_zeros new_ones
    new_full new_empty new_empty_strided zero"""
)
_ELEMENTWISE = FILLS | names(
    """_to_copy copy fill scalar_tensor arange replica_index convert_element_type tril triu gelu gelu_backward
    threshold_backward hardswish hardswish_backward hardtanh_backward leaky_relu_backward elu_backward floor_divide
    _assert_async _local_scalar_dense"""
)
RANDOM = names(
    """rand rand_like randn randn_like randint randint_like bernoulli uniform normal normal_functional
    seeded_uniform native_dropout"""
)
REDUCTIONS = names(
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp
    linalg_vector_norm count_nonzero _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d nll_loss_forward nll_loss2d_forward mse_loss"""
)
GATHERS = names("embedding index _unsafe_index index_select")
# These change part of their first operand, so they can do it in place.
UPDATES = names(
    """slice_scatter select_scatter diagonal_scatter as_strided_scatter index_put _unsafe_index_put index_add
    index_copy scatter scatter_add scatter_reduce ctc_backward"""
)
_ALSO_IN_PLACE = names("all_reduce _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")


def name_of(node: fx.Node) -> str:
    return _name_and_kinds(node.target)[0] if node.op == "call_function" else ""


@cache
def _name_and_kinds(op: Any) -> tuple[str, bool, bool]:
    """Also whether it is a view, and whether it is elementwise."""
    name, tags = str(getattr(op, "__name__", op)).split(".")[0], getattr(op, "tags", ())
    copies_a_view = torch.Tag.view_copy in tags and name not in UPDATES
    is_view = name in _VIEWS or getattr(op, "is_view", False) or copies_a_view
    return name, is_view, not is_view and (name in _ELEMENTWISE or name in RANDOM or torch.Tag.pointwise in tags)


def is_view(node: fx.Node) -> bool:
    return node.op == "call_function" and _name_and_kinds(node.target)[1]


def is_elementwise(node: fx.Node) -> bool:
    return node.op == "call_function" and _name_and_kinds(node.target)[2]


def operands_read(node: fx.Node) -> list[fx.Node]:
    return [] if name_of(node) in FILLS else node.all_input_nodes


def can_overwrite_operand(node: fx.Node) -> bool:
    return is_elementwise(node) or name_of(node) in UPDATES or name_of(node) in _ALSO_IN_PLACE


def is_random(node: fx.Node) -> bool:
    return name_of(node) in RANDOM


def is_reduction(node: fx.Node) -> bool:
    return name_of(node) in REDUCTIONS and not is_elementwise(node)


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run though nothing uses its result. An unused random number is no effect."""
    return node.op == "call_function" and node.is_impure(impure_random=False)


def itemsize(dtype: torch.dtype) -> int:
    """Bytes an element on an IPU, which narrows 64-bit numbers to 32 bits."""
    return min(dtype.itemsize, 8 if dtype.is_complex else 4)


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * itemsize(tensor.dtype)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def bytes_read(node: fx.Node, operand: fx.Node) -> int:
    """How much of `operand` the node touches: all of it, unless it is a table whose rows are picked or replaced."""
    touched = [operand]
    if operand is node.all_input_nodes[0] and name_of(node) in GATHERS | UPDATES:
        touched = [node] if name_of(node) in GATHERS else node.all_input_nodes[1:]
    return sum(size_of(tensor) for each in touched for tensor in tensors_in(each.meta.get("val")))


def matmul_operands(node: fx.Node) -> list[tuple[fx.Node, int]]:
    """The two matrices of a matmul, each with its stride along the axis that is summed over."""
    if name_of(node) not in ("mm", "bmm", "addmm", "baddbmm"):
        return []
    a: Any
    b: Any
    a, b = node.args[-2:]
    return [(a, a.meta["val"].stride(-1)), (b, b.meta["val"].stride(-2))]
