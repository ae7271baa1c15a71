import pytest
import torch

from ipu_dynamo import training


def run(rule, values, weight, gradients):
    slots = rule.initial_slots(weight, values)
    tensors = {name: torch.tensor(values.get(name, 0.0), dtype=torch.float64) for name in rule.hyperparameters}
    for step, gradient in enumerate(gradients, 1):
        scalars = rule.scalars(tensors, torch.tensor(step, dtype=torch.float64))
        weight, slots = training.apply(rule, scalars, weight, gradient, slots)
    return weight, slots


ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}
DECAY = {"weight_decay": True}
DECOUPLED = {"weight_decay": True, "decoupled": True}
AGAINST_TORCH = {
    "sgd": (training.SGD(), {"lr": 0.01}, torch.optim.SGD, {}),
    "nesterov": (
        training.SGD(momentum=True, nesterov=True, **DECAY),
        {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1},
        torch.optim.SGD,
        {"momentum": 0.9, "nesterov": True},
    ),
    "asgd": (training.ASGD(), {"lr": 0.01, "lambd": 1e-4, "alpha": 0.75, "t0": 3}, torch.optim.ASGD, {"t0": 3}),
    "adam": (training.Adam(**DECAY), ADAM, torch.optim.Adam, {}),
    "amsgrad": (training.Adam(amsgrad=True, **DECOUPLED), ADAM, torch.optim.AdamW, {"amsgrad": True}),
    "adamax": (training.AdaMax(**DECAY), ADAM, torch.optim.Adamax, {}),
    "nadam": (training.NAdam(**DECAY), ADAM | {"momentum_decay": 4e-3}, torch.optim.NAdam, {}),
    "radam": (training.RAdam(**DECAY), ADAM, torch.optim.RAdam, {}),
    "rmsprop": (
        training.RMSprop(momentum=True, centered=True),
        {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "momentum": 0.5},
        torch.optim.RMSprop,
        {"momentum": 0.5, "centered": True},
    ),
    "adagrad": (
        training.AdaGrad(),
        {"lr": 0.01, "eps": 1e-10, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
        torch.optim.Adagrad,
        {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    ),
    "adadelta": (training.AdaDelta(), {"lr": 0.01, "rho": 0.9, "eps": 1e-6}, torch.optim.Adadelta, {}),
    "rprop": (
        training.Rprop(),
        {"lr": 0.01, "shrink": 0.5, "grow": 1.2, "min_step": 1e-6, "max_step": 50},
        torch.optim.Rprop,
        {},
    ),
    "adafactor": (
        training.Adafactor(**DECOUPLED),
        {"lr": 0.01, "weight_decay": 0.1, "beta2_decay": -0.8, "eps1": 2.0**-23, "eps2": 1e-3, "d": 1.0},
        torch.optim.Adafactor,
        {},
    ),
}


@pytest.mark.parametrize("shape", [(), (7,), (5, 3)])
@pytest.mark.parametrize("name", AGAINST_TORCH)
def test_rule_and_its_slots_follow_torch(name, shape):
    rule, values, optimizer_class, arguments = AGAINST_TORCH[name]
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(10, *shape)
    expected = start.clone().requires_grad_()
    decay = {"weight_decay": values["weight_decay"]} if rule.weight_decay else {}
    optimizer = optimizer_class([expected], lr=0.01, **arguments, **decay)
    for gradient in gradients:
        expected.grad = gradient.clone()
        optimizer.step()

    weight, slots = run(rule, values, start, gradients)

    torch.testing.assert_close(weight, expected.detach())
    for slot, value in slots.items():
        torch.testing.assert_close(value, optimizer.state[expected][slot])


@pytest.mark.parametrize("shape", [(6, 4), (4, 6)])
def test_muon_follows_torch(shape):
    torch.manual_seed(0)
    start, gradient = torch.randn(shape), torch.randn(shape)
    expected = start.clone().requires_grad_()
    expected.grad = gradient.clone()
    torch.optim.Muon([expected], lr=0.01).step()
    values = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.95, "eps": 1e-7}
    torch.testing.assert_close(run(training.Muon(**DECOUPLED), values, start, [gradient])[0], expected.detach())


def test_sgd_damps_its_first_step():
    rule, values = training.SGD(momentum=True, dampening=True), {"lr": 1.0, "momentum": 0.5, "dampening": 0.75}
    weight, _ = run(rule, values, torch.zeros(1), torch.ones(2, 1))
    assert weight.item() == -(0.25 + 0.375)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype):
    x = torch.tensor([1.0001, -0.3337, 1.9999, 3e-6, -1e-8, 1234.5])
    noise = (torch.arange(4096.0)[:, None] + 0.5) / 4096
    rounded = training.round_stochastically(x.expand(4096, -1).contiguous(), dtype, noise).double()
    gap = rounded.amax(0) - rounded.amin(0)
    assert torch.equal(torch.nextafter(rounded.amin(0).to(dtype), rounded.amax(0).to(dtype)), rounded.amax(0).to(dtype))
    assert ((rounded.mean(0) - x).abs() <= gap / 4096).all()


def test_stochastic_rounding_keeps_exact_and_special_values():
    x = torch.tensor([0.0, 1.0, -2.5, 65504.0, float("inf"), -float("inf"), float("nan")])
    for noise in (0.0, 0.99999994):
        rounded = training.round_stochastically(x, torch.float16, torch.full_like(x, noise))
        torch.testing.assert_close(rounded, x.half(), rtol=0, atol=0, equal_nan=True)


def test_loss_scale_halves_on_overflow_and_grows_after_clean_steps():
    scale, clean = training.adapt_loss_scale(torch.tensor(8.0), torch.tensor(5), torch.tensor(False))
    assert (scale, clean) == (4, 0)
    for _ in range(32):
        scale, clean = training.adapt_loss_scale(scale, clean, torch.tensor(True))
    assert (scale, clean) == (8, 0)
