"""How each op is lowered, one file for each family. Importing a file registers its rules."""

from ipu_dynamo.lowering.rules import (  # noqa: F401
    arithmetic,
    attention,
    collectives,
    control_flow,
    convolution,
    creation,
    functions,
    indexing,
    joining,
    matmul,
    normalization,
    pooling,
    random,
    reductions,
    views,
)
