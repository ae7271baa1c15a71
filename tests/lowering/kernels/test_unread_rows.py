"""Rows that nothing reads are not computed."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.lowering.kernels.cases import seeded

aten = torch.ops.aten


def layer(x, attending, widening, causal=False):
    q, k, v = (F.linear(x, w).unflatten(-1, (2, -1)).transpose(1, 2) for w in attending)
    mixed = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)[0].transpose(1, 2).flatten(2)
    x = F.layer_norm(x + mixed, x.shape[-1:])
    return x + F.gelu(x @ widening) @ widening.T


def operands(batch, length=40, width=32):
    return torch.randn(batch, length, width), torch.randn(3, width, width) / 6, torch.randn(width, 80) / 6


def multiplications(program):
    return sum(step.flops.offset for step in program.steps if step.kind in ("product", "attention"))


PICKS = {
    "first token": lambda y: y[:, 0],
    "last token": lambda y: y[:, -1],
    "one sample": lambda y: y[-1],
    "a stretch": lambda y: y[0, 3:11],
    "every fourth": lambda y: y[1, 1::4],
    "one token twice": lambda y: (y[:, 5].tanh(), y[:, 5].sum(1)),
}
OTHERS = {
    "two tokens": lambda y: y[:, 0] + y[:, 7],
    "a token and the mean": lambda y: (y[:, 0], y.mean(1)),
    "some features": lambda y: y[..., :3],
    "a diagonal": lambda y: y.diagonal(0, 0, 1),
    "a token that the data choose": lambda y: y[:, (y[0, 0, 0] > 0).long().view(1)],
    "a stretch of each": lambda y: y[:, 3:11],
}


@pytest.mark.parametrize("name", [*PICKS, *OTHERS])
def test_a_part_of_a_layers_result(name, run_guarded):
    def function(*args):
        # A returned view would come with its whole base.
        return tuple(2 * part for part in tree_leaves((PICKS | OTHERS)[name](layer(*args))))

    args = operands(4)
    ours, program = run_guarded(function, *args)
    torch.testing.assert_close(ours, function(*args), rtol=1e-4, atol=1e-4)
    if name in PICKS:
        assert multiplications(program) < 0.7 * multiplications(run_guarded(layer, *args)[1])


@pytest.mark.parametrize("causal", [False, True])
def test_the_last_token_at_run_time_sizes(causal, compile_guarded):
    def last(x, attending, widening):
        return layer(x[..., :32], attending[:3, :32, :32], widening[:32, :80], causal)[:, -1] * 2

    weights = torch.randn(4, 33, 33) / 6, torch.randn(33, 81) / 6
    compiled = compile_guarded(last, torch.randn(5, 40, 33), *weights, symbolic=True)
    for x in torch.randn(5, 40, 33), torch.randn(2, 3, 33), torch.randn(9, 71, 33):
        torch.testing.assert_close(compiled([x, *weights])[0], last(x, *weights), rtol=1e-4, atol=1e-4)


def test_the_first_row_of_a_join_whose_first_part_may_be_empty():
    def first(x, is_kept, w):
        return torch.cat([x[is_kept] @ w, x @ w])[0] * 2

    x, w = torch.randn(40, 16), torch.randn(16, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(first, backend="ipu", fullgraph=True)
        for is_kept in torch.arange(40) > 3, torch.zeros(40, dtype=torch.bool):
            torch.testing.assert_close(compiled(x, is_kept, w), first(x, is_kept, w))


def test_a_bad_index_in_an_unread_row_still_raises(compile_guarded):
    ids, table, w = torch.tensor([1, 2, 10, 3, 4, 5]), torch.randn(10, 16), torch.randn(16, 16)
    compiled = compile_guarded(lambda ids, table, w: (F.embedding(ids, table) @ w)[0] * 2, ids, table, w)
    with pytest.raises(IndexError):
        compiled([ids, table, w])


@seeded(8)
def test_any_slice_of_rows_that_were_joined_and_reshaped(dice, check_kernel):
    shape = dice.choice([(24,), (4, 6), (2, 3, 4)])
    picks = [dice.choice([dice.randrange(n), slice(dice.randrange(n), None, dice.randint(1, 5))]) for n in shape]

    def function(a, b, w):
        joined = torch.cat([(a @ w).relu(), b @ w]).softmax(1)
        return (joined @ w.T).view(*shape, -1)[tuple(picks)] + 1

    check_kernel(function, torch.randn(6, 20), torch.randn(18, 20), torch.randn(20, 33))


@seeded(6)
def test_a_few_rows_of_quantised_products(dice, run_guarded):
    bits, pick = dice.choice([4, 8]), dice.choice([0, -1, slice(1, None, 16), slice(20, 27)])
    a, zero = torch.randint(256, (48, 64), dtype=torch.uint8), torch.randint(256, (48, 1), dtype=torch.uint8)
    w = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (64, 40), dtype=torch.int8)

    def function(a, zero, w):
        return ((a.int() - zero.int()) @ w.int())[pick] * 2

    (result,), _ = run_guarded(function, a, zero, w, frozen=dice.choice([(), (2,)]))
    assert torch.equal(result, function(a, zero, w))
