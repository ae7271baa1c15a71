"""Graphcore's own operators, where they belong to no family of ONNX's."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_dynamo import primitives
from popart._enums import CollectiveOperator, CommGroupType
from popart._importer.graph import GRAPHCORE
from popart._importer.rules.registry import require, rule
from popart._importer.rules.windows import conv
from popart._importer.values import Call, Value
from popart._tensor_info import CommGroup

Ints = Sequence[int]

_REDUCTIONS = {
    CollectiveOperator.Mul: "prod",
    CollectiveOperator.Min: "min",
    CollectiveOperator.Max: "max",
    CollectiveOperator.LogicalAnd: "min",
    CollectiveOperator.LogicalOr: "max",
}


class _WithGradient(torch.autograd.Function):
    """A function of one tensor, given with the function that its gradient goes through."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Callable, backward: Callable) -> Tensor:
        context.rule = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return context.rule(gradient), None, None


@rule("Detach", domain=GRAPHCORE, foldable=False)
def detach(x: Tensor) -> Tensor:
    return x.detach()


@rule("Scale", domain=GRAPHCORE, rounds=True)
def scale_(x: Tensor, *, scale: float) -> Tensor:
    return x * (int(scale) if scale.is_integer() else scale)


@rule("ScaledAdd", domain=GRAPHCORE, rounds=True)
def scaled_add(a: Tensor, b: Tensor, scale0: Tensor | float = 1.0, scale1: Tensor | float = 1.0) -> Tensor:
    return a * scale0 + b * scale1


@rule("IncrementMod", domain=GRAPHCORE)
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    return (x + increment) % modulus if x.is_floating_point() else (x + int(increment)) % int(modulus)


@rule("MultiConv", domain=GRAPHCORE, rounds=True)
def multi_conv(*operands: Tensor, dilations: Ints = (), pads: Ints = (), strides: Ints = ()) -> list[Tensor]:
    """The inputs are (data, weights, bias) for each convolution. Each attribute joins the lists of them all."""
    results, start = [], 0
    for index in range(0, len(operands), 3):
        end = start + operands[index].dim() - 2
        window = {"dilations": dilations[start:end], "pads": pads[2 * start : 2 * end], "strides": strides[start:end]}
        groups = operands[index].shape[1] // operands[index + 1].shape[1]
        results.append(conv(*operands[index : index + 3], group=groups, **window).to(operands[index].dtype))  # type: ignore[arg-type]
        start = end
    fitting = len(dilations) in (0, start) and len(strides) in (0, start) and len(pads) in (0, 2 * start)
    require(fitting, "its dilations, pads and strides do not match the convolutions' ranks.")
    return results


@rule("CopyVarUpdate", domain=GRAPHCORE, foldable=False)
def copy_var_update(target: Value, source: Tensor, *, call: Call) -> Tensor:
    require(call.context.writes_weights, "it writes to a weight. Turn the option constantWeights off.")
    require(target.weight, "its first input must be a weight.")
    require(source.shape == target.tensor.shape, "its inputs must have the same shape.")
    call.context.update(target, source)
    return source.detach()


@rule("Abort", domain=GRAPHCORE, foldable=False)
def abort(condition: Tensor | None = None, *, call: Call) -> list[Tensor]:
    primitives.check(torch.tensor(False) if condition is None else condition == 0, f"{call.node} stopped the run.")
    return []


@rule("ReplicatedAllReduce", domain=GRAPHCORE, foldable=False)
def replicated_all_reduce(x: Tensor, *, op: int = 0, commGroup: Ints = (0, 0), call: Call) -> Tensor:
    groups = CommGroup(CommGroupType(commGroup[0]), commGroup[1]).groups(call.context.replicas)
    operator = CollectiveOperator(op)

    def total(x: Tensor) -> Tensor:
        return primitives.all_reduce(x, groups)

    def no_gradient(gradient: Tensor) -> Tensor:
        require(False, f"{call.node} has no gradient with the operator {operator.name}.")
        return gradient

    if operator == CollectiveOperator.Local:
        return x
    if operator in _REDUCTIONS:
        return _WithGradient.apply(x, lambda x: primitives.all_reduce(x, groups, _REDUCTIONS[operator]), no_gradient)
    result = _WithGradient.apply(x * x if operator == CollectiveOperator.SquareAdd else x, total, total)
    return result / len(groups[0]) if operator == CollectiveOperator.Mean else result


@rule("ReplicatedReduceScatter", domain=GRAPHCORE, foldable=False)
def replicated_reduce_scatter(x: Tensor, *, op: int = 0, commGroup: Ints = (0, 0), call: Call) -> Tensor:
    """This replica's share of the flattened reduction, padded with zeros to divide evenly."""
    groups = CommGroup(CommGroupType(commGroup[0]), commGroup[1]).groups(call.context.replicas)
    size = len(groups[0])
    reduced = replicated_all_reduce(x, op=op, commGroup=commGroup, call=call).flatten()
    shares = torch.nn.functional.pad(reduced, [0, -len(reduced) % size]).reshape(size, -1)
    ranks = torch.tensor((np.argsort(np.ravel(groups)) % size).tolist())
    return shares[ranks[primitives.replica_index()[None]]][0]


@torch.library.custom_op("popart::print_tensor", mutates_args=())
def _print(x: Tensor, title: str, threshold: int, edge_items: int, width: int, digits: int, marks: str) -> None:
    array = (x.float() if x.is_floating_point() and x.itemsize < 4 else x.int() if x.dtype == torch.bool else x).numpy()
    text = np.array2string(
        array,
        width or sys.maxsize,
        digits,
        separator=marks[0],
        threshold=threshold or sys.maxsize,
        edgeitems=edge_items,
    )
    print(f"{title}: {text.translate(str.maketrans('[]', marks[1:]))}", file=sys.stderr, flush=True)


_print.register_fake(lambda *arguments: None)
torch.fx.node.has_side_effect(torch.ops.popart.print_tensor.default)


@rule("PrintTensor", domain=GRAPHCORE, foldable=False, ignored=("floatFormat",))
def print_tensor(
    x: Tensor,
    *,
    print_gradient: int = 1,
    title: str = "",
    summariseThreshold: int = 1000,
    edgeItems: int = 3,
    maxLineWidth: int = 75,
    digits: int = 8,
    separator: int = ord(" "),
    openBracket: int = ord("["),
    closeBracket: int = ord("]"),
    call: Call,
) -> Tensor:
    marks = "".join(map(chr, (separator, openBracket, closeBracket)))

    def show(tensor: Tensor, label: str) -> Tensor:
        _print(tensor.detach(), label, summariseThreshold, edgeItems, maxLineWidth, digits, marks)
        return tensor.clone()

    name = call.node.inputs[0]
    gradient_title = f"{title}_gradient" if title else f"Gradient___{name}"
    backward = (lambda gradient: show(gradient, gradient_title)) if print_gradient else torch.clone
    return _WithGradient.apply(x, lambda x: show(x, title or name), backward)
