"""Train a small CNN on the emulated IPU, check it through torch.compile, and time both beside eager PyTorch.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

import copy
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import ipu_dynamo
import poptorch

BATCH, STEPS_PER_EPOCH, EPOCHS = 32, 45, 8
REQUIRED_ACCURACY = 0.97


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            nn.MaxPool2d(2),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images, labels=None):
        logits = self.head(self.features(images))
        return logits if labels is None else F.cross_entropy(logits, labels)


def digits():
    """Images and labels to train on, and others held out."""
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)
    order, count = torch.randperm(len(labels)), BATCH * STEPS_PER_EPOCH
    return [(images[part], labels[part]) for part in (order[:count], order[count:])]


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-3)


def train(model, images, labels):
    # One call is one epoch: the loop over batches runs on the device, where the weights stay.
    options = poptorch.Options().deviceIterations(STEPS_PER_EPOCH).outputMode(poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(model, options, optimizer_for(model))
    with ipu_dynamo.profile() as profile:
        for epoch in range(1, EPOCHS + 1):
            order = torch.randperm(len(labels))
            print(f"epoch {epoch}: loss {trainer(images[order], labels[order]).mean():.4f}")
    print(f"\n{profile}")
    print(
        "Latency of a step in ms: min {:.2f}, max {:.2f}, mean {:.2f}".format(*(1e3 * t for t in trainer.getLatency()))
    )
    return trainer


def eager_epoch(model, optimizer, images, labels):
    for batch in zip(images.split(BATCH), labels.split(BATCH)):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()


def compare_speed(title, ours, eager, rounds):
    def milliseconds(call):
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    turns = [(milliseconds(ours), milliseconds(eager)) for _ in range(rounds)]
    our_time, eager_time = map(statistics.median, zip(*turns))
    print(f"{title}: {our_time:.1f} ms, against {eager_time:.1f} ms in eager PyTorch ({eager_time / our_time:.1f}x)")


def main():
    torch.manual_seed(0)
    training_set, (images, labels) = digits()
    model = Classifier()
    twin = copy.deepcopy(model)
    trainer = train(model, *training_set)

    trainer.copyWeightsToHost()
    compiled = torch.compile(model.eval(), backend="ipu")
    with torch.no_grad():
        logits = compiled(images)
        torch.testing.assert_close(logits, model(images), rtol=1e-4, atol=1e-4)
        accuracy = (logits.argmax(1) == labels).float().mean()
        print(f"\nAccuracy on {len(labels)} held-out digits: {accuracy:.1%}. torch.compile agrees with eager PyTorch.")
        compare_speed("Classifying them", lambda: compiled(images), lambda: model(images), rounds=21)

    model.train()
    optimizer = optimizer_for(twin)
    compare_speed("One epoch", lambda: trainer(*training_set), lambda: eager_epoch(twin, optimizer, *training_set), 5)
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"The accuracy should be at least {REQUIRED_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
