"""The table of rules.

A rule takes a node's inputs by position and its attributes by name, so one parameter serves for an attribute that a
later opset made an input. An input arrives as its parameter is annotated: as a `Tensor`, as a `Value`, or else as
Python numbers, for which it must be known at compile time. A parameter named `call` receives the `Call`.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from torch import Tensor

from popart._errors import popart_exception
from popart._importer.graph import Node
from popart._importer.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    kinds: tuple[type | None, ...]
    keywords: frozenset[str]
    # Attributes with no bearing on the result.
    ignored: Collection[str]
    # Whether constant inputs give a constant result.
    foldable: bool
    # Whether it does arithmetic, whose result stochastic rounding applies to.
    rounds: bool

    def kind(self, position: int) -> type | None:
        return self.kinds[min(position, len(self.kinds) - 1)]


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    *op_types: str, domain: str = "", foldable: bool = True, rounds: bool = False, ignored: Collection[str] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        kinds = tuple(_kind(each.annotation) for each in parameters.values() if each.kind != each.KEYWORD_ONLY)
        for op_type in op_types:
            RULES[domain, op_type] = Rule(function, kinds or (None,), frozenset(parameters), ignored, foldable, rounds)
        return function

    return register


def find_rule(node: Node) -> Rule | None:
    return RULES.get((node.domain, node.op_type)) if node.domain or node.schema else None


def require(condition: object, message: str) -> None:
    if not condition:
        raise popart_exception(message)


def axis_of(x: Tensor, axis: int, extra: int = 0) -> int:
    """`axis`, counted from the front, among the axes of `x` and `extra` more."""
    rank = x.dim() + extra
    require(-rank <= axis < rank, f"there is no axis {axis} among {rank}.")
    return axis % rank


def single(numbers: Any) -> Any:
    """The number in an input that may be a scalar or a vector of one."""
    return single(numbers[0]) if isinstance(numbers, list) and len(numbers) == 1 else numbers


def _kind(annotation: Any) -> type | None:
    return next((kind for kind in (Tensor, Value) if annotation is kind or kind in get_args(annotation)), None)
