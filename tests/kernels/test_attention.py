import torch

from ipu_dynamo.primitives import ops
from tests.kernels.cases import FLOAT_TYPES, extent, seeded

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
