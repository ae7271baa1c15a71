"""A compiled graph's gradients cannot be differentiated again, and asking for that must raise.

AOT autograd raises from a node that leads only to the arguments that it saved as they are. `torch.autograd.grad` skips
that node when it is asked about another, such as a weight that was saved transposed, and so leaves a term out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ipu_dynamo.torch_internals import node_being_recorded, take_boxed_arguments


def refusing_second_order(backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        if node := node_being_recorded():
            _tie_gradients_to_leaves(node)
        return backward(args)

    take_boxed_arguments(run)
    return run


def _tie_gradients_to_leaves(node: Node) -> None:
    def tie(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        hook.remove()
        return refusing(gradients, node)

    hook = node.register_hook(tie)


def refusing(
    gradients: Sequence[Tensor | None], node: Node, others: Sequence[Tensor | None] = ()
) -> tuple[Tensor | None, ...]:
    """The same gradients, which raise when differentiated by any of `others`, or by a leaf that `node` leads to."""
    causes = [*_leaves_behind(node), *others]
    return tuple(None if gradient is None else _Refusal.apply(gradient, *causes) for gradient in gradients)


def _leaves_behind(start: Node) -> list[Tensor]:
    seen, pending = {start}, [start]
    while pending:
        found = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= found
        pending += found
    return [node.variable for node in seen if hasattr(node, "variable")]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradient: Tensor, *causes: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        raise RuntimeError(
            "A gradient that came through torch.compile cannot be differentiated again (double backward).\n"
            "Call the model without torch.compile for this term, or take the inner gradient with torch.func.grad "
            "inside the compiled function."
        )
