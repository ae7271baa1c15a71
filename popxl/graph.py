"""A graph: a list of operations, which stays open until a session is made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from popxl import dtypes
from popxl._operations import Block, Literal, Op
from popxl._values import Tensor, TensorSpec
from popxl.context import enter_graph, get_current_graph, leave_graph

if TYPE_CHECKING:
    from popxl.ir import Ir

__all__ = ["Graph"]


class Names:
    """Hands out names that differ from all earlier ones."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        self._uses[wanted] += 1
        return wanted if self._uses[wanted] == 1 else self.unique(f"{wanted}_{self._uses[wanted] - 1}")


class Graph:
    """Made by an `Ir`. Operations that are created inside `with graph:` are added to it, and run in that order."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name, self.id = ir, name, ir._names.unique(name)
        self._names = Names()
        self._tensors: list[Tensor] = []
        self._ops: list[Op] = []
        self._inputs: list[Tensor] = []
        self._by_ref_inputs: set[Tensor] = set()
        self._outputs: list[Tensor] = []
        # The outputs that exist only for a gradient graph to read.
        self._activations: set[Tensor] = set()
        # Whether its gradient is written by hand, so that differentiating its operations would be a mistake.
        self._has_own_gradient = False

    def __repr__(self) -> str:
        return f"Graph[{self.id}]"

    def __enter__(self) -> Graph:
        enter_graph(self)
        return self

    def __exit__(self, *exception: object) -> None:
        leave_graph()

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"A graph contains tensors, but got {type(value).__name__}.")
        return value.graph is self

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors)

    @property
    def variables(self) -> tuple[Tensor, ...]:
        return tuple(variable for variable in self.ir._variables if variable.graph is self)

    @property
    def constants(self) -> tuple[Tensor, ...]:
        return tuple(op.outputs[0] for op in self._ops if isinstance(op, Literal))

    def get_tensor(self, tensor_id: str) -> Tensor:
        for tensor in self._tensors:
            if tensor_id in (tensor.id, tensor.name):
                return tensor
        raise ValueError(f"{self} has no tensor {tensor_id!r}.")

    def register_op_created_hook(self, fn: Any) -> int:
        raise NotImplementedError("Hooks on operations are not supported: they would be given the original's own IR.")

    def _require(self, *tensors: Any) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"Expected a popxl.Tensor, but got {type(tensor).__name__}.")
            if tensor.graph is not self:
                raise ValueError(
                    f"{tensor} belongs to {tensor.graph} and cannot be used in {self}. Pass it as an input."
                )

    def _keep(self, activation: Tensor) -> None:
        """Make a value available to callers, for a gradient graph."""
        if activation not in self._outputs:
            self._outputs.append(activation)
            self._activations.add(activation)

    @contextmanager
    def _looping(self, count: int, pipelined: bool = False) -> Iterator[None]:
        """Run the operations that are added inside `count` times."""
        start = len(self._ops)
        yield
        self._loop_from(start, count, pipelined)

    def _loop_from(self, start: int, count: int, pipelined: bool = False) -> None:
        if count < 1:
            raise ValueError(f"A loop needs at least one step, but got {count}.")
        self._ops[start:] = [Block("Loop", [], [], count, self._ops[start:], pipelined)]

    def _schedule(self) -> str:
        def lines(ops: list[Op], indent: str) -> Iterator[str]:
            for op in ops:
                operands = ", ".join(getattr(operand, "name", "buffer") for operand in op.inputs)
                results = ", ".join(f"{t.name}: {t.dtype.name}{list(t.shape)}" for t in op.outputs)
                yield f"{indent}{op.name}({operands}) -> ({results})"
                if isinstance(op, Block):
                    yield from lines(op.body, indent + "  ")

        inputs, outputs = (", ".join(t.name for t in side) for side in (self._inputs, self._outputs))
        return "\n".join([f"{self.id}({inputs}) -> ({outputs})", *lines(self._ops, "  ")])


def _current_subgraph() -> Graph:
    graph = get_current_graph()
    if graph is graph.main_graph:
        raise ValueError("The main graph has neither inputs nor outputs. Use streams or variables.")
    return graph


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Add an input to the current graph. With `by_ref`, callers see in-place changes to it."""
    graph = _current_subgraph()
    tensor = Tensor(graph, TensorSpec(tuple(shape), dtype, tuple(meta_shape or ())), name or "input")
    graph._inputs.append(tensor)
    if by_ref:
        graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Add an output to the current graph."""
    graph = _current_subgraph()
    graph._require(t)
    graph._outputs.append(t)
