"""Which ATen ops are rewritten into simpler ones while a graph is traced."""

from collections.abc import Callable, Collection

import torch

from ipu_dynamo.torch_internals import OpOverload, core_aten_decompositions, decomposition_table

aten = torch.ops.aten

# Outside torch's core set, but their decompositions are as good as a rule would be.
_EXTRA = (
    *(aten.native_group_norm_backward, aten._adaptive_avg_pool2d, aten.grid_sampler_2d, aten.upsample_nearest1d),
    *(aten.upsample_nearest2d, aten.upsample_nearest3d, aten.upsample_bilinear2d, aten.upsample_bicubic2d),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad1d),
    *(aten.replication_pad2d, aten.replication_pad3d, aten.addmv, aten.dot, aten.mv, aten.linalg_vector_norm),
)


def decompositions(kept: Collection[OpOverload]) -> dict[OpOverload, Callable]:
    """Torch's decompositions, less the ops that are `kept` whole because they have a rule."""
    extra = (getattr(packet, name) for packet in _EXTRA for name in packet.overloads())
    table = dict(core_aten_decompositions()) | {
        op: decomposition_table[op] for op in extra if op in decomposition_table
    }
    return {op: rule for op, rule in table.items() if op not in kept}
