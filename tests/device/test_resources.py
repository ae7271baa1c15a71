import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipu_dynamo.device import threads
from ipu_dynamo.lowering.llvm import code
from tests.device.plans import run, streamed


def layer(variables):
    return (variables["x"] @ variables["w"]).softmax(-1).sum(0)


@pytest.fixture
def team():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_any_number_of_threads_gives_the_same_bits(team):
    team(64)
    w, x = torch.randn(300, 500) / 17, torch.randn(1, 700, 300)
    executable, results = streamed(layer, {"w": w}, x[0]), []
    for count in (1, 2, 5, 64):
        team(count)
        results.append(run(executable, x))
    team(1)
    torch.testing.assert_close(results[0][0], layer({"x": x[0], "w": w}))
    assert all(torch.equal(result, results[0]) for result in results)


def test_without_the_pool_it_runs_on_one_thread_and_says_so(monkeypatch):
    real = threads.c_function
    monkeypatch.setattr(threads, "c_function", lambda name, library=None: real("missing" if library else name))
    threads.pool.cache_clear()
    w, x = torch.randn(300, 500) / 17, torch.randn(1, 700, 300)
    try:
        with pytest.warns(UserWarning, match="runs on one thread"):
            result = run(streamed(layer, {"w": w}, x[0]), x)
    finally:
        threads.pool.cache_clear()
    torch.testing.assert_close(result[0], layer({"x": x[0], "w": w}))


def test_threads_that_share_an_executable_lose_no_update():
    executable = streamed(lambda variables: variables["n"].add_(variables["x"]), {"n": torch.zeros(5)}, torch.empty(5))
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: run(executable, torch.ones(5))[0, 0].item(), range(400))
    assert sorted(seen) == list(range(1, 401))


def test_code_and_memory_go_with_their_executable():
    def compile_and_drop(width):
        run(streamed(layer, {"w": torch.randn(9, width)}, torch.empty(6, 9)), torch.randn(1, 6, 9))
        gc.collect()
        return len(code._loaded), len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    assert compile_and_drop(33) == compile_and_drop(34) == compile_and_drop(35)
