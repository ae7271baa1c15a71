"""Autograd may call a compiled backward pass for only some results, and with tensors that are not plain memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ipu_dynamo
from tests.oracle import assert_same
from tests.programs.backward_passes import BACKWARD_PASSES


def on_both(function, use, **settings):
    """What `use` makes of the compiled function, and of the function itself."""
    return use(torch.compile(function, backend="ipu", fullgraph=True, **settings)), use(function)


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_choice_of_results_gets_eagers_gradients_and_nones(dynamic):
    heads, x = nn.ModuleList(nn.Linear(4, 3) for _ in range(2)), torch.zeros(5, 4, requires_grad=True)

    def results(x):
        return heads[0](x), heads[1](x).t(), x.sqrt()  # whose slope at zero is infinite

    def gradients(run):
        losses = [result.sum() for result in run(x)]
        choices = losses[0], losses[1], losses[0] + losses[1], losses[2]
        leaves = [x, *heads.parameters()]
        return [torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True) for loss in choices]

    assert_same(*on_both(results, gradients, dynamic=dynamic))


def test_an_unused_result_gives_no_gradient_when_the_loss_reads_a_changed_argument():
    x, unused = (torch.zeros(3, requires_grad=True) for _ in range(2))

    def gradients(run):
        run(changed := x + 1, unused)
        return torch.autograd.grad(changed.sum(), [x, unused], allow_unused=True)

    assert_same(*on_both(lambda changed, unused: changed.mul_(2).sum() * unused.log(), gradients))


def test_every_kind_of_backward_pass():
    x, y = torch.randn(2, 4, 3).unbind()
    leaves = [x.requires_grad_(), y.requires_grad_()]

    def gradients(run):
        found = {name: backward(run(x, y), leaves) for name, backward in BACKWARD_PASSES.items()}
        sparse = F.embedding(torch.tensor([2, 0]), run(x, y)[0], sparse=True)
        conjugated = torch.complex(*run(x, y)).conj() * (1 + 2j)
        through = [torch.autograd.grad(loss.sum(), x)[0].to_dense() for loss in (sparse, conjugated.real)]
        return found, through

    assert_same(*on_both(lambda x, y: (x * 3, y.sin()), gradients))


def test_the_zero_gradient_of_sgn_gives_zeros_even_at_an_infinite_slope():
    x, y = (torch.zeros(3, requires_grad=True) for _ in range(2))

    def gradients(run):
        return torch.autograd.grad(run(x, y)[0].sgn().sum(), [x, y], allow_unused=True)

    assert_same(*on_both(lambda x, y: (x.sqrt(), y * 2), gradients))


def test_a_vectorized_jacobian():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    assert_same(
        *on_both(lambda x: layer(x).t().tanh(), lambda run: torch.autograd.functional.jacobian(run, x, vectorize=True))
    )


def test_arguments_that_are_not_plain_memory():
    x = torch.randn(3, 4)
    arguments = x, torch._neg_view(x), torch._efficientzerotensor(3, 4), torch.complex(x, x).conj()
    assert_same(*on_both(lambda x: x * 2 + 1, lambda run: [run(each).resolve_conj() for each in arguments]))


def test_a_wrapper_subclass_trains():
    x = TwoTensor(torch.randn(5), torch.randn(5)).requires_grad_()

    def parts(run):
        (gradient,) = torch.autograd.grad((y := run(x)).sum(), x)
        return y.a, y.b, gradient.a, gradient.b

    assert_same(*on_both(lambda x: x.sin() * x, parts))


def test_a_hook_that_a_module_gets_after_the_first_call():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)

    def hooked(run):
        before, kept = run(x), []
        with model[0].register_forward_hook(lambda module, args, output: kept.append(output)):
            return before, torch.autograd.grad(run(x).sum(), kept)

    assert_same(*on_both(model, hooked))


def test_a_hook_that_all_modules_get_after_the_first_call():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)

    def hooked(run):
        before = run(x)
        with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 2):
            during = run(x)
        return before, during, run(x)

    assert_same(*on_both(lambda x: layer(x), hooked))


def test_a_weight_that_its_layer_changes_stays_a_leaf():
    table = nn.Embedding(5, 4, max_norm=1.0)

    def gradients(run):
        return torch.autograd.grad(run(torch.tensor([0, 1, 1])).sin().sum(), table.weight)

    with ipu_dynamo.profile() as profile:
        assert_same(*on_both(table, gradients))
    assert "whole graph" not in profile.host_ops


def test_changing_a_returned_view_of_a_saved_tensor_is_noticed():
    x = torch.randn(3, 2, requires_grad=True)
    saved, free = torch.compile(lambda x: (x.exp().t(), (x * 2).t()), backend="ipu")(x)
    assert_same(torch.autograd.grad(free.mul_(3).sum(), x, retain_graph=True)[0], torch.full((3, 2), 6.0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.mul_(2).sum().backward()


def views_without_gradients(x):
    hidden = x * 2
    with torch.no_grad():
        return hidden, hidden[:2], x[:2]


def views_with_gradients(x):
    with torch.enable_grad():
        hidden = x.sin()
        return hidden.square(), hidden, hidden[:2]


def leaves_gradients_off(x):
    results = views_with_gradients(x)
    torch.set_grad_enabled(False)
    return results


@pytest.mark.parametrize(
    ("function", "mode"), [(views_without_gradients, True), (views_with_gradients, False), (leaves_gradients_off, True)]
)
def test_a_returned_view_keeps_the_mode_that_it_was_taken_in(function, mode):
    x = torch.randn(3, requires_grad=True)

    def gradients(run):
        with torch.set_grad_enabled(mode):
            results = run(x)
        return torch.autograd.grad(torch.cat(results).sum(), [x, results[0]])

    assert_same(*on_both(function, gradients))


class WithAuxiliaryLoss(torch.autograd.Function):
    """Its backward pass is not linear, and gives one gradient that it reads from nowhere."""

    @staticmethod
    def forward(context, x, loss):
        context.save_for_backward(x)
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first * second.exp() + context.saved_tensors[0], torch.ones(())


def test_a_custom_backward_pass_runs_whole_or_not_at_all():
    x, weight = (torch.randn(3, requires_grad=True) for _ in range(2))

    def function(x, weight):
        loss = weight.square().sum()
        return *WithAuxiliaryLoss.apply(x, loss), x.cos(), loss

    def gradients(run):
        *results, loss = run(x, weight)
        return [
            torch.autograd.grad(result.sum(), inputs, retain_graph=True, allow_unused=True)
            for result in results
            for inputs in ([x, weight], [x, weight, loss])
        ]

    assert_same(*on_both(function, gradients))
