"""Train a small network on handwritten digits with PopXL and its addons: `python examples/popxl_digits.py`.

The data is scikit-learn's copy of the UCI optical digits set, by E. Alpaydin and C. Kaynak.
"""

import numpy as np
from sklearn.datasets import load_digits

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Linear
from popxl_addons.optimizers.adam import AdamOptimizerStep

BATCH_SIZE, BATCHES, PIXELS = 32, 45, 64


class Network(addons.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = Linear(128), Linear(10)

    def build(self, images: popxl.Tensor) -> popxl.Tensor:
        return self.output(ops.gelu(self.hidden(images)))


class TrainingStep(addons.Module):
    """Load a batch, run the network and its gradient, and update every weight."""

    def build(self, inputs: addons.InputStreams, outputs: addons.OutputStreams) -> None:
        factories, forward = Network().create_graph(inputs.images.spec)
        backward = addons.autodiff(forward, grads_required=forward.args.values_flat())
        for factory in factories.values_flat():
            factory.by_ref = True
        weights = self.add_variable_inputs("network", factories)

        call = forward.bind(weights).call_with_info(ops.host_load(inputs.images))
        loss, logits_gradient = addons.cross_entropy_with_grad(call.outputs[0], ops.host_load(inputs.labels))
        gradients = backward.call(logits_gradient, args=backward.grad_graph_info.inputs_dict(call))
        ops.host_store(outputs.loss, loss)

        for index, (weight, gradient) in enumerate(zip(weights.values_flat(), gradients)):
            state, adam = AdamOptimizerStep().create_graph(weight, gradient, lr=5e-3)
            adam.bind(self.add_variable_inputs(f"adam_{index}", state)).call(weight, gradient)


def train(images: np.ndarray, labels: np.ndarray, epochs: int) -> addons.NamedTensors:
    """One `run` is one epoch: the loop over its batches is on the device."""
    ir = popxl.Ir()
    ir.num_host_transfers = BATCHES
    with ir.main_graph:
        inputs = addons.InputStreams(images=((BATCH_SIZE, PIXELS), popxl.float32), labels=((BATCH_SIZE,), popxl.int32))
        outputs = addons.OutputStreams(loss=((), popxl.float32))
        factories, step = TrainingStep().create_graph(inputs, outputs)
        variables = factories.init()
        ops.repeat(step.graph, BATCHES, inputs_dict=step.args.to_mapping(variables))

    with popxl.Session(ir, "ipu_hw") as session:
        for epoch in range(1, epochs + 1):
            order = np.random.permutation(len(images)).reshape(BATCHES, BATCH_SIZE)
            losses = session.run({inputs.images: images[order], inputs.labels: labels[order]})[outputs.loss]
            print(f"epoch {epoch:2}: loss {losses.mean():.4f}")
    return variables.network.map(session.get_tensor_data)


def predict(images: np.ndarray, weights: addons.NamedTensors) -> np.ndarray:
    ir = popxl.Ir()
    with ir.main_graph:
        images, source, loaded = addons.host_load(images, popxl.float32, "images")
        factories, network = Network().create_graph(loaded)
        variables = factories.init()
        (logits,) = network.bind(variables).call(loaded)
        classes = addons.host_store(ops.argmax(logits, dim=1))

    with popxl.Session(ir, "ipu_hw") as session:
        session.write_variables_data(variables.to_mapping(weights))
        return session.run({source: images})[classes]


def main(epochs: int = 20) -> float:
    np.random.seed(0)
    digits = load_digits()
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    training, test = np.split(np.random.permutation(len(images)), [BATCHES * BATCH_SIZE])
    weights = train(images[training], labels[training], epochs)
    accuracy = float(np.mean(predict(images[test], weights) == labels[test]))
    print(f"accuracy on {len(test)} unseen digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
