"""Interleaved timing: the contestants take turns, so that a drift in the machine's speed hits all of them alike."""

import gc
import time
from collections.abc import Callable, Mapping

# One turn is long enough to hide the clock's cost and to include the wake-up of a sleeping pool only once.
TURN_SECONDS = 0.04


def interleave(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds per call of each contestant: the lower quartile of its turns.

    On a shared machine a turn runs at full speed or at about half of it, and a median would jump between the two.
    """
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    gc.disable()
    try:
        for first in range(rounds):
            for offset in range(len(names)):
                name = names[(first + offset) % len(names)]
                _wait_until_idle()
                samples[name].append(_turn(calls[name]))
    finally:
        gc.enable()
    return {name: sorted(times)[len(times) // 4] for name, times in samples.items()}


def seconds_for(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _turn(call: Callable[[], object]) -> float:
    """Wake the contestant's threads and refill its caches, then time it. A very long call needs no such run-up."""
    run_up, count = seconds_for(call), 1
    if run_up > 10 * TURN_SECONDS:
        return run_up
    while run_up * count < TURN_SECONDS / 4:
        count *= 2
        run_up = seconds_for(call, count)
    return seconds_for(call, max(1, round(TURN_SECONDS / run_up)))


def _wait_until_idle(pause: float = 0.01, patience: int = 200) -> None:
    """Thread pools spin for a while after their last job, and would steal cores from the next contestant."""
    for _ in range(patience):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return
