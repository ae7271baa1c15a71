"""Small models and comparisons that the PopTorch tests share."""

import torch
from torch import nn

import poptorch


class Regression(nn.Module):
    def __init__(self, inputs=4, outputs=3):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x, target=None):
        out = self.layer(x)
        return out if target is None else (out, nn.functional.mse_loss(out, target))


class Lambda(nn.Module):
    """`function(self, *args)` as a module with the given attributes."""

    def __init__(self, function, buffers=(), **attributes):
        super().__init__()
        self.function = function
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def batch(rows=2):
    return torch.randn(rows, 4), torch.randn(rows, 3)


def options(iterations=1, accumulation=1, replicas=1):
    result = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    result.Training.gradientAccumulation(accumulation)
    return result


def host_step(model, optimizer, *inputs):
    optimizer.zero_grad()
    result = model(*inputs)
    (result[-1] if isinstance(result, tuple) else result).backward()
    optimizer.step()
    return result


def assert_same_weights(actual, expected, **tolerances):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), **tolerances)


def plan_of(executor):
    return executor._executable.plan
