"""Recomputation: activations that the backward pass works out again, so that they need not be kept."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import fx

from ipu_dynamo import primitives
from ipu_dynamo.plan import Compute
from ipu_dynamo.torch_internals import HigherOrderOperator
from popart._enums import RecomputationType, RecomputeType
from popart._importer.graph import PIPELINE_STAGE, RECOMPUTE, VIRTUAL_GRAPH, Node

# The notes that mark the recomputed stretch that a node belongs to, and the nodes of the backward pass.
STRETCH, BACKWARD = "recomputed_stretch", "backward"


def stretches(nodes: Sequence[Node], mode: RecomputationType) -> dict[Node, int]:
    """Number the runs of nodes that are recomputed together. Whatever passes from one to the next is kept."""
    found: dict[Node, int] = {}
    # With n nodes, stretches of sqrt(n) balance what is kept between them against what one of them holds.
    longest = math.isqrt(len(nodes)) + 1 if mode == RecomputationType.Standard else len(nodes)
    start, stage = 0, None
    for position, node in enumerate(nodes):
        by_mode = (
            "Norm" in node.op_type if mode == RecomputationType.NormOnly else mode != RecomputationType.NoRecompute
        )
        choice = node.hints.get(RECOMPUTE, RecomputeType.Recompute if by_mode else RecomputeType.Checkpoint)
        previous, stage = stage, node.hints.get(PIPELINE_STAGE, node.hints.get(VIRTUAL_GRAPH))
        if position - start >= longest or stage != previous:
            start = position
        if choice == RecomputeType.Recompute:
            found[node] = start
        else:
            start = position + 1
    return found


def recompute(compute: Compute, inputs: Collection[str]) -> None:
    """Give the backward pass its own copy of each marked value, made just before it is needed."""
    graph = compute.graph.graph
    weights = {node for name, node in zip(compute.reads, graph.find_nodes(op="placeholder")) if name not in inputs}
    copies: dict[tuple[fx.Node, int], fx.Node] = {}

    def copy_of(value: fx.Node, stretch: int, user: fx.Node) -> fx.Node:
        pending = [value]
        while pending:
            node = pending[-1]
            again = _is_recomputed(node) and _stretch(node) == stretch
            missing = [each for each in node.all_input_nodes if (each, stretch) not in copies] if again else []
            if missing:
                pending += missing
            elif (pending.pop(), stretch) not in copies:
                with graph.inserting_before(user):
                    if again:
                        copies[node, stretch] = graph.node_copy(node, lambda each: copies[each, stretch])
                    else:
                        copies[node, stretch] = node if node in weights else _hidden(node, graph)
        return copies[value, stretch]

    for user in [node for node in graph.nodes if node.meta.get("notes", {}).get(BACKWARD)]:
        for value in user.all_input_nodes:
            if _is_recomputed(value):
                user.replace_input_with(value, copy_of(value, _stretch(value), user))
    graph.eliminate_dead_code()
    compute.graph.recompile()


def _stretch(node: fx.Node) -> int:
    return node.meta.get("notes", {}).get(STRETCH, -1)


def _is_recomputed(node: fx.Node) -> bool:
    """Random values are kept, as a second draw would differ; and so is what a later stretch starts from."""
    if node.op != "call_function" or _stretch(node) < 0 or node.is_impure():
        return False
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) or isinstance(
        node.target, HigherOrderOperator
    ):
        return False
    return not any(_stretch(user) > _stretch(node) for user in node.users)


def _hidden(node: fx.Node, graph: fx.Graph) -> fx.Node:
    """`node` as a value that the compiler cannot tell is the same, or it would merge the copies back."""
    if node.op == "get_attr" or not isinstance(node.meta.get("val"), torch.Tensor):
        return node
    hidden = graph.call_function(primitives.ops.opaque.default, (node,))
    hidden.meta = dict(node.meta)
    return hidden
