"""Time ipu_dynamo beside eager PyTorch, Inductor, onnxruntime and OpenVINO: same threads, outputs checked.

Ours are "executor" (inferenceModel or trainingModel), "compile" (torch.compile, with live weights) and, for quantised
ONNX files, "popart". torchao's models also run in "compile-frozen".
A ratio above 1 means that we are faster.
"""

import argparse
import sys
from pathlib import Path

import torch

from scripts.benchmarks import CACHE, avx2, machine, targets
from scripts.benchmarks.results import Results
from scripts.benchmarks.sections import CONTESTANTS, SECTIONS, Request


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    workloads = list(dict.fromkeys(name for section in SECTIONS.values() for name in section.workloads))
    for flag, choices in [("--sections", list(SECTIONS)), ("--workloads", workloads), ("--runners", CONTESTANTS)]:
        parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help=f"among {', '.join(choices)}")
    parser.add_argument(
        "--operators", nargs="+", metavar="PATTERN", help="a part of operator-sweep, such as topk 'fft.*' '[a-c]*'"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contestant; the lower quartile counts")
    parser.add_argument("--avx2", action="store_true", help="run at 256 bits, and hold the peers to AVX2")
    parser.add_argument(
        "--json", type=Path, default=CACHE / "results.json", help="saved after each workload; default: %(default)s"
    )
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--merge", action="store_true", help="add to the JSON file, replacing only what is run again")
    stored.add_argument("--print", action="store_true", help="run nothing, and print the JSON file's tables")
    parser.add_argument(
        "--llama-cpp", type=Path, help="its source, built for this machine in build/; generation needs it"
    )
    return parser


def opened_results(arguments: argparse.Namespace) -> Results:
    if arguments.print:
        return Results.load(arguments.json)
    fresh = Results(machine.describe())
    if not (arguments.merge and arguments.json.exists()):
        return fresh
    stored = Results.load(arguments.json)
    if stored.machine != fresh.machine:
        raise ValueError(f"{arguments.json} is from\n  {stored.machine}\nbut this run is on\n  {fresh.machine}")
    return stored


def run(name: str, request: Request, results: Results, path: Path) -> None:
    for figures in SECTIONS[name].parts(name, request):
        results.add(name, figures)
        results.save(path)


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.llama_cpp is None and "generation" in (arguments.sections or ()) and not arguments.print:
        parser.error("The generation section needs --llama-cpp.")
    torch.set_num_threads(arguments.threads)
    try:
        if arguments.avx2:
            avx2.restart_held()
        results = opened_results(arguments)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(results.machine, *avx2.notes(results.machine), sep="\n")
    request = Request(
        arguments.workloads, arguments.runners, arguments.rounds, arguments.llama_cpp, arguments.operators
    )
    usual = [name for name, section in SECTIONS.items() if section.is_main or not arguments.workloads]
    for name in arguments.sections or (["operator-sweep"] if arguments.operators else usual):
        if not arguments.print:
            run(name, request, results, arguments.json)
        if figures := results.sections.get(name):
            print(f"\n## {name}\n\n{SECTIONS[name].show(figures)}", flush=True)
    print(f"\n## targets\n\n{targets.tables(results.sections, results.machine)}")
    return any(SECTIONS[name].failed(figures) for name, figures in results.sections.items())


if __name__ == "__main__":
    sys.exit(main())
