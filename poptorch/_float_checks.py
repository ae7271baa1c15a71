"""Floating-point exceptions: a check after each op of the model that it made no new infinity or NaN."""

import math
import operator
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from ipu_dynamo.primitives import check
from ipu_dynamo.torch_internals import OpOverload, pytree
from poptorch._splicing import Splice


def check_floats(splice: Splice, node: fx.Node) -> None:
    op = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not _is_float(node) or not isinstance(op.target, OpOverload) or op.target.is_view or "empty" in op.name:
        return
    literals = [leaf for leaf in pytree.tree_leaves((op.args, op.kwargs)) if isinstance(leaf, float)]
    if op.all_input_nodes and all(map(math.isfinite, literals)):
        operands = {f"operand {i}": source for i, source in enumerate(op.all_input_nodes) if _is_float(source)}
        meta = {key: node.meta.get(key) for key in ("notes", "source")}
        splice.inline(_check, operands | {"result": node}, (op.target.overloadpacket.__name__,), meta)


def _check(values: Mapping[str, Tensor], op: str) -> dict[str, Tensor]:
    had_nan = had_infinity = torch.zeros((), dtype=torch.bool)
    for role, operand in values.items():
        if role != "result":
            had_nan, had_infinity = had_nan | operand.isnan().any(), had_infinity | operand.isinf().any()
    result = values["result"]
    check(had_nan | ~result.isnan(), f"Floating-point exception: an invalid operation in {op} made a NaN")
    check(had_infinity | ~result.isinf(), f"Floating-point exception: {op} overflowed or divided by zero")
    return {}


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()
