"""How each op is lowered, one file for each family. Importing a file registers its rules."""

from ipu_dynamo.lowering.registry import RULES
from ipu_dynamo.lowering.rules import (  # noqa: F401
    adaptive_pooling,
    arithmetic,
    attention,
    bessel,
    collectives,
    complex_numbers,
    control_flow,
    convolution,
    creation,
    ctc,
    fourier,
    functions,
    indexing,
    joining,
    matmul,
    normalization,
    ordering,
    padding,
    polynomials,
    pooling,
    random,
    reductions,
    resizing,
    sampling,
    special,
    views,
)

__all__ = ["RULES"]
