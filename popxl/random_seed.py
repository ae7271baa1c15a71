"""Seeds, made on the host."""

import numpy as np

__all__ = ["create_seeds", "two_uint32_to_uint64", "uint64_to_two_uint32"]

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    """Distinct `uint32[2]` seeds, with an axis for each count above 1. Each `offset` gives the next such set."""
    counts = (batches_per_step, gradient_accumulation_factor, replicas)
    if offset < 0 or min(counts) < 1:
        raise ValueError(f"The offset must not be negative and the counts must be positive: got {offset} and {counts}.")
    total = int(np.prod(counts))
    generator = np.random.PCG64(seed)
    generator.advance(offset * total)
    words = np.stack(uint64_to_two_uint32(generator.random_raw(total)), axis=-1)
    return words.reshape(*(count for count in counts if count > 1), 2)


def uint64_to_two_uint32(x: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high and the low word."""
    if np.min(x) < 0 or np.max(x) > MAX_UINT64:
        raise ValueError(f"{x} does not fit in 64 unsigned bits.")
    wide = np.asarray(x, np.uint64)
    return (wide >> np.uint64(32)).astype(np.uint32), wide.astype(np.uint32)


def two_uint32_to_uint64(a: int | np.ndarray, b: int | np.ndarray) -> np.ndarray:
    return np.asarray(a, np.uint64) << np.uint64(32) | np.asarray(b, np.uint64)
