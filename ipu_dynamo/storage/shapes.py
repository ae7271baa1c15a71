"""The shapes of a stored graph's loops and branches.

Each function takes a node's arguments, with fake tensors for values and a `Body` for each graph, and raises
`ValueError` unless they fit together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.storage.forms import require

# Gives a graph's results for these arguments.
Body = Callable[[Sequence[Any]], list[Tensor]]


def scan(body: Body, initial: Sequence[Tensor], xs: Sequence[Tensor], operands: Sequence[Any]) -> tuple[Tensor, ...]:
    lengths = {len(x) for x in xs}
    require(len(lengths) == 1, "a loop needs one length")
    results = body([*map(_fresh, initial), *(x.new_empty(x.shape[1:]) for x in xs), *operands])
    _require_alike(initial, results[: len(initial)])
    return *map(_fresh, initial), *(y.new_empty(*lengths, *y.shape) for y in results[len(initial) :])


def while_loop(test: Body, body: Body, initial: Sequence[Tensor], operands: Sequence[Any]) -> tuple[Tensor, ...]:
    arguments = [*map(_fresh, initial), *operands]
    (verdict,) = test(arguments)
    require(verdict.numel() == 1, "a loop's condition is one value")
    _require_alike(initial, body(arguments))
    return tuple(map(_fresh, initial))


def cond(predicate: Any, then: Body, otherwise: Body, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    require(isinstance(predicate, bool) or predicate.numel() == 1, "a branch's condition is one value")
    results = then(operands)
    _require_alike(results, otherwise(operands))
    return tuple(map(_fresh, results))


CONTROL_FLOW: dict[Any, Callable[..., tuple[Tensor, ...]]] = {
    torch.ops.higher_order.scan: scan,
    torch.ops.higher_order.while_loop: while_loop,
    torch.ops.higher_order.cond: cond,
}


def _fresh(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    one, other = ([(tuple(tensor.shape), tensor.dtype) for tensor in side] for side in (first, second))
    require(one == other, f"{one} and {other} should be alike")
