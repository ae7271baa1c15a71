"""The torch functions that are traced as versions of our own, because what torch would make of them is slow."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ipu_dynamo.replacements import attention, recurrent

__all__ = ["REPLACEMENTS", "replace_calls"]

REPLACEMENTS: dict[Any, Callable] = attention.REPLACEMENTS | recurrent.REPLACEMENTS


def replace_calls(module: fx.GraphModule) -> None:
    """Make the swap in a graph from Dynamo, and in those of its checkpoints and branches."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [node for node in part.graph.nodes if node.op == "call_function" and node.target in REPLACEMENTS]
            for node in calls:
                node.target = REPLACEMENTS[node.target]
            if calls:
                part.recompile()
