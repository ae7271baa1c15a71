"""Questions about the nodes of a captured graph."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx

from ipu_dynamo.torch_internals import HigherOrderOperator, OpOverload

aten = torch.ops.aten

_COMPARISONS = (aten.eq.Tensor, aten.ne.Tensor, aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor)


def reachable(start: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The nodes that are one step or more from `start`."""
    seen: set[fx.Node] = set()
    pending = list(start)
    while pending:
        new = [node for node in neighbours(pending.pop()) if node not in seen]
        seen.update(new)
        pending += new
    return seen


def compared_values(graph: fx.Graph) -> set[fx.Node]:
    """What reaches a comparison of two tensors element by element, and so must not be computed a second time.

    Another kernel may sum in another order, and the gradient of a maximum looks for the very same value.
    """
    comparisons = [node for node in graph.nodes if node.target in _COMPARISONS]
    return reachable(comparisons, lambda node: node.all_input_nodes if _is_elementwise(node.target) else ())


def _is_elementwise(op: object) -> bool:
    if not isinstance(op, OpOverload):
        return False
    return op.is_view or torch.Tag.pointwise in op.tags or op in (aten._to_copy.default, aten._unsafe_view.default)


def is_repeatable(node: fx.Node) -> bool:
    """Whether running the node again gives the same value and does nothing else."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if isinstance(node.target, HigherOrderOperator):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims") and not node.is_impure(impure_random=True)
    return node.target is operator.getitem
