"""Gradients flow between the results of one compiled graph, as they do in eager."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ipu_dynamo
from tests.oracle import assert_same, cotangents
from tests.programs.backward_passes import BACKWARD_PASSES


def classifier(x, weight):
    features = (x @ weight).tanh()
    logits = features @ weight
    return logits.square().mean(), logits, features


def residual(x, weight):
    keys, values = (x @ weight).t(), x.sin()
    hidden = x + keys.t() * values
    return (hidden * x).sum(), keys, values, hidden, hidden.float()


def views(x, weight):
    early = x.sin()
    hidden, unseen = early @ weight, F.linear(early[None], weight)
    rows = hidden[1:]
    column, first, rest = rows.t()[0], unseen[0, 0], unseen[0, 1:]
    return column.exp().sum() + (rows * first * rest).sum(), column, rows, hidden, first, rest, early, x.t()


def writes(x, weight):
    hidden = weight.sin()
    x += hidden[0]
    return (x.clone() @ hidden).sum(), hidden, *x.split(2, 1)


def checkpointed(x, weight):
    loss, logits, features = checkpoint(classifier, x, weight, use_reentrant=False)
    with torch.autocast("cpu"):
        narrow = features @ torch.eye(4)
    return loss + narrow.float().sum(), logits, features, narrow


def weighted(tensors):
    return sum((tensor * weights).sum().float() for tensor, weights in zip(tensors, cotangents(tensors)))


def unwatched(results, leaves):
    weighted(results).backward()


def retained(results, leaves):
    for result in results:
        result.retain_grad()
    results[0].backward()
    return [result.grad for result in results]


def hooked(results, leaves):
    """The hooks change the gradients, and outlive their tensors."""
    seen = {}
    for number, result in enumerate(results):
        result.register_hook(lambda gradient, number=number: seen.setdefault(number, gradient) * 2)
    loss = weighted(results)
    results.clear()
    loss.backward()
    return sorted(seen.items())


def asked(results, leaves):
    return [torch.autograd.grad(root.sum(), results, retain_graph=True, allow_unused=True) for root in results[:2]]


def observed(function, use, rows=3):
    torch.manual_seed(0)
    leaves = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    argument = leaves[0] * 1
    return use([*function(argument, leaves[1]), argument], leaves), [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("function", [residual, views, writes, checkpointed])
def test_every_way_to_watch_a_result(function):
    compiled = torch.compile(function, backend="ipu", fullgraph=True)
    with ipu_dynamo.profile() as profile:
        for use in (unwatched, retained, hooked, asked):
            assert_same(observed(compiled, use), observed(function, use), rtol=1e-5, atol=1e-4)
    assert not profile.host_ops


def test_dynamic_sizes_and_every_kind_of_gradient():
    compiled = torch.compile(classifier, backend="ipu", dynamic=True)
    for rows, backward in enumerate(BACKWARD_PASSES.values(), 5):

        def use(results, leaves, backward=backward):
            return backward(results[:3], [*results, *leaves])

        assert_same(observed(compiled, use, rows), observed(classifier, use, rows))


def test_a_backward_pass_runs_in_stages_only_while_a_result_is_watched():
    compiled = torch.compile(classifier, backend="ipu")

    def of_leaves(results, leaves):
        torch.autograd.grad(results[0], leaves)

    for use, calls in [(retained, 4), (unwatched, 2), (of_leaves, 2)]:
        with ipu_dynamo.profile() as profile:
            observed(compiled, use)
        assert len(profile.calls) == calls


def test_what_else_a_user_does_with_results():
    def changes_them(results, leaves):
        loss, logits, _features = results[:3]
        logits.retain_grad()
        loss /= 2
        loss.backward()
        return logits.grad

    def hooks_a_node(results, leaves):
        seen = []
        results[1].grad_fn.register_prehook(seen.extend)
        results[0].backward()
        return seen

    compiled = torch.compile(classifier, backend="ipu")
    for use in (changes_them, hooks_a_node):
        assert_same(observed(compiled, use), observed(classifier, use))


def test_a_hook_on_an_unused_result_is_not_called():
    def use(results, leaves):
        seen = []
        results[1].register_hook(seen.append)
        torch.autograd.graph.register_multi_grad_hook(results[:2], seen.append)
        results[0].sum().backward()
        return seen

    def heads(x, weight):
        return x @ weight, x.sin()

    assert_same(observed(torch.compile(heads, backend="ipu"), use), observed(heads, use))


def test_a_checkpoint_around_the_call_and_a_backward_pass_within_a_compiled_function():
    def around(x, weight):
        return checkpoint(torch.compile(classifier, backend="ipu"), x, weight, use_reentrant=False)

    expected, frames = observed(classifier, retained), []
    assert_same(observed(around, retained), expected)
    within = torch.compile(retained, backend=lambda graph, _: frames.append(graph) or graph)
    assert_same(observed(around, within), expected)
    assert not frames


def test_the_gradient_of_a_result_refuses_a_second_order():
    x, weight = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    loss, _, features = torch.compile(classifier, backend="ipu")(x, weight)
    seed = torch.ones((), requires_grad=True)
    (gradient,) = torch.autograd.grad(loss, features, seed, create_graph=True)
    for cause in (weight, features, seed):
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(gradient.square().sum(), cause, retain_graph=True, allow_unused=True)


def test_compiled_autograd_refuses_to_give_part_of_a_results_gradient():
    def under_compiled_autograd(use):
        def run(results, leaves):
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                return use(results, leaves)

        return run

    def of_the_argument(results, leaves):
        return torch.autograd.grad(weighted(results[:3]), results[3])

    compiled = torch.compile(classifier, backend="ipu")
    with torch._dynamo.config.patch(compiled_autograd=True):
        for use in (unwatched, of_the_argument):
            assert_same(observed(compiled, under_compiled_autograd(use)), observed(classifier, use))
        for use in (retained, hooked, asked):
            with pytest.raises(RuntimeError, match="without compiled autograd"):
                observed(compiled, under_compiled_autograd(use))


def test_a_call_is_freed_without_the_garbage_collector():
    compiled, weight = torch.compile(classifier, backend="ipu"), torch.randn(4, 4, requires_grad=True)
    observed(compiled, asked)
    gc.disable()
    try:
        results = compiled(x := torch.randn(3, 4, requires_grad=True) * 1, weight)
        torch.autograd.grad(results[0], results[1:], retain_graph=True)
        references = [weakref.ref(each) for each in (x.untyped_storage(), results[2].grad_fn)]
        del x, results
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    "function", [lambda x, weight: (hidden := x @ weight, Reversal.apply(hidden)), lambda x, _: [Reversal.apply(x)[0]]]
)
def test_a_returned_view_keeps_the_gradient_of_its_autograd_function(function):
    assert_same(observed(torch.compile(function, backend="ipu"), unwatched), observed(function, unwatched))


def test_results_that_are_leaves_or_views_of_a_changed_intermediate():
    def function(x, weight):
        changed = x.repeat_interleave(2, 0)[:].add_(3)
        return (changed @ weight).sum(), changed, changed[1], weight.contiguous()

    compiled = torch.compile(function, backend="ipu")
    for use in (unwatched, retained):
        assert_same(observed(compiled, use), observed(function, use))


def test_a_view_of_a_result_that_repeats_its_elements():
    def function(x, weight):
        repeated = (x @ weight).expand(2, -1, -1)
        return (first := repeated[0]).sum(), repeated, first

    assert_same(observed(torch.compile(function, backend="ipu"), hooked), observed(function, hooked))
