"""PyTorch's own features, through the backend."""

import mmap
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipu_dynamo
from tests.oracle import assert_matches_eager, assert_same


def test_autocast():
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(18, 24), nn.LayerNorm(24)), torch.randn(5, 4, 20)
    with torch.autocast("cpu", torch.bfloat16), ipu_dynamo.profile() as profile:
        outputs = torch.compile(model, backend="ipu")(x), model(x)
    assert_same(*outputs, rtol=2e-2, atol=2e-2)
    assert_same(*(torch.autograd.grad(y[..., 0].sum(), model[0].weight) for y in outputs), rtol=2e-2, atol=0.1)
    assert not profile.host_ops


def test_inference_mode():
    model = nn.Linear(5, 3)
    with torch.inference_mode():
        x = torch.randn(2, 5)
        assert_same(torch.compile(lambda x: model(x.mul_(1)), backend="ipu")(x), model(x))


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_and_its_gradient(sign):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).tanh(), lambda: x * w[0])

    assert_matches_eager(function, torch.rand(4, 20) * sign, torch.randn(20, 20), gradients=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_branch_that_is_not_taken_sends_no_nan(dynamic):
    def function(choose, flag, x, w):
        steep = w.sqrt() * x  # whose slope at zero is infinite
        return choose(flag, lambda: steep * 2, lambda: x.sin()).sum(), steep

    compiled = torch.compile(function, backend="ipu", fullgraph=True, dynamic=dynamic)
    leaves = torch.ones(3, requires_grad=True), torch.tensor([0.0, 1.0, -1.0], requires_grad=True)
    for flag in torch.tensor([False, True]):
        expected = function(lambda flag, then, otherwise: then() if flag else otherwise(), flag, *leaves)
        results = compiled(torch.cond, flag, *leaves), expected
        settings = {"materialize_grads": True, "retain_graph": True}
        assert_same(*(torch.autograd.grad(loss, leaves, **settings) for loss, _ in results))
        assert_same(*(torch.autograd.grad(loss, [*leaves, steep], **settings) for loss, steep in results))


def test_while_loop():
    def function(x):
        return torch.while_loop(lambda n, x: x.abs().max() > 0.01, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))

    assert_matches_eager(function, torch.randn(3, 33))


def test_checkpointing_recomputes_the_same_dropout_mask():
    def function(x):
        return checkpoint(lambda x: F.dropout(x.exp(), 0.5) ** 2, x, use_reentrant=False)

    x = torch.randn(1000, requires_grad=True)
    with ipu_dynamo.profile() as profile:
        y = torch.compile(function, backend="ipu", fullgraph=True)(x)
        assert_same(torch.autograd.grad(y.sum(), x)[0], 2 * y.detach())
    assert 400 < y.count_nonzero() < 600
    assert not profile.host_ops


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_can_be_retained_after_one_that_was_not(dynamic):
    compiled, x = torch.compile(lambda x: x.sin().sin(), backend="ipu", dynamic=dynamic), torch.randn(5)
    compiled(x.requires_grad_()).sum().backward()
    loss = compiled(x).sum()
    for retains in (True, False):
        assert_same(torch.autograd.grad(loss, x, retain_graph=retains)[0], x.sin().cos() * x.cos())


def test_checkpointing_saves_fewer_tensors():
    block, x = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(500, 8, requires_grad=True)
    saved = []
    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend="ipu", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = compiled(x)
    assert max(tensor.numel() for tensor in saved) == x.numel()
    assert_same(*(torch.autograd.grad(each.sum(), x) for each in (y, block(x))))


@torch.library.custom_op("backend_tests::halve_and_count", mutates_args=["count"])
def halve_and_count(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count += 1
    return x / 2


halve_and_count.register_fake(lambda x, count: torch.empty_like(x))


def test_a_custom_op_that_writes_its_argument():
    assert_matches_eager(
        lambda x, count: halve_and_count(x.sin(), count) + count,
        *(torch.randn(7), torch.zeros(())),
        calls=2,
        host_ops=["auto_functionalized_v2"],
    )


def test_an_autograd_function():
    class RoundThrough(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient * 3)

    assert_matches_eager(lambda x: RoundThrough.apply(x * 4).sin(), torch.randn(40), gradients=True)


def test_shapes_that_depend_on_data():
    def function(x, w):
        picked = x[x[:, 0] > 0]
        return (picked @ w).relu().sum(0), picked.t() @ picked, picked * 2

    compiled, w = torch.compile(function, backend="ipu", fullgraph=True), torch.randn(20, 32)
    for x in (torch.randn(50, 20), -torch.rand(50, 20), torch.rand(50, 20)):
        assert_same(compiled(x, w), function(x, w), rtol=1e-5, atol=1e-4)


def test_a_tensor_past_two_billion_elements():
    # Fresh pages cost no memory until they are written.
    x = torch.frombuffer(mmap.mmap(-1, 2**31 + 64, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), dtype=torch.uint8)
    x[-3] = 7
    found = torch.compile(lambda x, i: (x.amax(), x[i], x[-40:] + 1), backend="ipu")(x, torch.tensor([2**31 + 61]))
    assert_same(found, (x[-3], x[-3:-2], x[-40:] + 1))


DISTRIBUTED = """
import copy, gc, sys, torch, ipu_dynamo
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
class Model(torch.nn.Sequential):
    def forward(self, x):  # Under the wrapper, Dynamo skips a forward that is PyTorch's own.
        return self[1](self[0](x).tanh())
model = Model(torch.nn.Linear(9, 33), torch.nn.Linear(33, 2))
whole, x = copy.deepcopy(model), torch.randn(2, 6, 9)
with ipu_dynamo.profile() as profile:
    loss = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="ipu")(x[rank]).square().mean()
    gc.collect()  # Only the compiled graph holds the wrapper now.
    loss.backward()
assert profile.kernels_run and not profile.host_ops
whole(x).square().mean().backward()
torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, whole)))
torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", DISTRIBUTED, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_gradient_that_is_a_view_of_a_saved_tensor():
    class Stashed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.t().contiguous().exp())
            return x.sum()

        @staticmethod
        def backward(context, gradient):
            return context.saved_tensors[0].t()

    assert_matches_eager(Stashed.apply, torch.randn(3, 5), gradients=True)


def test_cond_may_return_a_constant():
    def function(flag, x):
        return torch.cond(flag, lambda x: (x.sin(), 2), lambda x: (x.cos(), 2), (x,))

    assert_matches_eager(function, torch.tensor(False), torch.randn(3))


def test_a_host_result_is_viewed_by_its_real_strides():
    assert_matches_eager(lambda x: torch.unique(x.round(), dim=1)[1], torch.randn(4, 6), host_ops=["unique_dim"])


def test_as_strided_counts_from_the_storage_wherever_the_argument_starts():
    def function(x):
        return x.as_strided((3,), (1,), 5) * 2

    compiled, storage = torch.compile(function, backend="ipu"), torch.randn(20)
    for start in (3, 4, 3):
        assert_same(compiled(storage[start : start + 10]), function(storage[start : start + 10]))


def test_an_op_with_several_results_on_rows_that_a_mask_picks():
    def function(x, picked):
        return F.layer_norm(x[picked], (8,)).max(1)[0]

    x, picked = torch.randn(3, 8), torch.tensor([True, False, True])
    assert_same(torch.compile(function, backend="ipu", fullgraph=True)(x, picked), function(x, picked))


def test_gradients_stay_in_float32_where_autocast_is_switched_off():
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).square().sum()

    x, w = torch.randn(4, 9), torch.randn(9, 5, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        losses = torch.compile(function, backend="ipu")(x, w), function(x, w)
    assert_same(*(torch.autograd.grad(loss, w) for loss in losses))


@pytest.mark.parametrize(("finish", "dynamic"), [(torch.sin, False), (torch.sin, True), (torch.clone, False)])
def test_weights_with_one_gradient_accumulate_it_apart(finish, dynamic):
    def embed(token, positions, flat, other_flat):
        return finish(torch.cat([token, token.new_ones(3, 5)]) + positions + (flat + other_flat).view(4, 5))

    compiled = torch.compile(embed, backend="ipu", dynamic=dynamic)
    weights = [torch.randn(shape, requires_grad=True) for shape in ((1, 5), (4, 5), (20,), (20,))]
    for _ in range(2):
        compiled(*weights).cos().sum().backward()
    assert_same(tuple(weight.grad for weight in weights), torch.autograd.grad(2 * embed(*weights).cos().sum(), weights))


def test_a_jagged_batch():
    model = nn.Sequential(nn.Linear(9, 5), nn.Tanh())
    compiled = torch.compile(model, backend="ipu", fullgraph=True)
    for lengths in ((3, 5), (7, 2)):
        x = torch.nested.nested_tensor([torch.randn(length, 9) for length in lengths], layout=torch.jagged)
        with ipu_dynamo.profile() as profile:
            results = [run(x).values() for run in (compiled, model)]
            assert_same(*((y, torch.autograd.grad(y.sum(), model[0].weight)) for y in results))
        assert not profile.host_ops
