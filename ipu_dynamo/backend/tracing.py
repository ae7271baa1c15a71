"""From Dynamo's graph to a function: by our own quick trace where that serves, and otherwise through AOT autograd."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ipu_dynamo.backend.functions import Function, backward_function, compile_function
from ipu_dynamo.capture.decompositions import decomposition_table
from ipu_dynamo.capture.dynamo.backward import Backward, preparing_backward
from ipu_dynamo.capture.dynamo.inner_results import Marker, Tier
from ipu_dynamo.capture.dynamo.links import TieredBackward
from ipu_dynamo.capture.dynamo.miscaptures import (
    cannot_be_captured,
    conditions_for_capture,
    differentiates_subclasses,
    in_eager,
    is_tracings_own,
    provided,
)
from ipu_dynamo.capture.dynamo.placement import Condition, addressed_inputs
from ipu_dynamo.capture.dynamo.retrace import has_plain_tensors, retrace
from ipu_dynamo.capture.dynamo.second_order import refusing_second_order
from ipu_dynamo.capture.dynamo.segments import needs_host_between
from ipu_dynamo.capture.dynamo.views import detaching, keeping_untracked, untracked_views
from ipu_dynamo.capture.replacements import replace_calls
from ipu_dynamo.device.plain import is_plain
from ipu_dynamo.ir.bounds import Bounds, bounds_of
from ipu_dynamo.ir.precision import allows_reduced_precision
from ipu_dynamo.ir.provenance import input_names, name_inputs
from ipu_dynamo.lowering.functions import Choices
from ipu_dynamo.passes.pipeline import prepare_to_partition
from ipu_dynamo.storage.graph_pickles import KeptGraph
from ipu_dynamo.torch_internals import (
    Wrapping,
    aot_autograd,
    backward_outside_autocast,
    default_partition,
    dynamo_input_of,
    forward_metadata,
    is_weight,
    needs_no_wrappers,
    noting_wrapping,
    outside_capture,
    plain_arguments,
    remembering_sizes,
    shape_environment,
    take_over_unsafe_views,
    traced_gradients,
    wrap_again,
)

# The positions of weights among the inputs, with the range of those that are integers.
Frozen = dict[int, Bounds | None]


@dataclass
class Parts:
    """What a compiled function can be put together from, in another process and with no tracing."""

    forward: Function
    wrapping: Wrapping | None = None  # what AOT autograd does around each call, if anything
    backward: Backward | None = None
    backward_graph: KeptGraph | None = None  # which compiled autograd traces for itself
    tiered: TieredBackward | None = None
    conditions: Sequence[Condition] = ()
    hidden_views: Sequence[int] = ()  # among the forward graph's results
    untracked_views: Sequence[int] = ()

    def join(self, module: fx.GraphModule) -> Callable[..., Any]:
        """`module` is Dynamo's graph, which runs the calls that fail a condition."""
        function: Callable[..., Any]
        if self.wrapping is None:
            function = self.forward.call
        elif self.backward is None:
            function = wrap_again(self.wrapping, self.forward)
        else:
            backward = refusing_second_order(self.backward)
            wrapped = wrap_again(
                self.wrapping, detaching(self.forward, self.hidden_views), backward, self.backward_graph
            )
            function = preparing_backward(wrapped, self.tiered)
        return provided(self.conditions, keeping_untracked(function, self.untracked_views), module)


def trace_and_compile(
    module: fx.GraphModule, example_inputs: Sequence[Any], frozen: Frozen | None, is_cached_whole: bool = False
) -> tuple[Callable[..., Any], Parts | None]:
    """The function, and its parts if they are all that it is made of. To freeze the weights, pass their bounds."""
    if cannot_be_captured(module):
        return in_eager(module), None
    choices = Choices(allows_reduced_precision=allows_reduced_precision())
    replace_calls(module)
    graph = retrace(module, example_inputs, decomposition_table())
    if graph is None or needs_host_between(graph):
        return _AotAutograd(module, example_inputs, choices, frozen, is_cached_whole).run()
    function = compile_function(graph, replace(choices, frozen=frozen or {}), is_cached_whole=is_cached_whole)
    assert isinstance(function, Function)
    return function.call, Parts(function)


def weight_bounds(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Frozen:
    inputs = module.graph.find_nodes(op="placeholder")
    return _with_bounds((number for number, node in enumerate(inputs) if is_weight(node)), example_inputs)


def _with_bounds(frozen: Iterable[int], arguments: Sequence[Any]) -> Frozen:
    with outside_capture():
        return {number: bounds_of(arguments[number]) if is_plain(arguments[number]) else None for number in frozen}


class _AotAutograd:
    """One run of AOT autograd. It calls back to have its graphs compiled, and those calls note what they find."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        choices: Choices,
        frozen: Frozen | None,
        is_cached_whole: bool,
    ) -> None:
        self._module, self._examples, self._choices, self._frozen = module, examples, choices, frozen
        self._compile = partial(compile_function, is_cached_whole=is_cached_whole)
        self._names = input_names(module.graph)
        self._addressed: set[int] = set()
        self._function: Callable[..., Any] | None = None
        self._needs_wrappers = True
        self._hidden_views: list[int] = []
        self._backward_graph: fx.GraphModule | None = None
        self._backward = _OneBackward(replace(choices, saved_strides={}), self._names)

    def run(self) -> tuple[Callable[..., Any], Parts | None]:
        module, examples, backward = self._module, self._examples, self._backward
        compile_with_aot = aot_autograd(
            inference_compiler=self._inference,
            fw_compiler=self._forward,
            bw_compiler=lambda graph, _: refusing_second_order(backward.of(graph)),
            partition_fn=self._partition,
            decompositions=decomposition_table(),
            keep_inference_input_mutations=True,
        )
        marker, has_subclasses = Marker(), differentiates_subclasses(module, examples)
        marking = nullcontext() if has_subclasses else marker.marking(module)
        try:
            with backward_outside_autocast(), _quick_sizes(examples), marking, noting_wrapping(examples) as noted:
                wrapped = compile_with_aot(module, examples)
        except Exception as error:
            if not is_tracings_own(error):
                raise
            return in_eager(module), None
        finally:
            self._examples = ()  # AOT autograd holds on to its compilers, which must not keep the arguments alive
        conditions = conditions_for_capture(module, examples, self._addressed)
        traced = traced_gradients(examples)
        if conditions is None or marker.loses_a_gradient(traced):
            return in_eager(module), None
        function = self._function
        if not self._needs_wrappers:
            assert isinstance(function, Function)
            return provided(conditions, function.call, module), Parts(function, conditions=conditions)
        tiered = None
        if self._backward_graph is not None and not has_subclasses:
            tiers = marker.tiers(self._backward_graph.graph, traced)
            if tiers is None:
                return in_eager(module), None
            tiered = backward.in_tiers(self._backward_graph, tiers) if tiers else None
            wrapped = preparing_backward(wrapped, tiered)
        parts, untracked = None, untracked_views(module.graph) if torch.is_grad_enabled() else []
        if isinstance(function, Function) and noted.wrapping is not None:
            parts = Parts(function, noted.wrapping, tiered=tiered, conditions=conditions)
            parts.hidden_views, parts.untracked_views = self._hidden_views, untracked
            if noted.backward_graph is not None:
                parts.backward, parts.backward_graph = backward.of(noted.backward_graph), backward.graph
        return provided(conditions, keeping_untracked(wrapped, untracked), module), parts

    def _partition(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        captured = self._module.graph.find_nodes(op="placeholder")
        weights = {number for number, node in enumerate(captured) if is_weight(node)}
        inputs = joint.graph.find_nodes(op="placeholder")
        prepare_to_partition(joint.graph, [node for node in inputs if dynamo_input_of(node) in weights])
        forward, backward = default_partition(joint, *args, **kwargs)
        self._backward_graph = backward
        return forward, backward

    def _note_inputs(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        name_inputs(graph.graph, self._names)
        if numbers := addressed_inputs(graph.graph):
            self._addressed.update(numbers if len(inputs) == len(self._examples) else range(len(self._examples)))

    def _inference(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._note_inputs(graph, inputs)
        frozen = self._frozen_inputs(graph, inputs)
        self._function = function = self._compile(graph, replace(self._choices, frozen=frozen))
        passes_through = len(inputs) == len(self._examples) and needs_no_wrappers(forward_metadata())
        if passes_through and isinstance(function, Function) and has_plain_tensors(self._module, self._examples):
            self._needs_wrappers = False
        return function

    def _frozen_inputs(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Frozen:
        """AOT autograd numbers them otherwise if it unpacks a tensor subclass, or merges arguments."""
        if self._frozen is None:
            return {}
        weights = sorted(set(forward_metadata().static_input_indices) - _written_inputs(graph))
        arguments = plain_arguments(self._examples)
        if len(arguments) != len(inputs):
            return _with_bounds(weights, inputs)
        known = self._frozen if all(map(operator.is_, arguments, self._examples)) else {}
        found = known | _with_bounds((number for number in weights if number not in known), arguments)
        return {number: found[number] for number in weights}

    def _forward(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._note_inputs(graph, inputs)
        forward_metadata().bw_donated_idxs = []  # we overwrite no saved tensor, so `retain_graph` need not be refused
        self._function = self._compile(
            graph, replace(self._backward.choices, first_saved=forward_metadata().num_forward)
        )
        self._hidden_views = take_over_unsafe_views()
        return detaching(self._function, self._hidden_views)


class _OneBackward:
    """AOT autograd asks for the backward function early or late. It and the stored parts get the same one."""

    def __init__(self, choices: Choices, names: Sequence[str]) -> None:
        self.choices, self._names = choices, names
        self.graph: KeptGraph | None = None

    def of(self, module: fx.GraphModule) -> Backward:
        if self.graph is None:
            name_inputs(module.graph, self._names)
            self.graph = KeptGraph(module)
            self._function = backward_function(self.graph, self.choices)
        return self._function

    def in_tiers(self, module: fx.GraphModule, tiers: list[Tier]) -> TieredBackward:
        self.of(module)
        assert self.graph is not None
        return TieredBackward(tiers, self.graph, partial(_stage_function, self.choices))


def _stage_function(choices: Choices, module: fx.GraphModule) -> Backward:
    return backward_function(KeptGraph(module), choices)


def _quick_sizes(examples: Sequence[Any]) -> AbstractContextManager[Any]:
    """Not for training, where the partitioner would find the forward and backward graphs sharing their sizes."""
    environment = shape_environment(examples)
    return nullcontext() if environment is None or torch.is_grad_enabled() else remembering_sizes(environment)


def _written_inputs(module: fx.GraphModule) -> set[int]:
    written = {
        node.args[0] for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    return {number for number, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in written}
