"""A seeded slice of the sweep that `scripts/sweep` runs in full."""

import os
import random
import signal

import pytest

from tests.isolation import run_isolated
from tests.operators.cases import all_cases
from tests.operators.verdicts import judge

# Among equal values these may return any index, and which entries are drawn depends on the version of PyTorch.
OPEN_TO_TIES = ("argsort", "kthvalue", "mode", "sort", "topk")
SLICE = [case for case in random.Random(0).sample(all_cases(), 40) if case.name not in OPEN_TO_TIES]


@pytest.mark.parametrize("case", SLICE, ids=str)
def test_matches_eager(case):
    verdict = judge(case, count=2)
    if verdict.status == "skipped":
        pytest.skip(f"PyTorch cannot capture it: {verdict.detail}")
    assert verdict.status == "right", verdict.detail


def test_a_crash_is_counted_and_the_sweep_goes_on():
    def halve(number):
        if number == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return number // 2

    assert list(run_isolated(halve, [2, 4, 6], 60, crashed=lambda why: None)) == [(2, 1), (4, None), (6, 3)]
