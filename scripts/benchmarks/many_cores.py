"""A model of how programs would scale to many cores. Nothing here is run or timed.

Each workload is compiled for each number of threads. A kernel takes the cycles that the compiler estimates for it,
spread evenly over its tiles, and the runner's rule deals the tiles out. Caches and memory bandwidth are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ipu_dynamo.compiler import lower
from ipu_dynamo.ir import program as p
from ipu_dynamo.ir.plan import Plan
from ipu_dynamo.lowering.schedule.crews import handover_cycles, saving_cycles
from scripts.benchmarks.replicas import REPLICATED, compiled, taking_turns
from scripts.benchmarks.tables import table
from scripts.benchmarks.workloads import WORKLOADS, Workload

THREADS = (16, 64)
GOAL = 0.8  # of efficiency, at the first of THREADS
USUAL = ["mlp-64", "minilm-1x16", "encoder", "attention-1800", "resnet18", "inverted-residuals", "convnext", "unet"]
USUAL += ["vocoder", "graph-network", "recommender", "train-mlp", "train-gpt", "train-grouped", "train-lstm"]
USUAL += REPLICATED
OFFERED = WORKLOADS | REPLICATED


class Cost(NamedTuple):
    """Of one kernel, or of dealing out one block of replicas, over all its runs in a call."""

    cycles: float  # on one thread
    threads: int  # that get a piece
    longest: float  # the busiest one's cycles
    handover: float


def modelled(workload: Workload) -> dict[str, dict[str, float]]:
    """By the number of threads. Efficiency is against the program that is compiled for one thread."""
    plan = plan_of(workload)
    alone = sum(cost.cycles for cost in costs(program_for(plan, 1), 1).values())
    rows = {str(n): _summary(list(costs(program_for(plan, n), n).values()), n, alone) for n in THREADS}
    for n in THREADS if plan.replicas > 1 else ():
        with taking_turns():
            rows[str(n)]["in turns"] = _summary(list(costs(program_for(plan, n), n).values()), n, alone)["efficiency"]
    return rows


def plan_of(workload: Workload) -> Plan:
    return compiled(workload)[0]._executable.plan


def program_for(plan: Plan, threads: int) -> p.Program:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return lower(plan, {})
    finally:
        torch.set_num_threads(before)


def costs(program: p.Program, team: int) -> dict[p.Step, Cost]:
    return dict(_costs(program, program.steps, 1, team))


def _costs(program: p.Program, steps: Sequence[p.Step], runs: int, team: int) -> Iterator[tuple[p.Step, Cost]]:
    for step in steps:
        match step:
            case p.RunKernel() if _value(step.tiles):
                yield step, _cost(step, runs, team)
            case p.HostCall() | p.Branch() | p.BreakUnless():
                raise ValueError(f"The model knows kernels, replicas and counted loops, not a {type(step).__name__}.")
            case p.EachReplica():
                yield from _replicas(program, step, runs, team)
            case p.Repeat():
                yield from _costs(program, step.body, runs * _value(step.count), team)
            case p.Transfer() | p.Collective():
                yield from _costs(program, step.body, runs, team)


def _replicas(program: p.Program, block: p.EachReplica, runs: int, team: int) -> Iterator[tuple[p.Step, Cost]]:
    """A block ends when its smallest crew has run the most replicas that any has."""
    crews = min(program.crews, team) if block.side_by_side else 1
    in_a_row = -(-program.replicas // crews)
    saving = saving_cycles(sum(size for _, size in block.saved))
    yield block, Cost(0, 1, runs * in_a_row * saving, runs * handover_cycles(crews))
    for step, one in _costs(program, block.body, runs, team // crews):
        waited = in_a_row * one.longest, in_a_row * one.handover
        yield step, Cost(program.replicas * one.cycles, crews * one.threads, *waited)


def _cost(kernel: p.RunKernel, runs: int, team: int) -> Cost:
    tiles, shares = _value(kernel.tiles), _value(kernel.shares)
    cycles = runs * (shares + 0.5) * p.CYCLES_PER_SHARE  # shares are rounded down
    threads = max(min(tiles, shares, team), 1)
    return Cost(cycles, threads, cycles / tiles * -(-tiles // threads), runs * handover_cycles(threads))


def _value(operand: p.Operand) -> int:
    if operand.register != p.ZERO:
        raise ValueError("The model needs a program of fixed shapes.")
    return operand.offset


def _summary(kernels: Sequence[Cost], team: int, alone: float) -> dict[str, float]:
    shared = [cost for cost in kernels if cost.threads > 1]
    cycles, divided = (sum(cost.cycles for cost in each) for each in (kernels, shared))
    elapsed = sum(cost.longest + cost.handover for cost in kernels)
    return {
        "serial": 1 - divided / cycles,
        "balance": divided / (team * sum(cost.longest for cost in shared)) if shared else 0,
        "handover": sum(cost.handover for cost in kernels) / elapsed,
        "efficiency": alone / (team * elapsed),
    }


def show(results: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    formats = {"serial": ".2%", "balance": ".0%", "handover": ".0%", "efficiency": ".0%", "in turns": ".0%"}
    columns = [(str(threads), name) for threads in THREADS for name in formats]
    rows = [
        [workload, *(format(row[n][name], formats[name]) if name in row[n] else "-" for n, name in columns)]
        for workload, row in results.items()
    ]
    poor = [workload for workload, row in results.items() if row[str(THREADS[0])]["efficiency"] < GOAL]
    return (
        table(["A model, not a measurement", *(f"{name}, {n}" for n, name in columns)], rows)
        + f"\n\nUnder {GOAL:.0%} modelled efficiency at {THREADS[0]} threads: {', '.join(poor) or 'none'}."
    )
