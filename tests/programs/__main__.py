"""Compare seeded random programs with eager PyTorch. Each disagreement is shrunk, and printed as a test."""

import argparse
import logging
import sys

from tests.isolation import run_isolated
from tests.programs.generator import generate
from tests.programs.judge import CAPTURES, Findings, judge

PROGRAMS_PER_JOB = 50
SECONDS_PER_JOB = 1200


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--start", type=int, default=0, help="the first seed, to resume or to split a run")
    parser.add_argument(
        "--capture",
        choices=CAPTURES,
        default="direct",
        help="call the backend directly, or go through torch.compile with static or with dynamic sizes",
    )
    parser.add_argument("--show", action="store_true", help="print the programs and run none")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)  # PyTorch logs a traceback at each step of shrinking.
    seeds = range(arguments.start, arguments.start + arguments.count)
    if arguments.show:
        print(*map(generate, seeds), sep="\n\n")
        return 0

    batches = [seeds[i : i + PROGRAMS_PER_JOB] for i in range(0, len(seeds), PROGRAMS_PER_JOB)]
    total, done = Findings(), 0
    for batch, findings in run_isolated(
        lambda batch: judge(batch, arguments.capture),
        batches,
        SECONDS_PER_JOB,
        lambda why: Findings([f"Crash: {why}"]),
    ):
        for disagreement in findings.disagreements + findings.miscaptured:
            print(f"In {batch}. {disagreement}", flush=True)
        total.disagreements += findings.disagreements
        total.miscaptured += findings.miscaptured
        total.host_ops += findings.host_ops
        done += len(batch)
        if done % 100 == 0 or done == len(seeds):
            print(
                f"{done} programs: {len(total.disagreements)} disagree with eager; "
                f"{len(total.miscaptured)} more fail under aot_eager too; host calls: {dict(total.host_ops)}",
                flush=True,
            )
    return bool(total.disagreements)


if __name__ == "__main__":
    sys.exit(main())
