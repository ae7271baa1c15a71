"""Depthwise convolutions in one kernel with their neighbours."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from ipu_dynamo.lowering.products import reading
from ipu_dynamo.lowering.schedule import depth_first
from tests.lowering.kernels.cases import extent, kinds, seeded, tensor


@pytest.fixture(autouse=True)
def used_at_any_size(monkeypatch):
    monkeypatch.setattr(depth_first, "_TENSOR_SHARE", 0)
    monkeypatch.setattr(depth_first, "_MOST_REPEATED", torch.inf)
    monkeypatch.setattr(reading.tiling, "LOCAL_ROWS", 0)


def block(x, expand, depthwise, project, **settings):
    wide = F.conv2d(x, expand, padding=expand.shape[-1] // 2).relu()
    return F.conv2d(F.conv2d(wide, depthwise, groups=len(depthwise) // depthwise.shape[1], **settings).relu(), project)


def weights(narrow=17, wide=20, taps=(3, 3), group=1, first=1, dtype=torch.float32):
    shapes = (wide, narrow, first, first), (wide, group, *taps), (narrow, wide, 1, 1)
    return [(torch.randn(shape) / 4).to(dtype) for shape in shapes]


@seeded(6)
def test_any_window_between_two_products(dice, check_kernel, monkeypatch):
    monkeypatch.setattr(depth_first, "_band", lambda *_: dice.randint(1, 9))
    taps, group = (dice.choice([1, 2, 3, 5]), dice.choice([3, 3, 5])), dice.choice([1, 1, 1, 2])
    stride, dilation, padding = ([dice.choice(each) for _ in taps] for each in ([1, 1, 2, 3], [1, 1, 2], [0, 1, 2, 3]))
    space = [(tap - 1) * step + dice.randint(10, 20) for tap, step in zip(taps, dilation)]
    narrow, dtype = extent(dice, 20) + 16, dice.choice([torch.float32] * 3 + [torch.float64])
    x = tensor(dice, dice.randint(2, 3), narrow, *space, dtype=dtype)
    parts = weights(narrow, 2 * extent(dice, 30) + 18, taps, group, dice.choice([1, 1, 5]), dtype)
    settings = {"stride": stride, "dilation": dilation, "padding": padding}
    program = check_kernel(lambda *args: block(*args, **settings), x, *parts, weight=2)
    assert "depthfirst" in kinds(program)


def test_neither_wide_tensor_is_in_memory(check_kernel):
    x, parts = torch.randn(1, 17, 48, 48), weights(wide=96)
    program = check_kernel(lambda x, *parts: x + block(x, *parts, padding=1), x, *parts, weight=2)
    assert not {"product", "depthwise"} & set(kinds(program))
    assert program.arena_bytes < 96 * 48 * 48 * 4


@pytest.mark.parametrize("kept", [0, 1])
def test_a_wide_tensor_that_has_another_use_is_whole(kept, check_kernel):
    def function(x, expand, depthwise, project):
        wide = [F.conv2d(x, expand).relu()]
        wide.append(F.conv2d(wide[0], depthwise, padding=1, groups=20).relu())
        return F.conv2d(wide[1], project), wide[kept].flip(2) * 2

    assert "depthfirst" in kinds(check_kernel(function, torch.randn(2, 17, 9, 11), *weights(), weight=2))


def test_the_batch_may_be_a_run_time_size(compile_guarded):
    def function(x):
        shapes = (20, 17, 1, 1), (20, 1, 3, 3), (17, 20, 1, 1)
        return block(x[:, :17, :9, :11], *((torch.arange(math.prod(s)) % 5 - 2.0).view(s) for s in shapes), padding=1)

    compiled = compile_guarded(function, torch.randn(3, 18, 10, 12), symbolic=True)
    assert "depthfirst" in kinds(compiled.program)
    for x in torch.randint(-3, 4, (3, 18, 10, 12)).float(), torch.randint(-3, 4, (7, 18, 10, 12)).float():
        assert torch.equal(compiled([x])[0], function(x))


def test_a_block_may_overwrite_its_own_input():
    class Evolving(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterList(weights())
            self.register_buffer("state", torch.randn(2, 9, 11, 17))

        def forward(self, scale):
            self.state.copy_(block(self.state.permute(0, 3, 1, 2), *self.parts, padding=1).permute(0, 2, 3, 1))
            return self.state * scale

    eager = Evolving()
    ours = poptorch.inferenceModel(copy.deepcopy(eager))
    for _ in range(3):
        torch.testing.assert_close(ours(torch.ones(1)), eager(torch.ones(1)))


def test_a_bad_index_in_a_block_leaves_the_state_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts, self.table = nn.ParameterList(weights()), nn.Parameter(torch.randn(4, 20))
            self.register_buffer("calls", torch.zeros(5))

        def forward(self, x, labels):
            self.calls += 1
            wide = F.conv2d(x, self.parts[0]) + self.table[labels].permute(0, 3, 1, 2)
            wide = F.conv2d(wide, self.parts[1], padding=1, groups=20)
            return F.conv2d(wide, self.parts[2]), self.calls * 1

    model, x, labels = poptorch.inferenceModel(Counting()), torch.randn(2, 17, 9, 11), torch.randint(4, (2, 9, 11))
    with pytest.raises(IndexError):
        model(x, labels + 4)
    assert model(x, labels)[1].tolist() == [1] * 5
