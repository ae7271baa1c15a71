"""Buffers, callbacks and files, good and bad."""

import numpy as np
import onnx
import pytest

import popart
from tests.popart.driver import GRADIENT, assert_close, floats, linear_model, make, ready, run


@pytest.fixture(scope="module")
def lookup():
    """A session with 2 batches and 2 replicas that reads 3 rows of the table [0, 10, ..., 90]."""
    builder = popart.Builder()
    table = builder.addInitializedInputTensor(np.arange(10, dtype=np.float32) * 10)
    builder.addInputTensor("FLOAT", [1], "unused")
    rows = builder.aiOnnx.gather([table, builder.addInputTensor("INT64", [3], "at")])
    return ready(builder, [rows], batches=2, replicas=2)


POSITIONS = np.arange(12, dtype=np.int32) % 10
READ_ONLY = np.broadcast_to(np.zeros(12, np.float32), (12,))


def test_buffers_are_kept_by_reference_and_int64_narrows(lookup):
    assert lookup.getInfo("at") == popart.TensorInfo("INT32", [3])
    positions, anchors = POSITIONS.astype(np.int64), lookup.initAnchorArrays()
    step_io = popart.PyStepIO({"at": positions, "unused": np.zeros(1)}, anchors)
    for _ in range(2):
        lookup.run(step_io)
        assert_close(anchors["Gather:0"], positions.reshape(2, 2, 3) * 10)
        positions[:] = 7


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"at": POSITIONS[:11]}, None, "11 elements"),
        ({"at": POSITIONS.astype(np.float32)}, None, "float32"),
        ({"at": POSITIONS.astype(np.int64) + 2**32}, None, "larger values"),
        ({"at": np.tile(POSITIONS, 2)[::2]}, None, "contiguous"),
        ({}, None, "input 'at'"),
        ({"at": POSITIONS, "typo": POSITIONS}, None, "'typo' is not an input"),
        ({"at": POSITIONS}, {}, "anchor 'Gather:0'"),
        ({"at": POSITIONS}, {"Gather:0": np.zeros(12)}, "float64"),
        ({"at": POSITIONS}, {"Gather:0": READ_ONLY}, "read-only"),
        ({"at": POSITIONS + 5}, None, "(?s)out of range.*Gather node 'Gather:0'"),
    ],
)
def test_a_bad_buffer_is_named_and_the_session_survives(lookup, inputs, outputs, message):
    with pytest.raises(popart.popart_exception, match=message):
        lookup.run(popart.PyStepIO(inputs, lookup.initAnchorArrays() if outputs is None else outputs))
    assert_close(run(lookup, {"at": POSITIONS})["Gather:0"].ravel(), POSITIONS * 10)


def test_callbacks_see_one_micro_batch_at_a_time(lookup):
    chunks, reused, results = iter(POSITIONS.reshape(4, 3)), np.empty(3, np.float32), []
    lookup.run(
        popart.PyStepIOCallback(
            lambda name, prefetch: next(chunks),
            lambda name: None,
            lambda name: reused,
            lambda name: results.extend(reused),
        )
    )
    assert results == list(POSITIONS * 10)


def test_synthetic_data_touches_no_buffer():
    builder, loss = linear_model(w=np.zeros(3, np.float32))
    session = ready(builder, [loss], loss, syntheticDataMode=popart.SyntheticDataMode.RandomUniform)
    anchors = {loss: np.array(123, np.float32)}
    session.run(popart.PyStepIO({}, anchors))
    assert anchors[loss] == 123


def test_every_truncation_of_a_file_is_refused():
    builder, loss = linear_model(w=floats(3))
    proto = builder.getModelProto()
    for length in range(0, len(proto) - 24, 7):
        with pytest.raises(popart.popart_exception):
            make(proto[:length], [loss])
    with pytest.raises(popart.popart_exception, match=r"missing\.onnx"):
        make("missing.onnx", [loss])


def test_an_unknown_operator_is_named_with_its_node():
    builder, loss = linear_model(w=floats(3))
    model = onnx.load_from_string(builder.getModelProto())
    model.graph.node[0].op_type, model.graph.node[0].name = "Frobnicate", "layer7"
    with pytest.raises(popart.popart_exception, match="Frobnicate node 'layer7'"):
        make(model.SerializeToString(), [loss])


def test_a_faulty_node_is_reported_with_the_line_that_added_it():
    builder = popart.Builder()
    x, n = builder.addInputTensor("FLOAT", [4]), builder.addInputTensor("INT64", [1], "n")
    with pytest.raises(popart.popart_exception, match=r"test_io\.py:\d+.*cannot be mixed"):
        make(builder, [builder.aiOnnx.add([x, n])])
    with pytest.raises(popart.popart_exception, match="'n' must be known"):
        make(builder, [builder.aiOnnx.reshape([x, n])])


def test_impossible_sessions_are_refused():
    builder, loss = linear_model(w=floats(3))
    aside = builder.aiOnnx.relu(["x"])
    for arguments, settings, message in [
        ((["nothing"],), {}, "'nothing' is not a tensor"),
        (([],), {}, "no anchor"),
        (([loss],), {"accumulations": 2}, "accumulate"),
        (([GRADIENT + "w"],), {}, "inference session"),
        (([GRADIENT + aside], loss), {}, "no gradient"),
        (([], aside), {}, "one number"),
        (([], loss), {"enableDistributedReplicatedGraphs": True}, "not supported"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            make(builder, *arguments, **settings)


def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    builder, loss = linear_model(w=np.ones(16, np.float32))
    model, path = onnx.load_from_string(builder.getModelProto()), tmp_path / "model" / "model.onnx"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.full(16, 2, np.float32), "w"))
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert run(ready(path, [loss]), {"x": np.ones(16, np.float32)})[loss] == 32
    with pytest.raises(popart.popart_exception, match="folder"):
        make(path.read_bytes(), [loss])

    outside = (path.parent / "w.bin").rename(tmp_path / "w.bin")
    (path.parent / "link.bin").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link.bin", "w.bin"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(popart.popart_exception, match="folder"):
            make(path, [loss])


def test_an_input_may_share_an_anchors_buffer_but_two_anchors_may_not():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [40])
    flipped, negated = builder.aiGraphcore.reverse([x], [0]), builder.aiOnnx.neg([x])
    session, data, other = ready(builder, [flipped, negated]), floats(40), floats(40)
    before = data.copy()
    session.run(popart.PyStepIO({x: data}, {flipped: data, negated: other}))
    assert np.array_equal(data, before[::-1]) and np.array_equal(other, -before)
    with pytest.raises(popart.popart_exception, match="overlap"):
        session.run(popart.PyStepIO({x: data}, {flipped: other, negated: other}))


def test_a_sum_of_integers_is_exact_or_raises():
    builder = popart.Builder()
    y = builder.aiOnnx.identity([builder.addInputTensor("INT32", [1], "x")])
    session = ready(builder, {y: popart.AnchorReturnType("Sum")}, batches=2)
    assert run(session, {"x": np.int32([2**30, 2**30 - 1])})[y].tolist() == [2**31 - 1]
    with pytest.raises(popart.popart_runtime_error, match="does not fit"):
        run(session, {"x": np.int32([2**30, 2**30])})
