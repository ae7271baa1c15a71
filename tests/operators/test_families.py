"""The common families of models run, forward and backward, with no op left to the host."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.oracle import assert_matches_eager


class Published(nn.Module):
    """A one-layer model from transformers, called with positional tensors."""

    def __init__(self, architecture, inputs, **settings):
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **settings))
        self.inputs = inputs
        self.eval()

    def forward(self, *tensors):
        return self.model(**dict(zip(self.inputs, tensors)))[0]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.InstanceNorm2d(8))
        self.ups = nn.ModuleList(
            [nn.ConvTranspose2d(8, 4, 2, stride=2), *(nn.Upsample((10, 12), mode=m) for m in ("nearest", "bilinear"))]
        )
        self.last = nn.Conv2d(28, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        low = self.down(skip)
        return self.last(torch.cat([skip, *(up(low) for up in self.ups)], 1))


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, 8)

    def forward(self, nodes, edges):
        source, target = edges
        features = self.project(nodes)
        scores = F.leaky_relu((features[source] * features.index_select(0, target)).sum(-1))
        zeros = scores.new_zeros(len(nodes))
        weights = (scores - zeros.scatter_reduce(0, target, scores, "amax", include_self=False).gather(0, target)).exp()
        weights = weights / zeros.scatter_add(0, target, weights)[target]
        return torch.zeros_like(features).index_add(0, target, weights[:, None] * features[source])


def tokens():
    return torch.randint(1, 50, (2, 7))


def padding_mask():
    return (torch.arange(7) < torch.tensor([[7], [4]])).long()


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = ["input_ids", "attention_mask"]
WHISPER = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
}

FAMILIES = {
    "encoder": lambda: (Published("bert", TEXT, vocab_size=50, **SMALL), tokens(), padding_mask()),
    "decoder": lambda: (
        Published("llama", TEXT, vocab_size=50, num_key_value_heads=1, **SMALL),
        tokens(),
        padding_mask(),
    ),
    "encoder-decoder": lambda: (
        Published("t5", ["input_ids", "decoder_input_ids"], vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=1),
        tokens(),
        tokens(),
    ),
    "vision transformer": lambda: (
        Published("vit", ["pixel_values"], image_size=12, patch_size=4, **SMALL),
        torch.randn(2, 3, 12, 12),
    ),
    "speech": lambda: (
        Published(
            "whisper",
            ["input_features", "decoder_input_ids"],
            d_model=16,
            num_mel_bins=6,
            max_source_positions=9,
            **WHISPER,
        ),
        torch.randn(2, 6, 18),
        tokens(),
    ),
    "1-d CNN": lambda: (
        nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, dilation=2, groups=2)),
            nn.BatchNorm1d(6),
            nn.GLU(1),
            nn.AvgPool1d(2),
            nn.ConvTranspose1d(3, 2, 3, stride=2),
            nn.AdaptiveMaxPool1d(4),
        ),
        torch.randn(2, 4, 19),
    ),
    "3-d CNN": lambda: (
        nn.Sequential(
            nn.Conv3d(2, 4, 3, padding=1),
            nn.BatchNorm3d(4),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(4, 3, 2, stride=2),
            nn.AvgPool3d(2, stride=1),
            nn.AdaptiveAvgPool3d(2),
        ),
        torch.randn(2, 2, 4, 6, 6),
    ),
    "U-Net": lambda: (UNet(), torch.randn(2, 3, 10, 12)),
    "graph network": lambda: (GraphAttention(), torch.randn(9, 5), torch.randint(9, (2, 30))),
    **{
        f"embedding bag, {mode}": lambda mode=mode: (
            nn.EmbeddingBag(50, 9, mode=mode),
            tokens().flatten(),
            torch.tensor([0, 3, 3, 10]),
        )
        for mode in ("sum", "mean", "max")
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_forward_and_backward_are_generated(family):
    assert_matches_eager(*FAMILIES[family](), gradients=True)
