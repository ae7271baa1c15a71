import numpy as np
import onnx
import pytest

import popart
from tests.popart.driver import assert_close, floats, linear_model, read, ready, run


def transformed(builder, method, *arguments):
    transformer = popart.GraphTransformer(builder.getModelProto())
    getattr(transformer, method)(*arguments)
    return transformer.getModelProto()


def test_floats_become_halves_in_inputs_weights_constants_and_casts():
    builder, w = popart.Builder(), floats(3, 2)
    product = builder.aiOnnx.matmul(
        [builder.addInputTensor("FLOAT", [1, 3], "x"), builder.addInitializedInputTensor(w)]
    )
    keep = builder.aiOnnx.cast([builder.addInputTensor("INT32", [2], "mask")], "FLOAT")
    y = builder.aiOnnx.add([product, builder.aiOnnx.mul([keep, builder.aiOnnx.constant(np.float32(-1e30))])])
    x = floats(1, 3).astype(np.float16)
    result = run(ready(transformed(builder, "convertFloatsToHalfs"), [y]), {"x": x, "mask": np.int32([0, 1])})[y]
    assert result.dtype == np.float16
    assert_close(result, x @ w + [0, -65504], 2e-3)


def test_an_integer_that_does_not_fit_is_refused_or_clipped():
    builder = popart.Builder()
    for values in ([1], [2**40, -5]):
        builder.addInitializedInputTensor(np.int64(values))
    transformer = popart.GraphTransformer(builder.getModelProto())
    with pytest.raises(popart.popart_exception, match="clip=True"):
        transformer.convertINT64ToINT32()
    assert transformer.getModelProto() == builder.getModelProto()
    transformer.convertINT64ToINT32(clip=True)
    clipped = onnx.numpy_helper.to_array(onnx.load_from_string(transformer.getModelProto()).graph.initializer[1])
    assert (clipped.dtype, clipped.tolist()) == (np.int32, [2**31 - 1, -5])


def test_an_initializer_that_became_a_constant_is_not_trained():
    builder, loss = linear_model(fixed=np.float32([1]), free=np.float32([2]))
    session = ready(transformed(builder, "convertInitializersToConstants", ["fixed"]), [loss], loss, batches=2)
    assert_close(run(session, {"x": np.float32([1, 1])})[loss], [3, 2.9])


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_is_prepared_for_training_and_unused_inputs_go(opset):
    builder, x = popart.Builder(opsets={"ai.onnx": opset}), floats(8, 2)
    operands = [builder.addInitializedInputTensor(np.ones(2, np.float32), name) for name in ("a", "b", "mean", "var")]
    (y,) = builder.aiOnnx.batchnormalization([builder.addInputTensor("FLOAT", [8, 2], "x"), *operands], 1)
    loss = builder.aiGraphcore.identityloss([y])
    builder.addInputTensor("FLOAT", [1], "spare")
    session = ready(transformed(builder, "prepareNodesForTraining"), [loss], loss)
    run(session, {"x": x})
    assert_close(read(session, "mean"), 0.9 + 0.1 * x.mean(0))
    assert popart.Builder(transformed(builder, "removeUnusedInputs")).getInputTensorIds() == [*operands, "x"]
