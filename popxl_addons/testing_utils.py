"""Run one module by itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import popxl
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_load, host_store

__all__ = ["TensorInput", "run_module"]


@dataclass
class TensorInput:
    """An argument of `run_module` that becomes a tensor."""

    data: Any
    dtype: popxl.dtype | None = None


def run_module(
    module: Module, *args: Any, weights: Callable[[NamedTensors], Mapping[Any, Any]] | None = None, **kwargs: Any
) -> tuple[np.ndarray, ...]:
    """The module's outputs. `weights` maps its new variables to the data that they are to have."""
    ir, feeds = popxl.Ir(), {}

    def loaded(value: Any) -> Any:
        if not isinstance(value, TensorInput):
            return value
        data, stream, tensor = host_load(value.data, value.dtype)
        feeds[stream] = data
        return tensor

    with ir.main_graph:
        args, kwargs = tuple(map(loaded, args)), {name: loaded(value) for name, value in kwargs.items()}
        factories, graph = module.create_graph(*args, **kwargs)
        variables = factories.init()
        streams = [host_store(t) for t in graph.bind(variables).call(*module._tensor_arguments(args, kwargs))]
    session = popxl.Session(ir)
    session.write_variables_data(weights(variables) if weights else {})
    with session:
        outputs = session.run(feeds)
    return tuple(outputs[stream] for stream in streams)
