"""Which line, module and op a kernel's time is put down to."""

import importlib.util
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ipu_dynamo
import popart
import poptorch


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.randn(32, 8, 3, 3))
        self.act = nn.ReLU()
        self.head = nn.Sequential(nn.Linear(32, 32))

    def forward(self, x):
        x = self.act(F.conv2d(x, self.k))
        y = self.head(x.mean((2, 3)))
        return y, F.mse_loss(y, torch.zeros_like(y))


CONVOLUTION = "x = self.act(F.conv2d(x, self.k))"
HEAD = "y = self.head(x.mean((2, 3)))"


def recorded_by(call):
    with ipu_dynamo.profile() as profile:
        call()
    return profile.report().data


def kernels_of(data):
    return [kernel for program in data["programs"] for kernel in program["kernels"]]


def code(data, row):
    return data["lines"][row]["code"]


def train_in_executor(x):
    poptorch.trainingModel(Functional())(x)


def train_compiled(x):
    torch.compile(Functional(), backend="ipu")(x)[1].backward()


@pytest.mark.parametrize(
    ("train", "directions"), [(train_in_executor, ["training step"]), (train_compiled, ["forward", "backward"])]
)
def test_products_have_their_own_line_and_module_in_both_directions(train, directions):
    data = recorded_by(lambda: train(torch.randn(8, 8, 10, 10)))
    assert [(each["name"], each["direction"]) for each in data["programs"]] == [("Functional", d) for d in directions]
    assert all("Functional()" in code(data, program["caller"]) for program in data["programs"])
    products = [kernel for kernel in kernels_of(data) if kernel["kind"] == "GEMM"]
    assert {(k["name"], k["phase"], k["module"], code(data, k["line"])) for k in products} == {
        ("convolution", "forward", "", CONVOLUTION),
        ("matmul", "forward", "head.0", HEAD),
        ("matmul", "backward", "head.0", HEAD),
        ("convolution gradient", "backward", "", CONVOLUTION),
    }
    assert all(kernel["op_sources"][0]["line"] is not None for kernel in kernels_of(data))
    assert data["lines"][products[0]["line"]]["file"] == __file__


def test_a_convolution_is_not_put_down_to_the_activation_fused_into_it():
    model = Functional()
    model.forward = lambda x: F.max_pool2d(model.act(F.conv2d(x, model.k)), 2)
    data = recorded_by(lambda: poptorch.inferenceModel(model)(torch.randn(8, 8, 10, 10)))
    (product,) = (kernel for kernel in kernels_of(data) if kernel["kind"] == "GEMM")
    assert (product["name"], product["module"], product["ops"]) == ("convolution", "", ["convolution", "relu"])
    assert [source["module"] for source in product["op_sources"]] == ["", "act"]


def test_padding_is_told_apart_from_the_convolution_that_needs_it():
    convolve = torch.compile(lambda x, k: F.conv2d(x, k, padding=1), backend="ipu")
    data = recorded_by(lambda: convolve(torch.randn(2, 8, 10, 10), torch.randn(16, 8, 3, 3)))
    assert {(kernel["kind"], kernel["flops"] > 0) for kernel in kernels_of(data)} >= {
        ("GEMM", True),
        ("operand copy", False),
    }


def test_a_fused_loop_is_put_down_to_its_costliest_op():
    def chain(x):
        y = x + 1
        y = torch.erf(y)
        return y * 2

    data = recorded_by(lambda: torch.compile(chain, backend="ipu")(torch.randn(64)))
    (kernel,) = kernels_of(data)
    assert (kernel["name"], kernel["kind"], code(data, kernel["line"])) == ("erf", "fused loop", "y = torch.erf(y)")
    assert sorted(kernel["ops"]) == ["add", "erf", "mul"]
    assert data["programs"][0]["name"] == "chain"


def test_a_host_op_has_its_line(recorded):
    data = recorded.report().data
    (on_host,) = (kernel for kernel in kernels_of(data) if kernel["kind"] == "host call")
    assert "doubled(" in code(data, on_host["line"])


def test_an_op_with_no_line_of_its_own_gets_the_line_that_called_the_model():
    model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="ipu")
    with ipu_dynamo.profile() as profile, torch.no_grad():
        model(torch.randn(2, 4))
    (program,) = profile.report().data["programs"]
    assert program["name"] == "Sequential"
    assert [stream["name"] for stream in program["measured"]["streams"]][:3] == ["0.weight", "0.bias", "input"]
    assert str(profile).endswith("model(torch.randn(2, 4))")


def test_the_graphs_round_a_break_have_their_function_s_name_and_caller():
    def broken(x):
        y = x.sin()
        print(end="")
        return y.cos()

    data = recorded_by(lambda: torch.compile(broken, backend="ipu")(torch.randn(4)))
    assert [program["name"] for program in data["programs"]] == ["broken", "broken (2)"]
    assert all("torch.compile(broken" in code(data, program["caller"]) for program in data["programs"])


LIBRARY = """
import functools, torch

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def helper(layer, x):
    return layer(x)

class Installed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(32, 32)

    @decorated
    def forward(self, x):
        return helper(self.projection, x)
"""


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, lambda model: torch.compile(model.forward, backend="ipu")])
def test_a_library_s_model_shows_its_forward_and_the_user_s_line(wrap, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (path := tmp_path / "site-packages" / "installed.py").write_text(LIBRARY)
    specification = importlib.util.spec_from_file_location("installed", path)
    specification.loader.exec_module(library := importlib.util.module_from_spec(specification))
    model = wrap(library.Installed())
    with ipu_dynamo.profile() as profile, torch.no_grad():
        model(torch.randn(16, 32))
    data = profile.report().data
    (product,) = (kernel for kernel in kernels_of(data) if kernel["kind"] == "GEMM")
    assert code(data, product["line"]) == "return helper(self.projection, x)"
    assert code(data, product["own_line"]) == "model(torch.randn(16, 32))"
    assert (data["programs"][0]["name"], product["module"]) == ("Installed", "projection")
    assert re.search(r"from your line test_lines.py:\d+  model\(torch.randn\(16, 32\)\)", str(profile))


def test_a_popart_gradient_has_its_node_s_name():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [16, 32]))
    y = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(torch.randn(32, 32).numpy())], "projection")
    loss = builder.aiGraphcore.l1loss([y], 1.0)
    session = popart.TrainingSession(
        builder.getModelProto(),
        popart.DataFlow(1, [loss]),
        loss=loss,
        optimizer=popart.ConstSGD(0.1),
        deviceInfo=popart.DeviceManager().createIpuModelDevice({}),
    )
    session.prepareDevice()
    session.weightsFromHost()
    data = recorded_by(
        lambda: session.run(popart.PyStepIO({x: torch.randn(16, 32).numpy()}, session.initAnchorArrays()))
    )
    products = [(kernel["phase"], kernel["module"]) for kernel in kernels_of(data) if kernel["kind"] == "GEMM"]
    assert products == [("forward", "projection/MatMul:0"), ("backward", "projection/MatMul:0")]


def test_generation_is_shown_as_the_prompt_and_the_decoding():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    model = poptorch.inferenceModel(transformers.GPT2LMHeadModel(config).eval())
    data = recorded_by(lambda: model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=4, min_new_tokens=4))
    assert [(each["name"], each["direction"]) for each in data["programs"]] == [
        ("GPT2LMHeadModel", "forward"),
        ("GPT2LMHeadModel", "decode"),
    ]
    assert all("model.generate(" in code(data, kernel["own_line"]) for kernel in kernels_of(data))
