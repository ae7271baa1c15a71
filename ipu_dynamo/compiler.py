"""The whole pipeline, and all that front ends use of it.

The lowering and the device are imported where they are first needed, which keeps importing a front end quick.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, fx

from ipu_dynamo.collector import collector_paused
from ipu_dynamo.passes.functionalize import Function, functionalize
from ipu_dynamo.passes.layouts import state_orders
from ipu_dynamo.passes.pipeline import duplicate, optimize
from ipu_dynamo.passes.provenance import annotate, user_frame, user_line, user_source
from ipu_dynamo.plan import Compute, Plan, walk
from ipu_dynamo.torch_internals import FakeTensorMode, OpOverload, outside_capture

if TYPE_CHECKING:
    from ipu_dynamo.device.executable import Executable as Executable
    from ipu_dynamo.lowering.functions import Choices
    from ipu_dynamo.program import Interface, Program

__all__ = ["annotate", "capture", "compile_graph", "compile_plan", "user_frame", "user_line", "user_source"]

_STACK_DEPTH = 10_000  # a fused expression is built by one Python call inside another


@functools.cache
def decomposition_table() -> dict[OpOverload, Callable]:
    from ipu_dynamo.lowering.rules import RULES
    from ipu_dynamo.passes.decompositions import decompositions

    return decompositions(kept=RULES)


def capture(function: Function, variables: Mapping[str, Tensor]) -> Compute:
    """Trace `function`, once and on no data, into a step of a plan.

    It is called with a dict of stand-ins that have the shape, dtype and `requires_grad` of `variables`, which may be
    meta tensors. It may change them in place and call `torch.autograd.grad`. It returns further variables to write.
    """
    with collector_paused():
        return functionalize(function, variables, decomposition_table())


def compile_plan(plan: Plan) -> Executable:
    from ipu_dynamo.device.executable import Executable
    from ipu_dynamo.lowering.plans import lower_plan

    FakeTensorMode.cache_clear()  # tracing is over, and this would keep every op and shape that it saw for good
    with _compiling():
        steps = dict.fromkeys(step for step in walk(plan.steps) if isinstance(step, Compute))
        graphs = {step: _stamped_copy(step.graph, number) for number, step in enumerate(steps)}
        may_train = any(name in plan.state for step in steps for name in step.writes)
        for module in graphs.values():
            optimize(module, may_train)
        return Executable(lower_plan(plan, graphs, state_orders(plan, graphs)), plan)


def compile_graph(module: fx.GraphModule, choices: Choices) -> tuple[Program, Interface]:
    """Compile an ATen graph whose only mutations are `copy_`s to its inputs, as AOT autograd gives them."""
    from ipu_dynamo.lowering.functions import lower_function
    from ipu_dynamo.passes.signature import extract_signature

    with _compiling():
        module = _stamped_copy(module, 0)
        signature = extract_signature(module.graph, choices.first_saved, choices.arriving_strides)
        optimize(module)
        return lower_function(module, signature, choices)


def _stamped_copy(module: fx.GraphModule, number: int) -> fx.GraphModule:
    """Kernels name the nodes that they came from by these stamps."""
    for path, part in module.named_modules(prefix=str(number)):
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            node.meta["origin"] = f"{path}.{node.name}"
    return duplicate(module)


@contextmanager
def _compiling() -> Iterator[None]:
    from ipu_dynamo.lowering.llvm.code import COMPILING

    decomposition_table()  # loads the rules
    with COMPILING, outside_capture(), collector_paused():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _STACK_DEPTH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
