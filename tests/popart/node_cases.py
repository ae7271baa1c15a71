"""Run the ONNX standard's own operator cases through `InferenceSession`.

    python -m tests.popart.node_cases [--all] [PATTERN]

By default it takes the cases that use only PopART's operator types, on tensors of NumPy's numeric types; `--all` takes
every case on such tensors whose operators are supported. An input that decides a shape becomes an initializer, as an
IPU program has fixed shapes. The others are streamed.
"""

import argparse
import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import popart
from popart._importer.functions import is_function
from popart._importer.graph import read_graph, read_opsets
from popart._importer.rules import find_rule

POPART_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Clip Concat
    Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Elu Equal Erf Exp Expand
    Flatten Floor GRU Gather Gemm GlobalAveragePool GlobalMaxPool Greater HardSigmoid Identity If InstanceNormalization
    IsInf IsNaN LRN LSTM LeakyRelu Less Log LogSoftmax Loop MatMul Max MaxPool Mean Min Mod Mul Neg Not OneHot Or PRelu
    Pad Pow RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign
    Round Scan Scatter ScatterElements Selu Shape Shrink Sigmoid Sign Sin Sinh Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where
""".split()  # noqa: SIM905
NUMPY_TYPES = {*range(1, 8), *range(9, 14)}


def graph_of(model):
    return read_graph(model.graph, read_opsets(model))


def is_selected(model, everything):
    if not all(value.type.tensor_type.elem_type in NUMPY_TYPES for value in (*model.graph.input, *model.graph.output)):
        return False
    if everything:
        return all(find_rule(node) or is_function(node, {}) for node in graph_of(model).nodes)
    return all(node.op_type in POPART_OPERATORS for node in model.graph.node)


def shape_inputs(model):
    for node in graph_of(model).nodes:
        rule = find_rule(node)
        for position, name in enumerate(node.inputs):
            if rule and (rule.kind(position) is None or (node.op_type, position) == ("Loop", 0)):
                yield name


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value, order="C")


def check(model, inputs, expected, rtol, atol):
    model = onnx.load_from_string(model.SerializeToString())
    feeds = {value.name: as_array(array) for value, array in zip(model.graph.input, inputs)}
    for name in feeds.keys() & set(shape_inputs(model)):
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    shapes = popart.InputShapeInfo()
    for name, array in feeds.items():
        shapes.add(name, popart.TensorInfo(array))
    outputs = [value.name for value in model.graph.output]
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(model.SerializeToString(), popart.DataFlow(1, outputs), device, shapes)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feeds, anchors))
    for name, wanted in zip(outputs, map(as_array, expected)):
        narrow = {"int64": "int32", "uint64": "uint32"}.get(wanted.dtype.name, wanted.dtype.name)
        assert (anchors[name].dtype, anchors[name].shape) == (narrow, wanted.shape), f"{name}: {session.getInfo(name)}"
        np.testing.assert_allclose(anchors[name], wanted, rtol=rtol, atol=atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]
    cases = [
        case for case in cases if re.search(arguments.pattern, case.name) and is_selected(case.model, arguments.all)
    ]
    failures = 0
    for case in cases:
        try:
            check(case.model, *case.data_sets[0], case.rtol, case.atol)
        except Exception as error:
            failures += 1
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(cases) - failures}/{len(cases)} cases pass")


if __name__ == "__main__":
    main()
