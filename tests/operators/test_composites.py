"""What the sweep cannot see of our decompositions: the distributions of random ones, and checks on data."""

import pytest
import torch
import torch.nn.functional as F

import ipu_dynamo
from ipu_dynamo.errors import DeviceError
from tests.oracle import assert_matches_eager

DRAWS = 20_000


def test_random_ops_have_their_distributions():
    def program(weights, centres):
        rows = weights.expand(DRAWS, 4)
        picks = torch.multinomial(weights, DRAWS, replacement=True), torch.multinomial(rows, 2)
        return *picks, torch.normal(centres, 2.0), torch.randperm(100)

    weights = torch.tensor([1.0, 0.0, 3.0, 6.0])
    with ipu_dynamo.profile() as profile:
        repeated, distinct, normal, order = torch.compile(program, backend="ipu")(weights, torch.full([DRAWS], 5.0))
    assert not profile.host_ops
    for picks in (repeated, distinct[:, 0]):
        torch.testing.assert_close(picks.bincount() / DRAWS, weights / 10, rtol=0.1, atol=0)
    assert (distinct[:, 0] != distinct[:, 1]).all()
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((5, 2), abs=0.07)
    assert sorted(order.tolist()) == list(range(100)) != order.tolist()


def test_bad_bags_raise_and_the_next_call_works():
    bags, table = torch.compile(F.embedding_bag, backend="ipu"), torch.randn(5, 3)
    indices, offsets = torch.tensor([0, 4, 2]), torch.tensor([0, 2])
    for bad_indices, bad_offsets in [(indices + 1, offsets), (indices, offsets + 1), (indices, offsets * 2)]:
        with pytest.raises(DeviceError):
            bags(bad_indices, table, bad_offsets)
    torch.testing.assert_close(bags(indices, table, offsets), F.embedding_bag(indices, table, offsets))


@pytest.mark.parametrize(("mode", "width", "padding"), [("sum", 1, None), ("mean", 70, 3), ("mean", 133, None)])
def test_bags_of_any_length(mode, width, padding):
    def bags(indices, table, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=padding)

    table, indices = torch.randn(9, width, requires_grad=True), torch.randint(9, (100,))
    ours = torch.compile(bags, backend="ipu")
    for offsets in torch.tensor([0, 0, 1, 60, 60, 97, 100]), torch.tensor([0, 5, 9]):
        results = [function(indices, table, offsets) for function in (ours, bags)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), table) for result in results))
    with pytest.raises(DeviceError, match="must rise"):
        ours(indices, table, torch.tensor([0, 9, 5]))


def test_identity_matrices_with_more_rows_than_a_byte_counts():
    assert_matches_eager(lambda x: (torch.eye(256) + x, torch.eye(3, 70_000, dtype=torch.bool)), torch.ones(()))


def test_evenly_spaced_points_keep_their_digits_near_zero():
    def program():
        return torch.linspace(-17679.3, 17679.3, 9831), torch.linspace(0.1, 7, 10), torch.linspace(0, 9, 4, dtype=int)

    torch.testing.assert_close(torch.compile(program, backend="ipu")(), program(), rtol=1e-6, atol=0)


def test_scatter_whose_columns_each_have_their_own_rows():
    def program(x, rows, values):
        return x.scatter_add(0, rows, values), x.scatter(0, rows, values)

    assert_matches_eager(program, torch.randn(5, 150), torch.randint(5, (70, 150)), torch.randn(70, 150))


@pytest.mark.parametrize(("mode", "size"), [("bicubic", (5, 31)), ("bicubic", (20, 4)), ("bilinear", (5, 7))])
def test_antialiased_resizing(mode, size):
    x = torch.randn(1, 2, 13, 17)
    assert_matches_eager(lambda x: F.interpolate(x, size, mode=mode, antialias=True), x, gradients=True)
