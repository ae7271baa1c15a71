import dataclasses
import functools

import pytest
import torch

import poptorch
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.gemm.matrix_unit import costs
from ipu_dynamo.lowering.kernels.gemm.tiling import Sizes
from tests.lowering.kernels.cases import FLOAT_TYPES, extent, kinds, seeded, tensor


@seeded(16)
def test_matmul_of_any_shape_and_layout(dice, check_kernel):
    rows, depth, columns, dtype = extent(dice, 320), extent(dice, 1400), extent(dice, 300), dice.choice(FLOAT_TYPES)
    args = [tensor(dice, *shape, dtype=dtype) for shape in ((columns,), (rows, depth), (depth, columns))]
    symbolic = dice.random() < 0.25
    frozen = (0, 2) if dice.random() < 0.3 and not symbolic else ()
    check_kernel(lambda bias, a, b: torch.addmm(bias, a, b).relu(), *args, frozen=frozen, symbolic=symbolic)


@seeded(4)
def test_batched_matmul(dice, check_kernel):
    batch, rows, depth, columns = dice.randint(2, 5), *(extent(dice, 70) for _ in range(3))
    check_kernel(torch.bmm, tensor(dice, batch, rows, depth), tensor(dice, batch, depth, columns))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "left_transposed", "right_transposed"),
    [
        pytest.param(1, 1030, 192, False, False, id="streamed"),
        pytest.param(7, 203, 77, False, True, id="dot"),
        pytest.param(101, 700, 150, True, False, id="staged"),
        pytest.param(3, 4096, 16, False, False, id="deep"),
        pytest.param(401, 1100, 70, False, True, id="packed"),
    ],
)
def test_each_way_of_reading_the_operands(rows, depth, columns, left_transposed, right_transposed, check_kernel):
    a = torch.randn(depth, rows).t() if left_transposed else torch.randn(rows, depth)
    b = torch.randn(columns, depth).t() if right_transposed else torch.randn(depth, columns)
    check_kernel(torch.mm, a, b)


def test_bias_activation_and_residual_are_the_matmuls_epilogue(check_kernel):
    def layer(x, w, bias):
        return torch.nn.functional.gelu(x @ w + bias) + x

    assert kinds(check_kernel(layer, torch.randn(3, 20, 64), torch.randn(64, 64), torch.randn(64))) == ["product"]


def test_a_transposed_operand_whose_rows_repeat(check_kernel):
    check_kernel(lambda x, y: x.t().repeat_interleave(16, 0) @ y, torch.randn(40, 32), torch.randn(40, 200))


def test_a_product_that_is_scaled_by_zero_is_not_read(run_guarded):
    bias, poisoned = torch.randn(20), torch.full((20, 20), torch.nan)
    (result,), _ = run_guarded(lambda bias, a: torch.addmm(bias, a, a, alpha=0), bias, poisoned)
    assert torch.equal(result, bias.expand(20, 20))


@seeded(8)
def test_bfloat16_of_even_depth_which_some_cpus_multiply_in_pairs(dice, check_kernel):
    rows, depth, columns, start = extent(dice, 320) + 8, 2 * extent(dice, 1000), extent(dice, 200), dice.randint(0, 2)
    a, b = (tensor(dice, *shape, dtype=torch.bfloat16) for shape in ((rows, depth + start), (depth, columns)))
    check_kernel(lambda a, b: a[:, start:] @ b, a, b, frozen=dice.choice([(), (1,)]))


@seeded(6)
def test_a_shallow_product_whose_epilogue_runs_on_registers(dice, check_kernel):
    columns, depth, dtype = extent(dice, 100) + 8, extent(dice, 128) + 1, dice.choice(FLOAT_TYPES)
    rows = 33000 // columns + dice.randint(0, 9)
    args = [tensor(dice, *shape, dtype=dtype) for shape in ((columns,), (rows, depth), (depth, columns))]
    check_kernel(lambda bias, a, b: torch.addmm(bias, a, b).relu(), *args, frozen=(2,))


@pytest.mark.parametrize("rows", [1, 40])
def test_rounding_does_not_grow_with_the_depth(rows, run_guarded):
    a, b = torch.randn(rows, 6000), torch.randn(6000, 128)
    (ours,), _ = run_guarded(torch.mm, a, b, frozen=(1,))
    exact = a.double() @ b.double()
    assert (ours - exact).norm() < 4e-7 * exact.norm()


def test_the_matrix_unit_is_left_alone_where_many_threads_would_each_split_a_little():
    sizes, few = Sizes(1, 128, 768, 1, 768), Cpu("x86_64", "sapphirerapids", "", 512, 32, 2 << 20, 2, True)
    assert costs.gain(sizes, 3, few) > 1.2
    assert costs.gain(sizes, 3, dataclasses.replace(few, threads=64)) == 1


@pytest.mark.parametrize("unit", ["0", "1"])
def test_a_depth_of_whole_slabs_that_may_be_empty(unit, monkeypatch):
    monkeypatch.setenv("IPU_DYNAMO_MATRIX_UNIT", unit)

    def gram(x):
        rows = x[1:-1].flatten(0, 1)
        return rows.t() @ rows

    compiled = torch.compile(gram, backend="ipu")
    for count in (5, 3, 2):
        x = torch.randint(-2, 3, (count, 6144, 256)).float()
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert torch.equal(compiled(x), gram(x))


@seeded(5)
def test_products_of_the_same_few_rows_are_one_kernel(dice, run_guarded):
    rows, depth, wide, narrow = dice.choice([1, 2, 9]), dice.choice([64, 333]), dice.choice([70, 512]), 48
    weights = [torch.randn(columns, depth) / depth**0.5 for columns in (wide, wide, narrow, wide)]

    def block(x, gate, up, key, late):
        hidden = (x @ gate.T).sigmoid() * (x @ up.T)
        return hidden, x @ key.T, x @ late.T + hidden.flip(1)

    x = torch.randn(rows, depth)
    results, program = run_guarded(block, x, *weights, frozen=(1, 2, 3, 4))
    torch.testing.assert_close(tuple(results), block(x, *weights))
    assert "siblings" in kinds(program) or "matrix bfloat16" in {step.unit for step in program.steps}


def test_a_product_that_writes_state_waits_for_its_neighbours_check():
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (torch.nn.Linear(64, 64, bias=False) for _ in range(2))
            self.table = torch.nn.Embedding(4, 64)
            self.register_buffer("total", torch.zeros(2, 64))

        def forward(self, x, labels):
            y = self.first(x) + self.table(labels)
            self.total += self.second(x)
            return y, self.total

    model = poptorch.inferenceModel(Summing())
    with pytest.raises(IndexError):
        model(torch.randn(2, 64), torch.tensor([0, 4]))
    assert not model(torch.zeros(2, 64), torch.tensor([0, 3]))[1].any()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(4, 9001, 40), (70, 1203, 33)])
def test_threads_divide_a_deep_product_along_its_depth(rows, depth, columns, check_kernel, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    program = check_kernel(lambda a, b: a.T @ b, torch.randn(depth, rows), torch.randn(depth, columns))
    assert next(step for step in program.steps if step.kind == "product").tiles.offset % 4 == 0
    assert kinds(program).count("product") == 2  # the equal parts, and the steps that they leave
