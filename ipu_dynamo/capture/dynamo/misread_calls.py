"""Calls in Dynamo's graph to which tracing gives another meaning than eager does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ipu_dynamo.capture.replacements import resizing
from ipu_dynamo.torch_internals import FakeTensor, is_transformed, pytree, retracing


def has_misread_call(module: fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return any(_converts_into_out(node) or _resizes_by_less_than_a_pixel(node) for node in calls)


def _arguments(node: fx.Node) -> tuple[Any, dict[str, Any]]:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("example_value"))
    return args, dict(kwargs)


def _converts_into_out(node: fx.Node) -> bool:
    """Whether `out=` has another dtype than the op gives. Tracing casts to it; eager may refuse, or compute in it."""
    if node.kwargs.get("out") is None:
        return False
    args, kwargs = _arguments(node)
    given = pytree.tree_leaves(kwargs.pop("out"))
    if not all(isinstance(tensor, FakeTensor) for tensor in given):
        return False
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves((args, kwargs))):
        return False  # a factory, which takes its dtype from `out`
    with retracing(given[0].fake_mode), torch.no_grad():
        usual = pytree.tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
    return [tensor.dtype for tensor in usual] != [tensor.dtype for tensor in given]


def _is_replaced(graph: fx.Graph, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether our own `interpolate` takes the call, which follows eager."""
    values = (node.meta.get("example_value") for node in graph.nodes)
    has_transform = any(isinstance(value, Tensor) and is_transformed(value) for value in values)
    return not has_transform and resizing.settings_of(*args, **kwargs) is not None


def _resizes_by_less_than_a_pixel(node: fx.Node) -> bool:
    """Most of eager's kernels ignore a scale factor that rounds down to the same size, or to double for `nearest`."""
    if node.target is not F.interpolate:
        return False
    args, kwargs = _arguments(node)
    if _is_replaced(node.graph, args, kwargs):
        return False
    names = "input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
    given = dict(zip(names, args)) | kwargs
    factors, mode = given.get("scale_factor"), given.get("mode", "nearest")
    if factors is None or mode == "area" or given.get("align_corners") or given.get("recompute_scale_factor"):
        return False
    before, after = given["input"].shape[2:], node.meta["example_value"].shape[2:]
    factors = factors if isinstance(factors, Sequence) else [factors] * len(before)
    return any(
        whole < factor < whole + 1 and new == whole * old
        for factor, old, new in zip(factors, before, after)
        for whole in ((1, 2) if mode == "nearest" else (1,))
    )
