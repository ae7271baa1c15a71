"""Trade time for memory: recompute activations in the backward pass in place of keeping them.

Checkpoints cut the forward pass into segments. Only the values that cross from one segment to a later one are kept,
and a segment is run again from those just before its gradients are needed. The last is not: its turn comes at once.
"""

import operator
from collections.abc import Collection

from torch import Tensor, fx

from ipu_dynamo.primitives import ops
from poptorch._graphs import is_repeatable, reachable


def recompute_segments(module: fx.GraphModule, weights: Collection[fx.Node]) -> None:
    graph = module.graph
    order = {node: position for position, node in enumerate(graph.nodes)}
    segments = {node: node.meta["notes"]["segment"] for node in graph.nodes if _phase(node) == "forward"}
    last = max(segments.values(), default=0)
    dropped: set[fx.Node] = set()
    for node, segment in segments.items():
        crosses = any(segments.get(user, segment) > segment for user in node.users)
        orphan = node.target is operator.getitem and node.args[0] not in dropped
        if segment < last and node.op == "call_function" and is_repeatable(node) and not crosses and not orphan:
            dropped.add(node)
    again: dict[fx.Node, fx.Node] = {}
    disguised: dict[tuple[fx.Node, int], fx.Node] = {}

    def operand(node: fx.Node, segment: int) -> fx.Node:
        if node in again or node in weights or node.op == "get_attr" or not isinstance(node.meta.get("val"), Tensor):
            return again.get(node, node)
        # Without the disguise the compiler would notice that the work has been done already.
        if (node, segment) not in disguised:
            disguised[node, segment] = graph.call_function(ops.opaque.default, (node,))
            disguised[node, segment].meta.update(node.meta, notes=node.meta.get("notes", {}) | {"phase": "backward"})
        return disguised[node, segment]

    def missing_operands(node: fx.Node) -> list[fx.Node]:
        return [source for source in node.all_input_nodes if source in dropped and source not in again]

    for user in [node for node in graph.nodes if _phase(node) == "backward" and node.op == "call_function"]:
        with graph.inserting_before(user):
            for node in sorted(reachable([user], missing_operands), key=order.__getitem__):
                operands = {source: operand(source, segments[node]) for source in node.all_input_nodes}
                again[node] = graph.node_copy(node, operands.__getitem__)
                again[node].meta["notes"] = node.meta["notes"] | {"phase": "backward"}
        for source in user.all_input_nodes:
            if source in again:
                user.replace_input_with(source, again[source])
    module.recompile()


def _phase(node: fx.Node) -> str | None:
    return node.meta.get("notes", {}).get("phase")
