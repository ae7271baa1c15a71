"""Cases that the sweep or the random programs once got wrong."""

import pytest
import torch

from tests.oracle import assert_matches_eager


@pytest.mark.parametrize("gradients", [False, True])
def test_linear_algebra_that_checks_its_result(gradients):
    def program(x):
        return torch.linalg.inv(x) + torch.linalg.inv(x + 1)

    assert_matches_eager(
        program, torch.randn(3, 3), gradients=gradients, host_ops=("linalg_inv_ex", "_linalg_check_errors")
    )


def test_a_singular_matrix_raises():
    with pytest.raises(torch.linalg.LinAlgError):
        torch.compile(lambda x: torch.linalg.inv(x) + 1, backend="ipu")(torch.zeros(3, 3))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_integer_powers(dtype):
    bases, exponents = torch.arange(-4, 5, dtype=dtype)[:, None], torch.arange(-3, 70, dtype=dtype)
    assert_matches_eager(lambda x, n: (x**n, x**5, 2**n, x**2.0), bases, exponents)


def test_take_with_a_0d_index():
    assert_matches_eager(lambda x, index: x.take(index), torch.randn(3, 4), torch.tensor(-5), dynamic=True)


def test_gradient_through_a_size_that_depends_on_the_data():
    def program(x):
        return x.masked_select(x > 0)

    assert_matches_eager(program, torch.randn(9), gradients=True, host_ops=("masked_select", "masked_scatter"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_strided_view_past_the_storage_is_refused(dynamic):
    corners = torch.compile(lambda x: (x * 2).as_strided((2, 2), (8, 1)) + 1, backend="ipu", dynamic=dynamic)
    assert corners(torch.arange(10.0)).tolist() == [[1, 3], [17, 19]]
    with pytest.raises(RuntimeError, match="out of bounds"):
        corners(torch.arange(9.0))


def test_attention_refuses_fewer_values_than_keys():
    attend = torch.compile(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, backend="ipu")
    with pytest.raises(RuntimeError, match=r"shape \[1, 2, 3, 8\], and should have \[1, 2, 5, 8\]"):
        attend(torch.ones(1, 2, 4, 8), torch.ones(1, 2, 5, 8), torch.ones(1, 2, 3, 8))
