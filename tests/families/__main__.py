"""Run a model of each common family through `torch.compile(backend="ipu")`, and compare it with eager.

A model passes if its results are eager's and PyTorch's profiler sees no ATen op compute anything. The pretrained
models are downloaded from Hugging Face, about 2.3 GB in all.
"""

import argparse
import sys
import traceback

import torch

from tests.families.built import BUILT
from tests.families.checks import check_backward, check_forward, check_generation
from tests.families.pretrained import GENERATORS, PRETRAINED

MODELS = PRETRAINED | BUILT
CHECKS = {
    "forward": lambda name: check_forward(*MODELS[name]()),
    "backward": lambda name: check_backward(*MODELS[name]()),
    "generate": lambda name: check_generation(GENERATORS[name]()),
}


def verdict(name, check):
    """Whether the model passes, and its cell of the table."""
    if check == "generate" and name not in GENERATORS:
        return True, ""
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        outcome = CHECKS[check](name)
    except Exception as error:
        traceback.print_exc()
        return False, f"**{type(error).__name__}**"
    if outcome.host_ops:
        return False, f"**on the host: {', '.join(outcome.host_ops)}**"
    agreement = "same tokens" if check == "generate" else f"{outcome.difference:.0e}"
    return True, f"{agreement}, {outcome.speed:.1f}x"


def main():
    parser = argparse.ArgumentParser(prog="scripts/families", description=__doc__)
    for flag, choices in (("--models", MODELS), ("--checks", CHECKS)):
        among = f"among {', '.join(choices)}"
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=among)
    arguments = parser.parse_args()
    print("Each cell has the largest difference from eager, relative to the largest value, and the speed in CPU time.")
    print(f"\n| Model | {' | '.join(arguments.checks)} |\n|---|{'---|' * len(arguments.checks)}")
    failures = 0
    for name in arguments.models:
        passes, cells = zip(*(verdict(name, check) for check in arguments.checks))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        failures += passes.count(False)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
