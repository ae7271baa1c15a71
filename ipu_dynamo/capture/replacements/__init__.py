"""The torch functions that are traced as versions of our own, as torch would make them slow or unlike eager."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from ipu_dynamo.capture.replacements import attention, ctc, extremes, grids, recurrent, resizing
from ipu_dynamo.torch_internals import OpOverload, enters_forward_mode

__all__ = ["REPLACEMENTS", "replace_calls"]

REPLACEMENTS: dict[Any, Callable] = (
    attention.REPLACEMENTS | ctc.REPLACEMENTS | extremes.REPLACEMENTS | recurrent.REPLACEMENTS | resizing.REPLACEMENTS
)


def _multiply_add(a: Tensor, b: Tensor | float, c: Tensor) -> Tensor:
    return a * b + c


# Dynamo rewrites `addcmul_` to `prims.fma`, which exists only once Inductor is imported, so its key is a string.
_UNDER_DYNAMO = REPLACEMENTS | grids.REPLACEMENTS | {"prims.fma.default": _multiply_add}


def replace_calls(module: fx.GraphModule) -> None:
    """Make the swap in a graph from Dynamo, and in those of its checkpoints and branches."""
    if enters_forward_mode(module.graph):
        # Our replacements do not support forward-mode AD.
        return
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [node for node in part.graph.nodes if _callee(node) in _UNDER_DYNAMO]
            for node in calls:
                with part.graph.inserting_before(node):
                    swapped = part.graph.call_function(_UNDER_DYNAMO[_callee(node)], node.args, node.kwargs)
                node.replace_all_uses_with(swapped, propagate_meta=True)
                part.graph.erase_node(node)
            if calls:
                part.recompile()


def _callee(node: fx.Node) -> Any:
    if node.op == "call_method" and isinstance(node.all_input_nodes[0].meta.get("example_value"), Tensor):
        return getattr(Tensor, str(node.target), None)
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return node.target if node.op == "call_function" else None
