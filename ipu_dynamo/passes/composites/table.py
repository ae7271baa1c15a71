"""The table of our decompositions, and the decorator that fills it."""

from collections.abc import Callable
from typing import Any

from ipu_dynamo.torch_internals import OpOverload

COMPOSITES: dict[OpOverload, Callable[..., Any]] = {}


def composite(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(ops, function))
        return function

    return register
