"""Gradients that arrive on some runs only: from one arm of a branch, or in some iterations of a loop.

On the other runs such a gradient is all zeros, and eager PyTorch would not follow it. Following it gives NaN wherever
a slope or an activation is infinite. So whatever is computed from it alone is set to zero on those runs.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from ipu_dynamo.capture.control_flow.absent import is_gradient, reads_only_shapes, stands_for_none
from ipu_dynamo.torch_internals import OpOverload

aten = torch.ops.aten
_SCAN, _COND = torch.ops.higher_order.scan, torch.ops.higher_order.cond
# Like views, these give zeros for zeros, so they need no guard.
_KEEP_ZEROS = (aten.add.Tensor, aten.clone.default, aten._to_copy.default, aten.flip.default)
MAY_BE_UNTAKEN = "may_be_untaken"  # marks an input whose gradient may come from a branch in another graph


class Arrives(Enum):
    """On which runs eager PyTorch would compute a gradient. A value of the forward pass has `None` instead."""

    NEVER = auto()
    SOMETIMES = auto()
    ALWAYS = auto()


Arrivals = list[Arrives | None]


def guard_gradients(module: fx.GraphModule, seeds: Collection[int]) -> None:
    """Edit a graph that holds a backward pass, in which every gradient derives from the inputs numbered `seeds`."""
    if any(node.target in (_SCAN, _COND) or MAY_BE_UNTAKEN in node.meta for node in module.graph.nodes):
        inputs = module.graph.find_nodes(op="placeholder")
        arrivals = [Arrives.SOMETIMES if MAY_BE_UNTAKEN in node.meta else Arrives.ALWAYS for node in inputs]
        _follow(module, [each if number in seeds else None for number, each in enumerate(arrivals)], edit=True)


def has_branch(module: fx.GraphModule) -> bool:
    """In itself, in a body, or before one of its inputs."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(node.target is _COND or MAY_BE_UNTAKEN in node.meta for graph in graphs for node in graph.nodes)


def _follow(module: fx.GraphModule, inputs: Arrivals, edit: bool) -> Arrivals:
    """Propagate `Arrives` from the graph's first inputs to its outputs. With `edit`, also insert the guards."""
    arrivals: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    for node in module.graph.nodes:
        if node.op == "call_function":
            arrivals[node] = _arrival(module, node, arrivals, edit)
    outputs: Any = module.graph.output_node().args[0]
    found = [arrivals.get(node) for node in outputs]
    if edit:
        _insert_guards(module, [node for node, arrives in arrivals.items() if arrives is Arrives.SOMETIMES])
    return found


def _arrival(module: fx.GraphModule, node: fx.Node, arrivals: Mapping[fx.Node, Any], edit: bool) -> Any:
    """The node's `Arrives`, or for a loop or a branch a list with one for each result."""
    args: Any = node.args
    operands = [arrivals.get(operand) for operand in node.all_input_nodes]
    if stands_for_none(node):
        return Arrives.NEVER
    if reads_only_shapes(node) or not any(operands):
        return None
    if node.target is _COND:
        inputs = [arrivals.get(operand) for operand in args[3]]
        return list(map(_either, *(_follow(getattr(module, arm.target), inputs, edit) for arm in args[1:3])))
    if node.target is _SCAN:
        carried, others = ([arrivals.get(operand) for operand in part] for part in (args[1], (*args[2], *args[3])))
        return _follow_loop(getattr(module, args[0].target), carried, others, edit)
    if node.target is operator.getitem and isinstance(operands[0], list):
        return operands[0][args[1]]
    return next((each for each in (Arrives.ALWAYS, Arrives.SOMETIMES) if each in operands), Arrives.NEVER)


def _follow_loop(body: fx.GraphModule, carried: Arrivals, others: Arrivals, edit: bool) -> Arrivals:
    while (widened := list(map(_either, carried, _follow(body, carried + others, edit=False)))) != carried:
        carried = widened
    return _follow(body, carried + others, edit)


def _either(first: Arrives | None, second: Arrives | None) -> Arrives | None:
    """Merge the two cases of a value that comes from either arm of a branch, or from any iteration of a loop."""
    if first is second:
        return first
    if {first, second} == {Arrives.NEVER, None}:
        return Arrives.NEVER
    return Arrives.SOMETIMES


def _insert_guards(module: fx.GraphModule, sometimes: Sequence[fx.Node]) -> None:
    # For each node, those by which its gradient entered this graph: inputs, and results of loops and branches.
    entries: dict[fx.Node, list[fx.Node]] = {}
    has_arrived: dict[fx.Node, fx.Node] = {}
    for node in sometimes:
        found = [entry for operand in node.all_input_nodes for entry in entries.get(operand, ())]
        entries[node] = list(dict.fromkeys(found)) or [node]
        keeps_zeros = node.target in _KEEP_ZEROS or (isinstance(node.target, OpOverload) and node.target.is_view)
        if not found or keeps_zeros or not is_gradient(node.meta.get("val")):
            continue
        users, add = list(node.users), partial(_add_node, node)
        with module.graph.inserting_before(node.next):
            for entry in entries[node]:
                if entry not in has_arrived:
                    has_arrived[entry] = add(aten.any.default, add(aten.ne.Scalar, entry, 0))
            any_arrived = reduce(partial(add, aten.logical_or.default), map(has_arrived.__getitem__, entries[node]))
            # The rest are zeros already, and PopXL may ask for their slopes.
            is_number = add(aten.logical_not.default, add(aten.isnan.default, node))
            is_kept = add(aten.logical_or.default, any_arrived, is_number)
            guarded = add(aten.where.self, is_kept, node, add(aten.full_like.default, node, 0))
        entries[guarded] = entries[node]
        for user in users:
            user.replace_input_with(node, guarded)
    module.recompile()


def _add_node(origin: fx.Node, op: OpOverload, *args: Any) -> fx.Node:
    """A call of `op` that is attributed to the same line and IPU as `origin`."""
    node = origin.graph.call_function(op, args)
    node.meta = origin.meta | {"val": op(*fx.map_arg(args, lambda operand: operand.meta["val"]))}
    return node
