"""Operators whose ONNX meaning differs from PyTorch's, against ONNX's reference evaluator. See also `node_cases`."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import popart
from tests.popart.driver import GRADIENT, assert_close, captured_ops, floats, make, ready, run

# Inputs: a tuple is the shape of a streamed FLOAT tensor, a list or an int a constant, an array streamed data.
CASES = [
    (10, "conv", [(1, 4, 7, 6), (2, 2, 3, 2), (2,)], {"group": 2, "pads": [2, 0, 0, 1], "strides": [2, 1]}),
    (11, "convtranspose", [(1, 2, 3, 3), (2, 1, 3, 3)], {"strides": [2, 2], "pads": [1, 0, 0, 1]}),
    (19, "averagepool", [(1, 2, 9)], {"kernel_shape": [3], "dilations": [2], "pads": [1, 2], "strides": [2]}),
    (12, "maxpool", [(1, 2, 5, 5)], {"num_outputs": 1, "kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    (13, "slice", [(5, 6), [-1, 1], [-100, 2**62], [0, -1], [-2, 3]], {}),
    (19, "pad", [(3, 4), [1, 2, 0, 1]], {"mode": "wrap"}),
    (19, "resize", [(1, 1, 4, 5), "", [1.0, 1.0, 1.5, 0.6]], {"mode": "cubic", "antialias": 1}),
    (13, "gather", [(3, 4), np.int32([[-1, 0]])], {"axis": 1}),
    (18, "scatternd", [(3, 2), np.int64([[0], [0]]), (2, 2)], {"reduction": "max"}),
    (11, "topk", [np.float32([1, 3, 3, 2, 3]), [2]], {}),
    (14, "cumsum", [(2, 4), 1], {"exclusive": 1, "reverse": 1}),
    (14, "div", [np.int32([-7, 7]), np.int32([2, -2])], {}),
    (14, "mul", [np.uint32([2**31 + 1, 3]), np.uint32([2, 2**30])], {}),
    (13, "greater", [np.uint16([65535, 1]), np.uint16([1, 65535])], {}),
    (14, "gru", [(3, 2, 4), (1, 15, 4), (1, 15, 5), (1, 30)], {"num_outputs": 2, "linear_before_reset": 1}),
    (16, "roialign", [(1, 2, 6, 6), np.float32([[0, 1, 4.5, 5]]), np.int64([0])], {"output_height": 2}),
    (23, "rmsnormalization", [(2, 6), (6,)], {}),
]


@pytest.mark.parametrize(("opset", "name", "operands", "attributes"), CASES, ids=[case[1] for case in CASES])
def test_operator_matches_the_standard(opset, name, operands, attributes):
    builder, feeds = popart.Builder(opsets={"ai.onnx": opset}), {}

    def add(operand):
        if isinstance(operand, list | int):
            return builder.aiOnnx.constant(
                np.float32(operand) if np.array(operand).dtype.kind == "f" else np.int64(operand)
            )
        if isinstance(operand, str):
            return operand
        data = floats(*operand) if isinstance(operand, tuple) else operand
        tensor = builder.addInputTensor(popart.TensorInfo(data))
        feeds[tensor] = data
        return tensor

    results = getattr(builder.aiOnnx, name)([add(operand) for operand in operands], **attributes)
    results = [results] if isinstance(results, str) else results
    for result in results:
        builder.addOutputTensor(result)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    anchors = run(ready(builder, results), feeds)
    for result, expected in zip(results, ReferenceEvaluator(builder.getModelProto()).run(None, feeds), strict=True):
        assert_close(anchors[result], expected)


def test_old_softmax_flattens_at_its_axis():
    builder = popart.Builder()
    y = builder.aiOnnx.softmax([builder.addInputTensor("FLOAT", [2, 3, 4], "x")])
    x = torch.randn(2, 3, 4)
    assert_close(run(ready(builder, [y]), {"x": x})[y], x.flatten(1).softmax(1).view_as(x))


def test_a_reversed_lstm_honours_lengths_and_has_a_gradient():
    lstm, x, lengths = torch.nn.LSTM(3, 4, bias=False, bidirectional=True), torch.randn(5, 2, 3), [5, 2]
    builder = popart.Builder()

    def weights(kind):
        both = torch.stack([getattr(lstm, f"weight_{kind}_l0{suffix}") for suffix in ("", "_reverse")]).detach()
        return builder.addInitializedInputTensor(both.unflatten(1, (4, 4))[:, [0, 3, 1, 2]].flatten(1, 2).numpy())

    inputs = [builder.addInputTensor("FLOAT", x.shape, "x"), weights("ih"), weights("hh"), ""]
    y, h = builder.aiOnnx.lstm([*inputs, builder.addInputTensor("INT32", [2], "n")], 2, direction="bidirectional")
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    anchors = run(ready(builder, [h, GRADIENT + "x"], loss), {"x": x, "n": np.int32(lengths)})
    packed, (final, _) = lstm(torch.nn.utils.rnn.pack_padded_sequence(x.requires_grad_(), lengths))
    assert_close(anchors[h], final)
    assert_close(anchors[GRADIENT + "x"], torch.autograd.grad(packed.data.sum(), x)[0])


def doubling_loop(trips, stop_at=None, scanned=False):
    builder = popart.Builder()
    x, constant = builder.addInputTensor("FLOAT", [], "x"), builder.aiOnnx.constant
    body = builder.createSubgraphBuilder()
    _, proceed, carried = (body.addUntypedInputTensor() for _ in range(3))
    doubled = body.aiGraphcore.scale([carried], 2)
    if stop_at:
        proceed = body.aiOnnx.less([doubled, constant(np.float32(stop_at))])
    for output in [proceed, doubled] + [doubled] * scanned:
        body.addOutputTensor(output)
    limit = builder.addInitializedInputTensor(np.int64(trips)) if trips else ""
    return builder, builder.aiOnnx.loop([limit, constant(np.array(True)), x], 1 + scanned, body)


def test_a_loop_is_never_unrolled():
    short, long = (captured_ops(make(*doubling_loop(trips))) for trips in (2, 10_000))
    assert short == long


def test_a_loop_that_stops_early_pads_its_rows_and_has_a_gradient():
    builder, (last, rows) = doubling_loop(5, stop_at=20, scanned=True)
    anchors = run(ready(builder, [rows, GRADIENT + "x"], last), {"x": np.float32(3)})
    assert (anchors[rows].tolist(), anchors[GRADIENT + "x"]) == ([6, 12, 24, 0, 0], 8)


def test_a_loop_without_a_limit_runs_until_its_condition_fails():
    builder, (last,) = doubling_loop(None, stop_at=1000)
    assert run(ready(builder, [last], batches=2), {"x": np.float32([1, 600])})[last].tolist() == [1024, 1200]


def test_a_branch_is_chosen_for_each_batch():
    builder = popart.Builder()
    x, flag = builder.addInputTensor("FLOAT", []), builder.addInputTensor("BOOL", [])
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(then.aiOnnx.mul([x, x]))
    otherwise.addOutputTensor(otherwise.aiOnnx.neg([x]))
    (y,) = builder.aiOnnx.logical_if([flag], 1, otherwise, then)
    anchors = run(
        ready(builder, [y, GRADIENT + x], y, batches=2), {x: np.float32([3, 3]), flag: np.array([True, False])}
    )
    assert (anchors[y].tolist(), anchors[GRADIENT + x].tolist()) == ([9, -3], [6, -1])


def test_dynamic_slices_read_write_and_check_their_position():
    builder = popart.Builder()
    x, at = builder.addInputTensor("FLOAT", [4, 2, 5]), builder.addInputTensor("UINT32", [2])
    block = builder.aiGraphcore.dynamicslice([x, at], axes=[0, 2], sizes=[2, 3])
    added = builder.aiGraphcore.dynamicadd([x, at, block], axes=[0, 2], sizes=[2, 3])
    session, data = ready(builder, [added]), floats(4, 2, 5)
    with pytest.raises(popart.popart_runtime_error):
        run(session, {x: data, at: np.uint32([3, 0])})
    result = run(session, {x: data, at: np.uint32([1, 2])})[added]
    data[1:3, :, 2:5] *= 2
    assert_close(result, data)


def test_printtensor_prints_values_and_gradients_even_if_unanchored(capfd):
    builder = popart.Builder()
    shown = builder.aiGraphcore.printtensor([builder.addInputTensor("FLOAT", [2], "x")], title="seen")
    run(ready(builder, [GRADIENT + "x"], builder.aiGraphcore.identityloss([shown])), {"x": np.float32([1, 2])})
    assert capfd.readouterr().err.splitlines() == ["seen: [1. 2.]", "seen_gradient: [0.5 0.5]"]


def test_graphcores_lstm_has_its_gates_in_the_order_forget_input_candidate_output():
    layer, x, state = torch.nn.LSTM(3, 5), floats(4, 2, 3), floats(2, 2, 5)
    order = [1, 0, 2, 3]  # PyTorch's is input, forget, candidate, output.
    weights = torch.cat([layer.weight_ih_l0, layer.weight_hh_l0], 1).view(4, 5, 8)[order].mT
    biases = (layer.bias_ih_l0 + layer.bias_hh_l0).view(4, 5)[order]
    builder = popart.Builder()
    arrays = x, weights.detach().numpy(), biases.detach().numpy(), state
    outputs = builder.aiGraphcore.lstm([builder.addInitializedInputTensor(array) for array in arrays])
    anchors = run(ready(builder, outputs), {})
    sequence, (_, cell) = layer(torch.from_numpy(x), tuple(torch.from_numpy(state)[:, None]))
    assert_close(anchors[outputs[0]], sequence)
    assert_close(anchors[outputs[1]], cell[0])


def test_an_int64_anchor_that_does_not_fit_raises():
    builder = popart.Builder()
    x = builder.addInputTensor("INT64", [1], "x")
    square = builder.aiOnnx.mul([x, x])
    session = ready(builder, [square])
    assert run(session, {"x": np.int32([-300])})[square] == 90_000
    with pytest.raises(popart.popart_runtime_error, match="does not fit"):
        run(session, {"x": np.int32([70_000])})


def test_printtensor_follows_its_float_format(capfd):
    builder = popart.Builder()
    shown = builder.aiGraphcore.printtensor([builder.addInputTensor("FLOAT", [1], "x")], digits=2, floatFormat=2)
    run(ready(builder, [shown]), {"x": np.float32([1500])})
    assert capfd.readouterr().err == "x: [1.50e+03]\n"
