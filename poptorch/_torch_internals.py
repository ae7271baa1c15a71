"""The private PyTorch names that this package relies on, gathered so that an upgrade has one place to look."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.func import debug_unwrap

from ipu_dynamo.torch_internals import FakeTensor, FunctionalTensor, latest_value


def lookalike_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A native test that its arguments have the class, dtype, device, shape, strides and flags of `tensors`."""
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_traced(value: Any) -> bool:
    """Whether `value` is a stand-in for a device tensor, and so has no data."""
    if not isinstance(value, Tensor):
        return False
    value = debug_unwrap(value)
    return isinstance(value, FunctionalTensor | FakeTensor) or torch._is_functional_tensor(value)


def memory_of(tensor: Tensor) -> int | None:
    """A number that a traced tensor shares with all its aliases, for as long as one of them lives."""
    tensor = debug_unwrap(tensor)
    return tensor.elem.untyped_storage()._cdata if isinstance(tensor, FunctionalTensor) else None


def version_of(tensor: Tensor) -> object:
    """An object that stays the same until a traced tensor, or an alias of it, is written."""
    return latest_value(debug_unwrap(tensor))


def snapshot(tensor: Tensor) -> Tensor:
    """A tensor's present value, which later writes to it do not change. It adds nothing to the graph."""
    return FunctionalTensor.to_functional(latest_value(tensor)) if isinstance(tensor, FunctionalTensor) else tensor


def saving_values() -> AbstractContextManager:
    """Make autograd save each tensor's value and not the tensor, so that any in-place write may follow."""

    def pack(tensor: Tensor) -> tuple[bool, Tensor]:
        return isinstance(tensor, FunctionalTensor), latest_value(tensor)

    def unpack(saved: tuple[bool, Tensor]) -> Tensor:
        functional, value = saved
        return FunctionalTensor.to_functional(value) if functional else value

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def pass_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def ignoring_subclasses() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


def tensor_tables(module: nn.Module) -> tuple[dict, dict]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Stop schedulers from warning that `optimizer.step()` was never called. The device takes the steps."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def stop_workers(loader: torch.utils.data.DataLoader) -> None:
    iterator, loader._iterator = loader._iterator, None
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()  # type: ignore[union-attr]


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """`torch.distributions` checks its arguments with Python `if`s on their values."""
    with _replaced(Distribution, _validate_args=False):
        yield


@contextmanager
def redirected_checkpoints(boundary: Callable[[], None]) -> Iterator[None]:
    """Make `torch.utils.checkpoint` run its function once, between two calls of `boundary`.

    Left alone it would trace the function again for the backward pass, with other dropout masks.
    """

    def around(*args: Any, **kwargs: Any) -> Iterator[None]:
        boundary()
        yield
        boundary()

    def reentrant(function: Callable, preserve_rng_state: bool, *args: Any) -> Any:
        boundary()
        result = function(*args)
        boundary()
        return result

    # Torch 2.14 calls the generator under a longer name.
    generators = [name for name in vars(torch.utils.checkpoint) if name.startswith("_checkpoint_without_reentrant_gen")]
    replacements = dict.fromkeys(generators, around) | {"CheckpointFunction": SimpleNamespace(apply=reentrant)}
    with _replaced(torch.utils.checkpoint, **replacements):
        yield


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
