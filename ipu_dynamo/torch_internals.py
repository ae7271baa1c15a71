"""The private PyTorch names that the compiler relies on, gathered so that an upgrade has one place to look."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd as core_aten_decompositions
from torch._decomp import decomposition_table
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as outside_capture

__all__ = [
    "DATA_DEPENDENT",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "aot_autograd",
    "assert_size_stride",
    "attach_graph",
    "core_aten_decompositions",
    "decomposition_table",
    "default_partition",
    "empty_strided",
    "forward_metadata",
    "latest_value",
    "needs_effect_token",
    "node_of",
    "outside_capture",
    "profiler_is_on",
    "python_text",
    "pytree",
    "quiet_fake_tensors",
    "reparametrize_module",
    "reporting_compilation",
    "schema",
    "size_hint",
    "tracer",
]


# What tracing raises for an op that needs the values of a tensor.
DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
profiler_is_on = torch._C._autograd._profiler_enabled


# These import on first use: Dynamo and SymPy take over a second to load.


def aot_autograd(**settings: Any) -> Any:
    from torch._dynamo.backends import common

    return common.aot_autograd(**settings)


def default_partition(*args: Any, **kwargs: Any) -> Any:
    from torch._functorch import partitioners

    return partitioners.default_partition(*args, **kwargs)


def python_text(expression: Any) -> str:
    """A symbolic size as Python source."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def size_hint(size: Any) -> int:
    """A size's value when its graph was traced, or a guess. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import optimization_hint

    return optimization_hint(size)


def needs_effect_token(op: Any) -> bool:
    from torch._higher_order_ops import effects

    return effects.has_effects(op)


def forward_metadata() -> Any:
    """What AOT autograd knows about the inputs and outputs of the graph that it is compiling."""
    return TracingContext.get().fw_metadata


def attach_graph(module: torch.fx.GraphModule, graph: torch.fx.Graph) -> None:
    """`module.graph = graph`, without the time that generating its Python code takes."""
    module._graph, graph.owning_module = graph, module


def latest_value(tensor: torch.Tensor) -> torch.Tensor:
    """The traced value behind a functional tensor, after all writes to it and to its aliases."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    torch._sync(tensor)
    return tensor.from_functional()


def tracer() -> Any:
    """The tracer of the running capture."""
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """The node that holds a tensor's present value, if the running capture has one."""
    slot = proxy_tensor.get_proxy_slot(latest_value(tensor), tracer(), None)
    return None if slot is None else slot.proxy.node


@contextmanager
def reporting_compilation() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries skip their data-dependent shortcuts."""
    with torch.compiler._compile_session_context():
        yield


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error that they raise."""
    logger = logging.getLogger(FakeTensor.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema
