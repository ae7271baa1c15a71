"""Vector versions of the common math functions, within four ulp, keeping NaN and infinity.

A function that is not here calls C's math library lane by lane.
"""

import torch

from ipu_dynamo.codegen.loops.elementary import (
    activations,
    arcs,
    bfloat16,
    complex_numbers,
    derived,
    float32,
    float64,
    widened,
)
from ipu_dynamo.codegen.loops.expressions import Apply, Expr, library_call

__all__ = ["expansion_of"]

_FUNCTIONS = {
    torch.float32: float32.FUNCTIONS | activations.FUNCTIONS | arcs.FUNCTIONS | widened.FUNCTIONS | derived.FUNCTIONS,
    torch.float64: float64.FUNCTIONS | widened.FOR_FLOAT32 | derived.FUNCTIONS,
}


def expansion_of(node: Apply) -> Expr | None:
    """The op in terms of simpler ones, if it has such a form."""
    if node.operands[-1].dtype.is_complex:
        return complex_numbers.expansion_of(node)
    if node.op == "function":
        rule = _FUNCTIONS[node.dtype].get(node.detail)
        return library_call(node.detail, *node.operands) if rule is None else rule(*node.operands)
    if node.op == "cast" and node.dtype == torch.bfloat16:
        return bfloat16.from_float(node.operands[0])
    if node.op == "cast" and node.operands[0].dtype == torch.bfloat16:
        return bfloat16.to_float(node.operands[0])
    return None
