"""What layers' variables start as."""

import math

import numpy as np
import torch

_DEVIATION = 0.02
_TAIL = math.erfc(math.sqrt(2)) / 2  # The share that lies two deviations or more below the mean.


def truncated_normal(shape: tuple[int, ...]) -> np.ndarray:
    """Deviation 0.02, cut at two deviations. It takes one of NumPy's uniform draws for each element."""
    quantiles = np.random.uniform(size=shape) * (1 - 2 * _TAIL) + _TAIL
    return torch.special.ndtri(torch.from_numpy(quantiles)).numpy() * _DEVIATION
