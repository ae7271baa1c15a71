"""Results that other results of the same graph are computed from.

Autograd sees a compiled graph as one step, so the gradient that reaches such a result would lack its uses inside the
graph. While AOT autograd traces, we mark each result's gradient in the backward graph, and sort the results into tiers
by what they are computed from. `links.py` shows autograd those tiers, and `stages.py` cuts the graph at the marks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from ipu_dynamo.capture.control_flow import tracer
from ipu_dynamo.capture.control_flow.absent import reads_only_shapes
from ipu_dynamo.capture.dynamo.custom_gradients import tie_custom_gradients
from ipu_dynamo.capture.dynamo.placement import is_strided
from ipu_dynamo.torch_internals import TracedGradients, is_surely, is_tangent, pytree, view_base, was_written

_MARK = "gradient_of"


class Place(NamedTuple):
    """A tensor that a call gives a gradient: a result, an argument that it changes, or the base of a returned view."""

    kind: Literal["result", "argument", "base"]
    position: int


class Alias(NamedTuple):
    """A result that is another one, or a view of it. Autograd carries its gradient there, outside the graph."""

    place: Place
    parent: Place | None  # None for an argument that is left as it was
    is_same: bool = False


@dataclass
class Tier:
    """Results that are computed only from those of earlier tiers."""

    members: list[Place] = field(default_factory=list)
    aliases: list[Alias] = field(default_factory=list)  # each comes after its parent
    marks: dict[Place, str] = field(default_factory=dict)  # the backward graph's node for each gradient that it has


class Marker:
    """Serves one run of AOT autograd."""

    def __init__(self) -> None:
        self._aliases: dict[Place, Alias] = {}  # of every place, as if it were one
        self._is_called_with_gradients = torch.is_grad_enabled()
        self._fragile_views: set[int] = set()  # results that would lose gradients if they were made again

    @contextmanager
    def marking(self, module: fx.GraphModule) -> Iterator[None]:
        graph, output = module.graph, module.graph.output_node()
        with graph.inserting_before(output):
            operands = graph.find_nodes(op="placeholder"), pytree.tree_leaves(output.args[0])
            call = graph.create_node("call_function", self._mark, operands, name="mark_gradients")
        try:
            yield
        finally:
            graph.erase_node(call)

    def _mark(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """Hooks at the end of the traced function see what the user's hooks would see after an eager call."""
        given = set(map(id, arguments))  # which seem computed, too
        made = {n: x for n, x in enumerate(results) if _is_computed(x) and id(x) not in given}
        views = {n: x for n, x in made.items() if view_base(x) is not None}
        self._fragile_views |= {n for n, x in views.items() if _is_custom_view(x) or not self._is_called_with_gradients}
        if not tracer.capturing():
            return
        tensors = {Place("argument", n): x for n, x in enumerate(arguments) if _is_computed(x) and was_written(x)}
        tensors |= {Place("result", n): x for n, x in made.items()}
        if len(tensors) < 2:
            return
        tie_custom_gradients(tensors.values())
        for place, tensor in list(tensors.items()):
            if place.kind == "result" and _is_computed(base := view_base(tensor)) and id(base) not in given:
                tensors[Place("base", place.position)] = base
        firsts: dict[tuple[Any, int], Place] = {}
        for place, tensor in tensors.items():
            if firsts.setdefault((tensor.grad_fn, tensor.output_nr), place) == place:
                tensor.register_hook(partial(_marked, place))
        for place, tensor in tensors.items():
            first = firsts[tensor.grad_fn, tensor.output_nr]
            parent = next((firsts[edge] for edge in _edges_to_base(tensor) if edge in firsts), None)
            if place.kind == "result" and parent is not None and not _can_be_viewed(tensors[parent], tensor):
                self._fragile_views.add(place.position)
            self._aliases[place] = Alias(place, parent) if first == place else Alias(place, first, is_same=True)

    def loses_a_gradient(self, traced: TracedGradients) -> bool:
        """Some views are made again after the call: in the caller's mode, by layout, and with no autograd function."""
        is_written_unseen = traced.arguments and not self._is_called_with_gradients
        return bool(is_written_unseen) or not self._fragile_views.issubset(traced.results)

    def tiers(self, backward: fx.Graph, traced: TracedGradients) -> list[Tier] | None:
        """Empty for a graph with one result. None if a gradient gets through the backward graph past all marks."""
        entering = [Place("argument", n) for n in traced.arguments] + [Place("result", n) for n in traced.results]
        entering += [Place("base", n) for n in traced.bases]
        members = [place for place in entering if place in self._aliases and not self._aliases[place].is_same]
        others = [place for place in self._aliases if place.kind == "result" and place not in members]
        known = {*members, *others}
        marks = {node: node.meta[_MARK] for node in backward.nodes if node.meta.get(_MARK) in known}
        if not marks:
            return []
        tangents = filter(is_tangent, backward.find_nodes(op="placeholder"))
        if _passes_no_mark({node for n, node in enumerate(tangents) if n not in traced.never_sent}, backward, marks):
            return None
        aliases = [self._aliases[place] for place in others]
        aliases = [alias if alias.parent in known else Alias(alias.place, None) for alias in aliases]
        return _in_tiers(
            _heights(backward, marks, members), aliases, {place: node.name for node, place in marks.items()}
        )


def _is_computed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _marked(place: Place, gradient: Tensor | None) -> Tensor | None:
    if gradient is not None:
        gradient = torch.ops.aten.alias(gradient) if is_strided(gradient) else gradient.clone()
        tracer.node_of(gradient).meta[_MARK] = place
    return gradient


def _edges_to_base(view: Tensor) -> Iterator[tuple[Any, int]]:
    """Where autograd has each tensor that a view was taken from, the nearest first."""
    base, step = view_base(view), view.grad_fn
    while base is not None and step is not None and step is not base.grad_fn and step.next_functions:
        yield step.next_functions[0]
        step = step.next_functions[0][0]


def _is_custom_view(tensor: Tensor) -> bool:
    steps = [tensor.grad_fn, *(step for step, _ in _edges_to_base(tensor))]
    return any(isinstance(step, BackwardCFunction) for step in steps[:-1])  # the last is the base's


def _can_be_viewed(parent: Tensor, view: Tensor) -> bool:
    """Whether the view can be made again from it. `as_strided` only lays out, and mixes up repeated elements."""
    repeats = any(is_surely(stride == 0) for stride in parent.stride())
    is_alike = (parent.dtype, parent.is_conj(), parent.is_neg()) == (view.dtype, view.is_conj(), view.is_neg())
    return (is_alike and not repeats) or parent is view_base(view)


def _passes_no_mark(tangents: set[fx.Node], backward: fx.Graph, marks: dict[fx.Node, Place]) -> bool:
    reached = set(tangents)
    for node in backward.nodes:
        if not (node in marks or reached.isdisjoint(node.all_input_nodes) or reads_only_shapes(node)):
            reached.add(node)
    return backward.output_node() in reached


def _heights(backward: fx.Graph, marks: dict[fx.Node, Place], members: Sequence[Place]) -> dict[Place, int]:
    """For each member, the most marks that its gradient passes on any way through the graph."""
    heights = dict.fromkeys(members, 0)
    ahead: dict[fx.Node, int] = {}
    for node in reversed(backward.nodes):
        ahead[node] = max((ahead[user] for user in node.users), default=0)
        if marks.get(node) in heights:
            heights[marks[node]] = ahead[node]
            ahead[node] += 1
        elif node in marks:
            ahead[node] = max(ahead[node], 1)  # a view shares the tier of its parent
    return heights


def _in_tiers(heights: dict[Place, int], aliases: list[Alias], marks: dict[Place, str]) -> list[Tier]:
    """A changed argument has a tier to itself, never the first: autograd may refuse to link it along with others."""
    first = (0, -1)
    tiers: dict[tuple[int, int], Tier] = defaultdict(Tier, {first: Tier()})
    tier_of: dict[Place | None, Tier] = {None: tiers[first]}
    for place, height in heights.items():
        tier_of[place] = tiers[height, place.position if place.kind == "argument" else -1]
        tier_of[place].members.append(place)
    while aliases:
        for alias in [alias for alias in aliases if alias.parent in tier_of]:
            tier_of[alias.place] = tier_of[alias.parent]
            tier_of[alias.place].aliases.append(alias)
            aliases.remove(alias)
    for place, name in marks.items():
        tier_of[place].marks[place] = name
    return [tiers[key] for key in sorted(tiers)]
