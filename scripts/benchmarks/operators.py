"""Single operators under `torch.compile` against eager PyTorch, in float32, at sizes that models use."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

import ipu_dynamo
from scripts.benchmarks.timing import interleave

# Our largest error against float64 may be this many times eager's, or this many of float32's epsilons.
ALLOWANCE = 4


@dataclass(frozen=True)
class Operator:
    function: Callable[..., object]
    inputs: Callable[[], tuple[Tensor, ...]]


def _normal(*shape: int, scale: float = 1) -> Callable[[], tuple[Tensor]]:
    return lambda: (torch.randn(shape) * scale,)


def _uniform(low: float, high: float) -> Callable[[], tuple[Tensor]]:
    return lambda: (torch.empty(512, 1024).uniform_(low, high),)


def _channels_last(*shape: int) -> Callable[[], tuple[Tensor]]:
    return lambda: (torch.randn(shape).contiguous(memory_format=torch.channels_last),)


def _image_and_flow(batch: int, channels: int, side: int) -> tuple[Tensor, Tensor]:
    """Each point moves by a pixel or two, as in optical flow."""
    identity = F.affine_grid(torch.eye(2, 3).expand(batch, 2, 3), [batch, 1, side, side], align_corners=False)
    return torch.randn(batch, channels, side, side), identity + torch.randn_like(identity) * (3 / side)


def _bilinear(**size: object) -> Callable[[Tensor], Tensor]:
    return lambda x: F.interpolate(x, mode="bilinear", **size)


def _warp(x: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(x, grid, align_corners=False)


OPERATORS = {
    # Bound by memory on both sides, so it shows what a compiled call costs beyond its kernel.
    "add": Operator(lambda x: x + 1, _normal(4, 64, 64, 64)),
    "reflection-pad-1d": Operator(lambda x: F.pad(x, (200, 200), "reflect"), _normal(8, 1, 64_000)),
    "reflection-pad-2d": Operator(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), _normal(4, 64, 64, 64)),
    "reflection-pad-2d-large": Operator(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), _normal(4, 256, 64, 64)),
    "reflection-pad-channels-last": Operator(lambda x: F.pad(x, (3,) * 4, "reflect"), _channels_last(4, 64, 64, 64)),
    "replication-pad-2d": Operator(lambda x: F.pad(x, (2, 2, 2, 2), "replicate"), _normal(4, 64, 64, 64)),
    "bilinear-double": Operator(_bilinear(scale_factor=2), _normal(4, 64, 32, 32)),
    "bilinear-channels-last": Operator(_bilinear(scale_factor=2), _channels_last(4, 64, 32, 32)),
    "bilinear-enlarge": Operator(_bilinear(size=(129, 129), align_corners=True), _normal(2, 21, 33, 33)),
    "bilinear-shrink": Operator(_bilinear(size=(224, 224)), _normal(4, 3, 480, 640)),
    "grid-sample-image": Operator(_warp, partial(_image_and_flow, 4, 3, 224)),
    "grid-sample-features": Operator(_warp, partial(_image_and_flow, 2, 64, 64)),
    "cumsum-rows": Operator(lambda x: x.cumsum(-1), _normal(512, 1024)),
    "cumsum-vector": Operator(lambda x: x.cumsum(-1), _normal(500_000)),
    "tan": Operator(torch.tan, _normal(512, 1024, scale=3)),
    "erfc": Operator(torch.erfc, _normal(512, 1024, scale=2)),
    "erfinv": Operator(torch.erfinv, _uniform(-1, 1)),
    "lgamma": Operator(torch.lgamma, _uniform(0.01, 30)),
    "digamma": Operator(torch.digamma, _uniform(0.01, 30)),
    "rfft-512": Operator(torch.fft.rfft, _normal(1000, 512)),
    "irfft-1024": Operator(torch.fft.irfft, lambda: (torch.fft.rfft(torch.randn(500, 1024)),)),
    "fft-prime-length": Operator(torch.fft.fft, lambda: (torch.randn(500, 197, dtype=torch.complex64),)),
    "rfft-one-signal": Operator(torch.fft.rfft, _normal(2**18)),
    "rfft2": Operator(torch.fft.rfft2, _normal(4, 32, 64, 64)),
    "spectrogram": Operator(
        lambda x, window: torch.stft(x, 400, 160, window=window, return_complex=True).abs() ** 2,
        lambda: (torch.randn(4, 80_000), torch.hann_window(400)),
    ),
}


def against_eager(name: str, rounds: int) -> dict[str, float]:
    """Seconds per call. Ours is left out if our results are wrong, or if PyTorch computed them."""
    torch.manual_seed(0)
    torch.compiler.reset()
    function, inputs = OPERATORS[name].function, OPERATORS[name].inputs()
    compiled = torch.compile(lambda *inputs: function(*inputs), backend="ipu", fullgraph=True)
    calls = {"eager": partial(function, *inputs)}
    with ipu_dynamo.profile() as profile:
        ours = compiled(*inputs)
    exact = function(*map(widened, inputs))
    if profile.host_ops or not all(map(_is_accurate, *map(tree_leaves, (ours, function(*inputs), exact)))):
        print(f"{name}: {dict(profile.host_ops) or 'wrong results'}", file=sys.stderr)
    else:
        calls["compile"] = partial(compiled, *inputs)
    return interleave(calls, rounds)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_floating_point() or x.is_complex() else x


def _is_accurate(ours: Tensor, eagers: Tensor, exact: Tensor) -> bool:
    our_error, eagers_error = ((x - exact).abs().max() for x in (ours, eagers))
    return bool(our_error <= ALLOWANCE * max(eagers_error, torch.finfo(torch.float32).eps * exact.abs().max()))
