"""Operations that read images between their pixels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from popxl._values import Tensor
from popxl.ops._building import apply, require_integers, require_one_of, widened

# Where output position i lies in the input, given the scale and the two sizes.
_COORDINATES = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else i * 0.0,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
_ROUNDINGS: dict[str, Callable] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_KEYS_COEFFICIENT = -0.75  # ONNX's and torch's choice for the cubic kernel.


def _cubic(distance: np.ndarray) -> np.ndarray:
    a, d = _KEYS_COEFFICIENT, distance
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _taps(centres: np.ndarray, mode: str, nearest_mode: str) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The input positions that each output position mixes, and their weights."""
    if mode == "nearest":
        return [(_ROUNDINGS[nearest_mode](centres), None)]
    offsets, kernel = ((0, 1), lambda distance: 1 - distance) if mode == "linear" else ((-1, 0, 1, 2), _cubic)
    return [(np.floor(centres) + k, kernel(np.abs(np.floor(centres) + k - centres))) for k in offsets]


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """ONNX's `Resize`, with one scale for each axis."""
    require_one_of("mode", mode, ("nearest", "linear", "cubic"))
    require_one_of("nearest_mode", nearest_mode, (*_ROUNDINGS, "pytorch"))
    require_one_of("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    if len(scale_factor) != t.rank or min(scale_factor) <= 0:
        raise ValueError(f"{t} needs a positive scale for each axis, but got {tuple(scale_factor)}.")
    if mode == "nearest" and nearest_mode == "pytorch":
        nearest_mode, coordinate_transformation_mode = "floor", "asymmetric"

    def resize(x: torch.Tensor, axis: int, scale: float) -> torch.Tensor:
        old, new = x.shape[axis], int(x.shape[axis] * scale)
        centres = _COORDINATES[coordinate_transformation_mode](np.arange(new), scale, old, new)
        terms = []
        for positions, weights in _taps(centres, mode, nearest_mode):
            term = x.index_select(axis, torch.tensor(positions.clip(0, old - 1).astype(int).tolist()))
            if weights is not None:
                factors = torch.tensor(weights.tolist(), dtype=torch.promote_types(x.dtype, torch.float32))
                term = term * factors.reshape(-1, *[1] * (x.dim() - axis - 1))
            terms.append(term)
        return sum(terms[1:], terms[0])

    def mathematics(x: torch.Tensor) -> torch.Tensor:
        for axis, scale in enumerate(scale_factor):
            x = x if scale == 1 else resize(x, axis, scale)
        return x

    return apply("Resize", mathematics, t)


def _bin_weights(low: torch.Tensor, high: torch.Tensor, bins: int, samples: int, size: int) -> torch.Tensor:
    """[regions, bins, size]: each pixel's share of a bin's mean, along one axis."""
    fractions = (torch.arange(bins * samples) + 0.5) / (bins * samples)
    points = (low[:, None] + (high - low).clamp(min=1)[:, None] * fractions)[..., None]
    shares = (1 - (points.clamp(0, size - 1) - torch.arange(size)).abs()).clamp(min=0)
    return (shares * ((points >= -1) & (points <= size))).unflatten(1, (bins, samples)).mean(2)


def roi_align(
    t: Tensor, rois: Tensor, batch_index: Tensor, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Average each region `[x1, y1, x2, y2]` of an image onto a grid, from `sampling_ratio` squared points per cell."""
    require_integers("roi_align", batch_index)
    if sampling_ratio < 1:
        raise NotImplementedError("roi_align needs a positive sampling_ratio: an adaptive one depends on the data.")

    def mathematics(images: torch.Tensor, regions: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        images = widened(images)
        left, top, right, bottom = (regions.to(images.dtype) * spatial_scale).unbind(1)
        rows = _bin_weights(top, bottom, output_size[0], sampling_ratio, images.shape[2])
        columns = _bin_weights(left, right, output_size[1], sampling_ratio, images.shape[3])
        return rows[:, None] @ images.index_select(0, owners.long()) @ columns[:, None].mT

    return apply("RoiAlign", mathematics, t, rois, batch_index)
