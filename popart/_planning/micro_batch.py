"""The computation on one micro-batch: the model, and in training its gradients."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ipu_dynamo.capture.control_flow.guarding import guard_gradients
from ipu_dynamo.frontend.ops.elements import to_int32
from ipu_dynamo.ir.plan import Compute, Spec
from ipu_dynamo.ir.provenance import annotate
from ipu_dynamo.training.recomputation import recompute
from ipu_dynamo.training.variables import LOSS_SCALE
from popart import _names as names
from popart._data_flow import DataFlow
from popart._enums import DataType, SyntheticDataMode
from popart._errors import popart_exception
from popart._importer.element_types import cast, narrowed, storage, to_transport, transport
from popart._importer.interpreter import GraphScope
from popart._importer.values import TraceContext, Value, constant
from popart._options import SessionOptions
from popart._planning.model import Model
from popart._planning.variables import Tensors, anchored, capture_what_is_read, gradient, received, stand_in, stored
from popart._tensor_info import TensorInfo, data_type

# Constant weights with at most this many elements are compiled into the program. Most are shapes, axes or scales.
_LARGEST_INLINED = 8


@dataclass
class MicroBatch:
    """Captures the step, and keeps what tracing it reveals."""

    model: Model
    flow: DataFlow
    options: SessionOptions
    context: TraceContext
    loss: str | None = None
    # The floating weights. Those that turn out to have a gradient are `trained`.
    trainable: Mapping[str, Spec] = field(default_factory=dict)
    infos: dict[str, TensorInfo] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)

    def capture(self) -> Compute:
        compute = capture_what_is_read(self._step, self._stand_ins())
        if LOSS_SCALE in compute.reads:
            guard_gradients(compute.graph, seeds=[compute.reads.index(LOSS_SCALE)])
        recompute(compute, weights=set(compute.reads) - set(map(received, self.model.inputs)))
        return compute

    def host_type(self, element_type: DataType) -> DataType:
        return narrowed(element_type) if self.options.enableSupportedDataTypeCasting else element_type

    def _stand_ins(self) -> Tensors:
        variables = {}
        for name, info in self.model.inputs.items():
            variables[received(name)] = stand_in(self.model.shapes[name], transport(self.host_type(info.dataType())))
        for name in self.model.weights:
            array, trainable = self.model.initializers[name], name in self.trainable
            variables[stored(name)] = stand_in(array.shape, storage(data_type(array.dtype)), trainable)
        return variables | ({LOSS_SCALE: stand_in((), torch.float32)} if self.context.training else {})

    def _step(self, variables: Tensors) -> Tensors:
        with torch.set_grad_enabled(self.context.training):
            values = self._forward(variables)
        writes = {stored(name): tensor for name, tensor in self.context.updates.items()}
        visible = dict(self.context.updates)
        if self.context.training:
            gradients = self._backward(values, variables[LOSS_SCALE])
            visible |= {names.GRADIENT + name: tensor for name, tensor in gradients.items()}
            self.trained = [name for name in self.trainable if name in gradients and stored(name) not in writes]
            writes |= {gradient(name): gradients[name] for name in self.trained}
        return writes | self._publish({**values, **{name: Value.of(tensor) for name, tensor in visible.items()}})

    def _forward(self, variables: Tensors) -> Mapping[str, Value]:
        scope, mode = GraphScope(self.context), self.options.syntheticDataMode
        for name, info in self.model.inputs.items():
            data = variables[received(name)] if mode == SyntheticDataMode.Off else _made_up(info, mode)
            scope.bind(name, Value(cast(data, info.dataType()), info.dataType()))
        fixed = not self.context.training and self.options.constantWeights
        for name in self.model.weights:
            array = self.model.initializers[name]
            is_number = name in self.model.literals or (fixed and array.size <= _LARGEST_INLINED)
            if is_number and name not in self.model.layouts:
                self.context.baked.add(name)
                scope.bind(name, constant(np.asarray(array)))
            else:
                scope.bind(name, Value(variables[stored(name)], data_type(array.dtype), weight=name))
        scope.run(self.model.nodes)
        if varying := self.context.baked.intersection(self.model.layouts):
            raise popart_exception(f"The weight {min(varying)!r} decides a shape, so all replicas must share it.")
        return scope.values

    def _backward(self, values: Mapping[str, Value], loss_scale: Tensor) -> Tensors:
        if self.loss is None or self.loss not in values:
            raise popart_exception(f"The loss {self.loss!r} is not a tensor of the model.")
        if values[self.loss].irregularity:
            raise popart_exception(f"The loss {self.loss!r} {values[self.loss].irregularity}.")
        loss = values[self.loss].tensor
        if loss.numel() != 1:
            raise popart_exception(
                f"The loss {self.loss!r} has the shape {list(loss.shape)}, and must be one number. "
                "Reduce it, for instance with aiGraphcore.identityloss."
            )
        sources = {
            name: values[name].tensor
            for name in [*self.trainable, *sorted(self.context.watched)]
            if name in values and values[name].tensor.requires_grad
        }
        if not sources or not loss.requires_grad:
            return {}
        seed = loss_scale.to(loss.dtype).expand_as(loss)
        with annotate(phase="backward"):
            found = torch.autograd.grad(loss, list(sources.values()), seed, allow_unused=True)
        return {name: tensor for name, tensor in zip(sources, found) if tensor is not None}

    def _publish(self, values: Mapping[str, Value]) -> Tensors:
        """Note every tensor's type and shape, and give the anchors among them as the host will receive them."""
        for name in self.flow.anchors():
            if name in values and values[name].irregularity:
                raise popart_exception(f"The anchor {name!r} {values[name].irregularity}.")
        values = {name: value for name, value in values.items() if not value.irregularity}
        types = {name: self.host_type(value.type) for name, value in values.items()}
        self.infos |= {name: TensorInfo(types[name], value.info.shape()) for name, value in values.items()}
        return {anchored(name): _for_host(values[name], types[name]) for name in self.flow.anchors() if name in values}


def _for_host(value: Value, host_type: DataType) -> Tensor:
    x = value.traced().detach()
    return to_int32(x) if (value.type, host_type) == (DataType.INT64, DataType.INT32) else to_transport(x, host_type)


def _made_up(info: TensorInfo, mode: SyntheticDataMode) -> Tensor:
    dtype = transport(narrowed(info.dataType()))
    if mode == SyntheticDataMode.Zeros:
        return torch.zeros(info.shape(), dtype=dtype)
    if dtype == torch.bool:
        return torch.rand(info.shape()) < 0.5
    if mode == SyntheticDataMode.RandomNormal:
        return torch.randn(info.shape())
    if dtype.is_floating_point:
        return torch.rand(info.shape())
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, info.shape())
