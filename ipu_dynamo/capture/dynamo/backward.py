"""The backward pass of a compiled graph, for whichever gradients arrive, and in whatever form.

AOT autograd gives a result that the loss does not use a gradient of zeros. Eager never visits that path, so there an
unused weight's gradient stays `None` and an infinite slope makes no NaN. We have autograd pass `None`, and compile the
backward graph once for each set of gradients that are absent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.capture.control_flow.absent import Kind, prune, read_as_zeros
from ipu_dynamo.capture.control_flow.guarding import guard_gradients, has_branch
from ipu_dynamo.capture.dynamo.gradient_forms import Boxed, with_plain_gradients
from ipu_dynamo.capture.dynamo.links import LinkedCall, TieredBackward
from ipu_dynamo.ir.formulas import FUNCTIONS
from ipu_dynamo.lowering.tensors.sizes import SYMBOLIC_TYPES
from ipu_dynamo.torch_internals import (
    autograd_number,
    intercept_backward,
    is_ragged_size,
    is_tangent,
    may_compile_autograd,
    next_autograd_number,
    running_ddp_module,
    size_formula,
    take_boxed_arguments,
)


def preparing_backward(
    forward: Callable[..., Sequence[Any]], tiered: TieredBackward | None
) -> Callable[..., Sequence[Any]]:
    """Wrap what AOT autograd made of a training graph, to set up the autograd node that each call creates."""

    def run(*args: Any) -> Sequence[Any]:
        first_number = next_autograd_number()
        results = forward(*args)
        node = _node_made_since(first_number, results) or _node_made_since(first_number, args)
        if node is None:
            return results
        node.set_materialize_grads(may_compile_autograd())  # which takes no None
        intercept_backward(node, _whole_or_last_stage)
        # DistributedDataParallel stops averaging gradients, silently, when its last reference is dropped.
        node.ddp_module = running_ddp_module()
        if tiered is None:
            return results
        node.linked_call = LinkedCall(tiered)
        if torch.is_grad_enabled():
            return node.linked_call.link(node, args, results)
        with torch.enable_grad():
            return node.linked_call.link(node, args, results)

    return run


def _whole_or_last_stage(node: Any, backward: Boxed, gradients: list[Any]) -> tuple[Any, ...]:
    call = getattr(node, "linked_call", None)
    found = None if call is None else call.finish(node, gradients)
    return with_plain_gradients(backward, gradients) if found is None else found


def _node_made_since(first_number: int, values: Sequence[Any]) -> Any:
    """Find the compiled graph's autograd node. Views and writes in place may have put other nodes in front of it."""
    for value in values:
        pending = [value.grad_fn] if isinstance(value, Tensor) else []
        while pending:
            node = pending.pop()
            if node is not None and autograd_number(node) >= first_number:
                if type(node).__name__ == "CompiledFunctionBackward":
                    return node
                pending += [earlier for earlier, _ in node.next_functions]
    return None


class Backward:
    """Called as AOT autograd calls a compiled graph, with a list of arguments in which gradients may be `None`."""

    def __init__(self, module: fx.GraphModule, compile_variant: Callable[[tuple[int, ...]], Boxed]) -> None:
        """`compile_variant` is given the positions of the gradients that are absent."""
        take_boxed_arguments(self)
        self._compile = compile_variant
        inputs = list(enumerate(module.graph.find_nodes(op="placeholder")))
        self._gradients = {number: _described(node.meta.get("val")) for number, node in inputs if is_tangent(node)}
        values = ((number, node.meta.get("val")) for number, node in inputs)
        self._symbols = {size_formula(value): number for number, value in values if _is_size(value)}
        self._variants: dict[tuple[int, ...], Boxed] = {}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        absent = tuple([number for number in self._gradients if args[number] is None])
        function = self.variant(absent)
        for number in absent:
            args[number] = self._zeros(number, args)
        return function(args)

    def variant(self, absent: tuple[int, ...]) -> Boxed:
        if absent not in self._variants:
            self._variants[absent] = self._compile(absent)
        return self._variants[absent]

    def _zeros(self, number: int, args: list[Any]) -> Tensor:
        """Broadcast zeros for an absent gradient, whose shape may still be read."""
        shape, dtype = self._gradients[number]
        return _broadcast_zeros(shape, dtype, tuple([(name, args[place]) for name, place in self._symbols.items()]))


def without_gradients(module: fx.GraphModule, absent: tuple[int, ...]) -> fx.GraphModule:
    """A copy of a backward graph, without what only the gradients at those positions feed."""
    kinds = [
        Kind.ABSENT if number in absent else Kind.PRESENT if is_tangent(node) else Kind.FORWARD
        for number, node in enumerate(module.graph.find_nodes(op="placeholder"))
    ]
    module, results = prune(module, kinds)
    for node, kind in zip(module.graph.find_nodes(op="placeholder"), kinds):
        if kind is Kind.ABSENT:
            read_as_zeros(node)
    if has_branch(module):
        guard_gradients(module, seeds=[number for number, kind in enumerate(kinds) if kind is Kind.PRESENT])
    output = module.graph.output_node()
    gradients: Any = output.args[0]
    output.args = ([None if kind is Kind.ABSENT else node for node, kind in zip(gradients, results)],)
    return module


def _described(traced: Any) -> tuple[str, torch.dtype | None]:
    """A gradient's shape as Python source, and its dtype. Those of tensor subclasses come with their sizes."""
    if not isinstance(traced, Tensor):
        return "[]", None
    sizes = (size if isinstance(size, int) else f"({size_formula(size)})" for size in traced.shape)
    return f"[{', '.join(map(str, sizes))}]", traced.dtype


@functools.lru_cache(maxsize=256)
def _broadcast_zeros(shape: str, dtype: torch.dtype | None, sizes: tuple[tuple[str, Any], ...]) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(eval(shape, dict(FUNCTIONS), dict(sizes)))


def _is_size(value: Any) -> bool:
    return isinstance(value, SYMBOLIC_TYPES) and not is_ragged_size(value)
