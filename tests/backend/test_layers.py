"""The paths that torch's own layers and optimizers take only in some settings."""

import copy

import pytest
import torch
from torch import nn

import ipu_dynamo
from tests.oracle import assert_matches_eager, assert_same

PADDING = torch.arange(17) >= torch.tensor([[17], [5], [0]])  # the last sequence is all padding
FUTURE = torch.ones(17, 17, dtype=torch.bool).triu(1)


def with_random_weights(layer):
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.2)
    return layer.eval()


@pytest.mark.parametrize(
    ("options", "masks", "dynamic"),
    [
        ({}, (), False),
        ({"activation": "gelu"}, (None, PADDING), True),
        ({"norm_first": True}, (FUTURE, PADDING), False),
        ({}, (FUTURE * -0.5,), False),
    ],
)
def test_an_encoder_layer_in_inference(options, masks, dynamic):
    layer = with_random_weights(nn.TransformerEncoderLayer(32, 2, 24, batch_first=True, **options))
    assert_matches_eager(layer, torch.randn(3, 17, 32), *masks, dynamic=dynamic)


@pytest.mark.parametrize(("needs_weights", "averages"), [(False, True), (True, True), (True, False)])
def test_self_attention_in_inference(needs_weights, averages):
    layer, x = with_random_weights(nn.MultiheadAttention(32, 2, batch_first=True)), torch.randn(3, 17, 32)
    assert_matches_eager(layer, x, x, x, PADDING, needs_weights, None, averages)


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 3}), (nn.GRU, {}), (nn.RNN, {})])
@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_layer_under_autocast(kind, options):
    layer, x = kind(9, 6, **options), torch.randn(4, 3, 9)
    with torch.autocast("cpu", torch.bfloat16), ipu_dynamo.profile() as profile:
        try:
            theirs = layer(x)
        except RuntimeError:
            pytest.skip("oneDNN has no bfloat16 LSTM for this CPU")
        ours = torch.compile(layer, backend="ipu", fullgraph=True)(x)
    assert_same(ours, theirs, rtol=2e-2, atol=2e-2)
    gradients = (torch.autograd.grad(y[0].sum(), layer.weight_hh_l0) for y in (ours, theirs))
    assert_same(*gradients, rtol=2e-2, atol=0.1)
    assert not profile.host_ops


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_layer_in_both_directions():
    """One direction's steps are stacked from the end, and in the backward pass the other's."""
    layer, x = nn.GRU(5, 6, bidirectional=True), torch.randn(4, 3, 5)
    assert_matches_eager(layer, x, gradients=True)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_and_an_optimizers_step_are_generated(foreach):
    def train(model, compiler):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, amsgrad=True, foreach=foreach)

        @compiler
        def update():
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        for batch in x:
            model(batch).square().sum().backward()
            update()
        return [(weight, weight.grad) for weight in model.parameters()]

    model, x = nn.Linear(5, 3), torch.randn(2, 4, 5)
    with ipu_dynamo.profile() as profile:
        assert_same(train(copy.deepcopy(model), torch.compile(backend="ipu")), train(model, lambda update: update))
    assert profile.kernels_run and not profile.host_ops


def test_ops_on_lists_take_lists_numbers_and_tensors():
    def program(xs, ys, scale):
        return (
            torch._foreach_add(xs, ys, alpha=2),
            torch._foreach_mul(xs, scale),
            torch._foreach_maximum(xs, [0.5, -0.5]),
            torch._foreach_minimum(xs, ys),
            torch._foreach_addcdiv(xs, xs, ys, [2, 3]),
            torch._foreach_lerp(xs, ys, 0.25),
            torch._foreach_norm(xs, 1, torch.float64),
            torch._foreach_sqrt(xs),
            torch._foreach_copy_(ys, xs),
            torch._foreach_zero_(xs),
        )

    xs, ys = ([torch.randn(3, 5), torch.randn(17)] for _ in range(2))
    assert_matches_eager(program, xs, ys, torch.tensor(3.0))
