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


def test_medians_and_running_extremes_with_ties_and_nan():
    x = torch.cat([data(0, [4, 10], torch.float32, special=True), data(1, [4, 10], torch.float32)])
    assert_matches_eager(lambda x: (x.median(1), x.nanmedian(1), x.nanmedian(), x.cummax(1), x.cummin(0)), x)


def test_search_finds_either_end_of_a_run():
    def program(sequence, values):
        ordered, order = sequence.sort(stable=True)
        return torch.searchsorted(ordered, values), torch.searchsorted(sequence, values, right=True, sorter=order)

    assert_matches_eager(program, data(0, [3, 50], torch.float32), data(1, [3, 70], torch.float32, special=True))


def test_mode_gives_eagers_value_and_one_of_its_places():
    x = torch.randint(4, (5, 40)).half()
    values, indices = torch.compile(lambda x: x.mode(), backend="ipu")(x)
    assert torch.equal(values, x.mode().values) and torch.equal(x[range(5), indices], values)
