"""AOT autograd, which splits a graph into a forward and a backward one and wraps the two."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch._guards import TracingContext

from ipu_dynamo.overrides import on_this_thread


def aot_autograd(**settings: Any) -> Any:
    from torch._dynamo.backends import common

    return common.aot_autograd(**settings)


def default_partition(*args: Any, **kwargs: Any) -> Any:
    from torch._functorch import partitioners

    return partitioners.default_partition(*args, **kwargs)


def forward_metadata() -> Any:
    """What AOT autograd knows about the inputs and outputs of the graph that it is compiling."""
    return TracingContext.get().fw_metadata


class Aliasing(NamedTuple):
    """The writes and views that AOT autograd found in a graph. Arguments go by their positions."""

    arguments: int  # fewer than Dynamo's graph has, if it merged some that overlap
    written: set[int]
    viewed: set[int]  # a result is a view of each
    viewed_symbolically: set[int]  # by a view that is rebuilt from symbolic strides, and not by replaying its ops
    returns_an_alias: bool  # an argument, or a view of one
    returns_one_written_inside: bool  # the graph itself writes to an argument that it returns
    writes_afterwards: bool  # AOT autograd changes some argument after the graph has run


def traced_aliasing() -> Aliasing | None:
    """Of the graph that AOT autograd has just compiled."""
    metadata = forward_metadata()
    if metadata is None:
        return None
    inputs, outputs = metadata.input_info, metadata.output_info
    views = [out for out in outputs if out.output_type.name == "alias_of_input"]
    returned = [inputs[out.base_idx] for out in outputs if out.output_type.name == "is_input"]
    return Aliasing(
        len(inputs),
        {number for number, argument in enumerate(inputs) if argument.mutates_data},
        {out.base_idx for out in views},
        {out.base_idx for out in views if out.view_meta_sequence is None},
        metadata.num_outputs_aliased_to_inputs > 0,
        any(argument.mutation_type.name == "MUTATED_IN_GRAPH" for argument in returned),
        metadata.num_mutated_inp_runtime_indices > 0,
    )


class TracedGradients(NamedTuple):
    """What the backward graph takes gradients of, by position. Other results are made again outside it, as views."""

    arguments: list[int]  # those that are changed
    results: list[int]
    bases: list[int]  # for each base of views that is not returned itself, the first of those views
    never_sent: list[int]  # among the gradients: those of changed leaves, which stay leaves


def traced_gradients(examples: Sequence[Any]) -> TracedGradients:
    """Of the graph that AOT autograd has just compiled. No argument is named if it merged some."""
    metadata = forward_metadata()
    if metadata is None:
        return TracedGradients([], [], [], [])
    inputs = metadata.input_info if len(metadata.input_info) == len(examples) else []
    changed = [
        number
        for number, each in enumerate(inputs)
        if each.mutation_type.name == "MUTATED_OUT_GRAPH" and each.mutates_data and each.requires_grad
    ]
    leaves = [number for number in changed if examples[number].is_leaf and examples[number].requires_grad]
    kinds = {n: out.output_type.name for n, out in enumerate(metadata.output_info) if out.requires_grad}
    return TracedGradients(
        [number for number in changed if number not in leaves],
        [n for n, kind in kinds.items() if kind in ("non_alias", "unsafe_view_alias", "custom_function_view")],
        [n for n, kind in kinds.items() if kind == "alias_of_intermediate_save_as_output"],
        list(map(changed.index, leaves)),
    )


def take_over_unsafe_views() -> list[int]:
    """Keep AOT autograd from calling `_unsafe_view`. Gives the forward graph's results that must not be views."""
    metadata = forward_metadata()
    if _has_subclasses(metadata.subclass_fw_graph_out_meta):  # whose parts shift the positions
        return []
    outputs = metadata.output_info
    fresh = [n for n, out in enumerate(outputs) if out.output_type.name in ("non_alias", "unsafe_view_alias")]
    bases = range(len(outputs), len(outputs) + metadata.num_intermediate_bases)
    metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    return [first + n for n in fresh if outputs[n].requires_grad] + [first + n for n in bases]


def _has_subclasses(descriptions: Sequence[Any]) -> bool:
    return any(type(each).__name__ != "PlainTensorMeta" for each in descriptions)


def is_tangent(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a backward graph is a gradient. The tokens that order effects have the same prefix."""
    return placeholder.name.startswith("tangents") and "token" not in placeholder.name


def saved_by(node: Any) -> list[Any]:
    """The inputs of a backward graph that come before its gradients, from the autograd node of one call."""
    return [*node.symints, *node.saved_tensors, *node._tensors_no_vc_check, *node.opaque_objects]


def needs_no_wrappers(metadata: Any) -> bool:
    """Whether AOT autograd would do nothing around a call of this inference graph but pass the tensors on."""
    return not (
        any(each.mutates_data or each.mutates_metadata for each in metadata.input_info)
        or metadata.num_outputs_aliased
        or metadata.num_intermediate_bases
        or metadata.dynamic_outputs
        or metadata.tokens
        or metadata.grad_enabled_mutation is not None
    )


def take_boxed_arguments(function: Any) -> None:
    """Tell AOT autograd to pass the arguments as one list, which the function may empty to free them."""
    function._boxed_call = True


def backward_outside_autocast() -> AbstractContextManager[Any]:
    """Trace backward passes as PyTorch says to run them, unless the user has described an autocast for them.

    By default they inherit the forward pass's, which narrows the gradients of a region that had switched it off.
    """
    from torch._functorch import config

    chosen = config.backward_pass_autocast
    return config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


def without_autograd_cache() -> AbstractContextManager[Any]:
    """`aot_compile` switches AOT autograd's own cache on, whose keys do not tell one backend from another."""
    from torch._functorch import config

    return config.patch(force_autograd_cache=False, force_non_lazy_backward_lowering=False)


class Wrapping(NamedTuple):
    """What AOT autograd builds its wrappers from. They apply writes, rebuild views and record the backward pass."""

    metadata: Any
    disables_autocast: bool
    training: Any = None  # its description of the autograd function, less the graphs


@dataclasses.dataclass
class NotedWrapping:
    wrapping: Wrapping | None = None  # stays None if it is more than `wrap_again` can make
    backward_graph: torch.fx.GraphModule | None = None


@contextmanager
def noting_wrapping(example_inputs: Sequence[Any]) -> Iterator[NotedWrapping]:
    """Run AOT autograd within it. Its own cache would note the same, but prints and copies every graph to do so."""
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

    noted, specs, post_compile = NotedWrapping(), [], AOTDispatchAutograd.post_compile

    def note(spec: Any) -> Any:
        specs.append(spec)
        return post_compile(spec)

    with on_this_thread([(AOTDispatchAutograd, "post_compile", note)]):
        yield noted
    context = TracingContext.try_get()
    if context is None or context.guards_context.aotautograd_guards:
        return
    metadata = context.fw_metadata
    if not metadata or len(metadata.input_info) != len(example_inputs):
        return
    has_subclasses = _has_subclasses([*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta])
    if has_subclasses or metadata.tokens or metadata.is_rng_op_functionalized or len(specs) > 1:
        return
    noted.wrapping = Wrapping(metadata, torch._C._is_any_autocast_enabled())
    for spec in specs:
        dropped = ("compiled_fw_func", "compiled_bw_func", "lazy_backward_info", "bw_compiler", "aot_config")
        training = dataclasses.replace(spec, **dict.fromkeys(dropped))
        noted.wrapping = noted.wrapping._replace(training=training)
        noted.backward_graph = spec.lazy_backward_info.bw_module


def wrap_again(
    wrapping: Wrapping, forward: Callable, backward: Callable | None = None, backward_graph: Callable | None = None
) -> Callable[..., Any]:
    """The function that AOT autograd would make of these, which take boxed arguments."""
    from torch._functorch._aot_autograd import runtime_wrappers as wrappers
    from torch._functorch._aot_autograd.schemas import AOTConfig

    config = AOTConfig(None, None, None, None, num_params_buffers=0, aot_id=0, keep_inference_input_mutations=True)
    if wrapping.training is None:
        wrapper = wrappers.RuntimeWrapper([], trace_joint=False, disable_amp=wrapping.disables_autocast)
        boxed = wrapper.post_compile(forward, config, runtime_metadata=wrapping.metadata)
    else:
        spec = dataclasses.replace(
            wrapping.training,
            compiled_fw_func=forward,
            compiled_bw_func=torch.compiler.disable(backward),
            lazy_backward_info=wrappers.CachedAutogradLazyBackwardCompileInfo(backward_graph),  # type: ignore[arg-type]
            aot_config=config,
        )
        boxed = wrappers.AOTDispatchAutograd.post_compile(spec)
    return lambda *args: boxed(list(args))
