"""The real tensors and modules that a function uses, and the stand-ins that keep a trace from touching them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipu_dynamo.capture.replacements import resizing
from ipu_dynamo.capture.replacements.recurrent import REPLACEMENTS
from ipu_dynamo.torch_internals import is_capturing, is_transformed, outside_capture, pytree

_READS_A_VALUE = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)


class Surroundings:
    """Names for the function's arguments, and for the weights and other tensors that it is seen to hold."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        self.is_complete = False  # once it is, an unknown tensor is a constant that the function makes afresh
        self._names: dict[int, str] = {}
        leaves = pytree.tree_leaves(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.arguments = [self.add(f"input {position}", tensor) for position, tensor in enumerate(tensors)]
        for name, held in (*_held_by(function).items(), *(("input", leaf) for leaf in leaves)):
            if isinstance(held, Tensor):
                self.add(name, held)
            elif isinstance(held, nn.Module) and held not in self.modules.values():
                self.modules[_unused(name, self.modules)] = held
                for path, tensor in (*held.named_parameters(name), *held.named_buffers(name)):
                    self.add(path, tensor)

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._names

    def add(self, name: str, tensor: Tensor) -> str:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the lazy module once before estimating it.")
        if id(tensor) not in self._names:
            self._names[id(tensor)] = name = _unused(name, self.tensors)
            self.tensors[name] = tensor
        return self._names[id(tensor)]


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    return f"{name} {len(taken)}" if name in taken else name


def _held_by(function: Any) -> dict[str, Any]:
    if isinstance(function, nn.Module):
        return {"": function}
    if isinstance(function, partial):
        return (
            _held_by(function.func) | {f"argument {i}": arg for i, arg in enumerate(function.args)} | function.keywords
        )
    if inspect.ismethod(function):
        return {"": function.__self__}
    with suppress(TypeError, ValueError):  # a builtin, or a closure with an empty cell
        names = inspect.getclosurevars(function)
        return {**names.globals, **names.nonlocals}
    return {}


class StandIns(TorchFunctionMode):
    """Replace each real tensor that is passed to a torch function by its traced stand-in, so that none is changed."""

    def __init__(self, surroundings: Surroundings, live: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._surroundings, self._live = surroundings, dict(live)

    def replace(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self._stand_in, tree)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not _is_real(tensor) or (self._surroundings.is_complete and tensor not in self._surroundings):
            return tensor
        name = self._surroundings.add("tensor", tensor)
        if name not in self._live:
            self._live[name] = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
        return self._live[name]

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not is_capturing():  # the compiler has stepped outside the trace, to work on tensors of its own
            return function(*args, **(kwargs or {}))
        if function in _READS_A_VALUE and _is_real(args[0]) and not args[0].is_meta:
            with outside_capture():
                return function(*args)
        args, kwargs = self.replace((args, kwargs or {}))
        if function in REPLACEMENTS:
            return _recurrent(function, args, kwargs or {})
        return resizing.REPLACEMENTS.get(function, function)(*args, **(kwargs or {}))


def _recurrent(function: Callable, args: tuple, kwargs: dict) -> Any:
    """A recurrent layer as a loop, or unrolled under `torch.func`, whose transforms our loops do not support."""
    if any(is_transformed(leaf) for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return function(*args, **kwargs)
    return REPLACEMENTS[function](*args, **kwargs)


def _is_real(tensor: Tensor) -> bool:
    """Traced tensors are of torch's own subclasses, unless `torch.func` has wrapped them."""
    return type(tensor) in (Tensor, nn.Parameter) and not is_transformed(tensor)
