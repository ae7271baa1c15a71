"""The real tensors and modules that a function uses, and the stand-ins that keep a trace from touching them."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ipu_dynamo.compiler import annotate
from ipu_dynamo.errors import CompileError
from ipu_dynamo.torch_internals import outside_capture, pytree

_READS_A_VALUE = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)


class Surroundings:
    """Names for the function's arguments, and for the weights and other tensors that it is seen to hold."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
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
    """Give every torch function the stand-in of a real tensor, however the caller came by it."""

    def __init__(self, surroundings: Surroundings, live: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._surroundings, self._live = surroundings, dict(live)

    def replace(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self._stand_in, tree)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not _is_real(tensor):
            return tensor
        name = self._surroundings.add("tensor", tensor)
        if name not in self._live:
            self._live[name] = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
        return self._live[name]

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in _READS_A_VALUE and _is_real(args[0]) and not args[0].is_meta:
            with outside_capture():
                return function(*args)
        args, kwargs = self.replace((args, kwargs or {}))
        return function(*args, **(kwargs or {}))


def _is_real(tensor: Tensor) -> bool:
    """Traced tensors are of torch's own subclasses, unless `torch.func` has wrapped them."""
    return type(tensor) in (Tensor, nn.Parameter) and torch.func.debug_unwrap(tensor) is tensor


@contextmanager
def naming_modules(roots: Mapping[str, nn.Module]) -> Iterator[None]:
    """Note on each node the module that it came from, and keep a real optimizer's state out of the trace."""
    names = {module: name for prefix, root in roots.items() for name, module in root.named_modules(prefix=prefix)}
    entered: list[AbstractContextManager] = []
    thread = threading.get_ident()  # torch's hooks are the whole process's

    def enter(module: nn.Module, *_: Any) -> None:
        if module in names and threading.get_ident() == thread:
            entered.append(annotate(module=names[module]))
            entered[-1].__enter__()

    def leave(module: nn.Module, *_: Any) -> None:
        if module in names and threading.get_ident() == thread:
            entered.pop().__exit__(None, None, None)

    def refuse(*_: Any) -> None:
        if threading.get_ident() == thread:
            raise CompileError(
                'An optimizer cannot step inside estimate(). Return the loss, and pass optimizer="adam".'
            )

    with ExitStack() as hooks:
        hooks.enter_context(register_module_forward_pre_hook(enter))
        hooks.enter_context(register_module_forward_hook(leave, always_call=True))
        hooks.enter_context(register_optimizer_step_pre_hook(refuse))
        yield
