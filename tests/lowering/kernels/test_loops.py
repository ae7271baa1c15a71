import pytest
import torch
import torch.nn.functional as F

from ipu_dynamo.codegen.loops.expressions import Buffer
from ipu_dynamo.codegen.loops.indices import Axis
from ipu_dynamo.errors import CompileError
from ipu_dynamo.lowering.kernels.nest import Nest
from ipu_dynamo.lowering.kernels.statements import Statement
from tests.lowering.kernels.cases import FLOAT_TYPES, extent, kinds, seeded, tensor

aten = torch.ops.aten


@seeded(10)
def test_elementwise_and_reductions_in_any_layout(dice, check_kernel):
    shape, dtype = [extent(dice, most) for most in dice.sample([5, 90, 700], 3)], dice.choice(FLOAT_TYPES)
    dims = dice.sample(range(3), dice.randint(1, 3))

    def function(x, y):
        return x * y, (x * x).sum(dims), x.amax(dims), y.var(dims, correction=0), x.softmax(dims[0]), x.argmin(dims[0])

    check_kernel(function, *(tensor(dice, *shape, dtype=dtype) for _ in range(2)), symbolic=dice.random() < 0.25)


@seeded(3)
def test_gather_and_scatter(dice, check_kernel):
    rows, columns = extent(dice, 50), extent(dice, 200)

    def function(x, picks, values):
        return x[picks], x.index_add(0, picks, values), values.cumsum(0), x.t()[:, picks]

    check_kernel(function, tensor(dice, rows, columns), torch.randint(rows, (37,)), tensor(dice, 37, columns))


@pytest.mark.parametrize("function", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x * 2, (100,)).tanh()])
def test_a_row_is_normalized_in_one_kernel(function, check_kernel):
    assert kinds(check_kernel(function, torch.randn(30, 100))) == ["nest"]


@seeded(6)
def test_long_rows_are_sorted_stably(dice, run_guarded):
    dtype, length = dice.choice([*FLOAT_TYPES[3:], torch.int64, torch.int8]), extent(dice, 900) + 128
    x = (torch.randn(3, length) * dice.choice([2, 100])).to(dtype) * dice.choice([1, 1 << 5])
    x[1] = x[1, 0]
    if dtype.is_floating_point:
        x[0, :5] = torch.tensor([torch.nan, -0.0, torch.inf, 0.0, -torch.inf])
    settings = {"stable": True, "descending": dice.random() < 0.5}
    (_, order), _ = run_guarded(lambda x: tuple(x.sort(**settings)), x, symbolic=dice.random() < 0.3)
    assert torch.equal(order, x.sort(**settings).indices)


@seeded(4)
def test_group_norm_and_its_gradient(dice, check_kernel):
    groups, dtype = dice.choice([1, 3, 8]), dice.choice(FLOAT_TYPES[:5])
    shape = (dice.randint(1, 3), groups * dice.choice([1, 2, 17]), extent(dice, 40) + 1, extent(dice, 40))
    sizes = shape[0], shape[1], shape[2] * shape[3], groups

    def both(x, weight, bias, upstream):
        x, upstream = x.contiguous(), upstream.contiguous()
        y, centre, inverse = torch.native_group_norm(x, weight, bias, *sizes, 1e-5)
        return y, torch.ops.aten.native_group_norm_backward(upstream, x, centre, inverse, weight, *sizes, [True] * 3)

    x, upstream = (tensor(dice, *shape, dtype=dtype) for _ in range(2))
    check_kernel(both, x + 3, *torch.randn(2, shape[1], dtype=dtype), upstream)


@seeded(2)
def test_layer_and_batch_norm_and_their_gradients(dice, check_kernel):
    shape, dtype = (extent(dice, 40) + 2, extent(dice, 300) + 2), dice.choice(FLOAT_TYPES[:5])

    def both(x, weight, bias, upstream):
        y, *statistics = aten.native_layer_norm(x, shape[1:], weight, bias, 1e-5)
        z, *saved = aten._native_batch_norm_legit.no_stats(x, weight, bias, True, 0.1, 1e-5)
        return (
            (y, aten.native_layer_norm_backward(upstream, x, shape[1:], *statistics, weight, bias, [True] * 3)),
            (z, aten.native_batch_norm_backward(upstream, x, weight, None, None, *saved, True, 1e-5, [True] * 3)),
        )

    x, upstream = (tensor(dice, *shape, dtype=dtype) for _ in range(2))
    check_kernel(both, x + 3, *torch.randn(2, shape[1], dtype=dtype), upstream)


@pytest.mark.parametrize(("shape", "dim"), [((5, 77), 1), ((3, 9001), 1), ((700, 19), 0)])
def test_equal_values_have_no_deviation(shape, dim, run_guarded):
    x = (torch.randn(shape).narrow(dim, 0, 1) * 1000).expand(shape).contiguous()
    results, _ = run_guarded(lambda x: (x.std(dim), F.layer_norm(x.movedim(dim, 1), (shape[dim],))), x)
    assert not any(result.any() for result in results)


@seeded(3)
def test_pooling_and_its_gradients(dice, check_kernel):
    x = tensor(dice, 2, extent(dice, 20), dice.randint(4, 12), extent(dice, 30) + 3, dtype=dice.choice(FLOAT_TYPES))
    taps, stride = ([dice.randint(least, 3) for _ in range(2)] for least in (2, 1))
    window, overhangs, counts_padding = (taps, stride, [dice.randint(0, 1)] * 2), *dice.choices([True, False], k=2)

    def pools(x, upstream, adaptive_upstream):
        largest, places = aten.max_pool2d_with_indices(x, *window, [1, 1], overhangs)
        return (
            (largest, aten.max_pool2d_with_indices_backward(upstream, x, *window, [1, 1], overhangs, places)),
            aten.avg_pool2d(x, *window, overhangs, counts_padding),
            aten.avg_pool2d_backward(upstream, x, *window, overhangs, counts_padding, None),
            (aten._adaptive_avg_pool2d(x, [3, 4]), aten._adaptive_avg_pool2d_backward(adaptive_upstream, x)),
        )

    shapes = aten.avg_pool2d(x.float(), *window, overhangs).shape, (*x.shape[:2], 3, 4)
    check_kernel(pools, x, *(tensor(dice, *shape, dtype=x.dtype) for shape in shapes))


def test_a_window_larger_than_its_image_costs_only_the_image(check_kernel):
    program = check_kernel(lambda x: F.avg_pool2d(x, 1000, ceil_mode=True), torch.randn(1, 64, 7, 7))
    assert program.arena_bytes < 64 * 7 * 7 * 4


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "shape, dims",
    [((495, 73), 0), ((3000, 16), 0), ((250, 40), 0), ((3, 30001), 1), ((70001,), 0), ((900, 3, 7), (0, 2))],
)
def test_a_long_sum_of_equal_terms_does_not_drift(shape, dims, symbolic, run_guarded):
    x = torch.ones(shape).exp()
    (ours,), _ = run_guarded(lambda x: x.sum(dims), x, symbolic=symbolic)
    torch.testing.assert_close(ours, x.double().sum(dims).float())


def test_columns_are_summed_along_rows_even_if_the_sum_is_not_stored():
    row, column = Axis("row", 3000), Axis("column", 64)
    x, sums, out = (Buffer(name, torch.float32) for name in ("x", "sums", "out"))
    summing = Statement(sums[column.index], x[row.index * 64 + column.index], "add").with_(is_stored=False)
    storing = Statement(out[column.index], sums[column.index]).with_(per_row=True)
    assert Nest((summing, storing), (column,), (row,)).vector_axis() is column


@seeded(8)
def test_reads_that_are_reversed_or_at_a_short_stride(dice, check_kernel):
    step, length, dtype = dice.randint(1, 5), extent(dice, 200), dice.choice([*FLOAT_TYPES, torch.int8, torch.bool])
    x = (4 * torch.randn(3, (length - 1) * step + 1)).to(dtype)
    check_kernel(lambda x: (x[:, ::step].clone(), x[:, ::step].flip(1), x.flip(0, 1)), x)


def test_scattering_channels_last_values_into_zeros(check_kernel):
    def spread(x, rows):
        return torch.ops.aten.index_put(x.new_zeros(2, 20, 4, 5), [None, None, rows], x, True)

    x = torch.randn(2, 20, 9, 5).contiguous(memory_format=torch.channels_last)
    check_kernel(spread, x, torch.randint(0, 4, (9,)))


@seeded(2)
def test_a_long_chain_of_shuffles(dice, run_guarded):
    """Unless it is cut, each step doubles the size of the index, and its factors overflow."""
    steps = dice.choices([2, 3, 4, 5, 6, 8], k=30)

    def shuffled(x):
        for rows in steps:
            x = x.reshape(rows, -1).t().reshape(-1) + 1
        return x

    x = torch.arange(120)
    assert torch.equal(run_guarded(shuffled, x)[0][0], shuffled(x))


def test_indices_are_exact_in_64_bits_or_refused(run_guarded):
    rows = 7**3
    x = torch.randint(-99, 99, (rows, 1), dtype=torch.int8)

    def picks(columns):
        return lambda x: x.expand(rows, columns).t().reshape(rows, -1).t().reshape(-1)[:: 16 * columns + 3].long()

    columns = 2**24 + 1
    sources = [(n % rows * columns + n // rows) % rows for n in range(0, rows * columns, 16 * columns + 3)]
    assert torch.equal(run_guarded(picks(columns), x)[0][0], x[sources, 0].long())
    with pytest.raises(CompileError, match="overflow"):
        run_guarded(picks(2**53 + 1), x)


@seeded(5)
def test_padding_by_reflection_and_replication(dice, check_kernel):
    rank, dtype = dice.randint(1, 3), dice.choice(FLOAT_TYPES)
    space = [dice.randint(5, 9) for _ in range(rank - 1)] + [dice.choice([5, 37, 2100])]
    padding = [dice.choice([0, 1, 4, 4, -1]) for _ in range(2 * rank)]

    def padded(x):
        return F.pad(x, padding, "reflect"), F.pad(x * 2, padding[::-1], "replicate")

    check_kernel(padded, tensor(dice, 2, 3, *space, dtype=dtype), symbolic=dice.random() < 0.3)


@seeded(3)
def test_running_totals_along_memory(dice, run_guarded):
    x = torch.randint(-9, 9, (3, extent(dice, 300))).to(dice.choice([torch.float32, torch.bfloat16, torch.int32]))

    def totals(x):
        return x.cumsum(1), x.sign().cumprod(1), *x.cummax(1)

    results, _ = run_guarded(totals, x, symbolic=dice.random() < 0.4)
    assert all(torch.equal(ours, exact.to(ours.dtype)) for ours, exact in zip(results, totals(x.long())))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_bicubic_grid_sample(padding, align_corners, run_guarded):
    x, grid = torch.randn(1, 2, 1 + 4 * align_corners, 6).double(), torch.randn(1, 5, 8, 2).double() * 1.5
    grid[0, 0, :2, 0] = torch.tensor([torch.nan, 1.0])

    def sample(x, grid):
        return F.grid_sample(x, grid, "bicubic", padding, align_corners)

    torch.testing.assert_close(run_guarded(sample, x, grid)[0][0], sample(x, grid), equal_nan=True)


@pytest.mark.parametrize("width", [8, 77])
def test_updates_that_go_to_the_same_row_in_runs(width, run_guarded):
    def program(x, rows, values):
        return x.index_add(0, rows, values), x.scatter_reduce(0, rows[:, None].expand(values.shape), values, "amax")

    arguments = torch.randn(6, width), torch.tensor([0, 0, 0, 5, 2, 2, 0, 5, 5]), torch.randn(9, width)
    torch.testing.assert_close(run_guarded(program, *arguments)[0], program(*arguments), rtol=0, atol=0)


@seeded(6)
def test_grid_sample_in_any_layout(dice, run_guarded):
    rank = dice.choice([2, 2, 3])
    x = tensor(dice, 2, extent(dice, 20), *(extent(dice, 9) for _ in range(rank)), dtype=torch.float64)
    grid = tensor(dice, 2, *[3] * (rank - 1), extent(dice, 200), rank, dtype=torch.float64)
    options = dice.choice(["bilinear", "nearest"]), dice.choice(["zeros", "border", "reflection"]), dice.random() < 0.5
    (ours,), _ = run_guarded(lambda x, grid: F.grid_sample(x, grid, *options), x, grid, symbolic=dice.random() < 0.3)
    torch.testing.assert_close(ours, F.grid_sample(x, grid, *options))
