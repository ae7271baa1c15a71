"""Gradients that never arrive.

A backward body is traced before it is known which results the loss uses. Feeding it zeros for the others is not enough:
zero times an infinite slope is NaN, where eager PyTorch would not have gone down that path at all.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ipu_dynamo.torch_internals import OpOverload


def _reads_only_shapes(node: fx.Node) -> bool:
    name = node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""
    return name.endswith("_like") or name.startswith("new_")


def _fed_by(graph: fx.Graph, positions: Collection[int]) -> set[fx.Node]:
    found = {node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in positions}
    for node in graph.nodes:
        if not _reads_only_shapes(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _is_plain_gradient(value: Any) -> bool:
    """Symbolic sizes would have to be nodes of the body, so such values are left to compute their zeros."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and all(type(n) is int for n in value.shape)


def without_absent(body: fx.GraphModule, seeds: range, absent: Collection[int], carried: int = 0) -> fx.GraphModule:
    """`body`, with zeros for whatever only its `absent` inputs feed, of all the gradients that are its inputs `seeds`.

    The first `carried` outputs become the first inputs, so a gradient that is absent at first may arrive later.
    """
    outputs: tuple[fx.Node, ...] = body.graph.output_node().args[0]  # type: ignore[assignment]
    absent = set(absent)
    while True:
        alive = _fed_by(body.graph, set(seeds) - absent)
        arriving = {position for position in absent if position < carried and outputs[position] in alive}
        if not arriving:
            break
        absent -= arriving
    if not absent:
        return body

    dead = _fed_by(body.graph, absent) - alive
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in body.graph.nodes:
        value: Any = node.meta.get("val")
        if node in dead and node.op == "call_function" and _is_plain_gradient(value):
            copies[node] = graph.call_function(
                torch.ops.aten.full.default, (list(value.shape), 0), {"dtype": value.dtype}
            )
            copies[node].meta = dict(node.meta)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(body, graph)
