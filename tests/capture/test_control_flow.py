"""Loops and branches on the device, against the same Python run eagerly."""

import pytest
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

import ipu_dynamo
from ipu_dynamo.capture.control_flow import cond, repeat, scan, while_loop
from ipu_dynamo.capture.functionalize import capture
from ipu_dynamo.capture.replacements.recurrent import REPLACEMENTS
from ipu_dynamo.compiler import compile_plan
from ipu_dynamo.errors import CompileError
from ipu_dynamo.ir import primitives
from ipu_dynamo.ir.plan import Plan, State

higher_order = torch.ops.higher_order


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weights(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradients(function):
    def step(variables):
        results = function(**variables)
        leaves = {name: tensor for name, tensor in variables.items() if tensor.requires_grad}
        outputs = {f"result{i}": result for i, result in enumerate(results)}
        if leaves:
            loss = sum(result.sin().sum() for result in results if result.requires_grad)
            gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
            outputs |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients)}
        return outputs

    return step


def run(step, variables):
    tensors = {**{name: tensor.detach() for name, tensor in variables.items()}, **step.results()}
    executable = compile_plan(Plan({name: State(tuple(t.shape), t.dtype) for name, t in tensors.items()}, [step]))
    for name in step.reads:
        executable.write(name, tensors[name])
    with ipu_dynamo.profile() as profile:
        executable.run([])
    assert not profile.host_ops
    return {name: executable.read(name) for name in step.writes}


def all_nodes(module):
    return [node for graph in module.modules() if isinstance(graph, fx.GraphModule) for node in graph.graph.nodes]


def assert_matches_eager(function, **variables):
    step = capture(with_gradients(function), variables)
    for graph in step.graph.modules():
        graph.graph.lint()
    assert all("val" in node.meta for node in all_nodes(step.graph) if node.users and node.op != "get_attr")
    torch.testing.assert_close(run(step, variables), with_gradients(function)(variables))
    return [node.target for node in all_nodes(step.graph)]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_differentiates_carried_scanned_and_closed_over_values(reverse):
    def function(h, xs, w):
        def body(carried, slices):
            state = torch.tanh(carried[0] @ w.T + slices[0] * carried[0])
            return [state, carried[1] + 1], [state * slices[0], carried[1]]

        carried, ys = scan(body, [h, torch.tensor(0)], [xs], reverse=reverse)
        return [*carried, *ys]

    targets = assert_matches_eager(function, h=weights(2, 3), xs=weights(5, 2, 3), w=weights(3, 3))
    assert targets.count(higher_order.scan) == 2


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_writes_its_results_where_they_are_wanted(reverse):
    def sums(variables):
        def step(carried, slices):
            return [carried[0] + slices[0]], [carried[0] + slices[0]]

        return {"sums": scan(step, [torch.zeros(3)], [variables["xs"]], reverse=reverse)[1][0]}

    variables = {"xs": torch.randn(5, 3)}
    with ipu_dynamo.profile() as profile:
        torch.testing.assert_close(run(capture(sums, variables), variables), sums(variables))
    assert profile.kernels_run == 1 + 5  # the first sum and each step


def test_a_scan_whose_result_replaces_what_it_reads():
    def rolled(variables):
        xs = variables["xs"]
        return {"xs": scan(lambda carried, slices: (slices, [carried[0] + xs[0]]), [xs[-1]], [xs])[1][0]}

    variables = {"xs": torch.randn(5, 3)}
    executable = compile_plan(Plan({"xs": State((5, 3), torch.float32)}, [capture(rolled, variables)]))
    executable.write("xs", variables["xs"])
    executable.run([])
    torch.testing.assert_close(executable.read("xs"), rolled(variables)["xs"])


def test_a_closed_over_value_that_derives_from_another_is_counted_once():
    def function(x, a):
        b = a.exp()
        return repeat(3, lambda x: (x * a + b).tanh(), [x])

    assert_matches_eager(function, x=torch.randn(4), a=weights(4))


def test_custom_gradients_and_detach_hold_inside_a_body():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            return x + y

        @staticmethod
        def backward(context, gradient):
            return -gradient, gradient

    def function(x, a, b):
        doubled = b * 2
        return repeat(3, lambda x: x * Reversed.apply(a, doubled) + a.detach(), [x])

    assert_matches_eager(function, x=weights(4), a=weights(4), b=weights(4))


def test_a_linear_body_needs_nothing_saved():
    assert_matches_eager(lambda x, a: repeat(4, lambda x, y: (y + a, x), [x, x]), x=weights(3), a=weights(3))


def test_loops_and_branches_nest():
    def function(x, w, flags):
        def outer(carried, slices):
            scale = w.cos()
            (x,) = repeat(2, lambda x: (x * scale + w).tanh(), carried)
            return cond(slices[0], lambda: x * w, lambda: repeat(2, torch.sin, [x])), []

        return scan(outer, [x], [flags])[0]

    assert_matches_eager(function, x=weights(3), w=weights(3), flags=torch.tensor([True, False, True]))


@pytest.mark.parametrize("flag", [False, True])
def test_cond_differentiates_the_chosen_branch_only(flag):
    def function(flag, a, b):
        return cond(flag, lambda: [a * b, a], lambda: [(-b.abs()).exp(), torch.ones(3)])

    targets = assert_matches_eager(function, flag=torch.tensor([flag]), a=weights(3), b=weights(3))
    assert targets.count(higher_order.cond) == 2


def test_while_loop_runs_until_its_condition_fails():
    def function(x, limit):
        return while_loop(lambda x, n: x.sum() < limit, lambda x, n: (x * 2, n + 1), [x, torch.tensor(0)])

    assert higher_order.while_loop in assert_matches_eager(function, x=torch.ones(3), limit=torch.tensor(100.0))


def test_while_loop_refuses_a_gradient():
    with pytest.raises(CompileError, match="no gradient"):
        assert_matches_eager(lambda w: while_loop(lambda x: x < 9, lambda x: x + w * w, [torch.ones(())]), w=weights())


@pytest.mark.parametrize(
    "wrap", [lambda f: repeat(1, lambda _: f(), [torch.zeros(64)]), lambda f: cond(torch.ones(()), f, f)]
)
def test_the_backward_pass_sees_the_forward_mask(wrap):
    def step(variables):
        (y,) = wrap(lambda: torch.dropout(variables["x"], 0.5, True))
        return {"y": y, "dx": torch.autograd.grad(y.sum(), variables["x"])[0]}

    variables = {"x": torch.ones(64, requires_grad=True)}
    results = run(capture(step, variables), variables)
    assert torch.equal(results["y"], results["dx"])
    assert set(results["y"].tolist()) == {0.0, 2.0}


def test_the_body_runs_once_and_the_graph_does_not_grow_with_the_count():
    calls = []

    def size(count):
        function = with_gradients(lambda x: repeat(count, lambda x: calls.append(count) or x.sin(), [x]))
        return len(all_nodes(capture(function, {"x": weights(2)}).graph))

    assert size(2) == size(10_000)
    assert calls == [2, 10_000]


def test_a_body_may_write_to_its_arguments_and_read_stale_views():
    def function(x):
        base = x * 1
        row = base[0]
        base[:, 1] += 1
        return [*repeat(2, lambda y: repeat(2, lambda z: z.add_(row), [y]), [x[1]]), row + 1, base, x * 1]

    assert_matches_eager(function, x=weights(2, 3))


def test_no_iterations():
    def function(x, xs):
        carried, ys = scan(lambda c, s: ([c[0] + s[0]], [c[0]]), [x], [xs])
        return carried + ys

    assert_matches_eager(function, x=torch.randn(3), xs=torch.randn(0, 3))


def test_constants_and_checks_stay_with_the_body():
    table = torch.arange(3.0)

    def body(x):
        primitives.check(x < 100, "too large")
        return x + table + torch.tensor([1.0, 2.0, 3.0])

    targets = assert_matches_eager(lambda x: repeat(2, body, [x]), x=weights(3))
    assert targets.count(torch.ops.aten._assert_async.msg) == 1


def leak(x):
    inside = []
    repeat(2, lambda x: inside.append(x + 1) or x, [x])
    return [inside[0] * 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: repeat(2, lambda y: y + x[0].add_(1), [x]), "in place"),
        (lambda x: repeat(2, lambda y: y[:1], [x]), "shapes and dtypes"),
        (lambda x: repeat(2, lambda y: 1, [x]), "must be tensors"),
        (lambda x: repeat(-1, lambda y: y, [x]), "not negative"),
        (lambda x: cond(x, lambda: x, lambda: x), "one element"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x.int()), "Both branches"),
        (leak, "used outside"),
    ],
)
def test_misuse_names_the_cause_and_the_line(function, message):
    with pytest.raises(CompileError, match=f"(?s){message}.*test_control_flow.py"):
        capture(with_gradients(function), {"x": torch.ones(3)})


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4),
    "deep lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, 2, nonlinearity="relu", dropout=1.0),
}


class RecurrentLoops(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return REPLACEMENTS.get(function, function)(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_become_loops(name):
    layer = RECURRENT[name]()

    @with_gradients
    def step(x, **parameters):
        output, state = torch.func.functional_call(layer, parameters, x)
        return [output, *state] if isinstance(state, tuple) else [output, state]

    variables = {"x": weights(5, 2, 3), **dict(layer.named_parameters())}
    with RecurrentLoops():
        captured = capture(step, variables)
    torch.testing.assert_close(run(captured, variables), step(variables))
    loops = [node for node in all_nodes(captured.graph) if node.target is higher_order.scan]
    assert len(loops) == 2 * layer.num_layers * (1 + layer.bidirectional)


def test_a_result_that_no_gradient_reaches_cannot_poison_the_others():
    def function(x, w):
        def body(carried, _):
            first, second, unused = carried
            return [second * w, first, unused + steep()], [steep()]

        def steep():
            return (w - w.detach()).sqrt()

        y = scan(body, [x, x, x], [], 3)[0][0]
        return cond(x.sum() < 99, lambda: [y * w, steep()], lambda: [y, y])[:1]

    assert_matches_eager(function, x=weights(2), w=weights(2))


@pytest.mark.parametrize("inner", [lambda body, *xs: repeat(2, body, xs), lambda body, *xs: branch_on(xs, body)])
def test_nor_can_one_that_passes_through_a_nested_body(inner):
    def function(x, w):
        def steep():
            return (w - w.detach()).sqrt()

        def outer(y, unused):
            closed_over = steep()
            return inner(lambda y, unused: [y * w, unused + steep() + closed_over], y, unused * steep())

        return repeat(2, outer, [x, steep()])[:1]

    assert_matches_eager(function, x=weights(2), w=weights(2))


def branch_on(values, body):
    return cond(values[0].sum() < 99, lambda: body(*values), lambda: list(values))


def test_a_gradient_that_is_written_by_hand_may_ignore_its_seed():
    class Constant(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: torch.ones_like(gradient))

    assert_matches_eager(lambda x, w: repeat(3, lambda y: y + Constant.apply(w), [x]), x=weights(2), w=weights(2))
