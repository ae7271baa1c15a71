"""Graphs that change their arguments in ways that AOT autograd gets wrong. They run in eager, as one host call.

It merges changed arguments that overlap in memory into one. It then rebuilds returned views from the wrong tensor, and
nothing checks that a later call's arguments overlap in the same way.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.device.counters import report_host_call
from ipu_dynamo.passes.provenance import user_source
from ipu_dynamo.torch_internals import forward_metadata

HOST_CALL = "whole graph"


def guard_miscaptures(
    module: fx.GraphModule, examples: Sequence[Any], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    """`compiled` is what AOT autograd has just made of `module`."""
    metadata = forward_metadata()
    if metadata is None:
        return compiled
    is_merged = len(metadata.input_info) < len(examples)
    is_wrong = _misplaces_a_result(metadata) or (is_merged and metadata.num_outputs_aliased_to_inputs)
    if not (is_merged or is_wrong):
        return compiled
    traced = _places(examples)
    source = next(filter(None, map(user_source, module.graph.nodes)), "")

    def run(*args: Any) -> Any:
        if not is_wrong and _places(args) == traced:
            return compiled(*args)
        start = time.monotonic()
        results = module(*args)
        report_host_call(HOST_CALL, source, start, time.monotonic())
        return results

    return run


def _misplaces_a_result(metadata: Any) -> bool:
    """Arguments that are changed after the graph has run shift the results, but not one that is a changed argument."""
    returned = [metadata.input_info[out.base_idx] for out in metadata.output_info if out.output_type.name == "is_input"]
    is_changed_inside = any(argument.mutation_type.name == "MUTATED_IN_GRAPH" for argument in returned)
    return is_changed_inside and metadata.num_mutated_inp_runtime_indices > 0


def _places(args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """For each tensor that shares a storage: the first that does, the storage's size, and its own offset in it."""
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.layout == torch.strided]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (addresses.index(address), tensor.untyped_storage().nbytes(), tensor.storage_offset())
        if addresses.count(address) > 1
        else ()
        for tensor, address in zip(tensors, addresses)
    ]
