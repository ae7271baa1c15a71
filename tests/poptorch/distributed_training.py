"""One process of the distributed test. It saves its weights, trains on, and the second process then dies."""

import os
import sys
from pathlib import Path

import torch

import popdist
import popdist.poptorch
import poptorch
from tests.poptorch.models import Regression


def dataset():
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(*(torch.randn(12, width, generator=generator) for width in (4, 3)))


def trainer(options, seed):
    torch.manual_seed(seed)
    model = Regression()
    return poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters(), lr=0.1, max_grad_norm=0.5))


if __name__ == "__main__":
    options, rank = popdist.poptorch.Options(), popdist.getInstanceIndex()
    executor = trainer(options, seed=rank)
    for inputs in poptorch.DataLoader(options, dataset(), batch_size=2):
        executor(*inputs)
    torch.save(executor.state_dict(), Path(sys.argv[1], f"{rank}.pt"))
    popdist.synchronize()
    if rank == 1:
        os._exit(3)
    executor(*inputs)
