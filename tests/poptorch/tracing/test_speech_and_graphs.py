"""The ops that speech models and graph networks need, against eager PyTorch or a loop over the definition."""

import math

import pytest
import torch
from scipy.interpolate import BSpline
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import ipu_dynamo
import poptorch
from tests.poptorch.models import Lambda


def value_and_gradient(function, weight, *inputs):
    """`function(weight, *inputs)` on the device, and the gradient of its first result's sum."""

    def forward(self, *args):
        results = function(self.weight, *args)
        return results, poptorch.identity_loss(results[0], "sum")

    model = Lambda(forward, weight=nn.Parameter(weight.clone()))
    with ipu_dynamo.profile(time_kernels=False) as profile:
        results, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(*inputs)
    assert not profile.host_ops
    return results, weight - model.weight.detach()


@pytest.mark.parametrize(
    ("form", "reduction", "zero_infinity"),
    [("padded", "mean", True), ("joined", "none", False), ("lone", "sum", False)],
)
def test_ctc_loss_has_eagers_value_and_gradient(form, reduction, zero_infinity):
    """The second target is too long for its frames, and the third is empty."""
    torch.manual_seed(0)
    log_probs = torch.randn(5, 3, 4).log_softmax(-1)
    inputs = torch.tensor([[0, 0, 3], [2, 2, 2], [9, 9, 9]]), torch.tensor([5, 3, 2]), torch.tensor([3, 3, 0])
    if form == "joined":
        inputs = inputs[0][:2].flatten().int(), *inputs[1:]
    if form == "lone":
        log_probs, inputs = log_probs[:, 0], (inputs[0][0], (5,), (3,))
    loss = nn.CTCLoss(1, reduction, zero_infinity)
    (actual,), gradient = value_and_gradient(lambda *args: [loss(*args)], log_probs, *inputs)
    expected = loss(log_probs.requires_grad_(), *inputs)
    assert_close((actual, gradient), (expected, *torch.autograd.grad(expected.sum(), log_probs)), equal_nan=True)


def test_an_estimate_counts_each_frame_of_the_ctc_loss():
    def cycles(frames):
        def forward(self, targets):
            return nn.functional.ctc_loss(self.weight, targets, [frames] * 2, [3, 2])

        model = Lambda(forward, weight=nn.Parameter(torch.zeros(frames, 2, 4)))
        trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
        return trainer.estimate(torch.ones(2, 3, dtype=torch.int64)).cycles

    assert 5 < cycles(1000) / cycles(100) <= 10


def test_fps_takes_the_farthest_point_of_each_cloud_in_turn():
    torch.manual_seed(0)
    points, offsets, expected = torch.rand(12, 3), [0, 1, 9, 12], []
    for start, stop in [(0, 1), (1, 9), (9, 12)]:
        chosen = [start]
        while len(chosen) < math.ceil((stop - start) * 0.6):
            chosen.append(start + int(torch.cdist(points[start:stop], points[chosen]).amin(1).argmax()))
        expected += chosen
    sample = poptorch.inferenceModel(lambda x: (poptorch.fps(x, offsets, 0.6), poptorch.fps(x, offsets, 1.0, True)))
    assert sample(points)[0].tolist() == poptorch.fps(points, offsets, 0.6).tolist() == expected
    orders = {tuple(sample(points)[1].tolist()) for _ in range(5)}
    assert len(orders) > 1 and all(sorted(order) == list(range(12)) for order in orders)
    with pytest.raises(ValueError, match="from 0 to the 12 points"):
        poptorch.fps(points, [0, 5])


def test_nearest_stays_in_each_points_cloud():
    x, y, find = torch.tensor([0.0, 4, 0]), torch.tensor([1.0, 3, 9]), poptorch.inferenceModel(poptorch.nearest)
    assert find(x, y, torch.tensor([0, 0, 1]), torch.tensor([0, 0, 1])).tolist() == [0, 1, 2]
    assert poptorch.nearest(x, y).tolist() == [0, 1, 0]
    with pytest.raises(poptorch.Error, match="has no point in y"):
        find(x, y, torch.tensor([0, 0, 1]), torch.tensor([0, 0, 0]))
    with pytest.raises(ValueError, match="same clouds"):
        poptorch.nearest(x, y, [0, 0, 1])


@pytest.fixture(scope="module")
def operators():
    """The libraries' operators with no kernels, so that only our versions can run."""
    scatter, spline = (torch.library.Library(name, "FRAGMENT") for name in ("torch_scatter", "torch_spline_conv"))
    for name, results in {"max": "(Tensor, Tensor)", "min": "(Tensor, Tensor)", "mul": "Tensor"}.items():
        scatter.define(f"scatter_{name}(Tensor src, Tensor index, int dim, Tensor? out, int? size) -> {results}")
    spline.define("spline_basis(Tensor pseudo, Tensor sizes, Tensor is_open, int degree) -> (Tensor, Tensor)")
    spline.define("spline_weighting(Tensor x, Tensor weight, Tensor basis, Tensor index) -> Tensor")
    yield torch.ops.torch_scatter, torch.ops.torch_spline_conv


def test_scatters_give_the_first_extreme_its_position_and_the_gradient(operators):
    scatter = operators[0]

    def scatters(src, index):
        largest = scatter.scatter_max(src, index, -1, None, 3)
        smallest = scatter.scatter_min(src.detach(), index, 1, torch.full((1, 3), -1.0), None)
        return *largest, *smallest, scatter.scatter_mul(src.detach(), index, 1, None, 3)

    results, gradient = value_and_gradient(scatters, torch.tensor([[5.0, -3, 5, -2]]), torch.tensor([0, 2, 0, 2]))
    assert [each[0].tolist() for each in results] == [[5, 0, -2], [0, 4, 3], [-1, -1, -3], [4, 4, 1], [25, 1, 6]]
    assert gradient.tolist() == [[1, 0, 0, 1]]
    with pytest.raises(poptorch.Error, match="dim_size"):
        poptorch.inferenceModel(lambda x: scatter.scatter_mul(x, x.long(), 0, None, None))(torch.ones(2))


@pytest.mark.parametrize("degree", [1, 3])
def test_a_spline_convolution_weights_by_products_of_b_splines(operators, degree):
    """The first dimension is open, and the second wraps round."""
    torch.manual_seed(0)
    spline, pseudo, x, weight = operators[1], torch.rand(3, 2), torch.randn(3, 2), torch.randn(4 * 5, 2, 3)
    bump = BSpline.basis_element(range(degree + 2), extrapolate=False)
    first = bump((pseudo[:, :1] * (4 - degree) + degree - torch.arange(4)).numpy())
    second = bump(((pseudo[:, 1:] * 5 + degree - torch.arange(5)) % 5).numpy())
    first, second = (torch.tensor(each).float().nan_to_num() for each in (first, second))
    expected = torch.einsum("ea,eb,baio,ei->eo", first, second, weight.requires_grad_().view(5, 4, 2, 3), x)

    def convolve(weight, pseudo, x, sizes, is_open):
        return [spline.spline_weighting(x, weight, *spline.spline_basis(pseudo, sizes, is_open, degree))]

    shape = torch.tensor([4, 5]), torch.tensor([1, 0], dtype=torch.uint8)
    (actual,), gradient = value_and_gradient(convolve, weight.detach(), pseudo, x, *shape)
    assert_close((actual, gradient), (expected, *torch.autograd.grad(expected.sum(), weight)))


def test_multi_conv_checks_its_settings():
    group = poptorch.MultiConv().partialsTypes(torch.half).availableMemoryProportions([0.1, 0.2])
    for setter, value in [(group.partialsTypes, "half"), (group.availableMemoryProportions, [0.5, 2])]:
        with pytest.raises(ValueError, match=r"half|0\.5"):
            setter(value)
    with pytest.raises(AssertionError, match="MultiConvPlanType"):
        group.planType("parallel")

    def three(x):
        with group:
            return [functional.conv1d(x, x) for _ in range(3)]

    with pytest.raises(poptorch.Error, match="3 convolutions, but has 2 values"):
        poptorch.inferenceModel(three)(torch.ones(1, 1, 2))


def test_optimums_four_bit_weights_are_unpacked_one_nibble_of_four_words_at_a_time():
    packed = torch.tensor([0xC840, 0xD951, 0xEA62, 0xFB73]).short().view(1, 2, 2)
    scale, bias = torch.tensor([[[1.0], [2.0]]]), torch.tensor([[[0.0], [-1.0]]])

    def unpack(*inputs):
        return poptorch.custom_op(inputs, "GroupQuantizeDecompress", "optimum.custom_ops", 1, [torch.empty(1, 16)])[0]

    assert poptorch.inferenceModel(unpack)(packed, scale, bias).tolist() == [[*range(8), *range(15, 30, 2)]]
