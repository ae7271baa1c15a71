"""Returned views, which AOT autograd hands over with another history than eager gives them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.capture.dynamo.gradient_forms import Boxed
from ipu_dynamo.torch_internals import pytree, take_boxed_arguments, view_base


def untracked_views(graph: fx.Graph) -> list[int]:
    """The positions of the results that were taken under `no_grad` from tensors with gradients."""
    results = pytree.tree_leaves(graph.output_node().args[0])
    values = (node.meta.get("example_value") if isinstance(node, fx.Node) else None for node in results)
    given = {id(node.meta.get("example_value")) for node in graph.find_nodes(op="placeholder")}
    return [position for position, value in enumerate(values) if _is_untracked_view(value) and id(value) not in given]


def _is_untracked_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and view_base(value) is not None and value.is_leaf


def keeping_untracked(function: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """AOT autograd takes those views again in the caller's mode, where gradients would flow through them."""

    def run(*args: Any) -> list[Any]:
        results = list(function(*args))
        with torch.no_grad():
            for position in positions:
                results[position] = results[position].view_as(results[position])
        return results

    return run if positions else function


def detaching(forward: Boxed, positions: Sequence[int]) -> Boxed:
    """Hide from autograd that these results of a forward graph are views, so that they may be changed in place.

    AOT autograd's own way also hides the change from saved tensors in the same memory, which spoils the gradients.
    """

    def run(args: list[Any]) -> list[Any]:
        results = list(forward(args))
        for position in positions:
            base = view_base(results[position])
            if base is not None and not base.requires_grad:  # or else it is an argument, which autograd must protect
                results[position] = results[position].detach()
        return results

    take_boxed_arguments(run)
    return run if positions else forward
