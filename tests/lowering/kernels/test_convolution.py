import functools

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.kernels.cases import FLOAT_TYPES, extent, kinds, seeded, tensor

aten = torch.ops.aten


@pytest.fixture
def check_kernel(check_kernel):
    return functools.partial(check_kernel, weight=1)


def with_gradients(stride, padding, dilation, transposed, groups):
    settings = stride, padding, dilation, transposed, [0] * len(stride), groups

    def forward(x, w):
        return aten.convolution(x, w, None, *settings)

    def both(x, w, upstream):
        return forward(x, w), aten.convolution_backward(upstream, x, w, None, *settings, [True, True, False])[:2]

    return forward, both


@seeded(10)
def test_convolution_and_both_gradients(dice, check_kernel):
    count, groups, transposed = dice.choice([1, 2, 2, 2, 3]), dice.choice([1, 1, 1, 2, 9]), dice.random() < 0.25
    ins, outs = (groups * dice.choice([1, 1, 2] if groups > 2 else [1, 3, 8, 17, 32]) for _ in range(2))
    taps, stride, dilation = (
        [dice.choice(options) for _ in range(count)] for options in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2])
    )
    padding = [dice.randint(0, tap // 2) for tap in taps]
    space = [(tap - 1) * step + dice.randint(1, 18 // count) for tap, step in zip(taps, dilation)]
    dtype = dice.choice(FLOAT_TYPES)
    x = tensor(dice, dice.randint(1, 3), ins, *space, dtype=dtype)
    w = tensor(dice, *((ins, outs // groups) if transposed else (outs, ins // groups)), *taps, dtype=dtype)
    forward, both = with_gradients(stride, padding, dilation, transposed, groups)
    check_kernel(both, x, w, tensor(dice, *forward(x.double(), w.double()).shape, dtype=dtype))


@pytest.mark.parametrize(("batch", "height", "width", "padding"), [(3, 23, 18, 1), (128, 2, 2, 1), (2, 30, 27, 0)])
def test_winograd_where_it_is_allowed(batch, height, width, padding, check_kernel, monkeypatch):
    """On values of one size it is as accurate as the other kernels."""
    monkeypatch.setenv("IPU_DYNAMO_MATRIX_UNIT", "0")  # with it, direct is faster for some of these
    x, w = torch.randn(batch, 128, height, width), torch.randn(192, 128, 3, 3)
    forward, both = with_gradients([1, 1], [padding] * 2, [1, 1], False, 1)
    program = check_kernel(both, x, w, torch.randn_like(forward(x, w)), allows_reduced_precision=True)
    assert kinds(program).count("tiledresult") == 3


def test_by_default_only_the_guarded_winograd_is_used(check_kernel, monkeypatch):
    monkeypatch.setenv("IPU_DYNAMO_MATRIX_UNIT", "0")
    x, w = torch.randn(3, 128, 23, 18), torch.randn(192, 128, 3, 3)
    forward, both = with_gradients([1, 1], [1, 1], [1, 1], False, 1)
    used = kinds(check_kernel(both, x, w, torch.randn_like(forward(x, w))))
    assert (used.count("guardedwinograd"), used.count("tiledresult")) == (2, 0)


@pytest.mark.parametrize("channels", [5, 64])
def test_image_size_is_a_run_time_argument(channels, check_kernel):
    def network(x):
        w = torch.arange(channels * channels * 9.0, dtype=x.dtype).reshape(channels, channels, 3, 3) % 7 - 3
        return F.max_pool2d(F.conv2d(x, w, padding=1), 3, 2, 1), F.conv2d(x, w, stride=2, padding=1)

    check_kernel(lambda x: network(x[:, :channels]), torch.randn(2, channels + 1, 21, 26), symbolic=True)


def test_taps_that_see_only_padding_are_skipped(check_kernel):
    forward, both = with_gradients([1, 1], [1, 1], [1, 1], False, 1)
    x, w = torch.randn(8, 24, 1, 1), torch.randn(40, 24, 3, 3)
    program = check_kernel(both, x, w, forward(x, w))
    assert {step.flops.offset for step in program.steps if step.kind == "product"} == {2 * 8 * 24 * 40}


def test_a_half_precision_residual_is_not_computed_again_by_every_later_block(run_guarded):
    def blocks(count):
        def function(x, weight):
            for _ in range(count):
                x = (x + F.conv2d(x, weight)).relu()
            return x

        _, program = run_guarded(function, torch.randn(1, 16, 8, 8).half(), torch.randn(16, 16, 1, 1).half() / 8)
        return max(step.bytes.offset for step in program.steps)

    assert blocks(8) == blocks(3)


@seeded(5)
def test_depthwise_with_a_wide_filter(dice, check_kernel):
    count, channels, dtype = dice.choice([1, 2, 2]), extent(dice, 70) + 1, dice.choice(FLOAT_TYPES)
    taps, stride, dilation = ([dice.choice(each) for _ in range(count)] for each in ([4, 5, 7], [1, 1, 2], [1, 1, 2]))
    space = [tap * step + dice.randint(0, 20) for tap, step in zip(taps, dilation)]
    forward, _ = with_gradients(stride, [tap // 2 for tap in taps], dilation, False, channels)
    x, w = (
        tensor(dice, 2, channels, *space, dtype=dtype),
        tensor(dice, channels * dice.choice([1, 1, 2]), 1, *taps, dtype=dtype),
    )
    assert "depthwise" in kinds(check_kernel(lambda x, w: forward(x, w).relu(), x, w))


@seeded(5)
def test_groups_that_are_narrower_than_a_vector(dice, check_kernel):
    width, groups, dtype = dice.choice([2, 4, 8]), dice.choice([2, 3, 5, 8]), dice.choice(FLOAT_TYPES)
    taps, stride = [dice.randint(1, 3) for _ in range(2)], [dice.randint(1, 2) for _ in range(2)]
    x = tensor(dice, 2, groups * width, 5, extent(dice, 20) + 2, dtype=dtype)
    w = tensor(dice, groups * width, width, *taps, dtype=dtype)
    forward, both = with_gradients(stride, [tap // 2 for tap in taps], [1, 1], False, groups)
    check_kernel(both, x, w, tensor(dice, *forward(x.double(), w.double()).shape, dtype=dtype))


@seeded(6)
def test_weight_gradient_of_narrow_groups(dice, check_kernel):
    count, dtype, ins = dice.choice([1, 2, 2, 3]), dice.choice(FLOAT_TYPES), dice.choice([1, 1, 2, 16])
    groups, outs = dice.choice([2, 5, 300 // ins]), dice.choice([ins, ins, 1, 3]) if ins < 16 else dice.randint(1, 4)
    taps, stride, dilation = (
        [dice.choice(each) for _ in range(count)] for each in ([1, 3, 3, 5], [1, 1, 2], [1, 1, 2])
    )
    taps[-1] = dice.choice([taps[-1], 15]) if count == 1 else taps[-1]
    space = [tap * step + dice.randint(0, (150, 12, 2)[count - 1]) for tap, step in zip(taps, dilation)]
    x, w = tensor(dice, 3, groups * ins, *space, dtype=dtype), tensor(dice, groups * outs, ins, *taps, dtype=dtype)
    forward, both = with_gradients(stride, [tap // 2 for tap in taps], dilation, False, groups)
    upstream = tensor(dice, *forward(x.double(), w.double()).shape, dtype=dtype)
    assert "depthwisegradient" in kinds(check_kernel(lambda *args: both(*args)[1][1], x, w, upstream))


def test_weight_gradient_of_narrow_groups_at_run_time_sizes(compile_guarded):
    def gradient(x):
        return torch.nn.grad.conv2d_weight(x[:, :8], (8, 2, 3, 3), x[:, 8:16], padding=1, groups=4)

    compiled = compile_guarded(gradient, torch.randn(2, 17, 9, 11), symbolic=True)
    assert "depthwisegradient" in kinds(compiled.program)
    for batch, height, width in (2, 9, 11), (5, 4, 3), (3, 6, 135):
        x = torch.randint(-3, 4, (batch, 17, height, width)).float()
        assert torch.equal(compiled([x])[0], gradient(x))


def test_a_nan_stays_in_its_group(run_guarded):
    x, w = torch.randn(1, 16, 6, 6), torch.randn(16, 2, 3, 3)
    x[0, 5, 3, 3] = torch.nan
    (ours,), program = run_guarded(lambda x, w: F.conv2d(x, w, groups=8), x, w)
    torch.testing.assert_close(ours, F.conv2d(x, w, groups=8), equal_nan=True)
    assert "depthwise" in kinds(program)


@seeded(6)
def test_few_output_channels(dice, check_kernel):
    count, ins, outs = dice.choice([1, 2, 2]), dice.choice([24, 33, 64]), dice.choice([1, 1, 2, 3, 6])
    taps, dilation = ([dice.choice(options) for _ in range(count)] for options in ([2, 3, 5], [1, 1, 2]))
    padding = [dice.randint(0, tap + 1) for tap in taps]
    space = [(tap - 1) * step + dice.randint(2, 30) for tap, step in zip(taps, dilation)]
    x, w = tensor(dice, 2, ins, *space), tensor(dice, outs, ins, *taps)
    forward, both = with_gradients([1] * count, padding, dilation, False, 1)
    upstream = tensor(dice, *forward(x, w).shape)
    check_kernel(both, x, w, upstream)
    if dice.random() < 0.5:
        check_kernel(
            lambda x, upstream: both(x, x.new_ones(w.shape), upstream), x, upstream, weight=None, symbolic=True
        )


@pytest.mark.parametrize(("padding", "output_padding"), [(6, 1), (7, 2)])
def test_output_padding_in_the_weight_gradient_of_few_inputs(padding, output_padding, check_kernel):
    settings = [1], [padding], [3], True, [output_padding], 1

    def gradient(x, upstream):
        x, upstream = x[:, :2], upstream[:, :24]
        return aten.convolution_backward(upstream, x, x.new_ones(2, 24, 3), None, *settings, [False, True, False])[1]

    x, upstream = torch.randn(5, 3, 30), torch.randn(5, 25, 36 - 2 * padding + output_padding)
    check_kernel(gradient, x, upstream, weight=None, symbolic=True)
