"""A graph and its gradient as one trace, in which every tensor of the graph can be found again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from ipu_dynamo.capture import control_flow
from ipu_dynamo.capture.control_flow.guarding import guard_gradients
from ipu_dynamo.capture.functionalize import capture
from ipu_dynamo.ir.provenance import annotate
from popxl._lowering.flatten import Flattener, Invocation
from popxl._lowering.statements import (
    AssignStatement,
    CellValues,
    CellView,
    ChoiceStatement,
    LoopStatement,
    Statement,
    TransferStatement,
    needed,
    walk,
    written,
)
from popxl._operations import CallOp, JoinOp, LiteralOp, LoopOp, ViewOp
from popxl._program import Operation, Tensor
from popxl.graph import Graph
from popxl.transforms._connections import ExpectedConnectionType, GradGraphInfo


@dataclass(frozen=True)
class TensorOrigin:
    """A tensor, the calls that lead to its graph, and the operation that makes it unless it is an input."""

    tensor: Tensor
    path: tuple[CallOp, ...] = ()
    op: Operation | None = None


class _MarkingFlattener(Flattener):
    """Records each tensor's value as it is made, and ties calls to the gradient graphs that are supplied for them."""

    def __init__(self, supplied: Mapping[Graph, GradGraphInfo]) -> None:
        super().__init__()
        self.supplied, self.outermost = supplied, self.statements
        self.values: list[tuple[TensorOrigin, torch.Tensor]] = []

    def mark(self, origin: TensorOrigin, place: CellView) -> None:
        def record(value: torch.Tensor) -> list[torch.Tensor]:
            self.values.append((origin, value))
            return []

        if self.statements is self.outermost and not place.views and not place.cell.parts:
            self.statements.append(AssignStatement(record, [place], []))

    def run(self, ops: Sequence[Operation], scope: Invocation) -> None:
        for op in ops:
            if isinstance(op, LoopOp):
                raise NotImplementedError(f"{scope.graph} is serialised or pipelined. Differentiate it before that.")
            super().run([op], scope)
            if not isinstance(op, (LiteralOp, ViewOp, JoinOp)):
                for output in op.outputs:
                    self.mark(TensorOrigin(output, scope.path, op), scope.places[output])

    def inline(self, call: CallOp, arguments: Sequence[CellView], scope: Invocation) -> list[CellView]:
        graph, info = call.graph, self.supplied.get(call.graph)
        if info is None:
            if graph._has_own_gradient:
                raise ValueError(f"{graph} has a gradient of its own. Pass that in `called_graphs_grad_info`.")
            return super().inline(call, arguments, scope)
        before = [self.new_place(inner) for inner in graph.inputs]
        self.copy(arguments, before)
        results = super().inline(call, arguments, scope)
        tied = [self.new_place(inner) for inner in graph.outputs]
        self.statements.append(AssignStatement(partial(_SuppliedGradient.apply, info), before + results, tied))
        return tied


class _SuppliedGradient(torch.autograd.Function):
    """Takes the inputs and outputs of a call, and gives the outputs. Its backward pass runs the gradient graph."""

    @staticmethod
    def forward(context: Any, info: GradGraphInfo, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if len(info.graph.inputs) != len(info.expected_inputs):
            raise ValueError(f"{info.graph} has inputs of its own, such as accumulators, so it cannot be supplied.")
        context.info, context.values = info, values
        return tuple(value.clone() for value in values[len(info.forward_graph.inputs) :])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        info, forward = context.info, context.info.forward_graph
        given = [
            context.values[(forward.inputs + forward.outputs).index(connection.fwd_tensor)]
            if connection.connection_type is ExpectedConnectionType.Fwd
            else gradients[forward.outputs.index(connection.fwd_tensor)]
            for connection in info.expected_inputs
        ]
        found = dict(zip(info.outputs, _evaluate(info.graph, given)))
        return None, *(found.get(tensor) for tensor in forward.inputs), *(None for _ in forward.outputs)


def _evaluate(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    flattener = Flattener()
    scope = Invocation(graph, {tensor: flattener.new_place(tensor) for tensor in graph.inputs})
    memory = CellValues({scope.places[tensor].cell: value for tensor, value in zip(graph.inputs, inputs)})
    flattener.run(graph._ops, scope)
    if flattener.buffers or any(isinstance(statement, TransferStatement) for statement in walk(flattener.statements)):
        raise NotImplementedError(f"{graph} uses a stream or a buffer, so it cannot be supplied as a gradient.")
    _run(flattener.statements, memory)
    return [memory.read(scope.places[tensor]) for tensor in graph.outputs]


def _run(statements: Sequence[Statement], memory: CellValues) -> None:
    """Trace the statements. Transfers are skipped, since `memory` already has a placeholder for each load."""
    for statement in statements:
        if isinstance(statement, AssignStatement):
            memory.assign(statement)
        elif isinstance(statement, (LoopStatement, ChoiceStatement)):
            _run_nested(statement, memory)


def _run_nested(statement: LoopStatement | ChoiceStatement, memory: CellValues) -> None:
    in_both = (
        set(written(statement.then)) & set(written(statement.otherwise))
        if isinstance(statement, ChoiceStatement)
        else ()
    )
    cells = [cell for cell in written([statement]) if cell in memory or cell in in_both]

    def body_of(statements: Sequence[Statement]) -> Callable[..., list[torch.Tensor]]:
        def body(*carried: torch.Tensor) -> list[torch.Tensor]:
            inner = CellValues(memory | dict(zip(cells, carried)))
            _run(statements, inner)
            return [inner[cell] for cell in cells]

        return body

    if isinstance(statement, LoopStatement):
        results = control_flow.repeat(statement.count, body_of(statement.body), [memory[cell] for cell in cells])
    else:
        results = control_flow.cond(memory[statement.condition], body_of(statement.then), body_of(statement.otherwise))
    memory.update(zip(cells, results))


class JointTrace:
    """`module` computes `gradients` from `seeds`, the outputs' gradients. `origins` maps its nodes to PopXL tensors."""

    def __init__(
        self,
        graph: Graph,
        provided: Sequence[Tensor],
        required: Sequence[Tensor],
        supplied: Mapping[Graph, GradGraphInfo],
    ) -> None:
        flattener = _MarkingFlattener(supplied)
        self.modified = flattener.modified
        scope = Invocation(graph, {tensor: flattener.new_place(tensor) for tensor in graph.inputs})
        for tensor in graph.inputs:
            flattener.mark(TensorOrigin(tensor), scope.places[tensor])
        flattener.run(graph._ops, scope)
        targets = [scope.places[tensor].cell for tensor in required]
        seeds = [flattener.new_place(tensor).cell for tensor in provided]
        cells = dict.fromkeys([*seeds, *needed(flattener.statements)])

        def joint(variables: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            memory = CellValues({cell: variables[cell.name] for cell in cells})
            _run(flattener.statements, memory)
            outputs = [memory.read(scope.places[tensor]) for tensor in provided]
            with annotate(phase="backward"):
                gradients = _pull_back(outputs, *([variables[cell.name] for cell in side] for side in (seeds, targets)))
            values = [value for _, value in flattener.values]
            return {f"result {position}": value for position, value in enumerate(gradients + values)}

        variables = {cell.name: cell.meta(cell in targets and cell.dtype.is_floating_point) for cell in cells}
        self.module = capture(joint, variables).graph
        guard_gradients(self.module, seeds=range(len(seeds)))
        results: list[fx.Node] = list(self.module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.seeds = self.module.graph.find_nodes(op="placeholder")[: len(seeds)]
        self.gradients = results[: len(required)]
        self.origins: dict[fx.Node, TensorOrigin] = {}
        for node, (origin, _) in zip(results[len(required) :], flattener.values):
            self.origins.setdefault(node, origin)

    @staticmethod
    def is_backward_effect(node: fx.Node) -> bool:
        return node.op == "call_function" and node.is_impure() and node.meta.get("notes", {}).get("phase") == "backward"


def _pull_back(
    outputs: list[torch.Tensor], seeds: list[torch.Tensor], inputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The vector-Jacobian product. An input that no gradient reaches gets zeros."""
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]
    live = [tensor for tensor in inputs if tensor.requires_grad]
    found: dict[int, torch.Tensor | None] = {}
    if pairs:
        roots, gradients = zip(*pairs)
        found = dict(zip(map(id, live), torch.autograd.grad(roots, live, gradients, allow_unused=True)))
    return [torch.zeros(t.shape, dtype=t.dtype) if (g := found.get(id(t))) is None else g for t in inputs]
