"""A traced program as plain data: numbers, strings, tensors and tagged lists, which load without running code.

An object of one of the user's own classes, among a model's arguments or results, is the one thing that is pickled.
"""

import io
import operator
import pickle
from collections import OrderedDict
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.plan import Compute
from ipu_dynamo.torch_internals import FakeTensorMode, HigherOrderOperator, OpOverload
from poptorch import _option_groups as groups
from poptorch import _strategies as strategies
from poptorch import _trees as trees
from poptorch import enums
from poptorch._batching import Batching
from poptorch._torch_internals import is_traced
from poptorch._traced import Spec, Traced
from poptorch.options import Options

_RECORDS = (
    *(Traced, Compute, Batching, Spec),
    *(trees.Leaf, trees.Constant, trees.Items, trees.Fields, trees.Instance, trees.Parsed),
    *(strategies.Stage, strategies.Phase, strategies.PipelinedExecution, strategies.ShardedExecution),
    *(strategies.SerialPhasedExecution, strategies.ParallelPhasedExecution),
    *(Options, groups._TrainingOptions, groups._PrecisionOptions, groups._DistributedOptions, groups._JitOptions),
    *(groups._TensorLocationOptions, groups._PopartOptions, groups.TensorLocationSettings),
)
_SEQUENCES = (tuple, list, set, frozenset, torch.Size)
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_RECORDS, *_SEQUENCES, dict, OrderedDict, *(getattr(enums, name) for name in enums.__all__))
}
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


def encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str, complex):
        return value
    if is_traced(value):
        return ["fake", list(value.shape), list(value.stride()), encode(value.dtype)]
    if isinstance(value, Tensor):
        return ["tensor", value.detach().clone()]
    if isinstance(value, fx.Node):
        return ["node", value.name]
    if isinstance(value, fx.GraphModule):
        return ["graph", [_encode_node(node, value) for node in value.graph.nodes]]
    if isinstance(value, OpOverload):
        return ["operator", *str(value).split(".")]
    if isinstance(value, HigherOrderOperator):
        return ["operator", "higher_order", value.name()]
    if value is operator.getitem:
        return ["getitem"]
    if isinstance(value, _TORCH_CONSTANTS):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, type) and value in _CLASSES.values():
        return ["class", value.__name__]
    if isinstance(value, Enum) and _CLASSES.get(type(value).__name__) is type(value):
        return ["enum", type(value).__name__, value.name]
    for kind in type(value).__mro__:  # A subclass of Options, or FX's own list, is stored as its base.
        if kind in _RECORDS:
            return ["record", kind.__name__, encode(vars(value))]
        if kind in _SEQUENCES and (kind is type(value) or type(value).__module__.startswith("torch.fx")):
            return ["sequence", kind.__name__, [encode(item) for item in value]]
    if type(value) in (dict, fx.immutable_collections.immutable_dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    return ["pickle", _pickled(value)]


def _encode_node(node: fx.Node, owner: fx.GraphModule) -> list:
    target = getattr(owner, str(node.target)) if node.op == "get_attr" else node.target
    meta = {key: node.meta[key] for key in ("val", "notes", "source") if key in node.meta}
    return [node.op, node.name, *map(encode, (target, node.args, node.kwargs, meta))]


class Decoder:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._nodes: dict[str, fx.Node] = {}

    def decode(self, data: Any) -> Any:
        match data:
            case ["fake", shape, strides, dtype]:
                with self._mode:
                    return torch.empty_strided(shape, strides, dtype=self.decode(dtype))
            case ["tensor", tensor]:
                return tensor
            case ["node", name]:
                return self._nodes[name]
            case ["graph", nodes]:
                return self._graph(nodes)
            case ["operator", "higher_order", name]:
                return _only(getattr(torch.ops.higher_order, name), HigherOrderOperator)
            case ["operator", namespace, name, overload]:
                return _only(getattr(getattr(getattr(torch.ops, namespace), name), overload), OpOverload)
            case ["getitem"]:
                return operator.getitem
            case ["torch", name]:
                return _only(getattr(torch, name), _TORCH_CONSTANTS)
            case ["device", name]:
                return torch.device(name)
            case ["class", name]:
                return _CLASSES[name]
            case ["enum", name, member]:
                return _CLASSES[name][member]
            case ["record", name, attributes]:
                record = object.__new__(_CLASSES[name])
                vars(record).update(self.decode(attributes))
                return record
            case ["sequence", name, items]:
                return _CLASSES[name](map(self.decode, items))
            case ["dict", items]:
                return {self.decode(key): self.decode(item) for key, item in items}
            case ["pickle", tensor]:
                return _unpickled(tensor)
            case list():
                raise ValueError(f"unknown entry {data!r:.60}")
        return data

    def _graph(self, nodes: list) -> fx.GraphModule:
        outer, self._nodes = self._nodes, {}
        graph, owner = fx.Graph(), torch.nn.Module()
        for op, name, *fields in nodes:
            target, args, kwargs, meta = map(self.decode, fields)
            # FX writes names into Python source, so none of them comes from the file.
            if op in ("placeholder", "get_attr"):
                attribute, target = target, f"{op}_{len(self._nodes)}"
                setattr(owner, target, attribute)
            elif op not in ("call_function", "output") or not all(map(str.isidentifier, kwargs)):
                raise ValueError(f"unknown node {name!r:.60}")
            self._nodes[name] = graph.create_node(op, target, args, kwargs)
            self._nodes[name].meta.update(meta)
        self._nodes = outer
        return fx.GraphModule(owner, graph)


def _only(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{value!r:.60} is out of place")
    return value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # An object that only lends its structure may still hold the stand-ins that it was traced with.
        return (torch.empty, (0,)) if is_traced(value) else NotImplemented


def _pickled(value: Any) -> Tensor:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(value)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)
