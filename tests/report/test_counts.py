"""The operations, bytes and times that shares are worked out from."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ipu_dynamo
import poptorch
from ipu_dynamo.report import Profile, recording, roofline


@pytest.fixture
def plain_units(monkeypatch):
    monkeypatch.setenv("IPU_DYNAMO_MATRIX_UNIT", "0")


def kernel_times(function, *inputs):
    with ipu_dynamo.profile() as profile:
        torch.compile(function, backend="ipu")(*inputs)
    return profile.calls[0].kernel_times


def test_each_call_counts_at_its_own_sizes(plain_units):
    product = torch.compile(lambda x, w: x @ w, backend="ipu", dynamic=True)
    with ipu_dynamo.profile() as profile:
        for rows in (200, 3):
            product(torch.randn(rows, 64), torch.randn(64, 48))
    assert profile.calls[0].program is profile.calls[1].program
    for rows, call in zip((200, 3), profile.calls):
        (timed,) = (timed for timed in call.kernel_times if timed.kernel.kind == "product")
        assert timed.flops == 2 * rows * 64 * 48
        assert 0 <= timed.bytes - 4 * (rows * 64 + 64 * 48 + rows * 48) <= 4 * 64 * 16  # a panel may be padded


def test_work_for_each_row_is_not_counted_for_each_element():
    (timed,) = kernel_times(lambda x, w: w - x.sum(1).sqrt() / 3 * w, torch.rand(32, 1000), torch.rand(32))
    assert (timed.flops, timed.bytes) == (32 * 1000 + 4 * 32, 4 * (32 * 1000 + 2 * 32))


def test_a_lookup_touches_only_its_rows():
    (timed,) = kernel_times(F.embedding, torch.tensor([1, 5, 7]), torch.randn(10_000, 16))
    assert (timed.flops, timed.bytes) == (0, 3 * 8 + 2 * 3 * 16 * 4)


def test_causal_attention_counts_its_triangle():
    inputs = [torch.randn(1, 2, 40, 16) for _ in range(3)]
    times = kernel_times(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *inputs)
    assert [timed.flops for timed in times if timed.kernel.kind == "attention"] == [4 * 2 * (40 * 41 // 2) * 16]


def test_a_product_is_held_against_the_peak_of_its_own_precision(plain_units, monkeypatch):
    peaks = {"vector float32": 2e15, "vector float64": 1e15}
    monkeypatch.setattr(roofline, "_peak", lambda _, unit, __: peaks[unit])
    with ipu_dynamo.profile() as profile:
        torch.compile(torch.mm, backend="ipu")(torch.randn(32, 32).double(), torch.randn(32, 32).double())
    (kernel,) = (each for each in profile.report().data["programs"][0]["kernels"] if each["kind"] == "GEMM")
    assert kernel["unit"] == "vector float64"
    assert kernel["measured_share_of_peak"] == pytest.approx(2 * 32**3 / kernel["measured_seconds"] / 1e15)


def test_a_norm_s_gradient_does_not_count_the_optimizer_for_each_row():
    class Normed(nn.LayerNorm):
        def forward(self, x):
            return poptorch.identity_loss((super().forward(x) * x).sum(), "none")

    model = Normed(64)
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.AdamW(model.parameters()))
    with ipu_dynamo.profile() as profile:
        trainer(torch.randn(512, 64))
    kernels = profile.report().data["programs"][0]["kernels"]
    gradients = [kernel for kernel in kernels if kernel["name"] == "layer_norm gradient"]
    assert any("sqrt" in kernel["ops"] for kernel in gradients)  # AdamW is fused into one
    assert all(kernel["flops"] < 10 * 512 * 64 for kernel in gradients)


def replayed(call, costs):
    """A profile of `call` made again, with its first kernel taking each (seconds, flops) in turn."""
    profile, clock = Profile(), 0.0
    for seconds, flops in costs:
        times = {"seconds": seconds, "mean_seconds": seconds, "first_start": clock}
        timed = replace(call.kernel_times[0], runs=1, flops=flops, **times)
        profile._recording.add(replace(call, start=clock, end=clock + seconds, kernel_times=[timed], host_calls=[]))
        clock += seconds
    return profile.report().data


@pytest.mark.parametrize("calls", [9, 3000])
def test_stalls_do_not_move_a_kernel_s_time(recorded, calls):
    data = replayed(recorded.calls[0], [(50.0 if number < calls / 3 else 1.0, 100) for number in range(calls)])
    assert data["programs"][0]["kernels"][0]["measured_seconds"] == 1.0


def test_a_large_call_among_small_ones_is_no_stall(recorded):
    data = replayed(recorded.calls[0], [(91.0, 10_000), *[(1.0, 100)] * 9])
    assert data["programs"][0]["kernels"][0]["measured_seconds"] == 10.0


def test_a_full_timeline_keeps_the_slowest_call_and_says_what_it_dropped(recorded, monkeypatch):
    monkeypatch.setattr(recording, "TIMELINE_EVENTS", 1)
    data = replayed(recorded.calls[0], [(9.0 if number == 6 else 1.0, 100) for number in range(1, 11)])
    assert [(call["number"], call["kernels"][0][2]) for call in data["timeline"]] == [(1, 1e6), (2, 1e6), (6, 9e6)]
    assert data["unrecorded"] == [{"span": [2e6, 3e6], "calls": 3}, {"span": [14e6, 4e6], "calls": 4}]


def test_an_integer_product_is_held_against_an_integer_peak():
    a, b = (torch.randint(-128, 128, (32, 64), dtype=torch.int8) for _ in range(2))
    with ipu_dynamo.profile() as profile:
        torch.compile(lambda a, b: torch._int_mm(a, b.t()), backend="ipu")(a, b)
    (kernel,) = (each for each in profile.report().data["programs"][0]["kernels"] if each["kind"] == "GEMM")
    assert (kernel["name"], kernel["flops"]) == ("matmul", 2 * 32 * 32 * 64)
    assert kernel["unit"] in ("vector int8", "vector int16") and kernel["measured_share_of_peak"] > 0
