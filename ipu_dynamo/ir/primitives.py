"""The few operators that the device adds to ATen. Called outside a capture, they act as on a single replica."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["all_gather", "all_reduce", "check", "opaque", "replica_index", "seeded_uniform"]

_library = torch.library.Library("ipu_dynamo", "FRAGMENT")
_library.define("opaque(Tensor x) -> Tensor")
_library.define("row_major(Tensor x) -> Tensor")  # stored so, where `contiguous` leaves the choice to the compiler
_library.define("replica_index(Tensor like) -> Tensor")
_library.define("all_reduce(Tensor x, str reduction, int[] members, int group_size) -> Tensor")
_library.define("all_gather(Tensor x, int[] members, int group_size) -> Tensor")
_library.define("seeded_uniform(Tensor seed, SymInt[] shape) -> Tensor")
_library.define("sum_ranges(Tensor terms, Tensor starts, Tensor stops) -> Tensor")
_DROPOUT = "Tensor? mask, Tensor seed, float dropout, bool is_causal, float? scale"
_ATTENDED = "Tensor query, Tensor key, Tensor value"
_library.define(f"attention_with_dropout({_ATTENDED}, {_DROPOUT}) -> (Tensor, Tensor)")
_library.define(
    f"attention_with_dropout_backward(Tensor upstream, {_ATTENDED}, Tensor out, Tensor logsumexp, {_DROPOUT})"
    " -> (Tensor, Tensor, Tensor)"
)
_ALIGNED = "Tensor log_probs, Tensor targets, Tensor frames, Tensor lengths, int blank"
_library.define(f"ctc({_ALIGNED}) -> (Tensor, Tensor)")
_library.define(f"ctc_backward(Tensor start, Tensor upstream, Tensor losses, Tensor alphas, {_ALIGNED}) -> Tensor")
ops = torch.ops.ipu_dynamo

_WIDEST_VECTOR = 16

Groups = Sequence[Sequence[int]]


def opaque(x: Tensor) -> Tensor:
    """`x`, as a value that the compiler takes for a new one: what is recomputed from it is really recomputed."""
    return ops.opaque(x)


def replica_index() -> Tensor:
    """The running replica's number, as a 0-d int64 tensor."""
    return ops.replica_index(torch.zeros(()))


def all_reduce(x: Tensor, groups: Groups, reduction: str = "sum") -> Tensor:
    """The "sum", "prod", "max" or "min" of `x` over this replica's group. Groups are equal and cover all replicas."""
    return ops.all_reduce(x, reduction, [member for group in groups for member in group], len(groups[0]))


def all_gather(x: Tensor, groups: Groups) -> Tensor:
    """The `x` of every replica in this replica's group, stacked on a new first dimension."""
    return ops.all_gather(x, [member for group in groups for member in group], len(groups[0]))


def seeded_uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 values in [0, 1) that depend on nothing but the 0-d int64 `seed`. It runs on the device only."""
    return ops.seeded_uniform(seed, list(shape))


def check(condition: Tensor, message: str) -> None:
    """Make the run raise `DeviceError(message)` unless every element of `condition` is true."""
    torch.ops.aten._assert_async.msg(condition.all(), message)


_ON_ONE_REPLICA = {
    "opaque": lambda x: x.clone(),
    "row_major": lambda x: x.clone(memory_format=torch.contiguous_format),
    "replica_index": lambda like: like.new_zeros((), dtype=torch.int64),
    "all_reduce": lambda x, reduction, members, group_size: x.clone(),
    "all_gather": lambda x, members, group_size: x.expand(group_size, *x.shape).clone(),
}
for _name, _function in _ON_ONE_REPLICA.items():
    _library.impl(_name, _function, "CompositeExplicitAutograd")
torch.library.register_fake(ops.seeded_uniform.default, lambda seed, shape: seed.new_empty(shape, dtype=torch.float32))
torch.library.register_autograd(ops.opaque.default, lambda context, gradient: gradient)


@torch.library.register_fake(ops.attention_with_dropout.default)
def _attention_shapes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp comes as two terms: the peak, and the logarithm of the sum."""
    if mask is not None:
        mask.expand(*query.shape[:3], key.shape[2])  # raises if it does not fit the scores
    summed_in = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty((*query.shape[:3], 2), dtype=summed_in)


@torch.library.register_fake(ops.attention_with_dropout_backward.default)
def _attention_gradient_shapes(upstream: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in others[:3])


def ctc_alphas_shape(log_probs: Sequence[Any], targets: Sequence[Any]) -> tuple[Any, ...]:
    """Of what `ctc` leaves for its gradient, given the shapes of its operands."""
    return log_probs[1], log_probs[0] + 1, 2, targets[1] + 1 + _WIDEST_VECTOR


@torch.library.register_fake(ops.ctc.default)
def _ctc_shapes(log_probs: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Each sample's loss comes first."""
    alphas = log_probs.new_empty(ctc_alphas_shape(log_probs.shape, targets.shape))
    return log_probs.new_empty(log_probs.shape[1:2]), alphas


@torch.library.register_fake(ops.ctc_backward.default)
def _ctc_gradient_shape(start: Tensor, *_: Any) -> Tensor:
    """The result is `start` plus the gradient."""
    return start.new_empty(start.shape)


@torch.library.register_fake(ops.sum_ranges.default)
def _range_sums_shape(terms: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    """A row for each range of a matrix's rows. Its width must be known."""
    return terms.new_empty(starts.shape[0], terms.shape[1])
