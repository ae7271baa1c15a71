"""A backward graph in stages, one for each tier of results, between which autograd sees their whole gradients."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ipu_dynamo.capture.control_flow.absent import reads_only_shapes
from ipu_dynamo.capture.control_flow.guarding import MAY_BE_UNTAKEN, has_branch
from ipu_dynamo.capture.dynamo.inner_results import Place, Tier
from ipu_dynamo.ir.nodes import has_effect, is_random, storage_owner
from ipu_dynamo.passes.pipeline import duplicate
from ipu_dynamo.passes.signature import drop_effect_tokens
from ipu_dynamo.torch_internals import is_tangent

aten = torch.ops.aten


class Stage(NamedTuple):
    """It takes saved values and then gradients. It gives gradients for later stages, and then those for autograd.

    Gradients go by the names of their nodes, and one that no stage has given is absent.
    """

    module: fx.GraphModule
    saved: list[int]  # positions among the whole graph's inputs
    taken: list[str]
    given: list[str]


def handed_over(tier: Tier) -> list[Place]:
    """The results whose gradients the next tier's stage gives to autograd, in order."""
    return [*tier.members, *(alias.place for alias in tier.aliases if not alias.is_same)]


def cut_into_stages(backward: fx.GraphModule, tiers: Sequence[Tier]) -> list[Stage]:
    """By tier, so the last runs first. The first gives autograd the gradients of the call's arguments."""
    module = duplicate(backward)
    graph = module.graph
    drop_effect_tokens(graph)
    nodes = {node.name: node for node in graph.nodes}
    marks = [{place: nodes[name] for place, name in tier.marks.items()} for tier in tiers]
    arriving = {
        node: number
        for number, tier in enumerate(tiers)
        for place, node in marks[number].items()
        if place in tier.members
    }
    cuts = {node for each in marks for node in each.values()}
    homes = _homes(graph, cuts, arriving, len(tiers) - 1)

    stages: list[Stage] = []
    awaited: dict[fx.Node, None] = {}
    for number in range(len(tiers)):
        handed: Any = graph.output_node().args[0]
        if number:
            handed = [_from_inside(marks[number - 1].get(place)) for place in handed_over(tiers[number - 1])]
        own = [node for node, home in homes.items() if home == number and node not in cuts]
        given = [node for node in own if node in awaited]
        outside = cuts | {node for node, home in homes.items() if home != number}
        stage, taken = _stage(module, given, handed, list(filter(has_effect, own)), outside)
        stages.append(stage)
        awaited |= dict.fromkeys(taken)
    return stages


def _homes(graph: fx.Graph, cuts: set[fx.Node], arriving: dict[fx.Node, int], last: int) -> dict[fx.Node, int]:
    """The stage of each node that runs once: the earliest that has its operands.

    Views, and what is made of shapes and saved values alone, are repeated by each stage that needs them.
    """
    homes, ready = dict(arriving), dict(arriving)
    has_gradient = set(arriving)
    for node in graph.nodes:
        if node in cuts or node.op != "call_function":
            continue
        operands = node.all_input_nodes
        is_write = node.target is aten.copy_.default  # it waits for all that read the old value
        ready[node] = 0 if is_write else min((ready.get(operand, last) for operand in operands), default=last)
        reads_gradient = not (has_gradient.isdisjoint(operands) or reads_only_shapes(node))
        if reads_gradient or has_effect(node) or is_random(node):
            has_gradient.add(node)
            if is_write or storage_owner(node) is node:
                homes[node] = ready[node]
    return homes


def _from_inside(mark: fx.Node | None) -> fx.Node | None:
    """What reaches a mark, in memory of its own: a hook may change it, and a leaf may adopt it."""
    if mark is None:
        return None
    with mark.graph.inserting_before(mark):
        copy = mark.graph.call_function(aten.clone.default, (mark.args[0],))
    copy.meta = mark.meta | {"val": torch.empty_like(mark.meta["val"])}
    return copy


def _stage(
    module: fx.GraphModule, given: list[fx.Node], handed: Sequence[Any], effects: list[fx.Node], outside: set[fx.Node]
) -> tuple[Stage, list[fx.Node]]:
    """The stage that computes these, and the gradients that it takes. It computes none of the nodes in `outside`."""
    needed = {node for node in (*given, *handed, *effects) if isinstance(node, fx.Node)}
    for node in reversed(module.graph.nodes):
        if node in needed and node not in outside:
            needed.update(node.all_input_nodes)
    inputs = module.graph.find_nodes(op="placeholder")
    saved = {
        number: node
        for number, node in enumerate(takewhile(lambda node: not is_tangent(node), inputs))
        if node in needed or isinstance(node.meta.get("val"), torch.SymInt)
    }
    used = [node for node in module.graph.nodes if node in needed]
    taken = [node for node in used if node in outside or (node.op == "placeholder" and node not in saved.values())]

    graph, copies = fx.Graph(), {}
    marked = {MAY_BE_UNTAKEN: True} if has_branch(module) else {}
    for node in saved.values():
        copies[node] = graph.node_copy(node)
    for number, node in enumerate(taken):
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        copies[node] = graph.placeholder(f"tangents_{number}" if is_tensor else node.name)
        copies[node].meta = marked | {"val": node.meta.get("val")}
    for node in used:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(list(fx.map_arg([*given, *handed], copies.__getitem__)))
    names = [node.name for node in taken], [node.name for node in given]
    return Stage(fx.GraphModule(module, graph), list(saved), *names), taken
