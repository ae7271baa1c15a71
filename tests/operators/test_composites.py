"""What the sweep cannot see of our decompositions: the distributions of random ones, and checks on data."""

import pytest
import torch
import torch.nn.functional as F

import ipu_dynamo
from ipu_dynamo.errors import DeviceError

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
