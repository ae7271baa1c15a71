"""Compare random programs with eager, and cut down those that disagree."""

import functools
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch

import ipu_dynamo
from tests.oracle import assert_compiles_faithfully
from tests.programs.generator import generate
from tests.programs.program import shrink


@dataclass
class Findings:
    # Each is a shrunk program, with what went wrong.
    disagreements: list[str] = field(default_factory=list)
    # Seeds of programs that `aot_eager` gets wrong too: the graph is wrong before any backend sees it.
    miscaptured: list[int] = field(default_factory=list)
    host_ops: Counter = field(default_factory=Counter)


def judge(seeds, dynamic=False):
    programs = {seed: generate(seed) for seed in seeds}
    fails = functools.partial(failure, backend="ipu", dynamic=dynamic)
    findings = Findings()
    with ipu_dynamo.profile() as profile:
        together = fails(*programs.values())
    findings.host_ops.update(map(str, profile.host_ops))
    if not together:
        return findings

    def is_our_fault(program):
        return fails(program) and not failure(program, backend="aot_eager", dynamic=dynamic)

    for seed, program in programs.items():
        if not fails(program):
            continue
        if failure(program, backend="aot_eager", dynamic=dynamic):
            findings.miscaptured.append(seed)
        else:
            smallest = shrink(program, is_our_fault)
            findings.disagreements.append(f"Seed {seed}: {fails(smallest)}\n\n{smallest}\n")
    if not findings.disagreements and not findings.miscaptured:
        if failure(*programs.values(), backend="aot_eager", dynamic=dynamic):
            findings.miscaptured.extend(seeds)
        else:
            findings.disagreements.append(f"Seeds {seeds}, only when compiled together: {together}\n")
    return findings


def failure(*programs, backend, dynamic):
    """What goes wrong, if anything, when the programs are compiled as one graph. That is cheaper than a graph each."""
    torch.compiler.reset()
    functions = [program.function() for program in programs]

    def run_all(*arguments):
        return [function(*own) for function, own in zip(functions, arguments)]

    compiler = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=dynamic)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_compiles_faithfully(compiler, run_all, [program.arguments() for program in programs])
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:600]
    return None
