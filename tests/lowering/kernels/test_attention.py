import pytest
import torch

from ipu_dynamo.ir.primitives import ops
from tests.lowering.kernels.cases import FLOAT_TYPES, extent, kinds, seeded

aten = torch.ops.aten


@seeded(8)
def test_attention_and_its_gradient(dice, check_kernel):
    queries, keys, features, dtype = (
        extent(dice, 120),
        extent(dice, 120) + 1,
        extent(dice, 72),
        dice.choice(FLOAT_TYPES[:5]),
    )
    causal, masked = dice.choice([(True, False), (False, True), (False, False)])

    def both(q, k, v, upstream, mask):
        q, k, v, upstream = (x.transpose(1, 2) for x in (q, k, v, upstream))
        mask = mask if masked else None
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return out, backward(upstream, q, k, v, out, logsumexp, 0.0, causal, attn_mask=mask)[1 if queries == 1 else 0 :]

    q, k, v, upstream = (torch.randn(2, length, 3, features, dtype=dtype) for length in (queries, keys, keys, queries))
    mask = torch.randn(2, 1, queries, keys, dtype=dtype).masked_fill(torch.rand(2, 1, queries, keys) < 0.3, -torch.inf)
    check_kernel(both, q, k, v + 1, upstream, mask, symbolic=dice.random() < 0.3)


@seeded(8)
def test_one_query_reads_shared_keys_in_place(dice, check_kernel):
    batches, groups, sharing = dice.choice([1, 3]), dice.choice([1, 2, 3]), dice.choice([1, 3, 4, 7])
    keys, features, dtype = dice.choice([2, 3, 70, 333]), dice.choice([16, 48, 64]), dice.choice(FLOAT_TYPES[:5])
    is_repeated = dice.random() < 0.5

    def attend(q, k, v, mask):
        k, v = (x[:, :, :-2] for x in (k, v))
        if is_repeated:
            k, v = (x[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for x in (k, v))
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]

    k, v = torch.randn(2, batches, groups, keys + 2, features, dtype=dtype)
    hidden = torch.arange(keys) < torch.tensor([keys * 2 // 3, 0, keys])[:batches].view(-1, 1, 1, 1)
    mask = torch.randn(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
    check_kernel(attend, torch.randn(batches, groups * sharing, 1, features, dtype=dtype), k, v + 1, mask)


def attention_both_ways(q, k, v, upstream, mask):
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return out, backward(upstream, q, k, v, out, logsumexp, 0.0, False, attn_mask=mask)


@seeded(6)
def test_masks_that_hide_the_last_keys(dice, check_kernel):
    queries, keys, features = extent(dice, 150) + 64, extent(dice, 150) + 64, extent(dice, 40)
    q, k, v, upstream = (torch.randn(3, 2, length, features) for length in (queries, keys, keys, queries))
    padding = torch.arange(keys) >= torch.tensor([0, dice.randint(1, keys), keys]).view(3, 1, 1, 1)
    future = torch.ones(queries, keys).triu(dice.randint(-5, 20)).bool()
    hidden = dice.choice([padding, future, padding | future, future.flip(0)])
    mask = torch.randn(hidden.shape).masked_fill(hidden, -torch.inf)
    check_kernel(attention_both_ways, q, k, v + 1, upstream, mask, symbolic=dice.random() < 0.3)


@seeded(3)
def test_many_keys_go_a_slab_at_a_time(dice, check_kernel):
    queries, keys, features = dice.choice([2, 50]), dice.choice([600, 777]), extent(dice, 24)
    q, k, v, upstream = (torch.randn(3, 1, length, features) for length in (queries, keys, keys, queries))
    hidden = torch.arange(keys) < torch.tensor([0, 530, keys]).view(3, 1, 1, 1)
    mask = torch.linspace(*dice.choice([(0, 30), (30, 0)]), keys).expand(hidden.shape).masked_fill(hidden, -torch.inf)
    check_kernel(attention_both_ways, q, k, v + 1, upstream, mask, symbolic=dice.random() < 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_later_keys_may_score_far_above_or_below_the_first(dtype, run_guarded):
    q, k, v = (torch.randn(1, 2, length, 16, dtype=dtype) for length in (24, 1300, 1300))
    place = torch.arange(1300.0)
    jumps = [torch.where(place == 900, rise, 0.0) for rise in (9, 11, 13, 90, 1e4, torch.inf, torch.nan)]
    slopes = [place * slope for slope in (0.005, 0.03, 0.5, -0.5)]
    late = [torch.where(place < start, low, 0.0) for start in (300, 800) for low in (-torch.inf, -1e9, -20)]
    mask = torch.stack([*jumps, *slopes, *late, *[place * 0] * 7]).to(dtype)

    def attend(q, k, v, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]

    (ours,), _ = run_guarded(attend, q, k, v, mask)
    exact = (q.double() @ k.double().mT / 4 + mask).softmax(-1) @ v.double()
    torch.testing.assert_close(ours, exact.to(dtype), rtol=0, atol=1000 * torch.finfo(dtype).eps, equal_nan=True)


def test_huge_values_under_late_high_scores_do_not_overflow(run_guarded):
    q, k, v = torch.zeros(1, 1, 8, 16), torch.zeros(1, 1, 1024, 16), torch.full((1, 1, 1024, 16), 1e34)
    mask = torch.where(torch.arange(1024) < 300, 0.0, 7.0).expand(8, -1).contiguous()
    attention = aten._scaled_dot_product_flash_attention_for_cpu
    (ours,), _ = run_guarded(lambda q, k, v, mask: attention(q, k, v, attn_mask=mask)[0], q, k, v, mask)
    torch.testing.assert_close(ours, v[:, :, :8], rtol=1e-5, atol=0)


def test_a_nan_shows_through_a_mask_as_in_eager(run_guarded):
    def attend(q, k, v, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]

    q, k, v = torch.randn(3, 1, 3, 200, 8)
    k[0, 0, 199, 0], v[0, 1, 150, 3] = torch.nan, torch.inf
    mask = torch.full((200, 200), -torch.inf).triu(1)
    (ours,), _ = run_guarded(attend, q, k, v, mask)
    torch.testing.assert_close(ours, (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v, equal_nan=True)


@seeded(4)
def test_dropout_in_attention_is_the_same_mask_in_both_directions(dice, run_guarded):
    queries, keys, features, causal = extent(dice, 90), extent(dice, 90) + 1, extent(dice, 40), dice.random() < 0.5
    shared = dice.choice([1, 2])

    def both(q, k, v, upstream, seed):
        out, logsumexp = ops.attention_with_dropout(q, k, v, None, seed, 0.25, causal, None)
        gradients = ops.attention_with_dropout_backward(
            upstream, q, k, v, out, logsumexp, None, seed, 0.25, causal, None
        )
        return ops.seeded_uniform(seed, [2, 4, queries, keys]), out, gradients

    q, upstream = torch.randn(2, 2, 4, queries, features)
    k, v = torch.randn(2, 2, 4 // shared, keys, features)
    (draws, *ours), _ = run_guarded(both, q, k, v + 1, upstream, torch.tensor(dice.getrandbits(62)))

    exact = [x.double().requires_grad_() for x in (q, k, v + 1)]
    scores = exact[0] @ exact[1].repeat_interleave(shared, 1).mT / features**0.5
    scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool() & causal, -torch.inf)
    out = (scores.softmax(-1) * (draws >= 0.25) / 0.75) @ exact[2].repeat_interleave(shared, 1)
    expected = [out, *torch.autograd.grad(out, exact, upstream.double())]
    scale = max(x.abs().max().item() for x in expected)
    torch.testing.assert_close([x.double() for x in ours], expected, rtol=0, atol=5e-6 * scale)


SPELLINGS = {
    "added mask": lambda s, hidden: s / 4 + torch.where(hidden, -1e4, 0.0).to(s.dtype),
    "filled mask": lambda s, hidden: (s * 0.25).masked_fill(hidden, -torch.inf),
    "capped": lambda s, hidden: (s / 8).tanh() * 3,
}


@seeded(6)
def test_attention_that_a_model_spells_out_is_one_kernel(dice, check_kernel):
    queries, keys, features = (extent(dice, 70) + 16 for _ in range(3))
    dtype = dice.choice(FLOAT_TYPES[3:6])
    heads, spelling = dice.choice([(2, 3), (3,), (2, 1, 2)]), SPELLINGS[dice.choice(list(SPELLINGS))]
    q, k, v = (torch.randn(*heads, length, features, dtype=dtype) / 3 for length in (queries, keys, keys))

    def attend(q, k, v, hidden):
        return spelling(q @ k.mT, hidden).softmax(-1) @ v

    program = check_kernel(attend, q, k, v, torch.rand(queries, keys) < 0.3, symbolic=dice.random() < 0.3)
    assert "attention" in kinds(program) and "product" not in kinds(program)


def test_spelled_out_attention_whose_batch_and_heads_share_a_symbol(check_kernel):
    q, k, v = torch.randn(3, 2, 2, 20, 16) / 2
    program = check_kernel(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v, symbolic=True)
    assert "attention" in kinds(program)


def test_a_spelled_out_row_with_no_key_is_nan_as_in_eager(run_guarded):
    def attend(q, hidden):
        return (q @ q.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ q

    q, hidden = torch.randn(2, 20, 16) / 4, torch.ones(20, 20).triu().bool()
    (ours,), program = run_guarded(attend, q, hidden)
    assert "attention" in kinds(program) and ours[:, 0].isnan().all()
    torch.testing.assert_close(ours, attend(q, hidden), equal_nan=True)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: s.softmax(1),
        lambda s: s.mT.softmax(-1),
        lambda s: s.view(2, 10, 40).softmax(-1).view(2, 20, 20),
        lambda s: (s - s.roll(1, 0)).softmax(-1),
        lambda s: (s * torch.ones(3, 1, 1, 1)).softmax(-1),
    ],
)
def test_what_only_looks_like_attention(weights, check_kernel):
    check_kernel(lambda q, k, v: weights(q @ k.mT) @ v, *(torch.randn(2, 20, 16) / 2 for _ in range(3)))
