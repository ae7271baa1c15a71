"""What is measured. `model, inputs = INFERENCE["resnet50"].build()` gives the same weights and data every time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn, randint, randn

from scripts.benchmarks import convolutional, models, sparse
from scripts.benchmarks.models import FirstOutput, Mlp, WithLoss, calibrated


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], tuple[Tensor, ...]]
    # A workload with an optimizer is a training step, and its model returns the loss.
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    dtype: torch.dtype = torch.float32
    replicas: int = 1

    def build(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        model = self.model().train(self.optimizer is not None).to(self.dtype)
        return model, tuple(x.to(self.dtype) if x.is_floating_point() else x for x in self.inputs())


def _sentences(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. Every sentence but the first is padded."""
    lengths = torch.linspace(length, length // 2, batch).long()
    return randint(30522, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def _by_name(workloads: Iterable[Workload]) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _matmul(rows: int, depth: int, columns: int) -> Workload:
    return Workload(f"matmul-{rows}x{depth}x{columns}", lambda: Mlp(depth, columns), lambda: (randn(rows, depth),))


def _convolution(batch: int, channels: int, size: int, taps: int = 3, stride: int = 1) -> Workload:
    return Workload(
        f"conv{taps}x{taps}-{batch}x{channels}x{size}x{size}" + f"-stride{stride}" * (stride > 1),
        lambda: nn.Conv2d(channels, channels, taps, stride, taps // 2),
        lambda: (randn(batch, channels, size, size),),
    )


def _attention(heads: int, tokens: int, width: int) -> Workload:
    return Workload(
        f"attention-{heads}x{tokens}x{width}",
        models.Attention,
        lambda: tuple(randn(1, heads, tokens, width) for _ in range(3)),
    )


def _graph(nodes: int, edges: int) -> tuple[Tensor, Tensor, Tensor]:
    return randn(nodes, 64), randint(nodes, (edges,)), randint(nodes, (edges,))


MOMENTUM_SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)
_mlp = partial(Mlp, 784, 512, 512, 10)

INFERENCE = _by_name(
    [
        Workload("tiny-mlp", lambda: Mlp(16, 32, 4), lambda: (randn(1, 16),)),
        Workload("mlp-1", _mlp, lambda: (randn(1, 784),)),
        Workload("mlp-64", _mlp, lambda: (randn(64, 784),)),
        Workload("chain", models.Chain, lambda: (randn(1024, 1024), randn(1024, 1024))),
        Workload("minilm-1x16", models.minilm, lambda: _sentences(1, 16)),
        Workload("minilm-8x128", models.minilm, lambda: _sentences(8, 128)),
        Workload(
            "distilgpt2-1x64", lambda: FirstOutput(models.distilgpt2(), "input_ids"), lambda: (randint(50257, (1, 64)),)
        ),
        Workload(
            "distilgpt2-token",
            lambda: models.NextToken(models.distilgpt2()),
            lambda: (randint(50257, (1, 1)), randn(6, 1, 12, 64, 64), randn(6, 1, 12, 64, 64)),
        ),
        Workload("resnet50", models.resnet50, lambda: (randn(1, 3, 224, 224),)),
        Workload("mobilenet-v2", models.mobilenet_v2, lambda: (randn(1, 3, 224, 224),)),
        Workload("resnet18", lambda: calibrated(models.resnet18(classes=1000)), lambda: (randn(1, 3, 224, 224),)),
        Workload("grouped", lambda: calibrated(convolutional.grouped()), lambda: (randn(4, 3, 112, 112),)),
        Workload("inverted-residuals", convolutional.inverted_residuals, lambda: (randn(8, 24, 56, 56),)),
        Workload("convnext", convolutional.convnext, lambda: (randn(1, 3, 224, 224),)),
        Workload("unet", lambda: calibrated(convolutional.UNet()), lambda: (randn(1, 3, 128, 128),)),
        Workload("vocoder", convolutional.vocoder, lambda: (randn(1, 80, 200),)),
        Workload("narrow-3d", convolutional.narrow_3d, lambda: (randn(2, 1, 32, 48, 48),)),
        Workload("encoder", lambda: models.Encoder(2, 256, 8, 1024), lambda: (randn(8, 100, 256),)),
        Workload("attention-1800", lambda: models.Encoder(1, 192, 4, 384), lambda: (randn(1, 1800, 192),)),
        Workload("graph-network", sparse.GraphNetwork, lambda: _graph(10_000, 80_000)),
        Workload("recommender", sparse.Recommender, lambda: (randn(1024, 13), randint(20_000, (1024, 8, 10)))),
    ]
)

TRAINING = _by_name(
    [
        Workload("train-mlp", lambda: WithLoss(_mlp()), lambda: (randn(64, 784), randint(10, (64,))), MOMENTUM_SGD),
        Workload(
            "train-resnet18",
            lambda: WithLoss(models.resnet18(classes=10)),
            lambda: (randn(32, 3, 32, 32), randint(10, (32,))),
            MOMENTUM_SGD,
        ),
        Workload(
            "train-gpt",
            lambda: WithLoss(models.Gpt(layers=4)),
            lambda: (randint(1024, (8, 128)), randint(1024, (8, 128))),
            ADAMW,
        ),
        Workload(
            "train-minilm",
            lambda: WithLoss(models.minilm(classes=2)),
            lambda: (*_sentences(8, 64), randint(2, (8,))),
            ADAMW,
        ),
        Workload(
            "train-grouped",
            lambda: WithLoss(convolutional.grouped()),
            lambda: (randn(16, 3, 32, 32), randint(10, (16,))),
            MOMENTUM_SGD,
        ),
        Workload(
            "train-lstm",
            lambda: WithLoss(models.Lstm(128, 256, 32)),
            lambda: (randn(32, 32, 128), randint(32, (32, 32))),
            ADAMW,
        ),
    ]
)

# Single large ops, which are held against the machine's FMA peak.
DIRECT_KERNELS = _by_name(
    [
        _matmul(1024, 1024, 1024),
        _matmul(512, 768, 3072),
        _convolution(4, 64, 56, taps=5),
        _convolution(8, 256, 28, stride=2),
        _attention(4, 2048, 64),
    ]
)
# These two skip half of their multiplications, so they can pass the peak.
KERNELS = DIRECT_KERNELS | _by_name([_convolution(4, 128, 56), _convolution(8, 256, 14)])

WORKLOADS = INFERENCE | TRAINING | KERNELS
