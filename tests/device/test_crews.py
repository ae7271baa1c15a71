"""Replicas side by side must leave everything as turns do."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipu_dynamo.capture.functionalize import capture
from ipu_dynamo.compiler import compile_plan
from ipu_dynamo.device.counters import LISTENERS, Listener
from ipu_dynamo.ir import primitives
from ipu_dynamo.ir.plan import Plan, Receive, Repeat, Send, State, Stream
from ipu_dynamo.ir.program import EachReplica, RunKernel, walk
from tests.device.plans import run, streamed


def blocks(executable):
    return [step.side_by_side for step in walk(executable.program.steps) if isinstance(step, EachReplica)]


def layers(variables):
    return ((variables["x"] @ variables["w"]).softmax(-1) @ variables["w"]).tanh()


def test_any_team_gives_the_same_bits_and_every_replica_its_own_state(team):
    def step(variables):
        y = layers(variables)
        variables["total"].add_(primitives.all_reduce(y, [range(5)]) + y)
        return variables["total"].cumsum(0)

    team(16)
    w, xs, results = torch.randn(96, 96) / 9, torch.randn(3, 5, 40, 96), []
    executable = streamed(step, {"w": w, "total": torch.zeros(40, 96)}, xs[0, 0], 3, replicas=5)
    assert blocks(executable) == [True, True]
    for count in (1, 2, 3, 7, 16, 2):
        team(count)
        executable.write("total", torch.zeros(40, 96))
        results.append(run(executable, xs))
    team(1)
    ys = layers({"x": xs, "w": w})
    torch.testing.assert_close(results[0].view_as(xs), (ys + ys.sum(1, keepdim=True)).cumsum(0).cumsum(2))
    assert all(torch.equal(result, results[0]) for result in results)


def test_random_numbers_are_those_of_turns(team):
    results = []
    for count in (1, 4):
        team(count)
        executable = streamed(lambda variables: torch.rand(5000), {}, torch.empty(1), iterations=2, replicas=4)
        results.append(run(executable, torch.zeros(8)))
        assert blocks(executable) == [count > 1]
    assert torch.equal(*results)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_first_replica_to_fail_is_reported_and_later_ones_have_not_run(team, count):
    def step(variables):
        variables["count"] += 1
        variables["other"] -= 1
        return (variables["count"] * 2).exp().cumsum(0)[variables["x"]]

    team(count)
    state = {"count": torch.zeros(5000), "other": torch.zeros(3)}
    executable = streamed(step, state, torch.tensor([0]), iterations=2, replicas=6)
    assert blocks(executable) == [count > 1]

    def counts():
        assert all(executable.read("other", r).unique() == -executable.read("count", r).unique() for r in range(6))
        return [executable.read("count", replica).unique().item() for replica in range(6)]

    with pytest.raises(IndexError, match="Index 7000 is out of range"):
        run(executable, torch.tensor([[0, 1, 2, 3, 4, 5], [0, 7000, 2, 3, 8000, 5]]))
    assert counts() == [2, 1, 1, 1, 1, 1]
    run(executable, torch.arange(12))
    assert counts() == [4, 3, 3, 3, 3, 3]


def test_counters_cover_every_crew(team):
    team(4)
    xs = torch.randn(3, 4, 8, 64)
    executable, records = streamed(layers, {"w": torch.randn(64, 64)}, xs[0, 0], 3, replicas=4), []
    assert executable.program.crews == 4
    LISTENERS.append(Listener(records.append, times_kernels=True))
    try:
        for _ in range(2):
            run(executable, xs)
    finally:
        LISTENERS.pop()
    record, kernels = records[1], [step for step in walk(executable.program.steps) if isinstance(step, RunKernel)]
    assert record.kernels_run == 12 * len(kernels)
    assert [(timed.kernel, timed.runs) for timed in record.kernel_times] == [(kernel, 12) for kernel in kernels]
    assert 0 < sum(timed.seconds for timed in record.kernel_times) < record.end - record.start
    starts = [record.start, *(timed.first_start for timed in record.kernel_times), record.end]
    assert starts == sorted(starts)
    assert [(each.count, each.bytes) for each in record.traffic] == [(12, xs.nbytes)] * 2
    chunks = list(zip(executable.timestamps("x"), executable.timestamps("y"), strict=True))
    assert len(chunks) == 12
    for received, sent in chunks:
        assert record.start <= received[0] <= received[1] <= sent[0] <= sent[1] <= record.end


@pytest.mark.parametrize(
    ("rows", "replicas", "threads", "crews"),
    [(4, 2, 2, 2), (4, 8, 4, 4), (4, 4, 16, 4), (4096, 2, 2, 0), (128, 3, 2, 0)],
    ids=["small", "more replicas", "more threads", "large", "uneven"],
)
def test_only_replicas_that_gain_get_crews(team, rows, replicas, threads, crews):
    team(threads)
    executable = streamed(layers, {"w": torch.empty(256, 256)}, torch.empty(rows, 256), replicas=replicas)
    assert executable.program.crews == crews


def test_replicas_with_large_temporaries_take_turns(team, monkeypatch):
    team(2)
    monkeypatch.setattr("ipu_dynamo.lowering.schedule.crews._SPARE_BYTES_PER_THREAD", 1000)
    assert blocks(streamed(layers, {"w": torch.empty(256, 256)}, torch.empty(4, 256), replicas=2)) == [False]


def test_only_the_block_with_a_host_call_takes_turns(team):
    def step(variables):
        return torch.linalg.matrix_exp(primitives.all_reduce(layers(variables), [range(4)])[:4, :4] / 9)

    team(4)
    w, xs = torch.randn(64, 64) / 8, torch.randn(4, 16, 64)
    executable = streamed(step, {"w": w}, xs[0], replicas=4)
    assert blocks(executable) == [True, False]
    expected = torch.linalg.matrix_exp(layers({"x": xs, "w": w}).sum(0)[:4, :4] / 9)
    torch.testing.assert_close(run(executable, xs), expected.expand(4, 4, 4))


def shared_weights(w, x, columns=None):
    step = capture(lambda variables: {"y": layers(variables)}, {"w": w, "x": x})
    inputs, outputs = Stream("x", tuple(x.shape), length=2), Stream("y", tuple(x.shape), length=2, columns=columns)
    body = [Receive(inputs, "x"), step, Send("y", outputs)]
    state = {"w": State(tuple(w.shape), w.dtype, frozen=True, shared=True)}
    executable = compile_plan(Plan(state, [Repeat(2, body)], 4))
    executable.write("w", w)
    return executable


def test_the_last_replica_fills_a_column_that_all_send_to(team):
    team(4)
    w, xs, ys = torch.randn(64, 64) / 8, torch.randn(2, 4, 16, 64), torch.empty(2, 16, 64)
    executable = shared_weights(w, xs[0, 0], columns=(0,) * 4)
    executable.run([xs, ys])
    assert blocks(executable) == [False]
    torch.testing.assert_close(ys, layers({"x": xs[:, 3], "w": w}))


def test_calls_may_overlap(team):
    team(4)
    w, batches = torch.randn(64, 64) / 8, torch.randn(12, 2, 4, 16, 64)
    executable = shared_weights(w, batches[0, 0, 0])
    assert blocks(executable) == [True]
    with ThreadPoolExecutor(3) as pool:
        results = torch.stack(list(pool.map(lambda xs: run(executable, xs), batches)))
    torch.testing.assert_close(results.view_as(batches), layers({"x": batches, "w": w}))


def test_ctrl_c_finds_all_replicas_at_the_same_iteration(team):
    def step(variables):
        variables["a"] += 1
        variables["b"] += (variables["a"] @ variables["a"]).min() > 0
        return variables["x"]

    team(2)
    state = {"a": torch.zeros(48, 48), "b": torch.zeros(())}
    executable = streamed(step, state, torch.empty(0), iterations=300_000, replicas=4)
    assert blocks(executable) == [True]
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(executable, torch.empty(0))
    (iterations,) = {executable.read(name, replica).unique().item() for name in "ab" for replica in range(4)}
    assert 0 < iterations < 300_000
