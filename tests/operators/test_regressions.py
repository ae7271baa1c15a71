"""Cases that the sweep or the random programs once got wrong."""

import pytest
import torch
import torch.nn.functional as F

from ipu_dynamo.capture.dynamo import miscaptures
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


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.index_add(0, torch.tensor([0, 1]), x[0]),
        lambda x: x.index_add(0, torch.tensor([0, -1]), x),
        lambda x: x.index_copy(0, torch.tensor([0, -1]), x),
        lambda x: torch.bucketize(x, x),
        lambda x: torch.multinomial(x.long(), 1),
        lambda x: x.uniform_(3, -1),
        lambda x: torch.bernoulli(x * 2),
        lambda x: x.bernoulli_(1.5),
        lambda x: torch.aminmax(x, dim=0, out=(x[0].double(), x[1].double())),
        lambda x: torch.complex(x, x, out=x.cdouble()),
    ],
)
def test_what_eager_refuses_and_fake_tensors_accept(program):
    for run in (program, torch.compile(program, backend="ipu", fullgraph=True)):
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            run(torch.ones(2, 2))


def test_a_returned_view_of_overlapping_arguments():
    def program(whole, flat):
        return flat.sign(), whole.neg_().unfold(0, 2, 3)

    whole = torch.randn(2, 2, 3)
    assert_matches_eager(program, whole, whole.view(-1, 2), host_ops=[miscaptures.HOST_CALL])


def test_arguments_that_overlap_differently_on_a_later_call():
    def program(target, source):
        return target.mul_(2) + source

    compiled = torch.compile(program, backend="ipu", fullgraph=True)
    for start in (1, 2, 1):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        results = compiled(ours[:4], ours[start : start + 4]), program(theirs[:4], theirs[start : start + 4])
        torch.testing.assert_close((results[0], ours), (results[1], theirs))


def test_a_returned_argument_beside_one_that_gains_a_gradient():
    def program(x, gains, cleared):
        return gains[1].copy_(x.sum()), cleared.amin(0), cleared.zero_()

    arguments = torch.randn(2, requires_grad=True), torch.randn(2), torch.randn(3)
    assert_matches_eager(program, *arguments, gradients=True, host_ops=[miscaptures.HOST_CALL])


@pytest.mark.parametrize("view", [lambda x: x.unfold(0, 2, 3)[1:], lambda x: x.expand(1, 8)])
def test_a_write_through_a_view_keeps_the_rest_of_its_base(view):
    x = torch.tensor([1, torch.inf] * 4)
    assert_matches_eager(lambda x: view(x).fill_(2).sum(), x, host_ops=[miscaptures.HOST_CALL])


def test_a_write_beside_an_expanded_view_is_still_generated():
    assert_matches_eager(lambda x: (x.add_(1).expand(2, 8) * 2).relu_(), torch.randn(8))


def test_overlapping_arguments_with_symbolic_sizes():
    x = torch.randn(15)
    assert_matches_eager(lambda x, y: x.mul_(2)[1:] + y, x, x[:-1], dynamic=True, host_ops=[miscaptures.HOST_CALL])


@pytest.mark.parametrize("part", [slice(1, None, 2), slice(3, None)])
def test_a_returned_symbolic_view_of_a_changed_part_of_a_tensor(part):
    x = torch.randn(15)[part]
    assert_matches_eager(lambda x: x.add_(1)[x.shape[0] - 2 :], x, dynamic=True, host_ops=[miscaptures.HOST_CALL])


def test_the_gradient_of_returned_windows_that_overlap():
    x = torch.randn(4, 7)
    assert_matches_eager(lambda x: (x * 2).unfold(1, 3, 2), x, gradients=True, host_ops=[miscaptures.HOST_CALL])


def test_whole_geometric_draws():
    draws = torch.compile(lambda x: x.geometric_(0.25), backend="ipu")(torch.zeros(20_000, dtype=torch.int64))
    assert (draws.min().item(), draws.double().mean().item()) == (1, pytest.approx(4, abs=0.1))


def test_a_returned_view_of_a_changed_argument_keeps_its_offset():
    assert_matches_eager(lambda x: x.add_(1)[x.shape[0] - 2 :], torch.randn(5, 3), dynamic=True)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, torch.inf])
def test_gradients_of_distances(p):
    a = torch.randn(4, 3)
    b = torch.cat([torch.randn(2, 2, 3), a[:1].expand(2, 1, 3)], 1)
    assert_matches_eager(lambda a, b: (torch.cdist(a, b, p), F.pdist(a, p)), a, b, gradients=True)


@pytest.mark.parametrize(
    "rank, mode, padding, align_corners",
    [
        (2, "bilinear", "zeros", False),
        (2, "bilinear", "reflection", True),
        (2, "nearest", "reflection", False),
        (3, "bilinear", "border", False),
    ],
)
def test_gradients_of_grid_sample(rank, mode, padding, align_corners):
    x, grid = torch.randn(2, 3, *range(3, 3 + rank)), torch.randn(2, *[4] * rank, rank) * 2
    assert_matches_eager(lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners), x, grid, gradients=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_views_that_differ_only_in_their_offsets(dynamic):
    def program(x):
        y = x * 2
        return y[1:].as_strided([4], [1]) - y[2:].as_strided([4], [1]) * y.as_strided([4], [1], x.shape[0] - 4)

    assert_matches_eager(program, torch.randn(8), dynamic=dynamic)


def test_a_strided_view_of_a_changed_argument_with_gaps():
    assert_matches_eager(lambda x: x.copy_(x.flip(0)).as_strided([2], [4], 2) + 1, torch.randn(8)[::2])


@pytest.mark.parametrize("shape", [(), (3,), (37,)])
def test_a_sign_copied_in_float64_and_stored_as_half(shape):
    x, sign = torch.randn(2, *shape, dtype=torch.float64).unbind()
    assert_matches_eager(lambda x, sign: x.copysign(sign).half(), x, sign)


@pytest.mark.parametrize("extreme", [lambda x: x.max(), torch.min, lambda x: x.median(), torch.nanmedian])
def test_an_infinite_gradient_reaches_only_a_tensors_extreme(extreme):
    def program(x):
        peak = extreme(x)
        return (peak - peak.detach()).sqrt()

    assert_matches_eager(program, torch.tensor([1.0, 4.0, 4.0, -2.0, 0.5]), gradients=True)


def test_a_reshape_after_a_write_through_a_transpose():
    def program(x):
        x.zero_().transpose(-2, 3).add_(1)
        x.transpose(-2, 3).masked_fill_(x.transpose(-2, 3).clone() > 0, 2).fill_(2.0)
        return x.reshape(-1).erf()

    assert_matches_eager(program, torch.randn(7, 4, 4, 5), host_ops=[miscaptures.HOST_CALL])


def test_a_reshape_of_a_changed_argument_with_gaps():
    def program(x):
        return x.fill_(-1).squeeze().reshape(3, 3, 10, 5).unsqueeze(1)

    assert_matches_eager(program, torch.randn(5, 10, 3, 7)[..., 1::2], host_ops=[miscaptures.HOST_CALL])


@pytest.mark.parametrize("shape", [(2, 4, 0, 3), (0, 4, 0), (0, 4, 3)])
def test_gradients_of_a_group_norm_of_nothing(shape):
    if 0 in shape[2:] and torch.__version__ >= "2.14":
        pytest.skip("eager refuses it")
    assert_matches_eager(torch.nn.GroupNorm(2, 4), torch.randn(shape), gradients=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.t().contiguous().view(torch.uint8) + 1,
        lambda x: torch.view_as_real(torch.view_as_complex(x.t().contiguous().detach())) + 1,
        lambda x: torch.view_as_real(torch.view_as_complex(x[0, 1:3].clone())) + 1,
        lambda x: torch.fft.fft(x).t().reshape(-1).real + 1,
    ],
)
def test_a_copy_that_a_view_on_the_host_needs(program):
    x = torch.randn(2, 4)
    torch.testing.assert_close(torch.compile(program, backend="ipu")(x), program(x))


def test_a_range_whose_bounds_are_fractions_of_a_symbolic_size():
    def program(x):
        return torch.arange(0, 1, 1 / len(x)) + x, torch.arange(len(x) / 3, 10)

    assert_matches_eager(program, torch.randn(8), dynamic=True)


def test_an_out_of_another_dtype_is_computed_in():
    def program(x, out):
        return torch.sum(x, 0, out=out)

    x = torch.full((4, 3), 0.75)
    assert_matches_eager(program, x, torch.zeros(3))
    assert_matches_eager(program, x, torch.zeros(3, dtype=torch.int64), host_ops=[miscaptures.HOST_CALL])


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 1.05), ("nearest", 2.05), ("bilinear", (1.5, 1.05))])
def test_a_scale_factor_that_adds_less_than_a_pixel(mode, factor):
    resize = torch.nn.Upsample(scale_factor=factor, mode=mode)
    assert_matches_eager(resize, torch.randn(1, 2, 9, 9), gradients=True)
    assert_matches_eager(torch.vmap(resize), torch.randn(2, 1, 2, 9, 9), host_ops=[miscaptures.HOST_CALL])
    assert_matches_eager(resize, torch.randn(1, 2, 21, 21))


def test_a_nan_gets_no_gradient_through_relu6():
    assert_matches_eager(F.relu6, torch.tensor([torch.nan, 0, 1, 6] * 32), gradients=True)


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (-(2**62), 2**62 + 2**61), (0, 3 * 2**61)])
def test_random_integers_of_a_huge_range(low, high):
    def draw():
        return torch.randint(low, high, (20_000,))

    ours, theirs = torch.compile(draw, backend="ipu")(), draw()
    assert low <= ours.min() and ours.max() < high
    assert abs(ours.double().mean() - theirs.double().mean()) < 0.015 * (high - low)


@pytest.mark.parametrize(("dtype", "low"), [(torch.bfloat16, 1), (torch.float32, 10**6)])
def test_a_uniform_draw_is_not_rounded_up_to_its_bound(dtype, low):
    draws = torch.compile(lambda x: x.uniform_(low, low + 1), backend="ipu")(torch.empty(5000, dtype=dtype))
    assert draws.min() == low and low + 0.9 < draws.max() < low + 1


def test_the_gradient_of_an_affine_grid_of_symbolic_size():
    def warp(x, theta):
        return F.affine_grid(theta, x.shape, align_corners=False) * x[:, 0, ..., None]

    assert_matches_eager(warp, torch.randn(4, 1, 5, 6), torch.randn(4, 2, 3), gradients=True, dynamic=True)


def test_an_error_in_a_graph_that_runs_in_eager_prints_nothing(capsys):
    with pytest.raises(RuntimeError, match="out"):
        torch.compile(lambda x, out: torch.complex(x, x, out=out), backend="ipu")(
            torch.ones(2), torch.ones(2).cdouble()
        )
    assert not capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_an_op_without_a_gradient_is_fine_until_a_backward_pass():
    x = torch.rand(5, requires_grad=True)
    result = torch.compile(lambda x: torch.igamma(x, x + 1), backend="ipu")(x)
    torch.testing.assert_close(result, torch.igamma(x, x + 1))
    with pytest.raises(NotImplementedError, match="derivative"):
        result.sum().backward()


def test_results_have_eagers_layouts():
    def program(x):
        return F.interpolate(x, 4, mode="bilinear", antialias=True), x.masked_scatter(x > 0, x)

    x = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.compile(program, backend="ipu")(x), program(x), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scattered_halves_are_summed_in_float32(dtype):
    def program(x, rows):
        spread = rows[:, None].expand_as(x)
        return x[:2].index_add(0, rows, x), x[:2].scatter_add(0, spread, x), x[:2].scatter_reduce(0, spread, x, "mean")

    assert_matches_eager(program, (torch.rand(3000, 8) + 0.5).to(dtype), torch.zeros(3000, dtype=torch.int64))


@pytest.mark.parametrize("channels", [1, 4])
def test_a_convolution_with_a_group_for_each_sample_of_a_symbolic_batch(channels):
    def program(x):
        filters = x[:, None, :, :2, :2].expand(-1, 3, -1, -1, -1).flatten(0, 1)
        return F.conv2d(x.flatten(0, 1)[None], filters, groups=len(x))

    assert_matches_eager(program, torch.randn(5, channels, 7, 9), gradients=True, dynamic=True)


def test_a_filter_for_each_of_a_symbolic_number_of_channels():
    def blur(x):
        return F.conv2d(x, x.new_full((x.shape[1], 1, 3, 3), 1 / 9), padding=1, groups=x.shape[1])

    compiled = torch.compile(blur, backend="ipu", dynamic=True)
    for channels in (5, 20, 37):
        x = torch.randn(2, channels, 7, 9)
        torch.testing.assert_close(compiled(x), blur(x))


def test_a_seed_is_drawn_on_the_cpu_whatever_the_default_device():
    compiled, x = torch.compile(lambda x: F.dropout(x, 0.5), backend="ipu"), torch.ones(100)
    with torch.device("meta"):
        assert set(compiled(x).tolist()) == {0.0, 2.0}


def test_a_host_op_may_leave_a_gradient_undefined():
    @torch.library.custom_op("ipu_tests::gradient_or_none", mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor?)")
    def gradient_or_none(x):
        return x + 1, None

    gradient_or_none.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(lambda x: torch.add(*gradient_or_none(x)), backend="ipu")(x), x + 1)
