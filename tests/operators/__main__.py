"""Run PyTorch's op_db and module_db through the backend, and print the shares that are right and that are generated."""

import argparse
import json
import logging
import random
import sys
from dataclasses import asdict
from pathlib import Path

from tests.isolation import run_isolated
from tests.operators.cases import DTYPES, MODES, MODULES, OPERATORS, Case, all_cases
from tests.operators.page import page, shares
from tests.operators.verdicts import Verdict, judge

LOG_VERSION = 1
SECONDS_PER_CASE = 600


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries such as add, nn.functional.relu or nn.Linear; default: all")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--samples", type=int, default=4, help="samples per case, 0 for all (default: %(default)s)")
    parser.add_argument("--most", type=int, help="run only a seeded choice of this many cases")
    parser.add_argument("--log", type=Path, help="keep verdicts in this file, and resume from those that it holds")
    parser.add_argument("--retry", nargs="+", default=[], choices=["wrong", "crashed", "skipped", "host"])
    parser.add_argument("--report", action="store_true", help="run nothing, and report on the log")
    parser.add_argument("--page", type=Path, help="write the table of operators to this Markdown file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*OPERATORS, *MODULES}:
        parser.error(f"not in op_db or module_db: {', '.join(sorted(unknown))}")
    return arguments


def read_log(path):
    """The last verdict on each case. A line cut short by an interruption is left out."""
    lines = path.read_text().split("\n")[:-1] if path and path.exists() else []
    entries = [json.loads(line) for line in lines]
    return {Case(**entry["case"]): Verdict(**entry["verdict"]) for entry in entries if entry["version"] == LOG_VERSION}


def main():
    arguments = parse_arguments()
    logging.disable(logging.ERROR)  # PyTorch logs a traceback for each sample that is meant to fail.
    cases, verdicts = all_cases(arguments.names, arguments.dtypes, arguments.modes), read_log(arguments.log)

    def is_due(case):
        verdict = verdicts.get(case)
        return not verdict or verdict.status in arguments.retry or (verdict.host_ops and "host" in arguments.retry)

    chosen = random.Random(0).sample(cases, len(cases))[: arguments.most]  # If cut short, it is still a fair sample.
    due = [] if arguments.report else list(filter(is_due, chosen))
    for case, verdict in run_isolated(
        lambda case: judge(case, arguments.samples), due, SECONDS_PER_CASE, lambda why: Verdict("crashed", detail=why)
    ):
        verdicts[case] = verdict
        print(case, verdict.status, *verdict.host_ops, verdict.detail.partition("\n")[0], file=sys.stderr, flush=True)
        if arguments.log:
            with arguments.log.open("a") as log:
                log.write(json.dumps({"version": LOG_VERSION, "case": asdict(case), "verdict": asdict(verdict)}) + "\n")

    verdicts = {case: verdicts[case] for case in cases if case in verdicts}
    print(shares(verdicts))
    if arguments.page:
        arguments.page.write_text(page(verdicts))
    return any(verdict.status in ("wrong", "crashed") for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
