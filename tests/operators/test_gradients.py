"""Gradients that PyTorch has kernels for, and that are written here in other ops."""

import pytest
import torch
import torch.nn.functional as F

import ipu_dynamo
from tests.oracle import assert_matches_eager

aten = torch.ops.aten


@pytest.mark.parametrize(("padding", "align_corners", "channels"), [("zeros", True, 5), ("reflection", False, 1)])
def test_bicubic_grid_sampling(padding, align_corners, channels):
    def sample(x, grid):
        return F.grid_sample(x, grid, "bicubic", padding, align_corners)

    assert_matches_eager(sample, torch.randn(2, channels, 5, 6), torch.randn(2, 3, 4, 2), gradients=True)


def test_grid_sampling_in_a_half_type():
    def gradients(*tensors):
        return aten.grid_sampler_2d_backward(*tensors, 0, 0, False, [True, True])

    tensors = [torch.randn(shape).bfloat16() for shape in ((1, 4, 3, 3), (1, 4, 5, 6), (1, 3, 3, 2))]
    with ipu_dynamo.profile() as profile:
        ours = torch.compile(gradients, backend="ipu")(*tensors)
    assert not profile.host_ops
    torch.testing.assert_close(ours, tuple(each.bfloat16() for each in gradients(*(x.float() for x in tensors))))


@pytest.mark.parametrize("reduction", [0, 1])
def test_shrinkages_and_hinge_losses(reduction):
    """The ops are called as PopTorch's steps call them. `torch.compile` differentiates their decompositions."""
    x, weight, labels = torch.randn(3, 5), torch.rand(5), torch.tensor([4, 0, 2])
    several = torch.tensor([[3, 3, 1, -1, 2], [-1, 0, 1, 2, 3], [4, 3, 2, 1, 0]])
    _, is_target = aten.multilabel_margin_loss_forward(x, several, reduction)

    def gradients(upstream, x, weight, labels, several, is_target):
        return (
            aten.hardshrink_backward(x.flip(0), x, 0.5),
            aten.softshrink_backward(x.flip(0), x, 0.3),
            aten.multi_margin_loss_backward(upstream, x, labels, 1, 0.7, None, reduction),
            aten.multi_margin_loss_backward(upstream, x, labels, 2, 1.0, weight, reduction),
            aten.multilabel_margin_loss_backward(upstream, x, several, reduction, is_target),
        )

    assert_matches_eager(gradients, torch.randn(() if reduction else 3), x, weight, labels, several, is_target)


def test_segments_with_ties_gaps_and_elements_outside():
    def reduced(x, offsets):
        return [torch.segment_reduce(x, how, offsets=offsets, initial=0.0) for how in ("sum", "mean", "max")]

    assert_matches_eager(reduced, torch.randint(3, (9, 4)).float(), torch.tensor([1, 4, 4, 8]), gradients=True)


@pytest.mark.parametrize("p", [1, 2])
def test_distances_between_rows_of_which_two_are_equal(p):
    x = torch.randn(7, 5)
    x[2] = x[5]
    assert_matches_eager(lambda x: (F.pdist(x, p), torch.cdist(x, x[:3], p)), x, gradients=True)


@pytest.mark.parametrize(
    ("mode", "size", "align_corners"), [("bilinear", (50, 9), False), ("bicubic", (11, 70), True), ("bicubic", 1, True)]
)
def test_antialiased_resizing_of_long_rows(mode, size, align_corners):
    def resize(x):
        return F.interpolate(x, size, mode=mode, align_corners=align_corners, antialias=True)

    assert_matches_eager(resize, torch.randn(1, 2, 23, 31), gradients=True)
