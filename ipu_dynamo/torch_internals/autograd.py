"""The autograd engine: its nodes, its batching and its modes."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ipu_dynamo.torch_internals.dynamo import hidden_from_dynamo

profiler_is_on = torch._C._autograd._profiler_enabled


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def enters_forward_mode(graph: torch.fx.Graph) -> bool:
    """Dynamo's graph does so in a way that `is_in_forward_mode` does not see."""
    return any(getattr(node.target, "__name__", None) == "_enter_dual_level" for node in graph.nodes)


def next_autograd_number() -> int:
    return torch.autograd._get_sequence_nr()


def autograd_number(step: Any) -> int:
    return step._sequence_nr()


def running_autograd_number() -> int | None:
    """That of the step whose gradient this thread is computing, if any."""
    step = torch._C._current_autograd_node()
    return None if step is None else autograd_number(step)


running_backward_number = torch._C._current_graph_task_id


def keep_until_backward_ends(value: object) -> None:
    """Have the running backward pass hold a reference, whether it finishes or fails."""
    torch.autograd.Variable._execution_engine.queue_callback([value].clear)


def may_ask_for_intermediates() -> bool:
    """Whether the running backward pass may have `inputs` that are not leaves."""
    if torch.autograd._is_checkpoint_valid():  # it has no `inputs`
        return False
    inputs = backward_inputs()
    return inputs is None or not all(torch.is_tensor(each) and each.is_leaf for each in inputs)


def backward_inputs() -> tuple[Any, ...] | None:
    """The tensors and edges that this thread's backward pass is asked for, if known. Only its caller's frame tells."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
        frame = frame.f_back
    args: Any = () if frame is None else frame.f_locals.get("args", ())
    inputs = args[3] if len(args) > 3 else None
    return inputs if isinstance(inputs, tuple) else None


def is_users_backward(step: Any) -> bool:
    """Whether it is that of an autograd function or a custom op, and not that of a loop or a branch."""
    function = getattr(step, "_forward_cls", None)
    return function is not None and not function.__module__.startswith(("ipu_dynamo.", "torch._higher_order_ops."))


def is_in_compiled_autograd() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def may_compile_autograd() -> bool:
    return torch._dynamo.config.compiled_autograd


class VettedFunction(torch.autograd.Function):
    """Compiled autograd calls `vet` in plain Python before each pass, whereas it only traces `backward`."""

    @staticmethod
    def vet(context: Any) -> None:
        raise NotImplementedError

    @classmethod
    @hidden_from_dynamo
    def _compiled_autograd_key(cls, context: Any) -> Any:
        cls.vet(context)
        return super()._compiled_autograd_key(context)


def hooks_of(tensor: torch.Tensor, make_empty: Callable[[], dict]) -> dict:
    """Where `register_hook` puts those of a tensor that is not a leaf. Its node keeps them when the tensor is gone."""
    node: Any = tensor.grad_fn  # first: for a view that is no longer valid this raises, where the setter crashes
    if tensor._backward_hooks is None:
        tensor._backward_hooks = make_empty()
        node._register_hook_dict(tensor)
    return tensor._backward_hooks


is_under_transform = torch._C._are_functorch_transforms_active  # of `torch.func`
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor


def map_over_autograd_batch(function: Callable[[list[Any]], Sequence[Any]], args: list[Any]) -> list[Any]:
    """Call `function` on each row of the batch that `autograd.grad(is_grads_batched=True)` hides in its tensors."""
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        batched = [number for number, arg in enumerate(args) if torch.is_tensor(arg) and is_batched_by_autograd(arg)]
        size = max(len(torch._remove_batch_dim(args[number], level, 1, 0)) for number in batched)
        rows = {number: torch._remove_batch_dim(args[number], level, size, 0) for number in batched}
        results = [
            function([rows[number][row] if number in rows else arg for number, arg in enumerate(args)])
            for row in range(size)
        ]
        stacks = [None if column[0] is None else torch.stack(column) for column in zip(*results)]
    finally:
        torch._C._vmapmode_increment_nesting()
    return [None if stack is None else torch._add_batch_dim(stack, 0, level) for stack in stacks]


def intercept_backward(node: Any, around: Callable[[Any, Callable[[list[Any]], Any], list[Any]], Any]) -> None:
    """Have a compiled graph's autograd node call `around(node, backward, gradients)` before AOT autograd sees them.

    A hook would not do, since it may not change a gradient's layout.
    """
    function = node._forward_cls  # each compiled graph has a class of its own
    if "is_intercepted" in vars(function):
        return
    original = function.backward

    @hidden_from_dynamo
    def backward(context: Any, *arguments: Any) -> Any:
        is_boxed = len(arguments) == 1 and isinstance(arguments[0], list)
        if is_boxed:
            return around(context, functools.partial(original, context), arguments[0])
        return around(context, lambda gradients: original(context, *gradients), list(arguments))

    function.backward, function.is_intercepted = staticmethod(backward), True


@contextmanager
def keeping_saved_tensors() -> Iterator[None]:
    """Let the running backward pass of a compiled graph be repeated. Autograd still frees them when it is done."""
    node: Any = torch._C._current_autograd_node()
    if not hasattr(node, "maybe_clear_saved_tensors"):
        yield
        return
    node.maybe_clear_saved_tensors = lambda: None
    try:
        yield
    finally:
        del node.maybe_clear_saved_tensors
