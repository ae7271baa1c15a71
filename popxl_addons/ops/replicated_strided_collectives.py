"""Older names for collectives over groups with a stride."""

from popxl import ReplicaGrouping, Tensor
from popxl.ops import collectives
from popxl_addons.ops import replicated_all_reduce_TP as halves

__all__ = [
    "replicated_all_gather_strided", "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_identical_grad_inputs", "replicated_all_reduce_strided_identical_inputs",
    "replicated_reduce_scatter_strided",
]  # fmt: skip

replicated_all_reduce_strided = collectives.replicated_all_reduce
replicated_all_reduce_strided_identical_inputs = halves.replicated_all_reduce_identical_inputs
replicated_all_reduce_strided_identical_grad_inputs = halves.replicated_all_reduce_identical_grad_inputs
replicated_reduce_scatter_strided = collectives.replicated_reduce_scatter


def replicated_all_gather_strided(t: Tensor, group: ReplicaGrouping) -> Tensor:
    """Flat, unless `t` is a shard with a `meta_shape`."""
    return collectives.replicated_all_gather(t if t.meta_shape else t.flatten(), group=group)
