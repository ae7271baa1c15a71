"""The private PyTorch names that the compiler relies on, gathered so that an upgrade has one place to look."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as outside_capture

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "core_aten_decompositions",
    "decomposition_table",
    "enable_python_dispatcher",
    "latest_value",
    "outside_capture",
    "pytree",
    "reparametrize_module",
    "reporting_compilation",
    "schema",
]


def latest_value(tensor: torch.Tensor) -> torch.Tensor:
    """The traced value behind a functional tensor, after all writes to it and to its aliases."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    torch._sync(tensor)
    return tensor.from_functional()


@contextmanager
def reporting_compilation() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries skip their data-dependent shortcuts."""
    with torch.compiler._compile_session_context():
        yield


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema
