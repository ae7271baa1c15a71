"""Note on each traced node, forward or backward, the module that it came from."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ipu_dynamo.compiler import annotate
from ipu_dynamo.torch_internals import pytree


@contextmanager
def naming_modules(roots: Mapping[str, nn.Module]) -> Iterator[None]:
    namer = _Namer(roots)
    with register_module_forward_pre_hook(namer.enter), register_module_forward_hook(namer.leave, always_call=True):
        try:
            yield
        finally:
            while namer.open:  # a backward pass failed half way
                namer.pop()


class _Namer:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.names = {part: name for prefix, root in roots.items() for name, part in root.named_modules(prefix=prefix)}
        self.open: list[tuple[str, AbstractContextManager]] = []
        self._claimed: set[Any] = set()
        self._thread = threading.get_ident()  # torch's hooks are the whole process's

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if module in self.names and threading.get_ident() == self._thread:
            self._claim_gradients(inputs)
            self.push(self.names[module])

    def leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        if module in self.names and threading.get_ident() == self._thread:
            self._claim_gradients(outputs)
            self.pop()

    def push(self, name: str) -> None:
        self.open.append((name, annotate(module=name)))
        self.open[-1][1].__enter__()

    def pop(self) -> None:
        self.open.pop()[1].__exit__(None, None, None)

    def _claim_gradients(self, tensors: Any) -> None:
        """The steps of the backward pass that lead to `tensors`, and have no module yet, are the current module's."""
        name = self.open[-1][0] if self.open else ""
        waiting = [leaf.grad_fn for leaf in pytree.tree_leaves(tensors) if isinstance(leaf, Tensor)]
        while waiting:
            step = waiting.pop()
            if step is not None and step not in self._claimed:
                self._claimed.add(step)
                step.register_prehook(lambda *_: self.push(name))
                step.register_hook(lambda *_: self.pop())
                waiting += [earlier for earlier, _ in step.next_functions]
