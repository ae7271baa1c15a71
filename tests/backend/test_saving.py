"""`aot_compile`, `save_compiled_function` and `load_compiled_function`."""

import hashlib
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ipu_dynamo
from ipu_dynamo import compiler
from ipu_dynamo.backend import saving
from tests.oracle import assert_same, observe


def save(function, args, path, **settings):
    compiled = torch.compile(function, backend="ipu", fullgraph=True, **settings).aot_compile((args, {}))
    compiled.save_compiled_function(str(path))


@pytest.fixture(params=["same build", "another build"])
def reloaded(request, tmp_path, monkeypatch):
    def reload(function, *args, has_image=True, **settings):
        save(function, args, tmp_path / "saved", **settings)
        torch.compiler.reset()
        if request.param == "another build":
            monkeypatch.setattr("ipu_dynamo.device.images._source_digest", lambda package: "another release")
            monkeypatch.setattr(saving, "from_image", None)
        elif has_image:
            monkeypatch.setattr(compiler, "_compiling", None)
        return torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "saved").read_bytes()))

    return reload


def layer(x, weight):
    return F.gelu(F.linear(x, weight))


def test_dynamic_sizes_and_gradients(reloaded):
    weight = nn.Parameter(torch.randn(3, 4))
    loaded = reloaded(layer, torch.randn(5, 4, requires_grad=True), weight, dynamic=True)
    for rows in (5, 9):
        args = torch.randn(rows, 4, requires_grad=True), weight
        with ipu_dynamo.profile() as profile:
            ours = observe(layer, args, 1, True, lambda _: loaded)
        assert_same(ours, observe(layer, args, gradients=True))
        assert len(profile.calls) == 2 and not profile.host_ops


def with_its_loss(x):
    return (hidden := x.sin()), hidden.square().sum()


def test_gradients_between_results(tmp_path):
    save(with_its_loss, (x := torch.randn(5, requires_grad=True),), tmp_path / "saved")
    hidden, loss = torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "saved").read_bytes()))(x)
    torch.testing.assert_close(torch.autograd.grad(loss, hidden)[0], 2 * hidden)


def test_frozen_weights_are_those_of_the_caller(reloaded):
    x, weight = torch.randn(5, 4), nn.Parameter(torch.randn(3, 4))
    with torch.no_grad(), ipu_dynamo.profile() as profile:
        loaded = reloaded(layer, x, nn.Parameter(torch.zeros(3, 4)), options={"freeze": True})
        torch.testing.assert_close(loaded(x, weight), layer(x, weight))
    assert profile.calls[-1].program.weights


def update(table, rows, value):
    table[rows] += value
    return table[1:]


def test_writes_and_errors(reloaded):
    args = torch.zeros(4, 3), torch.tensor([0, 2]), torch.ones(3)
    with torch.no_grad():
        loaded = reloaded(update, *args)
    assert_same(observe(update, args, 2, compiler=lambda _: loaded), observe(update, args, 2))
    with torch.no_grad(), pytest.raises(IndexError, match=r"test_saving\.py.*in update"):
        loaded(args[0], torch.tensor([0, 7]), args[2])


class WrongCube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def with_subgraphs(x):
    return torch.utils.checkpoint.checkpoint(torch.sin, WrongCube.apply(x), use_reentrant=False)


def test_subgraphs(reloaded):
    args = (torch.randn(4, requires_grad=True),)
    loaded = reloaded(with_subgraphs, *args)
    assert_same(observe(with_subgraphs, args, 1, True, lambda _: loaded), observe(with_subgraphs, args, 1, True))


def selection(x):
    return x[x > 0].sum()


def test_a_graph_that_runs_in_parts_is_compiled_on_loading(reloaded):
    x = torch.randn(9)
    torch.testing.assert_close(reloaded(selection, x, has_image=False)(x), selection(x))


def test_a_new_process_runs_no_compiler(tmp_path):
    save(lambda x: (x * 2).relu(), (torch.randn(4),), tmp_path / "saved")
    script = """
import torch
x = torch.randn(4)
assert torch.equal(torch.compiler.load_compiled_function(open("saved", "rb"))(x), (x * 2).relu())
from ipu_dynamo.codegen.code import statistics
assert not statistics
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_damage_and_later_versions_are_refused(tmp_path):
    compiled = torch.compile(selection, backend="ipu", fullgraph=True).aot_compile(((torch.randn(4),), {}))
    data = saving.SavedFunction.serialize_compile_artifacts(compiled._artifacts.compiled_fn)
    for damaged in (data[:10], data[:-1], data[:200] + bytes([data[200] ^ 1]) + data[201:]):
        with pytest.raises(ValueError, match="damaged"):
            saving.SavedFunction.deserialize_compile_artifacts(damaged)
    later = b"\2" + data[33:]
    with pytest.raises(ValueError, match="version 2"):
        saving.SavedFunction.deserialize_compile_artifacts(hashlib.sha256(later).digest() + later)
