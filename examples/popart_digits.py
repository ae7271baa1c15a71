"""Train a small convolutional network on scikit-learn's handwritten digits with PopART, then test its checkpoint."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import popart

MICRO_BATCH, TRAINING_IMAGES, TEST_IMAGES = 32, 1440, 352


def build_model(random: np.random.Generator) -> tuple[bytes, str, str, str, str]:
    """The model, and the ids of its images, labels, class probabilities and loss."""
    builder = popart.Builder()
    ops = builder.aiOnnx

    def weight(*shape: int, fan_in: int) -> str:
        return builder.addInitializedInputTensor(random.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32))

    def bias(size: int) -> str:
        return builder.addInitializedInputTensor(np.zeros(size, np.float32))

    images = builder.addInputTensor("FLOAT", [MICRO_BATCH, 1, 8, 8], "images")
    labels = builder.addInputTensor("INT32", [MICRO_BATCH], "labels")
    x = ops.relu([ops.conv([images, weight(16, 1, 3, 3, fan_in=9), bias(16)], pads=[1, 1, 1, 1])])
    (x,) = ops.maxpool([x], num_outputs=1, kernel_shape=[2, 2], strides=[2, 2])
    x = ops.relu([ops.gemm([ops.flatten([x]), weight(256, 64, fan_in=256), bias(64)])])
    probabilities = ops.softmax([ops.gemm([x, weight(64, 10, fan_in=64), bias(10)])])
    loss = builder.aiGraphcore.nllloss([probabilities, labels])
    builder.addOutputTensor(probabilities)
    return builder.getModelProto(), images, labels, probabilities, loss


def main(epochs: int = 10) -> float:
    random = np.random.default_rng(0)
    digits = load_digits()
    order = random.permutation(len(digits.target))
    pixels, classes = (digits.images[order] / 16).astype(np.float32), digits.target[order].astype(np.int32)
    model, images, labels, probabilities, loss = build_model(random)

    with popart.DeviceManager().acquireAvailableDevice() as device, tempfile.TemporaryDirectory() as folder:
        # One run is a whole epoch: the loop over its batches is on the device.
        flow = popart.DataFlow(TRAINING_IMAGES // MICRO_BATCH, [loss])
        optimizer = popart.Adam({"defaultLearningRate": (0.005, True)})
        training = popart.TrainingSession(model, flow, loss, optimizer, device)
        training.prepareDevice()
        training.weightsFromHost()
        anchors = training.initAnchorArrays()
        for epoch in range(1, epochs + 1):
            shuffled = random.permutation(TRAINING_IMAGES)
            training.run(popart.PyStepIO({images: pixels[shuffled], labels: classes[shuffled]}, anchors))
            print(f"epoch {epoch}: loss {anchors[loss].mean():.4f}")
        checkpoint = Path(folder) / "digits.onnx"
        training.modelToHost(checkpoint)

        inference = popart.InferenceSession(
            checkpoint, popart.DataFlow(TEST_IMAGES // MICRO_BATCH, [probabilities]), device
        )
        inference.prepareDevice()
        anchors = inference.initAnchorArrays()
        inference.run(popart.PyStepIO({images: pixels[-TEST_IMAGES:]}, anchors))

    accuracy = float(np.mean(anchors[probabilities].argmax(-1).ravel() == classes[-TEST_IMAGES:]))
    print(f"accuracy on {TEST_IMAGES} unseen digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
