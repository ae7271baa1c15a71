"""Aliases, calls, loops, branches and gradient graphs."""

import numpy as np
import pytest
import torch

import popxl
from ipu_dynamo.ir import plan
from popxl import ops
from popxl.transforms import autodiff
from tests.popxl.programs import assert_close, build, gradients, graph_of, randn, run


def test_views_write_through_and_copies_do_not():
    def program(x):
        copy, flat = x.reshape((6,)), x.flatten_()
        ops.add_(ops.slice_(x.T_.reshape_((6,)), 5, 0, -2), 10)
        rebound = x
        rebound *= 2
        return x, flat, copy

    expected = np.float32([[0, 1, 2], [13, 14, 15]])
    assert_close(run(program, np.arange(6, dtype=np.float32).reshape(2, 3)), [expected, expected.ravel(), range(6)])


def test_inputs_pass_by_value_unless_every_level_says_otherwise():
    def by_value(x):
        x += 1

    def by_reference(x: popxl.TensorByRef):
        x += 1

    def program(x):
        inner = graph_of(by_reference, x)

        def through(x: popxl.TensorByRef):
            ops.call(inner, x)

        graphs = [graph_of(by_value, x), inner, graph_of(lambda x: ops.call(inner, x), x), graph_of(through, x)]
        targets = [ops.identity(x) for _ in range(5)]
        for graph, target in zip(graphs, targets):
            ops.call(graph, target)
        ops.call_with_info(graphs[0], targets[4]).set_parent_input_modified(targets[4])
        return targets

    assert_close(run(program, np.float32(0)), [0, 1, 0, 1, 1])


def test_arguments_and_results_of_a_call_share_no_memory():
    def function(changed: popxl.TensorByRef, same):
        changed += 1
        doubled = same * 2
        return same, doubled, doubled, popxl.constant(7.0)

    def program(x):
        results = ops.call(graph_of(function, x, x), x, x)
        for amount, result in enumerate(results):
            ops.add_(result, 10 * amount)
        return x, *results

    assert_close(run(program, np.float32(1)), [2, 1, 12, 22, 37])


def test_repeat_carries_outputs_and_in_place_changes():
    def step(a, b, counter, total: popxl.TensorByRef):
        counter += 1
        total += counter
        return b, a + b

    def program(one):
        counter, total = ops.identity(one), ops.init((), popxl.float32)
        graph = graph_of(step, one, one, one, one)
        return *ops.repeat(graph, 5, one, one, counter, total), counter, total, *ops.repeat(graph, 0, *[one] * 4)

    assert_close(run(program, np.float32(1)), [8, 13, 1, 2 + 3 + 4 + 5 + 6, 1, 1])


def test_a_long_repeat_is_the_same_plan_as_a_short_one():
    def shape_of_plan(count):
        session, feeds, (stream,) = build(lambda x: ops.repeat(graph_of(lambda x: x + 1, x), count, x), np.float32(0))
        with session:
            assert session.run(feeds)[stream] == count
        steps = plan.walk(session._lowered.plan.steps)
        return [step.graph.code if isinstance(step, plan.Compute) else type(step) for step in steps]

    assert shape_of_plan(2) == shape_of_plan(10_000)


@pytest.mark.parametrize(("flag", "expected"), [(True, [4, 4]), (False, [-3, 3])])
def test_only_the_chosen_branch_has_effects(flag, expected):
    def then(x: popxl.TensorByRef):
        return ops.add_(x, 1)

    def program(flag, x):
        return *ops.conditional(flag, graph_of(then, x), graph_of(ops.negate, x), [x], [x]), x

    assert_close(run(program, np.array(flag), np.float32(3)), expected)


def test_autodiff_saves_only_what_is_needed_and_reaches_earlier_calls():
    with popxl.Ir().main_graph:
        x = popxl.variable(randn(2, 2))
        graph = graph_of(lambda x, w: (x + 2) @ w, x, x)
        site = ops.call_with_info(graph, x, x)
        info = autodiff(graph, grads_required=graph.inputs[::-1])
    assert len(site.outputs) == 2
    assert info.inputs == (graph.outputs[0], graph.inputs[1], graph.outputs[1])
    assert [connection.connection_type.name for connection in info.expected_inputs] == ["FwdGrad", "Fwd", "Fwd"]
    assert info.outputs == graph.inputs[::-1]
    assert list(info.inputs_dict(site).values()) == [x, site.outputs[1]]


def overwriting(x: popxl.TensorByRef, w):
    y = ops.tanh(x * w)
    x += 1
    y += w
    return y * x


def nested(x, w):
    layer = graph_of(lambda x, w: ops.sin(x * w) * x, x, w)
    return ops.call(layer, *ops.call(layer, x, w), w)


def overwriting_a_result(x, w):
    (y,) = ops.call(graph_of(ops.tanh, x), x * w)
    return ops.add_(y, w)


def looping(x, w):
    return ops.repeat(graph_of(lambda x, w: ops.sin(x * w), x, w), 3, x, w)


def branching(x, w):
    arms = graph_of(lambda x, w: ops.sin(x * w), x, w), graph_of(ops.exp, x)
    return ops.conditional(ops.greater(ops.sum(x * x), 0), *arms, [x, w], [x])


def twice(layer, x, w):
    return layer(layer(x, w), w)


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (overwriting, lambda x, w: ((x * w).tanh() + w) * (x + 1)),
        (overwriting_a_result, lambda x, w: (x * w).tanh() + w),
        (nested, lambda x, w: twice(lambda x, w: (x * w).sin() * x, x, w)),
        (looping, lambda x, w: (twice(lambda x, w: (x * w).sin(), x, w) * w).sin()),
        (branching, lambda x, w: (x * w).sin()),
        (lambda x, w: x * w.detach() * x, None),
    ],
)
def test_gradients_through(function, oracle):
    tensors = [torch.randn(5, requires_grad=True) for _ in range(2)]
    expected = torch.autograd.grad((oracle or function)(*tensors).sum(), tensors, materialize_grads=True)
    assert_close(run(lambda *xs: gradients(function, *xs), *(t.detach().numpy() for t in tensors)), expected)


def test_a_loaded_value_is_saved_and_not_loaded_again():
    def program(x):
        buffer = popxl.remote_buffer((), popxl.float32)
        ops.remote_store(buffer, 0, popxl.constant(5.0))

        def function(x):
            y = x * ops.remote_load(buffer, 0)
            ops.remote_store(buffer, 0, y)
            return y

        return gradients(function, x)

    assert_close(run(program, np.float32(2)), [5])


def test_a_supplied_gradient_graph_is_used():
    def program(x):
        square = graph_of(lambda x: x * x, x)
        info = autodiff(square)
        with info.graph:
            ops.add_(info.graph.outputs[0], 100)
        return gradients(lambda x: ops.call(square, x * 3), x, called_graphs_grad_info={square: info})

    assert_close(run(program, np.float32(2)), [(2 * 6 + 100) * 3])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, graph: graph_of(lambda y: y + x, x),
        lambda x, graph: graph_of(lambda: popxl.variable(1)),
        lambda x, graph: graph_of(lambda: 1),
        lambda x, graph: ops.call(graph),
        lambda x, graph: ops.call(graph, x, inputs_dict={graph.inputs[0]: x}),
        lambda x, graph: ops.call(graph, x[:1]),
        lambda x, graph: ops.repeat(graph, -1, x),
        lambda x, graph: ops.repeat(graph_of(lambda x: (x, x), x), 2, x),
        lambda x, graph: autodiff(graph, grads_required=[x]),
    ],
)
def test_mistakes_are_refused_where_they_are_made(mistake):
    with popxl.Ir().main_graph:
        x = popxl.variable(randn(2))
        graph = graph_of(ops.exp, x)
        with pytest.raises(ValueError):
            mistake(x, graph)


def test_a_branch_in_a_loop_loads_only_when_it_is_taken():
    ir = popxl.Ir(2)
    ir.num_host_transfers = 4
    with ir.main_graph:
        flags, values = popxl.h2d_stream((), popxl.bool), popxl.h2d_stream((), popxl.int32)
        digits = popxl.variable([0, 0], retrieval_mode="all_replicas")

        def append(number: popxl.TensorByRef):
            ops.var_updates.copy_var_update_(number, number * 10 + ops.host_load(values))

        def step(number: popxl.TensorByRef):
            ops.conditional(ops.host_load(flags), graph_of(append, number), graph_of(lambda: None), [number])

        second = ops.slice_(digits, 1, 2)
        ops.repeat(graph_of(step, second), 4, second)
    with popxl.Session(ir) as session:
        taken = np.array([[1, 0], [0, 0], [1, 1], [1, 0]], bool)
        session.run({flags: taken, values: [[1, 5], [2, 6], [3, 7], [4, 8]]})
    assert session.get_tensor_data(digits).tolist() == [[0, 123], [0, 5]]


def test_a_gradient_graph_can_be_differentiated():
    def slope(x):
        return gradients(lambda x: ops.sin(x) * x, x)

    x = randn(3)
    assert_close(run(lambda x: gradients(slope, x), x), [2 * np.cos(x) - x * np.sin(x)])


@pytest.mark.parametrize(("sign", "expected"), [(-1, [[1, 1], [0, 0]]), (1, [[0, 0], [np.inf, 0.25]])])
def test_a_branch_that_is_not_taken_sends_no_nan(sign, expected):
    def function(x, w):
        arms = [graph_of(lambda x: x + 1, x) for _ in range(2)]
        return ops.conditional(ops.greater(ops.sum(x), 0), *arms, [ops.sqrt(w)], [x])

    assert_close(run(lambda *xs: gradients(function, *xs), np.float32([sign, sign]), np.float32([0, 4])), expected)


def test_a_gradient_of_zero_from_a_branch_still_has_its_slope():
    def function(x):
        arms = graph_of(lambda x: x * x, x), graph_of(lambda x: x * 3, x)
        return ops.conditional(ops.greater(ops.sum(x), -1), *arms, [ops.sin(x)], [x])

    assert_close(run(lambda x: gradients(lambda x: gradients(function, x), x), np.float32([0])), [[2]])


def test_all_gradient_graphs_on_request():
    def program(x):
        inner = graph_of(ops.sin, x)
        outer = graph_of(lambda x: ops.call(inner, x * 2), x)
        site = ops.call_with_info(outer, x)
        infos = autodiff(outer, return_all_grad_graphs=True)
        assert set(infos) == {inner, outer}
        return ops.call(infos[outer].graph, x, inputs_dict=infos[outer].inputs_dict(site))

    x = randn(3)
    assert_close(run(program, x), [x * 2 * np.cos(2 * x)])


def test_an_empty_program_runs():
    with popxl.Session(popxl.Ir()) as session:
        assert session.run() == {}
