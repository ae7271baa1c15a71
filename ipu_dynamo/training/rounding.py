"""Unbiased rounding to half precision."""

import torch
from torch import Tensor

_FLOAT32_EXPONENT = 0x7F800000


def round_stochastically(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """One of the two `dtype` neighbours of each float32 in `x`, with the odds that make its expectation `x`.

    `noise` is uniform in [0, 1). Replicas that must keep equal weights need equal noise: see `seeded_uniform`.
    """
    limits = torch.finfo(dtype)
    power_of_two = (x.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
    spacing = power_of_two.clamp(limits.smallest_normal, limits.max) * limits.eps
    position = x / spacing
    below = position.floor()
    return (torch.where(noise < position - below, below + 1, below) * spacing).to(dtype)
