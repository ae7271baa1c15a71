"""Resizing, padding and max pooling with their gradients, whose sources and weights must be eager's own."""

import pytest
import torch
import torch.nn.functional as F

from ipu_dynamo.capture.replacements.resizing import interpolate
from ipu_dynamo.lowering.rules import RULES
from tests.oracle import assert_matches_eager, assert_same

aten = torch.ops.aten


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gradient(function):
    def both(x, upstream):
        with torch.enable_grad():
            y = function(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, upstream)

    return both


@pytest.fixture
def check_resizing(run_guarded):
    def check(x, symbolic=False, **options):
        eager = with_gradient(lambda x: F.interpolate(x, **options))
        upstream = torch.empty_like(F.interpolate(x, **options)).normal_()
        results, _ = run_guarded(with_gradient(lambda x: interpolate(x, **options)), x, upstream, symbolic=symbolic)
        assert_same(tuple(results), eager(x, upstream), referee=lambda: eager(x.double(), upstream.double()))

    return check


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 301), {"size": 777, "mode": "linear"}),
        ((1, 1, 50), {"size": 1, "mode": "linear", "align_corners": True}),
        ((1, 19, 5, 7), {"scale_factor": (8, 1.7), "mode": "bilinear"}),
        ((2, 16, 1, 23), {"size": (9, 6), "mode": "bilinear", "align_corners": True}),
        ((1, 4, 10, 10), {"scale_factor": (1.09, 2.09), "mode": "bilinear"}),
        ((1, 5, 2, 301), {"size": (7, 500), "mode": "bicubic"}),
        ((1, 4, 10, 10), {"scale_factor": 1.09, "mode": "bicubic"}),
        ((1, 9, 3, 8, 4), {"size": (5, 3, 4), "mode": "trilinear"}),
        ((2, 9, 4, 19), {"scale_factor": (6, 2), "mode": "nearest"}),
        ((1, 4, 10, 10), {"scale_factor": (1.09, 20), "mode": "nearest"}),
        ((1, 4, 2, 9, 3), {"size": (41, 4, 9), "mode": "nearest-exact"}),
    ],
    ids=str,
)
def test_resizing_and_its_gradient(check_resizing, layout, shape, options):
    check_resizing(layout(torch.randn(shape)), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_ties_between_nearest_elements_go_as_in_eager(compile_guarded, mode, dtype):
    def example(old, new):
        return torch.arange(old, dtype=dtype).repeat(2, 3, 4, 1), torch.arange(new, dtype=dtype).repeat(2, 3, 5, 1)

    def resized_by(function):
        return lambda x, like: with_gradient(lambda x: function(x, like.shape[2:], mode=mode))(x, like)

    compiled = compile_guarded(resized_by(interpolate), *example(7, 11), symbolic=True)
    for old in range(2, 30, 2):
        for new in range(2, 200, 3):
            args = example(old, new)
            assert all(map(torch.equal, compiled(list(args)), resized_by(F.interpolate)(*args))), (old, new)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_are_resized(check_resizing, dtype):
    check_resizing(torch.randn(1, 5, 6, 7, dtype=dtype), scale_factor=2.5, mode="bilinear")


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_nan_goes_as_far_as_in_eager(run_guarded, mode):
    x, upstream = torch.randn(1, 6, 9, 9), torch.randn(1, 6, 27, 20)
    for number, place in enumerate((0, 1, 4, -2, -1)):
        x[0, number, place, place] = upstream[0, number, place, place] = torch.nan
    x[0, 5, 4, 4] = upstream[0, 5, 13, 9] = torch.inf
    results, _ = run_guarded(with_gradient(lambda x: interpolate(x, (27, 20), mode=mode)), x, upstream)
    assert_same(tuple(results), with_gradient(lambda x: F.interpolate(x, (27, 20), mode=mode))(x, upstream))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_resizes_without_lookups_or_scatters(monkeypatch, dynamic):
    def program(x):
        return F.interpolate(F.interpolate(x, scale_factor=2), scale_factor=1.3, mode="bicubic")

    for op in (aten._unsafe_index.Tensor, aten.index.Tensor, aten._unsafe_index_put.default, aten.index_put.default):
        monkeypatch.delitem(RULES, op)  # it would now be a host call
    assert_matches_eager(program, torch.randn(2, 3, 5, 6), gradients=True, dynamic=dynamic)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((2, 3, 70), (9, 0)), ((1, 17, 4, 21), (4, 1, 3, 3)), ((1, 2, 3, 5, 6), (-2, 3, 0, 0, 2, -1))],
    ids=str,
)
def test_the_gradient_of_padding(run_guarded, layout, mode, shape, padding):
    """Sums of small integers are exact."""
    x, padded = torch.randn(shape), with_gradient(lambda x: F.pad(x, padding, mode))
    upstream = layout(torch.randint_like(F.pad(x, padding, mode), -9, 9))
    upstream[0, 0, 0] = torch.inf
    (ours,), _ = run_guarded(
        lambda *args: padded(*args)[1], x, upstream, symbolic=len(shape) == 4 and layout is torch.clone
    )
    assert torch.equal(ours, padded(x, upstream)[1])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 9, 7, 12), (3, 2, 1)),
        ((1, 17, 6, 11), (9, 1, 4)),
        ((1, 3, 9, 20), ((5, 3), (1, 2), (2, 0), (1, 2), True)),
        ((1, 8, 4, 5, 6), (3, (1, 2, 1), 1)),
    ],
    ids=str,
)
def test_max_pooling_chooses_as_eager_does_among_equals_and_nans(run_guarded, layout, shape, window):
    pool = F.max_pool2d if len(shape) == 4 else F.max_pool3d
    x = layout(torch.randint(3, shape).float())
    x[0, 0], x[0, 1, 1::2, ::3] = -torch.inf, torch.nan

    def program(x, upstream):
        return *with_gradient(lambda x: pool(x, *window))(x, upstream), pool(x, *window, return_indices=True)[1]

    upstream = torch.randint_like(pool(x, *window), -9, 9)
    assert_same(
        tuple(run_guarded(program, x, upstream)[0]), program(x.contiguous(), upstream.contiguous()), rtol=0, atol=0
    )
