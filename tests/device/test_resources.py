import gc
import linecache
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import ipu_dynamo
from ipu_dynamo.codegen import code
from ipu_dynamo.device import threads
from tests.device.plans import run, streamed


def layer(variables):
    return (variables["x"] @ variables["w"]).softmax(-1).sum(0)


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


def test_threads_share_a_compiled_model_at_any_sizes():
    model = nn.Sequential(nn.Linear(64, 256), nn.Softmax(-1), nn.Linear(256, 8))
    compiled = torch.compile(model, backend="ipu", dynamic=True)

    def results(run, x):
        return (y := run(x)), torch.autograd.grad(y.square().sum(), x)

    batches = [torch.randn(rows, 64, requires_grad=True) for rows in range(300, 500)]
    alone = [results(compiled, x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: results(compiled, x), batches))
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
    torch.testing.assert_close(alone[-1], results(model, batches[-1]))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_a_forked_worker_runs_and_compiles_whatever_its_parent_was_doing(team):
    team(2)
    w, x = torch.randn(300, 500) / 17, torch.randn(1, 700, 300)
    executable = streamed(layer, {"w": w}, x[0])
    expected = run(executable, x)  # starts the pool's threads, which the worker will not have

    def in_worker(_):
        torch.set_num_threads(2)
        return run(streamed(lambda variables: variables["x"] * 2, {}, torch.empty(500)), run(executable, x))

    def compile_slowly():
        with code.COMPILING:
            started.set()
            threading.Event().wait(0.5)

    started = threading.Event()
    threading.Thread(target=compile_slowly).start()
    started.wait()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=in_worker, multiprocessing_context="fork", timeout=600
    )
    assert torch.equal(next(iter(loader)), expected * 2)


def holdings():
    gc.collect()
    return {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")} | {"code": len(code._loaded)}


@pytest.mark.parametrize("entry", ["compile", "inferenceModel"])
@torch.no_grad()
def test_calls_leave_nothing_behind(entry):
    model, x = nn.Linear(9, 5), torch.randn(3, 9)
    call = torch.compile(model, backend="ipu") if entry == "compile" else ipu_dynamo.inferenceModel(model)
    call(x)
    before, objects = holdings(), sys.getallocatedblocks()
    for _ in range(5000):
        call(x)
    assert holdings() == before
    assert sys.getallocatedblocks() - objects < 500


def test_code_and_memory_go_with_their_executor():
    def compile_and_destroy(width):
        executor = ipu_dynamo.inferenceModel(nn.Sequential(nn.Linear(9, width), nn.Softmax(-1)))
        executor(torch.randn(6, 9))
        executor.destroy()
        return holdings(), len(FakeTensorMode.cache), sum(name.startswith("<eval") for name in linecache.cache)

    assert compile_and_destroy(33) == compile_and_destroy(34) == compile_and_destroy(35)


def test_a_destroyed_executor_lets_go_of_the_weights_without_waiting_for_the_collector():
    executor = ipu_dynamo.inferenceModel(nn.Linear(9, 5))
    weight = weakref.ref(executor.model.weight)
    gc.disable()
    try:
        executor(torch.randn(6, 9))
        executor.destroy()
        del executor
        assert weight() is None
    finally:
        gc.enable()


def test_a_result_too_large_for_the_machine_is_refused_and_the_function_still_works():
    outer, x = torch.compile(lambda x: x[:, None] * x, backend="ipu", dynamic=True), torch.randn(2**20)
    with pytest.raises(ipu_dynamo.DeviceMemoryError, match=r"needs 4096\.\d+ GiB"):
        outer(x)
    assert torch.equal(outer(x[:9].clone()), x[:9, None] * x[:9])
