"""The disk cache under Dynamo's graph: a known graph is not traced, and no kind of change meets a stale entry."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ipu_dynamo
from ipu_dynamo import compiler
from ipu_dynamo.backend import caching
from ipu_dynamo.device import program_cache
from ipu_dynamo.lowering import registry
from tests.oracle import assert_matches_eager


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """The graphs that were traced. Whole programs of any size go to a cache of the test's own, and kernels do not."""
    entries, traced, trace = {}, [], caching.trace_and_compile
    store = type("Store", (), {"read": entries.get, "write": entries.__setitem__})
    monkeypatch.setattr(program_cache, "cache", store)
    monkeypatch.setattr(program_cache, "FEWEST_NODES", 0)
    monkeypatch.setattr(registry, "OUTSIDE_RULES", set())
    monkeypatch.setattr(caching, "trace_and_compile", lambda *args, **kw: traced.append(1) or trace(*args, **kw))
    return traced


def afresh(function, **settings):
    """As in a new process, which has only the disk cache."""
    torch.compiler.reset()
    return torch.compile(function, backend="ipu", **settings)


def writes_and_returns_a_view(x, y):
    x.add_(y)
    return x[1:], y * 2


@pytest.mark.parametrize(
    ("program", "count", "settings"),
    [
        (nn.Linear(4, 3), 1, {}),
        (nn.Linear(4, 3), 1, {"options": {"freeze": True}}),
        (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), 1, {"gradients": True}),
        (lambda x: (x * x).sum(0), 1, {"gradients": True, "dynamic": True}),
        (writes_and_returns_a_view, 2, {}),
    ],
    ids=["plain", "frozen", "training", "symbolic", "aliasing"],
)
def test_a_known_graph_is_neither_traced_nor_lowered(program, count, settings, traces, monkeypatch):
    args = [torch.randn(5, 4) for _ in range(count)]
    cold = assert_matches_eager(program, *args, **settings)
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "_compiling", None)
    warm = assert_matches_eager(program, *args, calls=2, **settings)
    assert len(traces) == 1
    assert str(warm.calls[0].source.graph) == str(cold.calls[0].source.graph)


def test_a_cached_function_keeps_its_estimates_and_takes_absent_gradients(traces):
    def two_results(x, y):
        return x.sin(), y.sqrt()

    def estimates(profile):
        return [program["estimate"]["cycles"] for program in profile.report().data["programs"]]

    x, y = torch.randn(5, 4, requires_grad=True), torch.zeros(6, requires_grad=True)
    with ipu_dynamo.profile() as cold:
        afresh(two_results, dynamic=True)(x, y)
    with ipu_dynamo.profile() as warm:
        first, _ = afresh(two_results, dynamic=True)(x, y)
    first.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert y.grad is None and len(traces) == 1 and estimates(warm) == estimates(cold)


def test_a_cached_function_passes_gradients_between_its_results(traces):
    def two_results(x):
        return (hidden := x.sin()), hidden.square().sum()

    for _ in range(2):
        hidden, loss = afresh(two_results, dynamic=True)(torch.randn(5, requires_grad=True))
        torch.testing.assert_close(torch.autograd.grad(loss, hidden)[0], 2 * hidden)
    assert len(traces) == 1


def test_the_guards_that_tracing_added_hold_after_a_hit(traces, monkeypatch):
    """This decomposition stands for any that branches on a size."""
    table = {torch.ops.aten.sin.default: lambda x: x * 2 if x.shape[0] > 4 else x * 3}
    monkeypatch.setattr("ipu_dynamo.backend.tracing.decomposition_table", lambda: table)
    afresh(torch.sin, dynamic=True)(torch.ones(6))
    function = afresh(torch.sin, dynamic=True)
    assert [function(torch.ones(size))[0] for size in (6, 9)] == [2, 2] and len(traces) == 1
    assert function(torch.ones(3))[0] == 3


def test_a_cached_function_still_notices_overlapping_arguments(traces):
    afresh(writes_and_returns_a_view)(torch.ones(4), torch.ones(4))
    function = afresh(writes_and_returns_a_view)
    function(torch.ones(4), torch.ones(4))
    ours, theirs = torch.ones(4), torch.ones(4)
    torch.testing.assert_close(function(ours, ours.view(4)), writes_and_returns_a_view(theirs, theirs.view(4)))
    assert len(traces) == 1


def product(x, y):
    return x @ y + torch.ones(1)


X = torch.arange(16.0).view(4, 4).clone()


@pytest.mark.parametrize(
    "args",
    [(X[:2], X + 1), (X.T, X + 1), (X.double(), X.double()), (X.clone().requires_grad_(), X + 1), (X, X.view(4, 4))],
    ids=["shape", "strides", "dtype", "requires_grad", "aliasing"],
)
def test_other_arguments_miss(args, traces):
    afresh(product)(X, X + 1)
    torch.testing.assert_close(afresh(product)(*args), product(*args))
    assert len(traces) == 2


class DefaultDouble:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *_):
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "switch",
    [
        torch.no_grad,
        torch.inference_mode,
        DefaultDouble,
        lambda: torch.autocast("cpu"),
        lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        lambda: torch._functorch.config.patch(backward_pass_autocast="off"),
    ],
    ids=["grad mode", "inference mode", "default dtype", "autocast", "attention", "config"],
)
def test_other_switches_miss(switch, traces):
    args = X.clone().requires_grad_(), X + 1
    afresh(product)(*args)
    with switch():
        ours, theirs = afresh(product)(*args), product(*args)
    torch.testing.assert_close(ours, theirs)
    assert ours.requires_grad == theirs.requires_grad and len(traces) == 2


def test_constants_that_python_calls_equal_miss():
    for constant in (1, 1.0, True):
        torch.testing.assert_close(afresh(lambda x, c=constant: x * c)(X > 3), (X > 3) * constant)


def through_allow_in_graph(factor, monkeypatch):
    @torch.compiler.allow_in_graph
    @functools.wraps(F.relu)
    def disguised(x):
        return x * factor

    return lambda x: disguised(x)


def through_an_autograd_function(factor, monkeypatch):
    @torch.compiler.allow_in_graph
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * factor)

    return lambda x: Scale.apply(x)


def through_a_custom_op(factor, monkeypatch):
    monkeypatch.held_library = None  # Dropping the earlier library forgets its definition.
    monkeypatch.held_library = library = torch.library.Library("test_caching", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factor, "CompositeImplicitAutograd")
    return lambda x: torch.ops.test_caching.scale(x)


def through_a_patched_torch(factor, monkeypatch):
    monkeypatch.setattr(torch, "relu", functools.partial(torch.mul, other=factor))
    return lambda x: F.relu(x)


def through_a_subclass(factor, monkeypatch):
    from torch.testing._internal.two_tensor import TwoTensor

    class Scaling(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs):
            return (
                args[0].a * factor
                if op is torch.ops.aten.neg.default
                else TwoTensor.__torch_dispatch__(op, types, args, kwargs)
            )

        @staticmethod
        def __tensor_unflatten__(inner, meta, size, stride):
            return Scaling(inner["a"], inner["b"], size, stride)

    held = Scaling(X, X.clone())
    return lambda x: -held


@pytest.mark.parametrize(
    "make",
    [
        through_allow_in_graph,
        through_an_autograd_function,
        through_a_custom_op,
        through_a_patched_torch,
        through_a_subclass,
    ],
)
def test_code_that_is_not_in_the_graph_may_change(make, monkeypatch):
    for factor in (2, 3):
        torch.testing.assert_close(afresh(make(factor, monkeypatch))(X), X * factor)


def test_a_rule_from_outside_may_change(monkeypatch):
    op = torch.ops.aten.sin.default
    afresh(torch.sin)(X)
    monkeypatch.setitem(registry.RULES, op, None)
    for factor in (2, 3):
        registry.elementwise(op)(lambda x, factor=factor: x * factor)
        torch.testing.assert_close(afresh(torch.sin)(X), X * factor)


def test_a_graph_that_is_traced_again_is_not_lowered_again(traces, monkeypatch):
    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(lambda x: (x.T @ x).sin(), x, use_reentrant=False).cos()

    for _ in range(2):
        torch.compiler.reset()
        assert_matches_eager(checkpointed, X / 16, gradients=True)
        monkeypatch.setattr(compiler, "_compiling", None)
    assert len(traces) == 2
