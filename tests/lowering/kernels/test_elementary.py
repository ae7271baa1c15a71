"""The vector math functions. The reference for float64 is itself within an ulp."""

import pytest
import scipy.special
import torch
import torch.nn.functional as F

aten = torch.ops.aten

IN_BOTH_TYPES = ["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "sigmoid"]
IN_FLOAT32 = ["exp2", "log2", "log10", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in IN_BOTH_TYPES + IN_FLOAT32] + [(name, torch.float64) for name in IN_BOTH_TYPES],
)
def test_elementary_functions_are_within_four_ulp(name, dtype, run_guarded):
    every_magnitude = torch.randint(-(2**31), 2**31, (100_000,)).int().view(dtype)
    spreads = [torch.randn(30_000, dtype=dtype) * scale for scale in (0.1, 1, 3, 40, 400, 1e8)]
    right_angles = (torch.arange(-2000, 2000, dtype=torch.float64) * (torch.pi / 2)).to(dtype)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0, -1.0])
    x = torch.cat([every_magnitude, *spreads, right_angles, special])
    (ours,), _ = run_guarded(getattr(torch, name), x)
    limits = torch.finfo(dtype)
    exact = getattr(torch, name)(x.double())
    exact = exact.where(exact.abs() <= limits.max, exact * torch.inf)
    torch.testing.assert_close(ours.double(), exact, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["silu", "gelu", "approximate_gelu"])
def test_activations_and_their_gradients_are_within_two_ulp_of_one_or_of_their_size(name, dtype, run_guarded):
    options = {"approximate": "tanh"} if name == "approximate_gelu" else {}
    forward, backward = (F.silu, aten.silu_backward) if name == "silu" else (F.gelu, aten.gelu_backward)

    def both(x):
        return forward(x, **options), backward(torch.ones_like(x), x, **options)

    far = torch.logspace(1, 12, 200)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-20, 20, 40_001), torch.randn(20_000), far, -far, special]).to(dtype)
    results, _ = run_guarded(both, x)
    tolerance = 2 * torch.finfo(dtype).eps if dtype == torch.float32 else 1e-14  # eager's own float64 errs that much
    for ours, exact in zip(results, both(x.double())):
        torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_gates_stay_within_their_limits_and_reach_them(run_guarded):
    x = torch.cat([torch.tensor([0.0]), torch.linspace(0, 20, 100_000), torch.tensor([1e30, torch.inf])])
    (sigmoid, tanh), _ = run_guarded(lambda x: (x.sigmoid(), x.tanh()), torch.stack([x, -x]))
    assert sigmoid.min() >= 0 and sigmoid.max() <= 1 and tanh.abs().max() <= 1
    assert sigmoid[:, [0, -2, -1]].tolist() == [[0.5, 1, 1], [0.5, 0, 0]] and tanh[0, -2:].tolist() == [1, 1]
    assert torch.equal(tanh[1].view(torch.int32), tanh[0].neg().view(torch.int32))


@pytest.mark.parametrize("name", ["tan", "erfc", "erfinv", "lgamma", "digamma"])
def test_functions_that_are_worked_out_in_float64_are_within_an_ulp(name, run_guarded):
    every_magnitude = torch.randint(-(2**31), 2**31, (30_000,)).int().view(torch.float32)
    poles_and_zeros = torch.tensor([1, -1, 2, 1.4616321, -2.4570247, -2.7476826, -3.1435808, -4, 4, 0.5, torch.pi / 2])
    nearby = poles_and_zeros[:, None] * (1 + torch.arange(-200, 200) * 2.0**-23)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([every_magnitude, torch.randn(30_000), torch.randn(30_000) * 6, nearby.flatten(), special])
    (ours,), _ = run_guarded(getattr(torch, name), x)
    exact = getattr(torch, name)(x.double())
    exact = exact.where(exact.float().isfinite(), exact * torch.inf)
    torch.testing.assert_close(ours.double(), exact, rtol=2**-23, atol=2**-149, equal_nan=True)
    assert torch.equal(ours[exact == 0].signbit(), exact[exact == 0].signbit())


@pytest.mark.parametrize("function", [torch.pow, torch.atan2, torch.hypot])
def test_functions_of_two_values_round_once(function, run_guarded):
    sizes = torch.tensor([0.0, 1e-44, 1e-30, 0.5, 1.0, 1.0000001, 2.0, 2.5, 3.0, 7.0, 10.0, 2**24 - 1, 1e30, torch.inf])
    special = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    spread = torch.stack([torch.randn(50_000).mul(4).exp(), torch.randn(50_000) * 8])
    x, y = torch.cat([torch.cartesian_prod(special, special).t(), spread], 1)
    (ours,), _ = run_guarded(function, x, y)
    exact = function(x.double(), y.double()).float()
    torch.testing.assert_close(ours, exact, rtol=1.2e-7, atol=2e-45, equal_nan=True)
    assert torch.equal(ours.signbit() & ~ours.isnan(), exact.signbit() & ~exact.isnan())
    assert (ours != exact)[~exact.isnan()].sum() <= 50


def test_powers_and_logarithms_that_float32_can_hold_are_exact(run_guarded):
    counts = torch.arange(11.0)
    (powers, logarithms), _ = run_guarded(lambda n: (10**n, (10**n).log10()), counts)
    assert powers.tolist() == [10**n for n in range(11)] and torch.equal(logarithms, counts)


def test_powers_of_two_and_their_logarithms_are_exact(run_guarded):
    counts = torch.arange(-149.0, 128)
    (powers, logarithms), _ = run_guarded(lambda n: (n.exp2(), n.exp2().log2()), counts)
    assert powers.tolist() == [2.0**n for n in range(-149, 128)] and torch.equal(logarithms, counts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_neighbours_mantissas_and_exponents_are_exact(dtype, run_guarded):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny * limits.eps, limits.tiny / 3, limits.tiny, 1, 3.3, limits.max], dtype=dtype)
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    x, y = torch.cartesian_prod(values, values).t().contiguous()
    results, _ = run_guarded(lambda x, y: (x.nextafter(y), *x.frexp()), x, y)
    for ours, exact in zip(results, (x.nextafter(y), *x.frexp()), strict=True):
        torch.testing.assert_close(ours, exact, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours[exact == 0].signbit(), exact[exact == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_series_keep_their_digits_where_one_gives_way_to_another(dtype, run_guarded):
    x = torch.cat([torch.linspace(0.01, 40, 4001), torch.logspace(-20, -1, 100)]).to(dtype)
    wide, modified = x.double().numpy(), ("i0", "i1", "i0e", "i1e")
    cases = [(getattr(torch.special, name), getattr(scipy.special, name)(wide), 0) for name in modified]
    cases += [(lambda x: torch.special.zeta(x + 1.5, 0.75), scipy.special.zeta((x + 1.5).double().numpy(), 0.75), 0)]
    cases += [(lambda x: (x + 0.5).polygamma(1), scipy.special.polygamma(1, (x + 0.5).double().numpy()), 0)]
    cases += [(lambda x: torch.special.ndtri(x / 64), scipy.special.ndtri(wide / 64), 0)]
    for name in ("j0", "j1", "y0", "y1") if dtype == torch.float32 else ():
        cases.append((getattr(torch.special, f"bessel_{name}"), getattr(scipy.special, name)(wide), 2e-11))
    results, _ = run_guarded(lambda x: [function(x) for function, _, _ in cases], x)
    for ours, (_, exact, near_zero) in zip(results, cases, strict=True):
        rtol = 2**-22 if dtype == torch.float32 else 1e-14
        torch.testing.assert_close(ours.double(), torch.from_numpy(exact), rtol=rtol, atol=near_zero)


def test_remainders_are_exact(run_guarded):
    every_magnitude = torch.randint(-(2**31), 2**31, (2, 20_000)).int().view(torch.float32)
    divisors = torch.randn(20_000)
    multiples = torch.stack([divisors * torch.randint(-(2**12), 2**12, (20_000,)) ** 2, divisors])
    special = torch.tensor([0.0, -0.0, 1.0, -3.0, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cat([every_magnitude, multiples, torch.cartesian_prod(special, special).t()], 1)
    (ours,), _ = run_guarded(torch.fmod, x, y)
    torch.testing.assert_close(ours, x.double().fmod(y.double()).float(), rtol=0, atol=0, equal_nan=True)
