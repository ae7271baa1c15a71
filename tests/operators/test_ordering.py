"""Sorting and searching, on the inputs that PyTorch's samples lack: long rows, ties, NaN and signed zeros."""

import pytest
import torch

from tests.oracle import assert_matches_eager
from tests.programs.program import data


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_sort_is_stable_and_puts_nan_last(dtype):
    def program(rows):
        return [(x.sort(dim=1, stable=True), x.sort(dim=1, stable=True, descending=True)) for x in rows]

    assert_matches_eager(program, [data(length, [3, length, 2], dtype, special=True) for length in (13, 65, 1000)])


def test_both_zeros_are_one_value():
    assert_matches_eager(lambda x: x.argsort(stable=True), torch.tensor([0.0, -0.0, 0.0, -0.0, -1.0]))


def test_sort_of_a_length_given_at_run_time():
    assert_matches_eager(lambda x: (x.sort(stable=True), x.topk(3).values), torch.randn(4, 77), dynamic=True)


def test_selection_from_long_rows():
    def program(x):
        return x.topk(1), x.topk(64), x.topk(65, largest=False), x.kthvalue(70)

    assert_matches_eager(program, torch.randperm(9000).view(3, 3000).float(), gradients=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_selection_by_bins_agrees_with_a_stable_sort(dtype):
    """Rows whose keys span all integers, crowd into one bin, are mostly equal, or are all equal."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    x = (torch.randn(5, 700) * 1000).to(dtype)
    x[0, :2] = x[1, :2] = torch.tensor([limits.min, limits.max], dtype=dtype)
    x[1, 2:] += 10**6
    x[2], x[3], x[4, ::3] = x[2].clamp(min=0), 7, torch.nan if dtype.is_floating_point else 0

    def program(x):
        return x.topk(100), x.kthvalue(1), x.kthvalue(200), x.kthvalue(700), x.nanmedian(1)

    largest, *ranked, middle = torch.compile(program, backend="ipu", dynamic=dtype == torch.float32)(x)
    assert torch.equal(largest.indices, x.argsort(dim=1, descending=True, stable=True)[:, :100])
    assert torch.equal(torch.stack([each.indices for each in ranked], 1), x.argsort(stable=True)[:, [0, 199, 699]])
    assert torch.equal(middle.values, x.nanmedian(1).values)


def test_medians_and_running_extremes_with_ties_and_nan():
    x = torch.cat([data(0, [4, 10], torch.float32, special=True), data(1, [4, 10], torch.float32)])
    assert_matches_eager(lambda x: (x.median(1), x.nanmedian(1), x.nanmedian(), x.cummax(1), x.cummin(0)), x)


def test_median_of_a_selection_that_may_be_empty():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled, x = torch.compile(lambda x: x[x > 0].median(), backend="ipu", fullgraph=True), torch.arange(300.0)
        assert compiled(x) == 150 and compiled(-x).isnan()


def test_search_finds_either_end_of_a_run():
    def program(sequence, values):
        ordered, order = sequence.sort(stable=True)
        return torch.searchsorted(ordered, values), torch.searchsorted(sequence, values, right=True, sorter=order)

    assert_matches_eager(program, data(0, [3, 50], torch.float32), data(1, [3, 70], torch.float32, special=True))


def test_mode_gives_eagers_value_and_one_of_its_places():
    x = torch.randint(4, (5, 40)).half()
    values, indices = torch.compile(lambda x: x.mode(), backend="ipu")(x)
    assert torch.equal(values, x.mode().values) and torch.equal(x[range(5), indices], values)
