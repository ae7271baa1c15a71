"""Operators that exporters spell out in several nodes, put together again.

An idiom is recognised at its last node, by looking back at where the inputs came from. The earlier nodes stay, in case
anything else reads them; the compiler drops them otherwise.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popart._importer.rules.losses import negative_log_likelihood
from popart._importer.values import Call, Value

# Exporters write their constants in float32 at best, and some with fewer digits.
_CONSTANT_TOLERANCE = 1e-6
# Adding a score to a number this low leaves it as it is, so filling with it is the same as adding it.
_ABSORBING = -1e30
# A causal mask, a padding mask and a position bias.
_MOST_MASKS = 3


def recognise(call: Call) -> Tensor | None:
    """The value of `call` by way of a single PyTorch operator, if it ends an idiom."""
    first = call.inputs[0] if call.inputs else None
    if first is None or not first.tensor.is_floating_point() or "broadcast" in call.node.attributes:
        return None
    results = (idiom(call) for idiom in _IDIOMS.get(call.node.op_type, ()))
    return next((result for result in results if result is not None), None)


def _operands(value: Value | None, op_type: str) -> list[Any]:
    """The inputs of the node that made `value`, if it is an `op_type`."""
    call = value.call if value else None
    if call is None or call.node.op_type != op_type or "broadcast" in call.node.attributes:
        return []
    return list(call.inputs)


def _either_way(operands: Any) -> Iterator[tuple[Value, Value]]:
    if len(operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def _scalar(value: Value, beside: Value) -> float | None:
    return value.number() if value.tensor.dim() <= beside.tensor.dim() else None


def _close(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=_CONSTANT_TOLERANCE)


def _unscaled(value: Value) -> tuple[Value, float]:
    """`value` as another value times a number."""
    for op_type, exponent in (("Mul", 1), ("Div", -1)):
        for x, factor in list(_either_way(_operands(value, op_type)))[: 2 if op_type == "Mul" else 1]:
            if number := _scalar(factor, x):
                base, scale = _unscaled(x)
                return base, scale * number**exponent
    return value, 1.0


def _unshifted(value: Value) -> tuple[Value, float]:
    """`value` as another value plus a number."""
    for x, offset in _either_way(_operands(value, "Add")):
        if (number := _scalar(offset, x)) is not None:
            return x, number
    return value, 0.0


def _base_of_power(value: Value, exponent: int) -> Value | None:
    if (power := _operands(value, "Pow")) and _scalar(power[1], power[0]) == exponent:
        return power[0]
    for x, rest in _either_way(_operands(value, "Mul")):
        if x is (rest if exponent == 2 else _base_of_power(rest, exponent - 1)):
            return x
    return None


# Layer norm


def _averaged_over_last_axis(value: Value) -> Value | None:
    if not (operands := _operands(value, "ReduceMean")) or value.call is None:
        return None
    x, attributes = operands[0], value.call.node.attributes
    given = len(operands) > 1 and operands[1] is not None and operands[1].is_constant
    axes = operands[1].tolist() if given else attributes.get("axes")
    return x if axes in ([-1], [x.tensor.dim() - 1]) and attributes.get("keepdims", 1) else None


def _standardised(operands: Any) -> tuple[Tensor, float] | None:
    """x and epsilon, if these are the operands of (x - mean(x)) / sqrt(variance(x) + epsilon)."""
    if not operands or not (root := _operands(operands[1], "Sqrt")):
        return None
    variance, epsilon = _unshifted(root[0])
    squares = _averaged_over_last_axis(variance)
    differences = [_operands(each, "Sub") for each in (operands[0], squares and _base_of_power(squares, 2))]
    if not all(differences):
        return None
    x = differences[0][0]
    centred = all(first is x and _averaged_over_last_axis(mean) is x for first, mean in differences)
    return (x.tensor, epsilon) if centred else None


def _layer_norm(call: Call) -> Tensor | None:
    found = _standardised(call.inputs)
    return None if found is None else F.layer_norm(found[0], found[0].shape[-1:], eps=found[1])


def _affine_layer_norm(call: Call) -> Tensor | None:
    for scaled, bias in _either_way(call.inputs):
        for normal, weight in _either_way(_operands(scaled, "Mul")):
            found = _standardised(_operands(normal, "Div"))
            if found and weight.tensor.shape == bias.tensor.shape == found[0].shape[-1:]:
                return F.layer_norm(found[0], weight.tensor.shape, weight.tensor, bias.tensor, found[1])
    return None


# GELU


def _gate_kind(gate: Value, x: Value) -> str | None:
    """Which GELU has `gate` as its factor 1 + erf(x / sqrt 2), if any."""
    curve, offset = _unshifted(gate)
    if offset != 1:
        return None
    if argument := _operands(curve, "Erf"):
        (base, scale), (x_base, x_scale) = _unscaled(argument[0]), _unscaled(x)
        return "none" if base is x_base and _close(scale / x_scale, math.sqrt(0.5)) else None
    if argument := _operands(curve, "Tanh"):
        polynomial, scale = _unscaled(argument[0])
        for linear, cubic in _either_way(_operands(polynomial, "Add")):
            cube, weight = _unscaled(cubic)
            coefficients_agree = _close(scale, math.sqrt(2 / math.pi)) and _close(weight, 0.044715)
            if linear is x and _base_of_power(cube, 3) is x and coefficients_agree:
                return "tanh"
    return None


def _gelu(call: Call) -> Tensor | None:
    """x times the gate times one half, in any order."""
    for first, second in _either_way(call.inputs):
        products = [(first, second, 1.0)]
        if (half := _scalar(second, first)) is not None:
            products = [(x, gate, half) for x, gate in _either_way(_operands(first, "Mul"))]
        for scaled_x, scaled_gate, outer in products:
            gate, gate_scale = _unscaled(scaled_gate)
            for x, x_scale in ((scaled_x, 1.0), _unscaled(scaled_x)):
                if outer * gate_scale * x_scale == 0.5 and (kind := _gate_kind(gate, x)):
                    return F.gelu(x.tensor, approximate=kind)
    return None


# Attention


def _logits(probabilities: Value) -> Value | None:
    """The input of the softmax over the last axis that gave `probabilities`."""
    if not (operands := _operands(probabilities, "Softmax")) or probabilities.call is None:
        return None
    axis = probabilities.call.node.attributes.get("axis", -1 if probabilities.call.version >= 13 else 1)
    return operands[0] if axis in (-1, operands[0].tensor.dim() - 1) else None


def _without_nan_guard(value: Value) -> Value:
    """PyTorch's exporter zeroes fully masked rows, as its attention does."""
    guard = _operands(value, "Where")
    return guard[2] if guard and _operands(guard[0], "IsNaN") == [guard[2]] and guard[1].number() == 0 else value


def _unmasked(value: Value, depth: int = _MOST_MASKS) -> Iterator[tuple[Value, list[Callable[[], Tensor]]]]:
    """The ways to read `value` as a scaled matmul plus masks. A mask is built only when its function is called."""
    if _operands(_unscaled(value)[0], "MatMul"):
        yield value, []
    if not depth:
        return
    for rest, mask in _either_way(_operands(value, "Add")):
        for scores, masks in _unmasked(rest, depth - 1):
            yield scores, [*masks, partial(Value.traced, mask)]
    condition, *choices = _operands(value, "Where") or [None]
    for rest, fill in _either_way(choices):
        if (fill.number() or 0) <= _ABSORBING:
            for scores, masks in _unmasked(rest, depth - 1):
                levels: list[Any] = [fill.tensor if each is fill else 0.0 for each in choices]
                yield scores, [*masks, partial(_select, condition.tensor, *levels)]


def _select(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    return torch.where(condition, if_true, if_false)


def _attention(call: Call) -> Tensor | None:
    weights, values = call.inputs
    logits = weights and _logits(_without_nan_guard(weights))
    if logits is None or values is None:
        return None
    for scores, masks in _unmasked(logits):
        product, scale = _unscaled(scores)
        if not (factors := _operands(product, "MatMul")) or product.tensor.shape != logits.tensor.shape:
            continue
        (queries, query_scale), (keys, key_scale) = map(_unscaled, factors)
        q, k, v = queries.tensor, keys.tensor, values.tensor
        if q.dim() in (3, 4) and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            # PyTorch spells attention out again unless the last axes are dense.
            q, k, v = (_with_rank_4(x if x.stride(-1) == 1 else x.contiguous()) for x in (q, k.mT, v))
            bias = _with_rank_4(reduce(torch.add, [mask() for mask in masks])) if masks else None
            result = F.scaled_dot_product_attention(q, k, v, bias, scale=scale * query_scale * key_scale)
            return result if queries.tensor.dim() == 4 else result[0]
    return None


def _with_rank_4(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def _cross_entropy(call: Call) -> Tensor | None:
    """The loss of a softmax, from its logits: a probability that rounds to zero would give an infinite loss."""
    probabilities, labels = call.inputs
    logits = probabilities and _logits(probabilities)
    if logits is None or labels is None or call.node.attributes.get("inputIsLogProbability"):
        return None
    attributes = {**call.node.attributes, "inputIsLogProbability": 1}
    return negative_log_likelihood(logits.tensor.log_softmax(-1), labels.tensor, **attributes)


_IDIOMS: dict[str, list[Callable[[Call], Tensor | None]]] = {
    "Div": [_layer_norm],
    "Add": [_affine_layer_norm],
    "Mul": [_gelu],
    "MatMul": [_attention],
    "Nll": [_cross_entropy],
}
