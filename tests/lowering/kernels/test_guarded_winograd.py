"""The guarded Winograd kernel is held to everything that a direct sum gives."""

import functools

import pytest
import torch
import torch.nn.functional as F

import poptorch
from ipu_dynamo.lowering.products import guarded_winograd
from tests.lowering.kernels.bounds import EPSILON, SUM_EPSILONS
from tests.lowering.kernels.cases import extent, kinds, seeded, tensor
from tests.lowering.kernels.test_convolution import with_gradients

convolve = functools.partial(F.conv2d, padding=1)


@pytest.fixture(autouse=True)
def used_at_any_size(monkeypatch):
    monkeypatch.setattr(guarded_winograd, "_LEAST_GAIN", 0)


@pytest.fixture
def compiled(compile_guarded):
    function = compile_guarded(convolve, torch.empty(2, 16, 9, 10), torch.empty(24, 16, 3, 3))
    assert "guardedwinograd" in kinds(function.program)
    return lambda x, w: function([x, w])[0]


@seeded(6)
def test_any_shape_with_an_epilogue_and_gradients(dice, check_kernel):
    count, dtype = dice.choice([2, 2, 3]), dice.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
    taps, stride = [dice.randint(1, 3), 3, 3][-count:], [dice.randint(1, 2), 1, 1][-count:]
    dilation, padding = ([dice.choice(options) for _ in taps] for options in ([1, 1, 2, 3], [0, 1, 1, 2]))
    space = [(tap - 1) * step + dice.randint(1, 24 // count) for tap, step in zip(taps, dilation)]
    ins, outs = extent(dice, 130 // (count - 1) ** 2), extent(dice, 70)
    x, w = tensor(dice, dice.randint(1, 3), ins, *space, dtype=dtype), tensor(dice, outs, ins, *taps, dtype=dtype)
    forward, both = with_gradients(stride, padding, dilation, False, 1)
    other = tensor(dice, *forward(x.double(), w.double()).shape, dtype=dtype)
    function = both if dice.random() < 0.5 else lambda x, w, residual: (forward(x, w) + residual).relu()
    assert "guardedwinograd" in kinds(check_kernel(function, x, w, other, weight=1))


@pytest.mark.parametrize(("groups", "ins", "outs"), [(3, 24, 24), (2, 5, 37)])
def test_groups(groups, ins, outs, check_kernel):
    x, w = torch.randn(2, groups * ins, 7, 10), torch.randn(groups * outs, ins, 3, 3)
    forward, both = with_gradients([1, 1], [1, 1], [1, 1], False, groups)
    program = check_kernel(both, x, w, torch.randn_like(forward(x, w)), weight=1)
    assert kinds(program).count("guardedwinograd") == 2


@pytest.mark.parametrize("dilation", [1, 3])
def test_the_batch_and_the_image_are_run_time_sizes(dilation, compile_guarded):
    w = torch.randn(20, 12, 3, 3)

    def function(x):
        return convolve(x[:, :12], torch.arange(w.numel()).view_as(w) % 7 - 2.5, dilation=dilation)

    compiled = compile_guarded(function, torch.randn(2, 13, 21, 26), symbolic=True)
    assert "guardedwinograd" in kinds(compiled.program)
    for batch, height, width in (2, 21, 26), (5, 5, 7), (3, 38, 6):
        x = torch.randint(-9, 9, (batch, 13, height, width)).float()
        assert torch.equal(compiled([x])[0], function(x))


@seeded(4)
def test_large_inputs_that_meet_small_taps_keep_each_outputs_bound(dice, compiled):
    """The ratios pass through the guard's limit, with filters that are alike so that none hides another."""
    for ratio in torch.logspace(0, 8, 120).tolist():
        w = (1 + torch.rand(24, 16, 3, 3) / 8) * (1 if dice.random() < 0.5 else torch.randn(3, 3).sign())
        w[..., dice.randrange(3), dice.randrange(3)] /= ratio ** dice.choice([0.25, 1])
        spikes = torch.rand(2, dice.choice([1, 16]), 9, 10) < dice.choice([0.02, 0.1])
        x = (1 + torch.rand(2, 16, 9, 10)) * (spikes + dice.choice([0, 1 / ratio]))
        error = (compiled(x, w) - convolve(x.double(), w.double())).abs()
        assert (error <= SUM_EPSILONS * EPSILON * convolve(x.double().abs(), w.double().abs())).all()


def test_a_masked_filter_takes_nothing_from_the_pixels_that_it_hides(compiled):
    x, w = torch.randn(2, 16, 9, 10), torch.randn(24, 16, 3, 3)
    w[..., 2, :] = 0
    changed = x.clone()
    changed[:, :, 5:] = torch.randn(10) * 1000
    assert torch.equal(compiled(x, w)[:, :, :5], compiled(changed, w)[:, :, :5])


def test_an_image_does_not_depend_on_the_rest_of_its_batch(compiled):
    x, w = torch.randn(2, 16, 9, 10), torch.randn(24, 16, 3, 3)
    changed = x.clone()
    changed[0] *= torch.randn(9, 10).mul(10).exp()
    assert torch.equal(compiled(x, w)[1], compiled(changed, w)[1])


@pytest.mark.parametrize(("inputs", "weights"), [(torch.inf, 1), (3e38, 1e-30), (1e-30, 3e38), (1e18, 2e18)])
def test_nothing_overflows_that_a_direct_sum_would_not(inputs, weights, compiled):
    x, w = torch.ones(2, 16, 9, 10), torch.full((24, 16, 3, 3), float(weights))
    x[:, :, 3:7, 3:7] = inputs
    x[1] = inputs
    torch.testing.assert_close(compiled(x, w), convolve(x.double(), w.double()).float(), rtol=1e-5, atol=0)


def test_an_infinite_weight_gives_infinities(compiled):
    x, w = torch.rand(2, 16, 9, 10) + 1, torch.randn(24, 16, 3, 3)
    w[3, 2, 1, 1] = torch.inf
    torch.testing.assert_close(compiled(x, w), convolve(x.double(), w.double()).float(), rtol=1e-4, atol=1e-4)


def test_integers_are_exact_while_their_terms_add_up_to_less_than_2_to_the_24(compiled):
    for largest in 64, 256, 448:
        x, w = torch.randint(128, 256, (2, 16, 9, 10)), torch.randint(largest // 2, largest, (24, 16, 3, 3))
        assert torch.equal(compiled(x.float(), w.float()).long(), convolve(x, w))


def test_an_executor_gives_back_the_weights_that_it_packed():
    layer, x = torch.nn.Conv2d(48, 40, 3, padding=1, groups=2), torch.randn(1, 48, 9, 10)
    expected, weight, executor = layer(x), layer.weight.clone(), poptorch.inferenceModel(layer)
    torch.testing.assert_close(executor(x), expected)
    executor.detachFromDevice()
    executor.attachToDevice()
    torch.testing.assert_close(executor(x), expected)
    executor.copyWeightsToHost()
    assert torch.equal(layer.weight, weight)
