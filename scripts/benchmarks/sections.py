"""The benchmark's sections: what each measures, how it is shown, and what counts as a failure."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ipu_dynamo.codegen.target import MATRIX_UNIT_SETTING
from scripts.benchmarks import (
    compile_time,
    costs,
    endurance,
    generation,
    machine,
    many_cores,
    memory,
    operator_sweep,
    operators,
    quantised_onnx,
    quantised_tables,
    quantised_torch,
    replicas,
    serving,
    speed_tables,
)
from scripts.benchmarks.runners import OURS, RUNNERS
from scripts.benchmarks.speed import Race, race
from scripts.benchmarks.tables import grid
from scripts.benchmarks.workloads import INFERENCE, KERNELS, TRAINING, WORKLOADS

Rows = Mapping[str, Any]

CONTESTANTS = list(RUNNERS | quantised_onnx.CONTESTANTS | quantised_torch.OURS)
# The sections that compile everything afresh take only a few workloads, unless others are named.
HALF = ["mlp-1", "mlp-64", "minilm-1x16"]
FIRST_CALL = ["mlp-64", "minilm-1x16", "train-mlp"]


@dataclass(frozen=True)
class Request:
    """What the command line asks for. None leaves the choice to each section."""

    workloads: Collection[str] | None
    runners: Collection[str] | None
    rounds: int
    llama_cpp: Path | None = None
    operators: Collection[str] | None = None  # patterns for the names in `op_db`

    def workloads_among(self, offered: Collection[str], usual: Iterable[str] = ()) -> list[str]:
        return [name for name in self.workloads or usual or offered if name in offered]

    def runners_among(self, offered: Collection[str], usual: Iterable[str] = ()) -> list[str]:
        return [name for name in self.runners or usual or offered if name in offered]


@dataclass(frozen=True)
class Section:
    """`measure` takes a workload's name and the request, and gives a row. Or it takes the request, and gives all."""

    measure: Callable[..., Any]
    show: Callable[[Rows], str]
    workloads: Collection[str] = ()
    usual: Collection[str] = ()  # the workloads that run if none is named, unless all do
    record: Callable[..., Any] = dict  # the type of a row
    failed: Callable[[Rows], bool] = lambda rows: False
    obstacle: Callable[[Request], str | None] = lambda request: None  # why it cannot run
    is_main: bool = False  # naming one of its workloads is enough to run it
    rows: Callable[[Request], list[str]] | None = None  # in place of `workloads`, where listing them is slow

    @property
    def by_workload(self) -> bool:
        return bool(self.workloads or self.rows)

    def parts(self, title: str, request: Request) -> Iterator[Rows]:
        """Rows, as soon as they are measured."""
        if reason := self.obstacle(request):
            print(f"\n## {title}\n\nSkipped: {reason}.")
        elif not self.by_workload:
            yield self.measure(request)
        else:
            for name in self.rows(request) if self.rows else request.workloads_among(self.workloads, self.usual):
                print(time.strftime("%H:%M:%S"), title, name, file=sys.stderr, flush=True)
                yield {name: self.measure(name, request)}


def _race(name: str, request: Request) -> Race:
    return race(WORKLOADS[name], request.runners_among(RUNNERS), request.rounds)


def _race_on_vector_unit(name: str, request: Request) -> Race:
    with mock.patch.dict(os.environ, {MATRIX_UNIT_SETTING: "0"}):
        return race(WORKLOADS[name], request.runners_among(RUNNERS, ["executor", "eager"]), request.rounds)


def _race_in_bfloat16(name: str, request: Request) -> Race:
    """onnxruntime has no bfloat16 kernels for these models."""
    runners = request.runners_among([name for name in RUNNERS if name != "onnxruntime"])
    return race(replace(WORKLOADS[name], dtype=torch.bfloat16), runners, request.rounds)


def _race_onnx_file(name: str, request: Request) -> Race:
    runners = request.runners_among(quantised_onnx.CONTESTANTS)
    return quantised_onnx.race(quantised_onnx.FILES[name](), runners, request.rounds)


def _race_torchao(name: str, request: Request) -> Race:
    return quantised_torch.race(name, request.runners_among(quantised_torch.CONTESTANTS), request.rounds)


def _first_calls(request: Request) -> Rows:
    return compile_time.first_calls(request.workloads_among(WORKLOADS, FIRST_CALL), request.runners_among(RUNNERS))


def _ours_failed(races: Mapping[str, Race]) -> bool:
    ours = {*OURS, *quantised_torch.OURS, "popart", *costs.PRECISIONS}
    return any(race.failures.keys() & ours for race in races.values())


_races = partial(Section, record=Race, failed=_ours_failed, is_main=True)

SECTIONS = {
    "inference": _races(_race, speed_tables.speeds, INFERENCE),
    "training": _races(_race, speed_tables.speeds, TRAINING),
    "kernels": _races(_race_on_vector_unit, speed_tables.speeds, KERNELS),
    "bfloat16": _races(
        _race_in_bfloat16,
        partial(speed_tables.speeds, with_roofline=False),  # the peak that is probed is float32's
        INFERENCE,
        obstacle=lambda request: None if machine.describe().has_bfloat16 else machine.NO_BFLOAT16,
        is_main=False,
    ),
    "operators": Section(
        lambda name, request: operators.against_eager(name, request.rounds),
        speed_tables.operator_speeds,
        operators.OPERATORS,
        failed=lambda times: any("compile" not in row for row in times.values()),
        is_main=True,
    ),
    "quantised-onnx": _races(_race_onnx_file, quantised_tables.onnx_speeds, quantised_onnx.FILES, quantised_onnx.INT8),
    "quantised-torch": _races(_race_torchao, quantised_tables.torchao_speeds, quantised_torch.CASES),
    "one-row": _races(
        lambda name, request: quantised_torch.one_row(quantised_torch.STREAMED[name], request.rounds),
        quantised_tables.one_row_speeds,
        quantised_torch.STREAMED,
    ),
    "many-cores-model": Section(
        lambda name, request: many_cores.modelled(many_cores.OFFERED[name]),
        many_cores.show,
        many_cores.OFFERED,
        many_cores.USUAL,
    ),
    "replicas": Section(
        lambda name, request: replicas.timed(replicas.REPLICATED[name], request.rounds),
        partial(grid, "A call of all replicas"),
        replicas.REPLICATED,
    ),
    "overhead": Section(lambda request: costs.call_overhead(request.rounds), partial(grid, "A call")),
    "memory": Section(
        lambda name, request: memory.training_peaks(name), partial(grid, "Peak MB of the process", unit=1e6), TRAINING
    ),
    "half": _races(
        lambda name, request: costs.precisions(WORKLOADS[name], request.rounds),
        speed_tables.precision_speeds,
        INFERENCE | KERNELS,
        HALF,
        is_main=False,
    ),
    "first-call": Section(_first_calls, partial(grid, "Seconds")),
    "scaling": Section(lambda request: compile_time.scaling(), partial(grid, "Compiling")),
    "lengths": Section(lambda request: compile_time.varying_lengths(), partial(grid, "Seconds")),
    "endurance": Section(lambda request: endurance.growth(), partial(grid, "Growth")),
    "generation": Section(
        lambda name, request: generation.race(name, request.llama_cpp, request.rounds),
        generation.speeds,
        generation.CASES,
        record=generation.Figures,
        failed=generation.failed,
        obstacle=lambda request: None if request.llama_cpp else "it needs --llama-cpp",
    ),
    "deep-first-call": Section(lambda request: compile_time.deep_first_calls(), partial(grid, "CPU seconds")),
    "start-up": Section(lambda request: serving.start_up(), partial(grid, "A saved encoder of 142 MB")),
    "mixed-shapes": Section(lambda request: serving.mixed_shapes(request.rounds), partial(grid, "100 shapes")),
    "concurrency": Section(lambda request: serving.concurrency(), partial(grid, "Requests a second")),
    # Last, since it imports PyTorch's test suite, which changes global settings.
    "operator-sweep": Section(
        lambda name, request: operator_sweep.against_eager(name, request.rounds),
        operator_sweep.show,
        record=operator_sweep.Outcome,
        failed=operator_sweep.failed,
        rows=lambda request: operator_sweep.names(request.operators),
    ),
}
