import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from tests.poptorch.models import Regression, assert_same_weights, batch, options


def shifted(x):
    return x + 1


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset, self.shift = nn.Linear(4, 4), torch.randn(4), poptorch.CPU(shifted, "shift")
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs, scale=2):
        x = self.shift(inputs["x"])
        self.seen += x.sum()
        (y,) = poptorch.for_loop(2, lambda y: self.layer(y) + self.offset, [nn.functional.dropout(x)])
        return {"seen": self.seen + 0, "loss": poptorch.identity_loss(y * scale, "mean"), "kind": "test"}


def test_a_loaded_executor_carries_on_exactly(tmp_path, monkeypatch):
    model = Everything()
    settings = options(2, 1, 2).broadcastBuffers(False)
    executor = poptorch.trainingModel(model, settings, poptorch.optim.Adam(model.parameters(), lr=0.1))
    inputs = {"x": torch.randn(4, 4)}
    executor(inputs)
    executor.save(tmp_path / "new folder" / "model.poptorch")

    monkeypatch.setattr(Everything, "forward", lambda self, inputs, scale=2: pytest.fail("traced again"))
    loaded = poptorch.load(tmp_path / "new folder")
    assert repr(loaded.options) == repr(executor.options)
    expected, actual = executor(inputs), loaded(inputs)
    assert actual.pop("kind") == expected.pop("kind")
    assert_close(actual, expected, rtol=0, atol=0)
    assert_same_weights(loaded, executor, rtol=0, atol=0)


@pytest.fixture
def exported(tmp_path):
    executor = poptorch.inferenceModel(Regression(), options().useOfflineIpuTarget())
    executor.compileAndExport(tmp_path, torch.zeros(2, 4), export_model=False)
    return tmp_path / "model.poptorch"


def test_a_program_alone_holds_no_pickle_and_takes_the_new_models_weights(exported):
    assert "'pickle'" not in repr(torch.load(exported, weights_only=True))
    model, x = Regression(), torch.randn(2, 4)
    executor = poptorch.inferenceModel(model)
    executor.loadExecutable(exported)
    assert_close(executor(x), model(x))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (poptorch.load, "export_model=False"),
        (lambda path: poptorch.trainingModel(Regression()).loadExecutable(path), "inferenceModel"),
        (lambda path: poptorch.inferenceModel(Regression(), options(2)).loadExecutable(path), "deviceIterations"),
        (lambda path: poptorch.inferenceModel(Regression(5)).loadExecutable(path), r"layer.weight of shape \[3, 4\]"),
    ],
)
def test_a_program_for_something_else_is_refused(exported, attempt, message):
    with pytest.raises(poptorch.Error, match=message):
        attempt(exported)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data.replace(b"layer.bias", b"layer.bIas")],
)
def test_a_damaged_file_gets_a_clear_error(exported, damage):
    exported.write_bytes(damage(exported.read_bytes()))
    with pytest.raises(poptorch.Error, match="is damaged"):
        poptorch.inferenceModel(Regression()).loadExecutable(exported)


def test_a_newer_format_is_named(exported):
    torch.save(torch.load(exported, weights_only=True) | {"version": 99}, exported)
    with pytest.raises(poptorch.Error, match="format version 99"):
        poptorch.load(exported)


def test_a_failed_save_leaves_the_old_file(exported, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    before, executor = exported.read_bytes(), poptorch.inferenceModel(Regression())
    executor.compile(torch.zeros(2, 4))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        executor.save(exported)
    assert exported.read_bytes() == before
    assert list(exported.parent.iterdir()) == [exported]


def test_the_cache_has_one_file_for_each_program(tmp_path):
    for rows in (2, 2, 1):
        poptorch.inferenceModel(Regression(), options().enableExecutableCaching(tmp_path)).compile(batch(rows)[0])
    assert len(list(tmp_path.iterdir())) == 2
