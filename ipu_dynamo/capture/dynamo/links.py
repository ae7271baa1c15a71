"""Autograd nodes that lead from each tier of a call's results to the one before it.

They compute nothing in the forward pass. In an ordinary backward pass they hand each gradient on to the compiled
graph's node, which runs the backward graph whole. If a hook, `retain_grad` or `autograd.grad` is waiting for the
gradient of an earlier tier, each link runs its stage of that graph instead, and autograd takes it from there.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ipu_dynamo.capture.dynamo.gradient_forms import Boxed, with_plain_gradients
from ipu_dynamo.capture.dynamo.inner_results import Alias, Place, Tier
from ipu_dynamo.capture.dynamo.second_order import refusing
from ipu_dynamo.capture.dynamo.stages import Stage, cut_into_stages, handed_over
from ipu_dynamo.torch_internals import (
    VettedFunction,
    backward_inputs,
    hidden_from_dynamo,
    hooks_of,
    is_in_compiled_autograd,
    keep_until_backward_ends,
    lazy_zeros_like,
    may_ask_for_intermediates,
    outside_capture,
    running_backward_number,
    saved_by,
    view_again,
    view_base,
)


class TieredBackward:
    """The tiers of a graph's results. Its stages are cut and compiled only if some call needs them."""

    def __init__(
        self, tiers: list[Tier], graph: Callable[[], fx.GraphModule], compile_stage: Callable[[fx.GraphModule], Boxed]
    ) -> None:
        self.tiers, self._graph, self._compile = tiers, graph, compile_stage
        self.handed_over = list(map(handed_over, tiers))
        self._stages: list[tuple[Stage, Boxed]] = []

    def __reduce__(self) -> tuple:
        return type(self), (self.tiers, self._graph, self._compile)

    def stages(self) -> list[tuple[Stage, Boxed]]:
        if not self._stages:
            with outside_capture():
                stages = cut_into_stages(self._graph(), self.tiers)
            self._stages = [(stage, self._compile(stage.module)) for stage in stages]
        return self._stages


class LinkedCall:
    """What the nodes of one call share. It refers to none of them, so the compiled graph's node may own it."""

    def __init__(self, backward: TieredBackward) -> None:
        self.backward = backward
        self._first_outputs: list[int] = []
        self._next_hook = RemovableHandle.next_id
        self._whole: set[int] = set()
        self._staged: dict[int, weakref.ref[_StagedPass]] = {}

    def link(self, node: Any, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The results as the user gets them. `node` is the compiled graph's."""
        results = list(results)
        tensors: dict[Place, Tensor] = {}
        step = None
        for number, tier in enumerate(self.backward.tiers):
            members = [_tensor_at(place, args, results) for place in tier.members]
            if number == 0:
                self._first_outputs = [tensor.output_nr for tensor in members]
                tensors.update(zip(tier.members, members))
            else:
                sources = [tensors[place] for place in self.backward.handed_over[number - 1]]
                step = _Step(self, node, number, list(map(_Watch, sources)), step)
                tensors.update(zip(tier.members, _Link.apply(step, *members, *sources)))
            for alias in tier.aliases:
                tensors[alias.place] = _alias_again(alias, results[alias.place.position], tensors)
        for place in self.backward.handed_over[-1]:
            hooks_of(tensors[place], _Hooks)
        for place, tensor in tensors.items():
            if place.kind == "result":
                results[place.position] = tensor
        return results

    def pass_at(self, step: _Step) -> _StagedPass | None:
        """The first link that a backward pass reaches decides whether it runs in stages."""
        running = running_backward_number()
        if running in self._whole:
            return None
        if running in self._staged:
            return self._staged[running]()
        if not (may_ask_for_intermediates() or self.is_watched(step)):
            self._whole.add(running)
            return None
        staged = _StagedPass(self.backward, saved_by(step.node))
        self._staged[running] = weakref.ref(staged)
        keep_until_backward_ends(staged)
        return staged

    def is_watched(self, step: _Step) -> bool:
        """Whether a result that this link leads to has a hook, or retains its gradient."""
        sources = step.all_sources()
        may_have_hooks = RemovableHandle.next_id != self._next_hook  # which spares most passes the search
        return any(source.retains_grad() or (may_have_hooks and source.has_hooks()) for source in sources)

    def finish(self, node: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
        """The gradients of the call's arguments, if the running pass is in stages."""
        running = running_backward_number()
        self._whole.discard(running)
        staged = self._staged.pop(running)() if running in self._staged else None
        if staged is None:
            return None
        found = staged.run(node, 0, [gradients[number] for number in self._first_outputs])
        return tuple(found[: len(node.needs_input_grad)])  # the rest are the tokens that order effects


def _tensor_at(place: Place, args: Sequence[Any], results: Sequence[Any]) -> Any:
    tensor = (args if place.kind == "argument" else results)[place.position]
    return view_base(tensor) if place.kind == "base" else tensor


def _alias_again(alias: Alias, tensor: Tensor, linked: dict[Place, Tensor]) -> Tensor:
    if alias.parent is None:
        return tensor
    parent = linked[alias.parent]
    if alias.is_same:
        return parent
    is_current = view_base(tensor) is parent and alias.parent.kind != "argument"  # whose link changes it in place
    return tensor if is_current else view_again(tensor, parent)


class _Hooks(OrderedDict):
    """A tensor's hooks. Autograd also calls them, with None, when only its node's other results have gradients."""

    def __setitem__(self, key: int, hook: Callable[[Tensor], Any]) -> None:
        counts_calls = getattr(hook, "__module__", None) == "torch.autograd.graph"  # `register_multi_grad_hook`
        super().__setitem__(key, hook if counts_calls else partial(_if_present, hook))


def _if_present(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


class _Watch:
    """Tells whether anybody has asked for a result's gradient, without keeping the result alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._hooks, self._node = weakref.ref(tensor), hooks_of(tensor, _Hooks), tensor.grad_fn
        self.shape, self.dtype, self._output_number = tensor.shape, tensor.dtype, tensor.output_nr

    def is_named_by(self, asked: Tensor | GradientEdge) -> bool:
        node = asked.grad_fn if isinstance(asked, Tensor) else asked.node
        return node is self._node and asked.output_nr == self._output_number

    def retains_grad(self) -> bool:
        tensor = self.tensor()
        return tensor is not None and tensor.retains_grad

    def has_hooks(self) -> bool:
        return bool(self._hooks) or _has_hooks(self._node)


def _has_hooks(node: Any) -> bool:
    """A node shows its hooks only to the handle of a new one."""
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


@dataclass(slots=True)
class _Step:
    """One link of a call, which leads from the tier of this number to the results that `sources` watch."""

    call: LinkedCall
    node: Any
    number: int
    sources: list[_Watch]
    earlier: _Step | None

    def all_sources(self) -> list[_Watch]:
        step: _Step | None = self
        found = []
        while step is not None:
            found += step.sources
            step = step.earlier
        return found


class _Link(VettedFunction):
    @staticmethod
    def forward(context: Any, step: _Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.step = step
        members = step.call.backward.tiers[step.number].members
        if members[0].kind == "argument":
            context.mark_dirty(tensors[0])
            return tensors[:1]
        # Returned as they are, they would become views that may not be changed in place.
        return tuple([tensor.detach() for tensor in tensors[: len(members)]])

    @staticmethod
    def vet(context: Any) -> None:
        step, inputs = context.step, backward_inputs() or ()
        if step.call.is_watched(step) or any(source.is_named_by(each) for source in step.sources for each in inputs):
            raise RuntimeError(
                "A hook, retain_grad or autograd.grad is waiting for the gradient of a result of torch.compile that "
                "other results may be computed from. Compiled autograd would leave those uses out of it.\n"
                "Run this backward pass without compiled autograd."
            )

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        step = context.step
        if is_in_compiled_autograd():  # which has its own copy of the whole backward graph, and cannot add None
            return None, *gradients, *[torch.zeros(source.shape, dtype=source.dtype) for source in step.sources]
        if (staged := step.call.pass_at(step)) is None:
            return None, *gradients, *[None] * len(step.sources)
        read = [source.tensor() for source in step.all_sources()] if torch.is_grad_enabled() else []
        return None, *gradients, *staged.run(step.node, step.number, gradients, read)


class _StagedPass:
    """One backward pass through one call."""

    def __init__(self, backward: TieredBackward, saved: list[Any]) -> None:
        self._tiers, self._stages, self._saved = backward.tiers, backward.stages(), saved
        self._gradients: dict[str, Any] = {}
        self._arrived: list[Tensor | None] = []  # under `create_graph`, all that later gradients depend on
        self._next = len(self._stages) - 1

    def run(
        self, node: Any, number: int, gradients: Sequence[Tensor | None], read: Sequence[Tensor | None] = ()
    ) -> Sequence[Tensor | None]:
        """Given the whole gradients of a tier, what its stage has for autograd."""
        marks = self._tiers[number].marks
        members = zip(self._tiers[number].members, gradients)
        self._gradients |= {marks[place]: gradient for place, gradient in members if place in marks}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for stage in range(self._next, number - 1, -1):  # the pass may have started below the last tier
                found = self._run_stage(stage)
        self._next = number - 1
        if not torch.is_grad_enabled():
            return found
        self._arrived += [*gradients, *read]
        return refusing(found, node, self._arrived)

    def _run_stage(self, number: int) -> Sequence[Tensor | None]:
        stage, function = self._stages[number]
        saved = [self._saved[position] for position in stage.saved]
        taken = list(map(self._gradients.get, stage.taken))
        zeros_like = lazy_zeros_like if number else torch.zeros_like
        found = with_plain_gradients(partial(_after, saved, function), taken, zeros_like)
        self._gradients.update(zip(stage.given, found))
        awaited = {name for later, _ in self._stages[:number] for name in later.taken}
        self._gradients = {name: gradient for name, gradient in self._gradients.items() if name in awaited}
        if number == 0:
            self._saved = []
        return found[len(stage.given) :]


def _after(saved: list[Any], function: Boxed, gradients: list[Any]) -> Sequence[Any]:
    return function([*saved, *gradients])
