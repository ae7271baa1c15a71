"""Special functions over their whole range, and at their poles."""

import math

import pytest
import torch
from torch import special

from tests.oracle import assert_matches_eager

ENDS = torch.tensor([0.0, -0.0, 1.0, -1.0, -2.0, 0.5, math.inf, -math.inf, math.nan], dtype=torch.float64)
SMALL = torch.logspace(-30, -0.01, 100, dtype=torch.float64)
WIDE = torch.cat([ENDS, SMALL, torch.linspace(-40.3, 80.1, 300, dtype=torch.float64)])
PROBABILITIES = torch.cat([ENDS, SMALL, 1 - SMALL, -SMALL, torch.linspace(0, 1, 50, dtype=torch.float64)])

FUNCTIONS = {
    "gamma family": (lambda x: [special.polygamma(order, x) for order in (0, 2, 3)], WIDE[WIDE.isfinite()]),
    "zeta": (lambda q: [special.zeta(s, q) for s in (0.5, 1, 1.5, 4, 90)], WIDE[WIDE.isfinite()]),
    "inverse error functions": (lambda p: [special.erfinv(p), special.ndtri(p)], PROBABILITIES),
    "modified Bessel": (lambda x: [special.i0(x), special.i0e(x), special.i1(x), special.i1e(x)], WIDE),
    "others": (lambda x: [special.erfcx(x), x.frexp(), x.signbit(), x.angle()], WIDE),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_whole_range(name, dtype):
    function, x = FUNCTIONS[name]
    assert_matches_eager(function, x.to(dtype))


@pytest.mark.parametrize(
    "family",
    ["chebyshev_polynomial_u", "shifted_chebyshev_polynomial_v", "hermite_polynomial_h", "legendre_polynomial_p"],
)
def test_polynomials_of_each_degree(family):
    x, degrees = torch.linspace(-1.5, 1.5, 25, dtype=torch.float64), torch.arange(-2, 30)[:, None]
    polynomial = getattr(special, family)
    assert_matches_eager(lambda x, degrees: polynomial(x, degrees), x, degrees)


def test_trigamma_vanishes_at_infinity():
    assert_matches_eager(lambda x: x.polygamma(1), torch.tensor([1e30, torch.inf]))


def test_poles_and_huge_arguments():
    def program(x):
        bessel = [getattr(special, f"bessel_{name}")(x) for name in ("j0", "j1", "y0", "y1")]
        return bessel, special.zeta(x[:, None], x)

    assert_matches_eager(program, torch.tensor([0.5, 1, 2, 1e12, 1e15, math.inf, -math.inf]))
    poles = torch.tensor([-1.0, -2, -3, -100])
    torch.testing.assert_close(torch.compile(torch.polygamma, backend="ipu")(1, poles), poles.polygamma(1))


def test_bessel_functions_in_float64_are_eagers_own():
    assert_matches_eager(lambda x: special.bessel_j0(x), WIDE, host_ops=["special_bessel_j0"])


def test_running_logsumexp_of_rows_that_share_a_vector():
    x = torch.randn(11, 9) * 30
    x[0, :3], x[1, 4], x[2, 2] = -math.inf, math.inf, math.nan
    assert_matches_eager(lambda x: x.logcumsumexp(1), x)
