"""Replicated models with small micro-batches: as they are compiled, and with the replicas made to take turns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from torch import Tensor, randint, randn

import poptorch
from ipu_dynamo.device import program_cache
from ipu_dynamo.lowering.schedule.crews import Staffing
from scripts.benchmarks.models import Encoder, Gpt, WithLoss
from scripts.benchmarks.timing import interleave
from scripts.benchmarks.workloads import ADAMW, INFERENCE, TRAINING, Workload

# The inputs are those of one micro-batch.
_SMALL = [
    replace(INFERENCE["mlp-1"], name="16-mlp-1", replicas=16),
    replace(INFERENCE["minilm-1x16"], name="8-minilm-1x16", replicas=8),
    Workload("16-encoder-1x16", lambda: Encoder(2, 64, 4, 256), lambda: (randn(1, 16, 64),), replicas=16),
    replace(TRAINING["train-mlp"], name="4-train-mlp", replicas=4),
    Workload(
        "8-train-gpt-1x32",
        lambda: WithLoss(Gpt(layers=2, width=64, words=256, length=32)),
        lambda: (randint(256, (1, 32)), randint(256, (1, 32))),
        ADAMW,
        replicas=8,
    ),
]
REPLICATED = {workload.name: workload for workload in _SMALL}


def compiled(workload: Workload) -> tuple[poptorch.PoplarExecutor, list[Tensor]]:
    """An executor, and inputs for all of its replicas."""
    model, micro_batch = workload.build()
    options = poptorch.Options().replicationFactor(workload.replicas)
    inputs = [torch.cat([x] * workload.replicas) for x in micro_batch]
    if workload.optimizer is None:
        executor = poptorch.inferenceModel(model, options)
    else:
        executor = poptorch.trainingModel(model, options, workload.optimizer(model.parameters()))
    executor.compile(*inputs)
    return executor, inputs


@contextmanager
def taking_turns() -> Iterator[None]:
    """What is compiled meanwhile gets no crews, and stays out of the disk cache of programs."""
    one_crew = mock.patch.object(Staffing, "choose", lambda *_: (1, torch.get_num_threads()))
    with one_crew, mock.patch.object(program_cache, "FEWEST_NODES", math.inf):
        yield


def timed(workload: Workload, rounds: int) -> dict[str, float]:
    calls = {}
    for name, manner in (("in turns", taking_turns), ("as compiled", nullcontext)):
        with manner():
            executor, inputs = compiled(workload)
        calls[name] = partial(executor, *inputs)
    torch.testing.assert_close(*(call() for call in calls.values()), rtol=1e-4, atol=1e-4)
    seconds = interleave(calls, rounds)
    return {
        **{f"{name}, ms": time * 1e3 for name, time in seconds.items()},
        "speed-up": seconds["in turns"] / seconds["as compiled"],
        "crews": max(executor._executable.program.crews, 1),
    }
