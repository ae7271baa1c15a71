"""A short way from Dynamo's graph to ATen ops, for graphs that only compute new tensors from their inputs.

AOT autograd runs a graph twice, under several modes, to learn of gradients, writes and aliases. Where there are none,
one run that notes each op gives the same graph in a fraction of the time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ipu_dynamo.capture.replacements import attention, extremes, grids, resizing
from ipu_dynamo.ir.nodes import storage_owner
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.ir.provenance import input_names
from ipu_dynamo.passes.simplify import remove_dead_code
from ipu_dynamo.torch_internals import (
    FakeTensor,
    LazyGraphModule,
    OpOverload,
    TorchDispatchMode,
    is_composite,
    only_logs,
    pytree,
    retracing,
    schema,
    was_written,
)

aten = torch.ops.aten

_PLAIN_FUNCTIONS = (
    getattr,
    *attention.REPLACEMENTS.values(),
    *extremes.REPLACEMENTS.values(),
    grids.affine_grid,
    resizing.interpolate,
)
_PROVENANCE = ("stack_trace", "nn_module_stack")


class _NotSimple(Exception):
    pass


def has_plain_tensors(module: fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Whether Dynamo's graph takes and returns nothing but ordinary tensors."""
    results = pytree.tree_leaves(module.graph.output_node().args)
    return all(type(value) in (Tensor, nn.Parameter) for value in example_inputs) and all(
        isinstance(node, fx.Node) and type(node.meta.get("example_value")) is FakeTensor for node in results
    )


def retrace(
    module: fx.GraphModule, example_inputs: Sequence[Any], table: Mapping[OpOverload, Callable]
) -> fx.GraphModule | None:
    """Dynamo's graph in ATen ops, decomposed by `table`. None if it is a case for AOT autograd."""
    nodes = [node for node in module.graph.nodes if node.op != "output" and not only_logs(node)]
    if not example_inputs or not has_plain_tensors(module, example_inputs) or not all(map(_is_simple, nodes)):
        return None
    recorder = _Recorder(table)
    try:
        results = recorder.run(module.graph)
    except _NotSimple:
        return None
    owners = [storage_owner(result) for result in results]
    if len(set(owners)) < len(owners) or any(owner.op != "call_function" for owner in owners):
        return None
    recorder.graph.output(results)
    remove_dead_code(recorder.graph)
    return recorder.module


def _is_simple(node: fx.Node) -> bool:
    """Whether it gives tensors of fixed shapes. Nodes that switch modes, such as autocast, give none."""
    values = pytree.tree_leaves(node.meta.get("example_value"))
    if not values or not (node.op in ("placeholder", "call_method") or _calls_pytorch(node)):
        return False
    return all(
        type(value) is FakeTensor
        and value.layout == torch.strided
        and all(type(size) is int for size in (*value.shape, *value.stride(), value.storage_offset()))
        and not (value.requires_grad and torch.is_grad_enabled())
        and not was_written(value)
        for value in values
    )


def _calls_pytorch(node: fx.Node) -> bool:
    """Whether it calls one of torch's functions. Others, such as our loops, behave differently outside `make_fx`."""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_known = package in ("torch", "_operator") or node.target in _PLAIN_FUNCTIONS
    return node.op == "call_function" and is_known


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True  # so that they arrive here, to be turned down

    def __init__(self, table: Mapping[OpOverload, Callable]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.module = LazyGraphModule({}, self.graph)
        self._table = table
        self._nodes: dict[int, fx.Node] = {}  # by the tensor's id; the node keeps the tensor alive
        self._provenance: dict[str, Any] = {}

    def run(self, source: fx.Graph) -> list[fx.Node]:
        values = {node: node.meta["example_value"] for node in source.find_nodes(op="placeholder")}
        for (node, value), name in zip(values.items(), input_names(source)):
            self._provenance = {"name": name}
            self._bind(self.graph.placeholder(node.name), value)
        if len(self._nodes) < len(values):
            raise _NotSimple
        with retracing(value.fake_mode), self:
            for node in source.nodes:
                if node.op in ("call_function", "call_method"):
                    self._provenance = {key: node.meta[key] for key in _PROVENANCE if key in node.meta}
                    values[node] = _call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        return [self._node_of(values[node]) for node in pytree.tree_leaves(source.output_node().args)]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        if not _is_pure(op):
            raise _NotSimple
        rewrite = op.decompose if is_composite(op) else self._table.get(op)
        if rewrite is not None:
            with self:
                result = rewrite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if op is aten.lift_fresh.default:
            self._add_constant(args[0])
            op = aten.lift_fresh_copy.default
        operands = fx.node.map_aggregate((args, kwargs), lambda x: self._node_of(x) if isinstance(x, Tensor) else x)
        result = op(*args, **kwargs)
        self._bind(self.graph.call_function(op, *operands), result)
        return result

    def _add_constant(self, tensor: Tensor) -> None:
        if isinstance(tensor, FakeTensor):
            raise _NotSimple
        name = f"constant{len(self._nodes)}"
        self.module.register_buffer(name, tensor)
        self._bind(self.graph.get_attr(name), tensor)

    def _bind(self, node: fx.Node, value: Any) -> None:
        node.meta.update(self._provenance, val=value)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, (tuple, list)):
            for position, item in enumerate(value):
                self._bind(self.graph.call_function(operator.getitem, (node, position)), item)
        elif value is not None:
            raise _NotSimple

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            raise _NotSimple
        return self._nodes[id(tensor)]


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _is_pure(op: Any) -> bool:
    """Whether the op's results are tensors that follow from its operands' elements, and are all that it does."""
    return (
        isinstance(op, OpOverload)
        and (op.namespace in ("aten", "prims") or op is ops.interpolate.default)
        and not schema(op).is_mutable
        and torch.Tag.data_dependent_output not in op.tags
        and "as_strided" not in op.__name__
    )
