import torch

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
