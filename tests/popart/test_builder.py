"""The builder's names, shapes, signatures and refusals."""

import inspect
import subprocess
import sys

import numpy as np
import onnx
import pytest

import popart
from tests.popart.driver import floats
from tests.popart.node_cases import POPART_OPERATORS


def test_ids_follow_the_original():
    builder = popart.Builder()
    first, second = (builder.addInputTensor(popart.TensorInfo(np.float32, [2])) for _ in range(2))
    weight = builder.addInitializedInputTensor(floats(2))
    sums = [builder.aiOnnx.add([first, weight]) for _ in range(3)]
    with builder.nameScope("outer"), builder.nameScope("inner"):
        scoped = builder.aiOnnx.relu([second])
    assert [first, second, weight, scoped] == ["input", "input/1", "init_input", "outer/inner/Relu:0"]
    assert sums == ["Add:0", "Add:0/1", "Add:0/2"]


def test_attributes_are_alphabetical_and_coerced():
    builder = popart.Builder()
    assert " ".join(inspect.signature(builder.aiOnnx.maxpool).parameters) == (
        "args num_outputs kernel_shape ceil_mode dilations pads storage_order strides debugContext auto_pad"
    )
    x = builder.addInputTensor("FLOAT", [2, 2])
    y = builder.aiOnnx.gemm([x, x, x], np.float32(0.5), 2, True)
    assert (builder.getFloatNodeAttribute("beta", y), builder.getInt64NodeAttribute("transA", {y})) == (2.0, 1)
    with pytest.raises(popart.popart_exception, match="axis"):
        builder.aiOnnx.softmax([x], axis=1.5)


def test_shapes_are_known_while_building_and_the_model_is_valid_onnx():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [2, 3, 8, 8])
    y = builder.aiOnnx.conv([x, builder.addInitializedInputTensor(np.ones((4, 3, 3, 3), np.float16))], strides=[2, 2])
    assert builder.getTensorShape(y) == [2, 4, 3, 3]
    snapshot = builder.getModelProto()
    with builder.virtualGraph(1):
        z = builder.aiOnnx.cast(
            [builder.reshape_const(builder.aiOnnx, [builder.aiGraphcore.gelu([y])], [0, -1])], "INT32"
        )
    builder.addOutputTensor(z)
    assert (builder.getTensorShape(z), builder.getTensorDtypeString(z), builder.getVirtualGraph(z)) == (
        [2, 36],
        "int32",
        1,
    )
    assert len(onnx.load_from_string(snapshot).graph.node) == 1
    onnx.checker.check_model(builder.getModelProto())
    assert popart.Builder(builder.getModelProto()).aiOnnx.cast([z], "FLOAT") == "Cast:0/1"


def test_the_first_opset_touched_is_the_models():
    builder = popart.Builder()
    assert builder.aiOnnxOpset11.version == builder.aiOnnx.version == 11
    with pytest.raises(RuntimeError, match="opset 11"):
        _ = builder.aiOnnxOpset10


def test_a_tensor_from_another_graph_is_refused():
    builder = popart.Builder()
    inner = builder.createSubgraphBuilder().addInputTensor("FLOAT", [1], "inner")
    for stranger in (inner, popart.Builder().addInputTensor("FLOAT", [1], "other")):
        with pytest.raises(popart.popart_exception, match=stranger):
            builder.aiOnnx.relu([stranger])


def test_a_misspelt_option_raises():
    with pytest.raises(AttributeError):
        popart.SessionOptions().enablePipelineing = True


def test_the_package_imports_without_onnx():
    hide_onnx = "import sys; sys.modules['onnx'] = None"
    program = f"{hide_onnx}; import popart; print(int(popart.VirtualGraphMode.Manual)); popart.Builder"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout == "1\n" and "ipu_dynamo[onnx]" in result.stderr


def test_every_operator_of_the_original_is_listed():
    assert set(POPART_OPERATORS) <= {operator.type for operator in popart.getSupportedOperations()}
    assert "FLOAT16" in popart.getSupportedOperationsDefinition()["ai.onnx", "Relu", 6].inputs[0].supportedTensors
