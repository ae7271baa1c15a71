"""The other costs of an executor: memory in training, time in half precision, and the overhead of a call."""

import copy
from itertools import accumulate
from unittest import mock

import torch
from torch import nn

from ipu_dynamo.device.executable import Executable
from scripts.benchmarks.runners import eager, ipu_executor
from scripts.benchmarks.timing import interleave
from scripts.benchmarks.workloads import Workload


def training_memory(workload: Workload) -> dict[str, int]:
    """Peak bytes of a step beyond the weights and the optimizer's state: eager's allocations, and our arena."""
    model, inputs = workload.build()
    step = eager(workload, copy.deepcopy(model), inputs)
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated = accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))

    with mock.patch.object(Executable, "run_at", autospec=True, side_effect=Executable.run_at) as run:
        ipu_executor(workload, model, inputs)()
    return {"eager": max(allocated), "executor": run.call_args.args[0].program.arena_bytes}


def precisions(workload: Workload, rounds: int) -> dict[str, float]:
    """Seconds per call of one model in each floating-point format."""
    model, inputs = workload.build()
    calls = {}
    for name in ("float32", "float16", "bfloat16"):
        dtype = getattr(torch, name)
        converted = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
        calls[name] = ipu_executor(workload, copy.deepcopy(model).to(dtype), converted)
        calls[name]()
    return interleave(calls, rounds)


def call_overhead(rounds: int) -> float:
    """Seconds per call of a model that does next to nothing, with its counters kept as always."""
    workload = Workload("overhead", nn.ReLU, lambda: (torch.ones(1),))
    call = ipu_executor(workload, *workload.build())
    call()
    return interleave({"executor": call}, rounds)["executor"]
