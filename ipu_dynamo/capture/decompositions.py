"""Which ATen ops are rewritten into simpler ones while a graph is traced."""

import functools
from collections.abc import Callable

import torch

from ipu_dynamo.torch_internals import OpOverload, all_decompositions, core_aten_decompositions

aten = torch.ops.aten

# Outside torch's core set, but their decompositions are as good as a rule would be.
_EXTRA = (
    aten._batch_norm_with_update,
    *(aten._batch_norm_with_update_functional, aten._batch_norm_no_update, aten.batch_norm_backward),
    *(aten.addmv, aten.linalg_vector_norm, aten.dist, aten.ldexp, aten.tril_indices, aten.triu_indices),
    *(aten.narrow_copy, aten.permute_copy, aten.unbind_copy, aten.view_copy, aten.as_strided_copy),
    *(aten.exponential, aten.cauchy, aten.log_normal, aten.rrelu_with_noise_backward),
)


def decomposition_table() -> dict[OpOverload, Callable]:
    """Our decompositions, and torch's for the ops that have no lowering rule."""
    # Imported here, since they take long to load and importing a front end should be quick.
    from ipu_dynamo.capture.composites.quantised import pt2e_composites

    return _for_builtin_ops() | pt2e_composites()


@functools.cache
def _for_builtin_ops() -> dict[OpOverload, Callable]:
    from ipu_dynamo.capture.composites import COMPOSITES
    from ipu_dynamo.lowering.rules import RULES

    overloads = (getattr(packet, name) for packet in _EXTRA for name in packet.overloads())
    extra = {op: all_decompositions[op] for op in overloads if op in all_decompositions}
    table: dict = core_aten_decompositions() | extra
    return {op: rule for op, rule in table.items() if op not in RULES} | COMPOSITES
