"""Rows that are cut at margins and seams. A load that lost its mask too early would touch a guard page."""

import pytest
import torch
import torch.nn.functional as F

FUNCTIONS = {
    "margins": lambda x: (F.pad(x, (3, 10, 1, 0), value=2.0), F.pad(x.flip(-1), (-2, 1))),
    "sum of shifts": lambda x: F.pad(x, (0, 5)) + F.pad(x[..., 1:], (6, 0)).flip(-1),
    "seams": lambda x: (x.roll(3, -1), x.roll((-1, -40, 7), (1, 2, 2)), x.roll(11), x.roll(5, -1)[..., ::2] + 1),
    "most of a constant": lambda x: torch.full_like(x, 5).slice_scatter(x[..., 3:], 2, 1, -2),
    "windows": lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1, divisor_override=1)),
    "wide windows": lambda x: F.max_pool2d(x, (5, 3), (1, 2), (2, 1), return_indices=True),
    "sliding sums": lambda x: F.avg_pool2d(x, (1, 11), 1, (0, 5), divisor_override=1),
    "a triangle": lambda x: x.triu(30),
    "lookups in a margin": lambda x: F.pad(x.gather(-1, x.abs().long()), (4, 4)),
}


@pytest.mark.parametrize(("length", "symbolic"), [(67, False), (4500, False), (67, True)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_rows_in_stretches(name, length, symbolic, run_guarded):
    x = torch.randint(-9, 10, (2, 3, length)).float()
    results, _ = run_guarded(FUNCTIONS[name], x, symbolic=symbolic)
    expected = FUNCTIONS[name](x)
    torch.testing.assert_close(
        list(results), list(expected) if isinstance(expected, tuple) else [expected], rtol=0, atol=0
    )
