"""What a graph is lowered to before scheduling: a list of tasks, each a piece of work over buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Checked, Load
from ipu_dynamo.codegen.loops.indices import Index, Shape, Symbol, dense_strides, dot, product
from ipu_dynamo.codegen.loops.nodes import Node, descendants, of_type
from ipu_dynamo.ir.program import Origin
from ipu_dynamo.lowering.counting import bytes_touched

if TYPE_CHECKING:
    from ipu_dynamo.codegen.target import Cpu

# The kinds of buffer. A temporary belongs to one block of tasks, which may fuse it away; a variable passes between
# blocks; state stays between calls; a host buffer is a tensor that the caller passes in.
TEMPORARY, VARIABLE, STATE, CONSTANT, HOST = "temporary", "variable", "state", "constant", "host"
MEETING = "meeting"  # where replicas exchange values: one copy for all of them

REPLICA = Symbol("replica")
SEED = Symbol("seed", 0, None)
ROUNDS = Symbol("rounds")


class View(Node):
    """A strided tensor in a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Any = 0

    def __getitem__(self, index: Sequence[Index]) -> Load:
        return self.buffer[self.offset + dot(index, self.strides)]

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def fills_buffer(self) -> bool:
        return self.offset == 0 and self.buffer.size == product(self.shape) and 0 not in self.layout()

    def layout(self) -> Shape:
        return tuple(stride for extent, stride in zip(self.shape, self.strides) if extent != 1)

    def __repr__(self) -> str:
        return f"{self.buffer}{list(self.shape)}"


def dense_view(name: str, shape: Shape, dtype: torch.dtype, kind: str, order: Sequence[int] | None = None) -> View:
    return View(Buffer(name, dtype, product(shape), kind), tuple(shape), dense_strides(shape, order))


class Work(Node):
    def outputs(self) -> set[Buffer]:
        raise NotImplementedError

    def buffers(self) -> set[Buffer]:
        return set(of_type(Buffer, self.leaves))

    def inputs(self) -> set[Buffer]:
        """The buffers whose earlier contents matter."""
        return self.buffers() - self.outputs()

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing reads its outputs."""
        return False


class KernelWork(Work):
    """Work that becomes one generated kernel."""

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        """Write the code for one tile, and return the number of tiles."""
        raise NotImplementedError

    def operations(self) -> Index:
        """About how many operations it does, moves and index arithmetic included."""
        raise NotImplementedError

    def cycles(self, target: Cpu) -> Index:
        """A rough figure, which decides how many threads are worth waking."""
        return self.operations() // target.lanes()

    def can_fail(self) -> bool:
        """Whether it checks something, such as an index. If so, writes to state must wait until it has ended."""
        return bool(of_type(Checked, descendants(self)))

    def unit(self) -> str:
        """What does its arithmetic: "vector" or "matrix", and the operands' type. `report/peak.py` probes each."""
        is_wide = any(buffer.dtype == torch.float64 for buffer in self.outputs())
        return "vector float64" if is_wide else "vector float32"

    def flops(self) -> Index:
        """The arithmetic that one run really does on that unit. Zero if there is none, or if the data decide."""
        return 0

    def bytes(self) -> Index:
        """The memory that one run reads or writes, with each byte counted once."""
        return bytes_touched(self, self.buffers())


class Task(Node):
    work: Work
    origin: Origin

    def __repr__(self) -> str:
        return f"# {self.origin}\n{self.work}"


class Copy(Work):
    """A copy that scheduling removes where the two tensors can safely be one."""

    target: View
    source: View

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}


class HostWork(Work):
    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    arguments: tuple[Any, ...]  # views and sizes
    results: tuple[View, ...]
    source: str
    is_impure: bool

    def outputs(self) -> set[Buffer]:
        return {view.buffer for view in self.results}

    @property
    def has_effect(self) -> bool:
        return self.is_impure

    def __repr__(self) -> str:
        return f"{self.results} = host {self.name}{self.arguments}"


class Compound(Work):
    """Work that holds other tasks."""

    body: tuple[Task, ...]

    def bodies(self) -> tuple[tuple[Task, ...], ...]:
        return (self.body,)

    def outputs(self) -> set[Buffer]:
        return {buffer for body in self.bodies() for task in body for buffer in task.work.outputs()}

    def inputs(self) -> set[Buffer]:
        return self.buffers()

    def buffers(self) -> set[Buffer]:
        return {buffer for body in self.bodies() for task in body for buffer in task.work.buffers()}

    @property
    def has_effect(self) -> bool:
        return any(task.work.has_effect for body in self.bodies() for task in body)

    def __repr__(self) -> str:
        bodies = "\nelse:\n".join("  " + show(body).replace("\n", "\n  ") for body in self.bodies())
        return f"{type(self).__name__}:\n{bodies}"


class LoopWork(Compound):
    counter: Symbol
    count: Any
    interruptible: bool = False


class BranchWork(Compound):
    otherwise: tuple[Task, ...]
    condition: View

    def bodies(self) -> tuple[tuple[Task, ...], ...]:
        return self.body, self.otherwise

    def buffers(self) -> set[Buffer]:
        return super().buffers() | {self.condition.buffer}


class CollectiveWork(Compound):
    """Runs once for all replicas, when each has reached it."""


class EachReplicaWork(Compound):
    crews: int = 1  # that run replicas side by side


class TransferWork(Compound):
    stream: int
    to_device: bool


class NextChunkWork(Work):
    """Point the buffer at the stream's next chunk."""

    stream: int
    chunk: Buffer

    def outputs(self) -> set[Buffer]:
        return {self.chunk}


class NextSizesWork(Work):
    """Take the run-time sizes of the next round."""

    def outputs(self) -> set[Buffer]:
        return set()


class BreakWork(Work):
    """Leave the loop unless the condition holds."""

    condition: View

    def outputs(self) -> set[Buffer]:
        return set()


def walk(tasks: Sequence[Task]) -> Iterator[Task]:
    for task in tasks:
        yield task
        if isinstance(task.work, Compound):
            for body in task.work.bodies():
                yield from walk(body)


def show(tasks: Sequence[Task]) -> str:
    return "\n".join(map(repr, tasks))
