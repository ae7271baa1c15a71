import pytest
import torch
import torch.nn.functional as F

NORMS = {"layer": lambda x, w: F.layer_norm(x, (32,), w), "group": lambda x, w: F.group_norm(x, 4, w, w * 0)}


@pytest.mark.parametrize("name", NORMS)
def test_a_half_input_far_from_zero_costs_a_float32_weights_gradient_only_one_rounding(name):
    x, upstream = (torch.randn(6, 32, 32) + 20).bfloat16(), (torch.randn(6, 32, 32) + 1).bfloat16()
    weight = torch.randn(32, requires_grad=True)
    (ours,) = torch.autograd.grad(torch.compile(NORMS[name], backend="ipu")(x, weight), weight, upstream)
    (exact,) = torch.autograd.grad(NORMS[name](x.double(), weight.double()), weight, upstream.double())
    assert (ours - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()
