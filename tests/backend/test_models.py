"""Whole models, with PyTorch's own profiler as the witness that no arithmetic is left to it."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ipu_dynamo
from tests.families.checks import eager_ops
from tests.oracle import assert_same


@pytest.mark.parametrize(
    ("name", "kind", "example"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", lambda: torch.randint(30522, (2, 19))),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", lambda: torch.randint(50257, (1, 21))),
        ("microsoft/resnet-50", "AutoModelForImageClassification", lambda: torch.randn(1, 3, 224, 224)),
    ],
    ids=["minilm", "distilgpt2", "resnet50"],
)
@torch.no_grad()
def test_pretrained_model_matches_eager_with_nothing_on_the_host(name, kind, example):
    try:
        model = getattr(transformers, kind).from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    compiled, x = torch.compile(model, backend="ipu"), example()
    with ipu_dynamo.profile() as profile:
        ours, theirs = compiled(x)[0], model(x)[0]
    assert_same(ours, theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())
    assert not profile.host_ops
    assert not eager_ops(lambda: compiled(x))


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


def cnn():
    def stage(ins, outs, stride):
        return nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs), nn.SiLU()

    model = Classifier(*stage(3, 12, 1), nn.AvgPool2d(2), *stage(12, 20, 2), nn.Flatten(), nn.Linear(180, 5))
    return model, lambda: torch.randn(8, 3, 12, 12), lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, activation="gelu", batch_first=True)
    model = Classifier(nn.Embedding(50, 32), layer, copy.deepcopy(layer), nn.Flatten(), nn.Linear(32 * 11, 5))
    # The keys' bias has no true gradient, and with the default `eps` Adam would scale its rounding noise up to steps.
    return model, lambda: torch.randint(50, (8, 11)), lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4)


def eager_trainer(model, optimizer):
    def step(*batch):
        loss = model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("build", [cnn, transformer])
@pytest.mark.parametrize("entry", ["compile", "trainingModel"])
def test_twenty_steps_follow_eager(build, entry):
    reference, example, optimizer_for = build()
    model = copy.deepcopy(reference)
    theirs, optimizer = (
        eager_trainer(reference, optimizer_for(reference.parameters())),
        optimizer_for(model.parameters()),
    )
    if entry == "compile":
        ours = eager_trainer(torch.compile(model, backend="ipu", fullgraph=True), optimizer)
    else:
        ours = ipu_dynamo.trainingModel(model, optimizer=optimizer)
    with ipu_dynamo.profile() as profile:
        for _ in range(20):
            batch = example(), torch.randint(5, (8,))
            assert_same(ours(*batch), theirs(*batch), rtol=1e-5, atol=1e-5)
    assert_same(dict(model.state_dict()), dict(reference.state_dict()), rtol=1e-4, atol=1e-5)
    assert not profile.host_ops
