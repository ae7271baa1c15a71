"""Run `forward` once, on stand-ins for one micro-batch, and keep it and its backward pass as a graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipu_dynamo.capture.control_flow.guarding import guard_gradients
from ipu_dynamo.capture.functionalize import capture
from ipu_dynamo.ir.plan import Compute, Spec
from ipu_dynamo.ir.symbols import condition_on, new_symbols, symbol_name
from ipu_dynamo.locks import fork_safe_lock
from ipu_dynamo.overrides import on_this_thread
from ipu_dynamo.training.recomputation import recompute
from ipu_dynamo.training.variables import LOSS_SCALE
from poptorch import _names as names
from poptorch import _torch_internals as internals
from poptorch._errors import located
from poptorch._micro_batches import Batching
from poptorch._tracing import observers, sparse
from poptorch._tracing.arguments import Call
from poptorch._tracing.backward import backward
from poptorch._tracing.boundary import as_left_by_forward, check_arguments, check_readable, check_results
from poptorch._tracing.context import TraceState
from poptorch._tracing.entries import FORWARD, Entry, signature_of
from poptorch._tracing.graphs import is_constant, written_nodes
from poptorch._tracing.hooks import compile_hooks
from poptorch._tracing.interception import Interception, readable
from poptorch._tracing.modules import following_modules, substituted, without_leftovers
from poptorch._tracing.overlap import check_overlap
from poptorch._tracing.prepacked import packed_stand_ins
from poptorch._tracing.sizes import FIXED, RunTimeSizes
from poptorch._tracing.trees import Tree, flatten
from poptorch._tracing.wrappers import wrapped_stand_ins
from poptorch.options import Options

# Only one model is traced at a time: `forward` may set attributes of its modules, and compile hooks may patch anything.
_one_at_a_time = fork_safe_lock()


class Captured(NamedTuple):
    # Reads weights, inputs and the loss scale; writes outputs, gradients, the loss and what changed in place.
    compute: Compute
    symbols: tuple[torch.SymInt, ...]


@dataclass
class Traced:
    """A model as a graph of one micro-batch. It is all that a saved executable needs of the model's code."""

    # Lazy, since a saved graph is read only if the saved machine code cannot be used.
    captured: Callable[[], Captured]
    training: bool
    batching: Batching
    arguments: Tree
    # The whole call's tensors, by their paths among the arguments. Run-time sizes have their examples' values.
    inputs: dict[str, Spec]
    results: Tree
    # For each output, whether it is the same on every run.
    constant_outputs: list[bool]
    # Parameters and buffers as one replica holds them.
    weights: dict[str, Spec]
    # For weights that differ among replicas, the group of each replica.
    groups: dict[str, tuple[int, ...]]
    # The IPU of each pipeline stage along `forward`.
    route: list[int]
    host_functions: list[Any] = field(default_factory=list)
    entry: str = FORWARD.name
    sizes: RunTimeSizes = FIXED
    # The source of a predicate on the run-time sizes: whether this trace is valid for them.
    condition: str = "lambda: True"

    @property
    def compute(self) -> Compute:
        return self.captured().compute

    def chunk_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: self.batching.chunk_shape(spec.shape, path) for path, spec in self.inputs.items()}

    def symbolic_inputs(self, symbols: Sequence[Any]) -> list[Spec]:
        """One micro-batch of each input, with these for the run-time sizes."""
        shapes = self.sizes.shapes(list(self.chunk_shapes().values()), symbols)
        return [Spec(shape, spec.dtype) for shape, spec in zip(shapes, self.inputs.values())]


def trace_model(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    groups: dict[str, tuple[int, ...]],
    call: Call,
    options: Options,
    training: bool,
    original: nn.Module,
    entry: Entry = FORWARD,
    sizes: RunTimeSizes = FIXED,
) -> Traced:
    """`model` is a shallow copy of `original`, to which its `forward` may still refer."""
    weights = without_leftovers(model, weights)
    channels: dict[int, int] = {}
    with _one_at_a_time, compile_hooks():
        while True:
            known = len(channels)
            traced = _trace_once([model, original], weights, groups, call, options, training, channels, entry, sizes)
            if len(channels) == known:  # Otherwise this trace only found the sizes of observers' buffers.
                return traced


def _trace_once(
    roots: list[nn.Module],
    weights: Mapping[str, Tensor],
    groups: dict[str, tuple[int, ...]],
    call: Call,
    options: Options,
    training: bool,
    channels: dict[int, int],
    entry: Entry,
    sizes: RunTimeSizes,
) -> Traced:
    model = roots[0]
    batching, signature = Batching.of(options), signature_of(entry.name, model)
    arguments, inputs = flatten(signature.bind(call))
    check_arguments(arguments, inputs, [*weights.values(), *roots, *model.modules()])
    specs = {
        name: Spec((channels[id(tensor)],), tensor.dtype)
        if id(tensor) in channels
        else _replica_spec(name, tensor, groups.get(name), training)
        for name, tensor in weights.items()
    }
    variables = {
        names.weight(name): spec.meta(training and weights[name].requires_grad) for name, spec in specs.items()
    }
    symbols, shapes = new_symbols(sizes.examples), [batching.chunk_shape(t.shape, path) for path, t in inputs]
    for index, ((_, tensor), shape) in enumerate(zip(inputs, sizes.shapes(shapes, symbols))):
        variables[names.input(index)] = Spec(shape, tensor.dtype).meta()
    if training:
        variables[LOSS_SCALE] = Spec((), torch.float32).meta()
    trace = TraceState(options, training)
    results: list[Tree] = []

    def run(live: dict[str, Tensor]) -> dict[str, Tensor]:
        by_name = {name: live[names.weight(name)] for name in weights}
        stand_ins = {id(tensor): by_name[name] for name, tensor in weights.items()}
        stand_ins = wrapped_stand_ins(model, stand_ins, training) | packed_stand_ins(model, by_name)
        chunks = [live[names.input(index)] for index in range(len(inputs))]
        sparse.mark_like(zip([*chunks, *by_name.values()], [*(tensor for _, tensor in inputs), *weights.values()]))
        spelt = signature.respell(arguments.build(iter(chunks)), like=call)
        overrides = internals.traceable_torch(trace.begin_segment) + observers.overrides_for(model, channels)
        with trace.active(), torch.set_grad_enabled(training), on_this_thread(overrides), substituted(roots, stand_ins):
            interception = Interception(trace, stand_ins)
            with (
                following_modules(model, trace),
                internals.saving_values() if training else nullcontext(),
                interception,
            ):
                tree, outputs = flatten(entry.function(model, *spelt.args, **spelt.kwargs))
            interception.check_selections()
            check_results(tree, [*roots, *model.modules()])
            results.append(tree)
            tensors = [stand_ins.get(id(tensor), tensor) for _, tensor in outputs]
            trace.dynamic_views.refresh([*tensors, *live.values()])
            check_overlap(trace, tensors)
            written = {
                names.output(i): t if internals.is_traced(t) else readable(t).clone() for i, t in enumerate(tensors)
            }
            return written | (backward(trace, live, weights, interception) if training else {})

    compute = capture(run, variables)
    # Objects without tensors are checked on every call against their state from now, which `forward` may have changed.
    arguments = as_left_by_forward(signature.bind(call))
    if training:
        guard_gradients(compute.graph, seeds=[compute.reads.index(LOSS_SCALE)])
    if trace.notes["segment"] and training:
        # The last segment is not recomputed, since the backward pass starts with it.
        recompute(compute, set(map(names.weight, weights)), kept_segment=trace.notes["segment"])
    constant = [is_constant(node) for name, node in written_nodes(compute).items() if names.is_output(name)]
    input_specs = {
        path: Spec(batching.whole_shape(shape), tensor.dtype)
        for (path, tensor), shape in zip(inputs, sizes.shapes(shapes, sizes.examples))
    }
    return Traced(
        partial(Captured, compute, symbols),
        training,
        batching,
        arguments,
        input_specs,
        results[0],
        constant,
        specs,
        groups,
        trace.route,
        trace.host_functions,
        entry.name,
        sizes,
        f"lambda {', '.join(map(symbol_name, symbols))}: {condition_on(symbols)}",
    )


def _replica_spec(name: str, tensor: Tensor, groups: tuple[int, ...] | None, training: bool) -> Spec:
    if nn.parameter.is_lazy(tensor):
        raise located(f"{name} has no values yet.", "Call a lazy model once on the host.")
    check_readable(name, tensor)
    if tensor.layout != torch.strided and tensor.requires_grad and training:
        raise located(
            f"{name} is a sparse parameter, and the device would train its zeros too.",
            "Make its values a dense parameter, and build the matrix in forward with torch.sparse_coo_tensor.",
        )
    if groups is None:
        return Spec.of(tensor)
    if tensor.shape[:1] != (max(groups) + 1,):
        raise located(
            f"{name} has the shape {list(tensor.shape)}, but its replicas form {max(groups) + 1} groups.",
            "Give it a first dimension with one entry for each group.",
        )
    return Spec(tuple(tensor.shape[1:]), tensor.dtype)
