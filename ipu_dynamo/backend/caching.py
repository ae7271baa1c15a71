"""Compiled functions in the disk cache, under Dynamo's own graph, so that a known one is not even traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ipu_dynamo.backend.tracing import trace_and_compile, weight_bounds
from ipu_dynamo.capture.dynamo.keys import tracing_key
from ipu_dynamo.compiler import cache_entry
from ipu_dynamo.device.program_cache import read, write
from ipu_dynamo.torch_internals import SizeGuards, tracing_shape_environment


def through_cache(module: fx.GraphModule, example_inputs: Sequence[Any], freeze: bool) -> Callable[..., Any]:
    """Tracing may guard on sizes. An entry has those guards, and Dynamo gets them again when it is read."""
    frozen = weight_bounds(module, example_inputs) if freeze else None
    entry = cache_entry(lambda: (tracing_key(module, example_inputs), frozen), len(module.graph.nodes))
    if entry is None:
        return trace_and_compile(module, example_inputs, frozen)[0]
    guards = SizeGuards(tracing_shape_environment())
    if (found := read(entry)) is not None:
        parts, added = found
        if guards.replay(added):
            return parts.join(module)
    function, parts = trace_and_compile(module, example_inputs, frozen, is_cached_whole=True)
    if parts is None:
        return function
    if (added := guards.added()) is not None:
        write(entry, (parts, added))
    return parts.join(module)  # unlike AOT autograd's own function, it does not begin by copying the backward graph
