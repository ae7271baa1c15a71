"""The whole pipeline, and all that front ends use of it."""

from collections.abc import Mapping

from torch import Tensor

from ipu_dynamo.passes.decompositions import decompositions
from ipu_dynamo.passes.functionalize import Function, functionalize
from ipu_dynamo.passes.provenance import annotate, user_frame
from ipu_dynamo.plan import Compute

__all__ = ["annotate", "capture", "user_frame"]


def capture(function: Function, variables: Mapping[str, Tensor]) -> Compute:
    """Trace `function`, once and on no data, into a step of a plan.

    It is called with a dict of stand-ins that have the shape, dtype and `requires_grad` of `variables`, which may be
    meta tensors. It may change them in place and call `torch.autograd.grad`. It returns further variables to write.
    """
    return functionalize(function, variables, decompositions(()))
