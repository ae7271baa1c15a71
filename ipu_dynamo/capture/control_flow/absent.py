"""Gradients that never arrive.

A backward body is traced before it is known which results the loss uses. Feeding it zeros for the others is not enough:
zero times an infinite slope is NaN, where eager PyTorch would not have gone down that path at all. So whatever only
absent gradients feed is replaced by zeros, in nested bodies too, and leaves the loop or branch as `None`.
"""

import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.capture.control_flow import tracer
from ipu_dynamo.ir.nodes import has_effect
from ipu_dynamo.torch_internals import OpOverload

_STANDS_FOR_NONE = "absent_gradient"
_FOLLOWS_ITS_ZERO = "follows_its_zero"


class Kind(Enum):
    """Whether a value in a backward graph comes from the forward pass, or is a gradient that is absent or present."""

    FORWARD = auto()
    ABSENT = auto()
    PRESENT = auto()


Kinds = list[Kind]


def kind_of(gradient: Tensor | None) -> Kind:
    return Kind.ABSENT if gradient is None else Kind.PRESENT


def no_gradient(like: Tensor) -> Tensor:
    """Zeros in place of a gradient that eager PyTorch would leave as `None`."""
    zeros = torch.zeros(like.shape, dtype=like.dtype)
    tracer.node_of(zeros).meta[_STANDS_FOR_NONE] = True
    return zeros


def stands_for_none(node: fx.Node) -> bool:
    return bool(node.meta.get(_STANDS_FOR_NONE))


def arriving_with(value: Tensor, zero: Tensor) -> Tensor:
    """`value`, as a gradient that is absent just when `zero` is."""
    tied = value + zero.to(value.dtype)
    tracer.node_of(tied).meta[_FOLLOWS_ITS_ZERO] = True
    return tied


def unless_absent(gradients: Sequence[Tensor], kinds: Kinds) -> list[Tensor | None]:
    return [None if kind is Kind.ABSENT else gradient for gradient, kind in zip(gradients, kinds)]


def prune_loop(body: fx.GraphModule, inputs: Kinds, carried: int) -> tuple[fx.GraphModule, Kinds]:
    """The first `carried` outputs become the first inputs, so a gradient that is absent at first may arrive later."""
    while True:
        pruned, outputs = prune(body, inputs)
        widened = [old if new is Kind.ABSENT else new for old, new in zip(inputs[:carried], outputs)]
        if widened == inputs[:carried]:
            return pruned, outputs
        inputs = widened + inputs[carried:]


def prune_branches(arms: Sequence[fx.GraphModule], inputs: Kinds) -> tuple[Sequence[fx.GraphModule], Kinds]:
    pruned, outputs = zip(*(prune(arm, inputs) for arm in arms))
    return pruned, [Kind.PRESENT if Kind.PRESENT in kinds else Kind.ABSENT for kinds in zip(*outputs)]


def prune(body: fx.GraphModule, inputs: Kinds) -> tuple[fx.GraphModule, Kinds]:
    """The new body, and which of its outputs are absent. Inputs beyond those described are forward values."""
    parts = {str(node.target): getattr(body, str(node.target)) for node in body.graph.find_nodes(op="get_attr")}
    kinds: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), inputs))
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in body.graph.nodes:
        if node not in kinds:
            kinds[node] = _kind(node, kinds, parts)
        value: Any = node.meta.get("val")
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if kinds[node] is Kind.ABSENT and node.op == "call_function" and is_gradient(value):
            copies[node] = _zeros_for(copies[node], value)
            copies[node].meta = node.meta | {_STANDS_FOR_NONE: True}
    outputs: Any = body.graph.output_node().args[0]
    found = [Kind.ABSENT if kinds.get(node) is Kind.ABSENT else Kind.PRESENT for node in outputs]
    return fx.GraphModule(parts, graph), found


def _kind(node: fx.Node, kinds: dict[fx.Node, Any], parts: dict[str, Any]) -> Kind | Kinds:
    """A nested loop or branch has a kind for each result, and its bodies in `parts` are pruned on the way."""
    if stands_for_none(node):
        return Kind.ABSENT
    args: Any = node.args
    if node.meta.get(_FOLLOWS_ITS_ZERO):
        return kinds[args[1]]
    operands = [kinds[operand] for operand in node.all_input_nodes]
    if (
        node.op != "call_function"
        or (reads_only_shapes(node) and not _makes_zeros(node))
        or all(kind is Kind.FORWARD for kind in operands)
    ):
        return Kind.FORWARD
    if node.target is torch.ops.higher_order.scan:
        body, initial, xs, others = args
        inputs = [kinds[operand] for operand in (*initial, *xs, *others)]
        parts[body.target], results = prune_loop(parts[body.target], inputs, len(initial))
        return results
    if node.target is torch.ops.higher_order.cond:
        names = [arm.target for arm in args[1:3]]
        arms, results = prune_branches([parts[name] for name in names], [kinds[operand] for operand in args[3]])
        parts.update(zip(names, arms))
        return results
    if node.target is operator.getitem and isinstance(operands[0], list):
        return operands[0][args[1]]
    # A backward pass is linear in its gradients, but one that is written by hand may add a term of its own.
    adds_a_term = node.target is torch.ops.aten.add.Tensor and Kind.FORWARD in operands
    return Kind.PRESENT if Kind.PRESENT in operands or adds_a_term or has_effect(node) else Kind.ABSENT


def _name(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def reads_only_shapes(node: fx.Node) -> bool:
    return _name(node).endswith("_like") or _name(node).startswith(("new_", "sym_"))


def _makes_zeros(node: fx.Node) -> bool:
    """The gradient of `floor` or `sign` is zeros in the shape of the one that arrives, and is absent if that is."""
    return _name(node) == "zeros_like" or (_name(node) == "full_like" and bool(node.args[1] == 0))


def is_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _zeros_for(node: fx.Node, value: Tensor) -> fx.Node:
    """A node of zeros to use in place of `node`.

    With symbolic sizes it is `full_like(node, 0)`. That costs nothing, since lowering does not compute a value whose
    shape alone is read.
    """
    graph = node.graph
    if not all(type(size) is int for size in value.shape):
        return graph.call_function(torch.ops.aten.full_like.default, (node, 0))
    graph.erase_node(node)
    return graph.call_function(torch.ops.aten.full.default, (list(value.shape), 0), {"dtype": value.dtype})


def read_as_zeros(placeholder: fx.Node) -> None:
    """Have the graph read at most the shape of an input."""
    graph, users = placeholder.graph, list(placeholder.users)
    if users and is_gradient(placeholder.meta.get("val")):
        with graph.inserting_before(min(users)):
            zeros = graph.call_function(torch.ops.aten.full_like.default, (placeholder, 0))
        zeros.meta = placeholder.meta | {_STANDS_FOR_NONE: True}
        for user in users:
            user.replace_input_with(placeholder, zeros)
