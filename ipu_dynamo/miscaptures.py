"""Graphs whose writes in place AOT autograd gets wrong. They run in eager, as one host call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ipu_dynamo.device.counters import report_host_call
from ipu_dynamo.passes.provenance import user_source
from ipu_dynamo.torch_internals import forward_metadata, pytree

HOST_CALL = "whole graph"

# A write through one of these reaches the base by the view's gradient formula, which loses the rest of the base.
_LOSSY_VIEWS = {"unfold", "expand", "expand_as", "broadcast_to"}
_ASSIGNMENTS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
_NOT_WRITES = {"and_", "or_", "requires_grad_"}


def writes_through_a_lossy_view(module: fx.GraphModule) -> bool:
    """`module` is Dynamo's graph."""
    views: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        name, source = getattr(node.target, "__name__", str(node.target)), next(iter(node.all_input_nodes), None)
        is_write = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES)
        if is_write and source in views:
            return True
        if source and (name in _LOSSY_VIEWS or source in views) and _storages(node) & _storages(source):
            views.add(node)
    return False


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    values = pytree.tree_leaves(node.meta.get("example_value"))
    return {StorageWeakRef(value.untyped_storage()) for value in values if _is_strided(value)}


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    source = next(filter(None, map(user_source, module.graph.nodes)), "")

    def run(*args: Any) -> Any:
        start = time.monotonic()
        results = module(*args)
        report_host_call(HOST_CALL, source, start, time.monotonic())
        return results

    return run


def guard_miscaptures(
    module: fx.GraphModule, examples: Sequence[Any], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    """`compiled` is what AOT autograd has just made of `module`.

    It merges changed arguments that overlap in memory into one. It then rebuilds returned views from the wrong tensor,
    and nothing checks that a later call's arguments overlap in the same way.
    """
    metadata = forward_metadata()
    if metadata is None:
        return compiled
    is_merged = len(metadata.input_info) < len(examples)
    if _misplaces_a_result(metadata) or (is_merged and metadata.num_outputs_aliased_to_inputs):
        return in_eager(module)
    if not is_merged:
        return compiled
    traced, eager = _places(examples), in_eager(module)
    return lambda *args: (compiled if _places(args) == traced else eager)(*args)


def _misplaces_a_result(metadata: Any) -> bool:
    """Arguments that are changed after the graph has run shift the results, but not one that is a changed argument."""
    returned = [metadata.input_info[out.base_idx] for out in metadata.output_info if out.output_type.name == "is_input"]
    is_changed_inside = any(argument.mutation_type.name == "MUTATED_IN_GRAPH" for argument in returned)
    return is_changed_inside and metadata.num_mutated_inp_runtime_indices > 0


def _places(args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """For each tensor that shares a storage: the first that does, the storage's size, and its own offset in it."""
    tensors = list(filter(_is_strided, args))
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (addresses.index(address), tensor.untyped_storage().nbytes(), tensor.storage_offset())
        if addresses.count(address) > 1
        else ()
        for tensor, address in zip(tensors, addresses)
    ]
