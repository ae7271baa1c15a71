"""Backward passes that the user wrote, which need not be linear in their gradients, or read them at all.

Eager runs one whole if any of its gradients arrives, with zeros for the others, and not at all if none does.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo.capture.control_flow.absent import arriving_with
from ipu_dynamo.capture.dynamo.placement import is_strided
from ipu_dynamo.torch_internals import is_users_backward

Gradients = Sequence[Tensor | None]


def tie_custom_gradients(results: Iterable[Tensor]) -> None:
    """While they are traced, make all that such a pass takes and gives present or absent together."""
    pending: list[Any] = list(dict.fromkeys(result.grad_fn for result in results))
    seen = set(pending)
    while pending:
        step = pending.pop()
        if is_users_backward(step):
            step.register_prehook(lambda taken: _tied(taken, taken) if len(taken) > 1 else None)
            step.register_hook(_tied)
        found = {earlier for earlier, _ in step.next_functions if earlier is not None} - seen
        seen |= found
        pending += found


def _tied(gradients: Gradients, causes: Gradients) -> tuple[Tensor | None, ...]:
    zeros = [cause[None][:0].sum().real for cause in causes if cause is not None and is_strided(cause)]
    if not zeros:
        return tuple(gradients)
    zero = reduce(torch.add, zeros)
    return tuple(arriving_with(x, zero) if x is not None and is_strided(x) else x for x in gradients)
