"""Questions about the nodes of a captured graph."""

import operator
from collections.abc import Callable, Iterable

from torch import fx

from ipu_dynamo.torch_internals import HigherOrderOperator, OpOverload


def reachable(start: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The nodes that are one step or more from `start`."""
    seen: set[fx.Node] = set()
    pending = list(start)
    while pending:
        new = [node for node in neighbours(pending.pop()) if node not in seen]
        seen.update(new)
        pending += new
    return seen


def is_repeatable(node: fx.Node) -> bool:
    """Whether running the node again gives the same value and does nothing else."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if isinstance(node.target, HigherOrderOperator):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims") and not node.is_impure(impure_random=True)
    return node.target is operator.getitem
