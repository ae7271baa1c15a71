"""Operators that interpolate. Resizing goes one axis at a time, with positions and weights worked out on the host."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ipu_dynamo.primitives import check
from popart._importer.rules.registry import along, axis_of, require, rule
from popart._importer.values import Call, constant

Floats = Sequence[float]

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@rule("Resize")
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    call: Call | None = None,
) -> Tensor:
    if call is not None and call.version < 11:
        return upsample(x, roi or (), mode=mode)  # In opset 10 the second input holds the scales.
    require(mode in ("nearest", "linear", "cubic"), f"{mode!r} is not a mode of interpolation.")
    axes = [axis_of(x, axis) for axis in axes or range(x.dim())]
    lengths = [x.shape[axis] for axis in axes]
    require(len(sizes or scales or ()) == len(axes), f"it needs {len(axes)} scales or sizes.")
    scales, sizes = _scales_and_sizes(lengths, scales or (), sizes or (), keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = zip(roi, roi[len(axes) :]) if crops and roi else [(0.0, 1.0)] * len(axes)
    y = x if mode == "nearest" or x.is_floating_point() else x.float()
    outside = []
    for axis, length, scale, size, region in zip(axes, lengths, scales, sizes, regions):
        positions = _source_positions(coordinate_transformation_mode, length, size, scale, region)
        if np.array_equal(positions, np.arange(length)):
            continue
        if mode == "nearest":
            y = _take(y, axis, _ROUNDINGS[nearest_mode](positions))
        else:
            taps, weights = _filter(positions, mode, cubic_coeff_a, min(scale, 1) if antialias else 1)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < length))
            factors = constant(weights / weights.sum(0)).tensor.to(y.dtype)
            terms = [_take(y, axis, tap) * along(factor, axis, y.dim()) for tap, factor in zip(taps, factors)]
            y = sum(terms[1:], terms[0])
        if crops:
            outside.append(along(constant((positions < 0) | (positions > length - 1)).tensor, axis, y.dim()))
    for mask in outside:
        y = y.masked_fill(mask, extrapolation_value)
    if y.dtype != x.dtype:
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y


def _scales_and_sizes(
    lengths: Sequence[int], scales: Floats, sizes: Sequence[int], policy: str
) -> tuple[Floats, Sequence[int]]:
    if not sizes:
        # The product is rounded to float32, as runtimes do: 10 times 0.7 is then 7.
        return scales, [int(np.float32(length * scale)) for length, scale in zip(lengths, scales)]
    scales = [size / length for size, length in zip(sizes, lengths)]
    if policy == "stretch":
        return scales, sizes
    scale = {"not_larger": min(scales), "not_smaller": max(scales)}[policy]
    return [scale] * len(lengths), [int(scale * length + 0.5) for length in lengths]


def _source_positions(mode: str, length: int, size: int, scale: float, region: tuple[float, float]) -> np.ndarray:
    """Where in the input each element of the output lies."""
    index, exact_size = np.arange(size, dtype=np.float64), length * scale
    centres = (index + 0.5) / scale - 0.5
    corners = index * (length - 1) / (size - 1) if size > 1 else None
    start, end = region
    positions = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + length / 2 * (1 - size / exact_size),
        "pytorch_half_pixel": centres if size > 1 else index * 0,
        "align_corners": index * 0 if corners is None else corners,
        "asymmetric": index / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
        "tf_crop_and_resize": start * (length - 1)
        + (end - start) * (index + (length - 1) / 2 if corners is None else corners),
    }
    require(mode in positions, f"{mode!r} is not a coordinate transformation.")
    return positions[mode]


def _filter(positions: np.ndarray, mode: str, a: float, sharpness: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that contribute to each position and their weights, both as [tap, position]."""
    reach = math.ceil((1 if mode == "linear" else 2) / sharpness)
    taps = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(taps - positions) * sharpness
    if mode == "linear":
        return taps, np.maximum(1 - d, 0)
    return taps, np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])


def _take(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    return x.index_select(axis, constant(positions.clip(0, x.shape[axis] - 1).astype(np.int64)).tensor)


@rule("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))


@rule("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    call: Call,
) -> Tensor:
    aligned = call.version >= 16 and coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = (boxes.detach().float() * spatial_scale - 0.5 * aligned).unbind(1)
    rows, row_weights, row_count = _samples(top, bottom, x.shape[2], output_height, sampling_ratio, aligned)
    columns, column_weights, column_count = _samples(left, right, x.shape[3], output_width, sampling_ratio, aligned)
    # The axes are box, output row, row tap, output column, column tap and channel.
    down, across = (..., None, None), (slice(None), None, None)
    values = x.permute(0, 2, 3, 1)[along(images.long(), 0, 5), rows[down], columns[across]]
    weighted = values * (row_weights[down] * column_weights[across])[..., None]
    if mode == "avg":
        return (weighted.sum((2, 4)) / along((row_count * column_count).clamp(min=1), 0, 4)).permute(0, 3, 1, 2)
    used_rows = torch.arange(rows.shape[2]) // 2 < row_count[:, None, None]
    used_columns = torch.arange(columns.shape[2]) // 2 < column_count[:, None, None]
    used = (used_rows[down] & used_columns[across])[..., None]
    largest = weighted.masked_fill(~used, -math.inf).amax((2, 4))
    return largest.masked_fill(along(row_count * column_count == 0, 0, 4), 0).permute(0, 3, 1, 2)


def _samples(start: Tensor, end: Tensor, length: int, bins: int, ratio: int, aligned: bool) -> tuple[Tensor, ...]:
    """Along one axis: the two neighbours of each sample and their weights, as [box, bin, tap]; and samples per bin."""
    step = ((end - start) if aligned else (end - start).clamp(min=1)) / bins
    count = torch.full_like(step, ratio) if ratio else step.ceil().clamp(min=0)
    # The count depends on the box, and shapes are fixed: leave room for a box a little larger than the image.
    most = ratio or length // bins + 2
    check(count <= most, "RoiAlign was given a box far larger than its image. Set sampling_ratio to allow that.")
    sample, per_box = torch.arange(most), (slice(None), None, None)
    offsets = torch.arange(bins)[:, None] + (sample + 0.5) / count.clamp(min=1)[per_box]
    position = start[per_box] + step[per_box] * offsets
    valid = (sample < count[per_box]) & (position >= -1) & (position <= length)
    position = position.clamp(0, length - 1)
    low = position.floor()
    neighbours = torch.stack([low, (low + 1).clamp(max=length - 1)], -1).long()
    weights = torch.stack([1 - (position - low), position - low], -1) * valid[..., None]
    return neighbours.flatten(2), weights.flatten(2), count
