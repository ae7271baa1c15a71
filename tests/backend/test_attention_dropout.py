import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipu_dynamo
import poptorch
from tests.kernels.cases import kinds

KEYS = 64


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.25)


def checkpointed(*args):
    return checkpoint(attend, *args, use_reentrant=False)


def kernels_of(profile):
    assert not profile.host_ops
    return {kind for call in profile.calls for kind in kinds(call.program)}


@pytest.mark.parametrize(("function", "dynamic"), [(attend, False), (attend, True), (checkpointed, False)])
def test_the_weights_are_dropped_afresh_and_the_gradient_sees_the_same_ones(function, dynamic):
    """With the identity for its values, attention returns its weights."""
    q, k = torch.randn(2, 2, 3, KEYS, KEYS)
    v, mask = torch.eye(KEYS).repeat(2, 3, 1, 1).requires_grad_(), torch.rand(KEYS, KEYS) < 0.8
    compiled = torch.compile(function, backend="ipu", dynamic=dynamic, fullgraph=True)
    with ipu_dynamo.profile() as profile:
        dropped, other = compiled(q, k, v, mask), compiled(q, k, v, mask)
        dropped.backward(upstream := torch.randn_like(dropped))
    assert {"attention", "attentiongradient"} <= kernels_of(profile)
    weights = F.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(dropped, weights * (dropped != 0) / 0.75)
    assert (dropped != 0).sum() / (weights != 0).sum() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(dropped, other)
    torch.testing.assert_close(v.grad, dropped.mT @ upstream)


def test_autocast_applies():
    q = torch.randn(1, 2, 8, 8)
    with torch.autocast("cpu"):
        assert torch.compile(attend, backend="ipu")(q, q, q, None).dtype == attend(q, q, q, None).dtype


def test_a_mask_that_does_not_fit_is_refused():
    class Model(nn.Module):
        def forward(self, q, mask):
            return attend(q, q, q, mask)

    with pytest.raises((RuntimeError, poptorch.Error), match="size"):
        poptorch.inferenceModel(Model())(torch.randn(1, 2, 8, 8), torch.randn(8, 5))


def test_torchs_transformer_layer_trains_on_the_fused_kernels():
    class Model(nn.TransformerEncoderLayer):
        def forward(self, x):
            return poptorch.identity_loss((super().forward(x) - 1).square(), "mean")

    model, x = Model(32, 2, 64, batch_first=True), torch.randn(2, 20, 32)
    step = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.5))
    with ipu_dynamo.profile() as profile:
        losses = [step(x).item() for _ in range(40)]
    assert {"attention", "attentiongradient"} <= kernels_of(profile)
    assert losses[-1] < losses[0] / 4
