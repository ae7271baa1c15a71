"""The goals that the figures are held against. A target whose section has not run is left out."""

from collections.abc import Mapping
from typing import Any

from scripts.benchmarks import operator_sweep
from scripts.benchmarks.machine import NO_BFLOAT16, Machine
from scripts.benchmarks.quantised_onnx import INT8
from scripts.benchmarks.quantised_tables import one_row_ratios, torchao_ratios
from scripts.benchmarks.runners import OURS, PEERS
from scripts.benchmarks.speed_tables import against_eager, ratios
from scripts.benchmarks.tables import Row, at_least, at_most, target_table
from scripts.benchmarks.workloads import DIRECT_KERNELS

Sections = Mapping[str, Mapping[str, Any]]


def tables(results: Sections, machine: Machine) -> str:
    note = "" if machine.has_bfloat16 else f"bfloat16 against the fastest peer is skipped: {NO_BFLOAT16}."
    others = [*_quantised(results), *_costs(results), *_serving(results)]
    return "\n\n".join(filter(None, [target_table(_speed(results)), note, target_table(others)]))


def _speed(results: Sections) -> list[Row]:
    """Executors own their weights, so their peers include frozen Inductor. `torch.compile` reads live ones."""
    inference, training, kernels, bfloat16, operators = (
        results.get(section, {}) for section in ("inference", "training", "kernels", "bfloat16", "operators")
    )
    sweep = results.get("operator-sweep", {})
    direct = {name: race for name, race in kernels.items() if name in DIRECT_KERNELS}
    peak_shares = {name: race.share_of("peak") for name, race in direct.items() if "executor" in race.seconds}
    return [
        at_least("inferenceModel / fastest peer", ratios(inference, "executor", PEERS), 1.45, floor=1.05),
        at_least("trainingModel / faster of eager and Inductor", ratios(training, "executor", PEERS), 2.5, floor=1.6),
        at_least("torch.compile / Inductor, inference", ratios(inference, "compile", ["inductor"]), 2.2, floor=1.1),
        at_least("torch.compile / Inductor, training", ratios(training, "compile", ["inductor"]), 1.6, floor=1.1),
        at_least("Large kernels / the vector unit's FMA peak", peak_shares, 0.9, floor=0.85),
        at_least("bfloat16 / fastest peer in bfloat16", ratios(bfloat16, "executor", PEERS), 1.3, floor=1),
        at_least("Single operators / eager", operator_sweep.ratios(sweep), 0.9, floor=0.9),
        at_least("The same, their kernels alone", operator_sweep.ratios(sweep, "kernels"), 0.9, floor=0.9),
        at_least("Chosen operators, at models' shapes / eager", against_eager(operators), 0.9, floor=0.9),
    ]


def _quantised(results: Sections) -> list[Row]:
    int8 = {name: race for name, race in results.get("quantised-onnx", {}).items() if name in INT8}
    against_onnx, frozen, live = torchao_ratios(results.get("quantised-torch", {})).values()
    bandwidth_shares, weight_memory = one_row_ratios(results.get("one-row", {}))
    return [
        at_least("int8 ONNX file / faster peer", ratios(int8, "popart", PEERS), 1.2, floor=0.95),
        at_least("torchao in inferenceModel / faster ONNX peer", against_onnx, 1.2, floor=0.95),
        at_least("torchao, frozen torch.compile / frozen Inductor", frozen, 1.5),
        at_least("torchao, live torch.compile / frozen Inductor", live, 1.5),
        at_least("Quantised one-row products / bandwidth", bandwidth_shares, 0.85, floor=0.85),
        at_most("Memory for quantised weights / packed size", weight_memory, 1.15),
    ]


def _costs(results: Sections) -> list[Row]:
    frozen = ratios(results.get("inference", {}), "executor", ["inductor-frozen"])
    first_calls = results.get("first-call", {})
    inductor = first_calls.get("inductor", {})
    sooner = {ours: {w: t / first_calls[ours][w] for w, t in inductor.items()} for ours in OURS if ours in first_calls}
    memory = {name: peak["executor"] / peak["eager"] for name, peak in results.get("memory", {}).items()}
    half = {
        f"{name} {dtype}": ratio
        for dtype in ("float16", "bfloat16")
        for name, ratio in ratios(results.get("half", {}), dtype, ["float32"]).items()
    }
    return [
        at_least("inferenceModel / frozen Inductor", frozen, 1.3),
        at_least("First call, executor / Inductor", sooner.get("executor", {}), 4),
        at_least("First call, torch.compile / Inductor", sooner.get("compile", {}), 4),
        at_least("Half precision / float32", half, 1, floor=1),
        at_most("Peak memory of a training process / eager's", memory, 0.7),
        at_most("Call overhead, microseconds", _column(results, "overhead", "microseconds"), 10),
    ]


def _serving(results: Sections) -> list[Row]:
    def ours(section: str, name: str) -> dict[str, float]:
        return {key: value for key, value in _column(results, section, name).items() if key == "executor"}

    starts = _column(results, "start-up", "seconds to the first result")
    later = {"executor": starts["executor"] / starts["onnxruntime"]} if starts else {}
    empty, warm = (_column(results, "deep-first-call", name) for name in ("empty / aot_eager", "warm / Dynamo alone"))
    return [
        at_most("Start-up / onnxruntime's", later, 1.5),
        at_most("Memory after start-up / weights", ours("start-up", "beyond torch's import / weights"), 1.6),
        at_most("Programs for 100 shapes", ours("mixed-shapes", "programs"), 3),
        at_most("Run-time shapes / a fixed shape, at worst", ours("mixed-shapes", "the same, worst"), 1.15),
        at_least("A caller for each core / one caller", ours("concurrency", "ratio"), 1),
        at_most("First call, empty cache / aot_eager", empty, 1.15),
        at_most("First call, warm cache / Dynamo alone", warm, 1.15),
    ]


def _column(results: Sections, section: str, name: str) -> dict[str, float]:
    return {key: row[name] for key, row in results.get(section, {}).items() if name in row}
