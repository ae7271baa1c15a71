"""Trace a function or a module, and whatever tensors it reaches for, into a plan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ipu_dynamo import training
from ipu_dynamo.compiler import capture
from ipu_dynamo.estimation.surroundings import StandIns, Surroundings, naming_modules
from ipu_dynamo.plan import Compute, Plan, Receive, Send, State, Stream
from ipu_dynamo.recurrent import RecurrentLoops
from ipu_dynamo.torch_internals import pytree, reparametrize_module

OPTIMIZERS: dict[str, training.Rule] = {
    "sgd": training.SGD(),
    "momentum": training.SGD(momentum=True),
    "adam": training.Adam(),
    "adamw": training.Adam(weight_decay=True, decoupled=True),
    "lamb": training.Lamb(weight_decay=True, decoupled=True),
    "rmsprop": training.RMSprop(),
}


def plan_of(function: Callable[..., Any], inputs: Sequence[Any], optimizer: str | None = None) -> Plan:
    """Inputs stream in and results out. Weights, and inputs that are written to, stay on the device."""
    if not callable(function):
        raise TypeError(f"Expected a function or a module to estimate, not {type(function).__name__}.")
    if optimizer is not None and (not isinstance(optimizer, str) or optimizer not in OPTIMIZERS):
        raise ValueError(f"optimizer must be one of {', '.join(map(repr, OPTIMIZERS))}, not {optimizer!r}.")
    surroundings = Surroundings(function, inputs)
    while True:
        known = len(surroundings.tensors)
        try:
            compute, variables = _trace(function, inputs, surroundings, OPTIMIZERS[optimizer] if optimizer else None)
        except Exception:
            if len(surroundings.tensors) == known:
                raise
        # A tensor that is first met while tracing gets a makeshift stand-in, so the trace must be made again.
        if len(surroundings.tensors) == known:
            return _plan(compute, variables, streamed=surroundings.arguments)


def _trace(
    function: Callable[..., Any], inputs: Sequence[Any], surroundings: Surroundings, rule: training.Rule | None
) -> tuple[Compute, dict[str, Tensor]]:
    variables = dict(surroundings.tensors)
    weights = [
        name for name, tensor in variables.items() if tensor.requires_grad and name not in surroundings.arguments
    ]
    slots = {name: _slots(rule, variables[name]) for name in weights} if rule else {}
    variables |= {f"{name}.{slot}": value for name in slots for slot, value in slots[name].items()}
    if rule:
        variables |= {f"optimizer.{name}": torch.empty(()) for name in ("step", *rule.hyperparameters)}

    def call(live: dict[str, Tensor]) -> dict[str, Tensor]:
        stand_ins = StandIns(surroundings, live)
        with ExitStack() as stack:
            for module in surroundings.modules.values():
                own = dict([*module.named_parameters(), *module.named_buffers()])
                stack.enter_context(reparametrize_module(module, stand_ins.replace(own), tie_weights=True))
            with naming_modules(surroundings.modules), RecurrentLoops(), stand_ins:
                returned = function(*stand_ins.replace(inputs))
        results = [leaf for leaf in pytree.tree_leaves(stand_ins.replace(returned)) if isinstance(leaf, Tensor)]
        writes = {f"result {position}": result for position, result in enumerate(results)}
        if rule:
            return writes | _update(rule, _loss(results), live, {name: list(slots[name]) for name in weights})
        leaves = {name: tensor for name, tensor in live.items() if tensor.is_leaf}
        return writes | {f"{name}.grad": tensor.grad for name, tensor in leaves.items() if tensor.grad is not None}

    return capture(call, variables), variables


def _slots(rule: training.Rule, weight: Tensor) -> dict[str, Tensor]:
    return rule.initial_slots(weight, dict.fromkeys(rule.hyperparameters, 0.0))


def _loss(results: Sequence[Tensor]) -> Tensor:
    losses = [result for result in results if result.dim() == 0 and result.requires_grad]
    if not losses:
        raise ValueError("To estimate a training step, return the loss: a scalar that depends on the model's weights.")
    return losses[-1]


def _update(
    rule: training.Rule, loss: Tensor, live: Mapping[str, Tensor], slots: Mapping[str, Sequence[str]]
) -> dict[str, Tensor]:
    if not slots:
        raise ValueError("To estimate a training step, the model needs a parameter that requires a gradient.")
    gradients = torch.autograd.grad(loss, [live[name] for name in slots], allow_unused=True)
    writes = {}
    with torch.no_grad():
        values = {name: live[f"optimizer.{name}"] for name in rule.hyperparameters}
        scalars = rule.scalars(values, live["optimizer.step"])
        for name, gradient in zip(slots, gradients):
            if gradient is not None:
                before = {slot: live[f"{name}.{slot}"] for slot in slots[name]}
                writes[name], after = training.apply(rule, scalars, live[name], gradient, before)
                writes |= {f"{name}.{slot}": value for slot, value in after.items()}
    return writes


def _plan(compute: Compute, variables: Mapping[str, Tensor], streamed: Sequence[str]) -> Plan:
    placeholders = compute.graph.graph.find_nodes(op="placeholder")
    received = [
        name
        for name, node in zip(compute.reads, placeholders)
        if name in streamed and node.users and name not in compute.writes
    ]
    results = compute.results()
    sent = [name for name in results if name.startswith("result ")]
    kept = {name: tensor for name, tensor in {**results, **variables}.items() if name not in (*received, *sent)}
    return Plan(
        {name: State(tuple(t.shape), t.dtype, frozen=name not in results) for name, t in kept.items()},
        [
            *(Receive(_stream(name, variables[name]), name) for name in received),
            compute,
            *(Send(name, _stream(name, results[name])) for name in sent),
        ],
    )


def _stream(name: str, tensor: Tensor) -> Stream:
    return Stream(name, tuple(tensor.shape), tensor.dtype)
