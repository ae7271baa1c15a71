"""Every operator of PyTorch's `op_db` under `torch.compile` against eager, on one float32 sample of a few megabytes."""

import fnmatch
import gc
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import ipu_dynamo
from scripts.benchmarks.grown_samples import Call, grown, samples_of, tensors_in
from scripts.benchmarks.operators import widened
from scripts.benchmarks.tables import figure, table

GOAL = 0.9
TURN_SECONDS = 0.003
BUDGET_SECONDS = 0.25  # for timing one operator, which leaves a slow one fewer rounds
FEWEST_ROUNDS = 3
SAMPLES_TRIED = 4
# No core reads megabytes this fast, so eager has touched only a small part of the sample, as `trace` does.
LITTLE_WORK_SECONDS = 20e-6

TIMED, WRONG = "timed", "wrong, or failed to compile"
HOST, VIEW = "with a host call", "views, which eager does not compute"
LITTLE_WORK, NOT_GROWN = "with under 20 microseconds of work in eager", "that could not be grown"
NOT_CAPTURED = "that PyTorch cannot trace without a graph break"


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""  # the sample, or what went wrong
    seconds: dict[str, float] = field(default_factory=dict)  # of "eager", "compile", and our "kernels" alone


Outcomes = Mapping[str, Outcome]


def names(patterns: Collection[str] | None) -> list[str]:
    # Importing PyTorch's test suite takes seconds and changes its global settings, so it waits until it is needed.
    from tests.operators.cases import OPERATORS, Case

    offered = [name for name in OPERATORS if Case(name).applies]
    if unknown := [pattern for pattern in patterns or () if not fnmatch.filter(offered, pattern)]:
        raise SystemExit(f"No float32 operator of op_db matches {', '.join(unknown)}.")
    return [name for name in offered if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]


def against_eager(name: str, rounds: int) -> Outcome:
    from tests.operators.cases import OPERATORS

    op = OPERATORS[name]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = samples_of(op)[:SAMPLES_TRIED]
        if samples and samples[0].only_views(samples[0]()):
            return Outcome(VIEW)
        call = next(filter(None, map(grown, samples)), None)
        return Outcome(NOT_GROWN) if call is None else measure(call, rounds, op.has_nondeterministic_output)


def measure(call: Call, rounds: int, is_uninitialized: bool = False) -> Outcome:
    try:
        with ipu_dynamo.profile(time_kernels=False) as profile:
            compiled = _compiled(call, "ipu")
            ours = compiled.map_tensors(torch.clone)()
        if not profile.host_ops:
            _check(ours, call, is_uninitialized)
    except Exception as error:
        return Outcome(WRONG, f"{call}: {error}"[:400]) if _is_captured(call) else Outcome(NOT_CAPTURED)
    seconds = _take_turns({"eager": call, "compile": compiled}, rounds)
    if profile.host_ops:
        return Outcome(HOST, str(call), seconds)
    kind = LITTLE_WORK if seconds["eager"] < LITTLE_WORK_SECONDS else TIMED
    return Outcome(kind, str(call), seconds | {"kernels": _kernel_seconds(compiled, seconds["compile"])})


def _compiled(call: Call, backend: str) -> Call:
    torch.compiler.reset()
    function = call.function
    compiled = torch.compile(lambda *a, **k: function(*a, **k), backend=backend, fullgraph=True, dynamic=False)
    return Call(compiled, call.args, call.kwargs)


def _is_captured(call: Call) -> bool:
    try:
        _compiled(call, "aot_eager")()
    except Exception:
        return False
    return True


def _check(ours: Any, call: Call, is_uninitialized: bool) -> None:
    """As the tests do. Of random and uninitialized results, only shapes and dtypes count."""
    from tests.oracle import assert_same

    random_state = torch.get_rng_state()
    ours, eagers = _real_tensors(ours), _real_tensors(call.map_tensors(torch.clone)())
    if is_uninitialized or not torch.equal(random_state, torch.get_rng_state()):
        assert_same(*([f"{x.dtype}{x.shape}" for x in side] for side in (ours, eagers)))
    else:
        assert_same(ours, eagers, referee=lambda: _real_tensors(call.map_tensors(lambda x: widened(x).clone())()))


def _real_tensors(result: Any) -> list[torch.Tensor]:
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors_in(result)]


def _take_turns(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The lower quartile of short turns. Both sides use the same pool of threads, so turns need no pause."""
    # A lone thread's own clock leaves out the time that other processes take.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter

    def timed(call: Callable[[], object], count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    turns: dict[str, list[float]] = {name: [] for name in calls}
    deadline = clock() + BUDGET_SECONDS
    gc.disable()
    try:
        for number in range(rounds):
            if number >= FEWEST_ROUNDS and clock() > deadline:
                break
            for name, call in calls.items():
                run_up = timed(call, 1)
                turns[name].append(run_up if run_up > TURN_SECONDS else timed(call, int(TURN_SECONDS / run_up)))
    finally:
        gc.enable()
    return {name: sorted(times)[len(times) // 4] for name, times in turns.items()}


def _kernel_seconds(compiled: Call, whole: float) -> float:
    """By the device's own clock, in calls of their own. What is left of the whole call is its fixed cost."""
    count = min(int(5 * TURN_SECONDS / whole) + 1, 40)
    with ipu_dynamo.profile() as profile:
        for _ in range(count):
            compiled()
    times = [sum(kernel.seconds for kernel in record.kernel_times) for record in profile.calls] or [0.0]
    return min(sorted(times)[len(times) // 4], whole)


def ratios(outcomes: Outcomes, side: str = "compile", kind: str = TIMED) -> dict[str, float]:
    """Eager's time over ours."""
    chosen = {name: outcome.seconds for name, outcome in outcomes.items() if outcome.kind == kind}
    return {name: seconds["eager"] / seconds[side] for name, seconds in chosen.items() if seconds.get(side)}


def failed(outcomes: Outcomes) -> bool:
    return any(outcome.kind == WRONG for outcome in outcomes.values())


def show(outcomes: Outcomes) -> str:
    whole, kernels = ratios(outcomes), ratios(outcomes, "kernels")
    groups = {
        "The whole call": whole,
        "Its kernels alone": kernels,
        "Calls with a host call": ratios(outcomes, kind=HOST),
        "Calls with little work": ratios(outcomes, kind=LITTLE_WORK),
    }
    header = ["Eager's time over ours", "Operators", "Geometric mean", "Worst", f"Under {GOAL}"]
    parts = [table(header, [[title, *_summary(group)] for title, group in groups.items() if group])]
    if whole:
        fixed = statistics.median(outcomes[n].seconds["compile"] - outcomes[n].seconds["kernels"] for n in whole)
        parts.append(f"Outside its kernels, the median call takes {fixed * 1e6:.0f} microseconds.")
    if losers := sorted((name for name in whole if whole[name] < GOAL), key=whole.__getitem__):
        rows = [_row(name, outcomes[name], whole[name], kernels.get(name)) for name in losers]
        parts.append(table([f"Under {GOAL}", "eager, ms", "compile, ms", "whole call", "kernels", "sample"], rows))
    for kind in (HOST, VIEW, LITTLE_WORK, NOT_GROWN, NOT_CAPTURED):
        if members := [name for name, outcome in outcomes.items() if outcome.kind == kind]:
            parts.append(f"{len(members)} {kind}: {', '.join(members)}.")
    parts += [f"{name}: {WRONG}: {outcome.detail}" for name, outcome in outcomes.items() if outcome.kind == WRONG]
    return "\n\n".join(parts)


def _summary(group: Mapping[str, float]) -> list[object]:
    worst, mean = min(group, key=group.__getitem__), statistics.geometric_mean(group.values())
    return [len(group), f"{mean:.2f}", f"{group[worst]:.2f} ({worst})", sum(ratio < GOAL for ratio in group.values())]


def _row(name: str, outcome: Outcome, whole: float, kernels: float | None) -> list[str]:
    times = (figure(outcome.seconds[side] * 1e3) for side in ("eager", "compile"))
    return [name, *times, f"{whole:.2f}", f"{kernels:.2f}" if kernels else "-", outcome.detail[:70]]
