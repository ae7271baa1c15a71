"""The state of a lowering in progress: the block of tasks being filled, and what all blocks share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import fx

from ipu_dynamo.codegen.loops.expressions import Buffer, Checked, Expr, Operand
from ipu_dynamo.codegen.loops.indices import Index, Literal, Shape, Symbol
from ipu_dynamo.codegen.loops.nodes import Leaf, descendants, of_type
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.ir.bounds import Bounds, bounds_of, bounds_of_type
from ipu_dynamo.ir.program import Failure, Origin, Panels
from ipu_dynamo.ir.provenance import user_source
from ipu_dynamo.lowering.tasks import CONSTANT, TEMPORARY, Compound, HostWork, Task, View, Work, dense_view

FROZEN = -1  # the level of what is the same on every call


class Unsupported(Exception):
    """A rule declines a case, which then runs on the host."""


@dataclass
class TaskBlock:
    """Straight-line tasks, scheduled together."""

    is_loop_body: bool
    tasks: list[Task] = field(default_factory=list)
    owned: set[Buffer] = field(default_factory=set)
    copies: dict[tuple[Expr, Shape], View] = field(default_factory=dict)  # of the operands that products have stored


class Lowering:
    """A buffer's level is the depth of the innermost block in which it varies. Tasks move out to their level."""

    def __init__(self, target: Cpu, replicas: int = 1, allows_reduced_precision: bool = False) -> None:
        self.target, self.replicas, self.allows_reduced_precision = target, replicas, allows_reduced_precision
        self.blocks: list[TaskBlock] = []
        self.counters: list[Symbol] = []  # of the enclosing loops
        self.preparation: list[Task] = []  # the tasks that depend on weights alone
        self.weights: dict[str, View] = {}
        self.constants: dict[str, torch.Tensor] = {}  # the values of the weights that the graph itself holds
        self.packed: dict[Buffer, tuple[Buffer, Panels]] = {}  # panels that hold the whole of another buffer
        self.padded: dict[Buffer, tuple[View, Operand]] = {}  # the tensor that windows read, and its margins' value
        self.assumed: dict[Buffer, Bounds] = {}  # those of `_bounds` that kernels count on
        self._bounds: dict[Buffer, Bounds] = {}
        self.failures: list[Failure] = []
        self.levels: dict[Leaf, int] = {}
        self.origin = Origin()
        self.node: fx.Node  # the one being lowered
        self._numbers = itertools.count()
        # Random ops are counted apart from buffers, so that what they draw does not depend on what is stored.
        self.draws = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def number(self) -> int:
        return next(self._numbers)

    def allocate(
        self, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None, kind: str = TEMPORARY
    ) -> View:
        view = dense_view(f"{kind[0]}{self.number()}", shape, dtype, kind, order)
        self.adopt(view.buffer)
        return view

    def adopt(self, buffer: Buffer) -> None:
        if buffer.kind == TEMPORARY:
            self.blocks[-1].owned.add(buffer)
        self.levels[buffer] = FROZEN if buffer.kind in (TEMPORARY, CONSTANT) else max(self.depth, 0)

    def stand_in(self, dtype: torch.dtype) -> Buffer:
        """A name for values that a kernel has at hand and that are never in memory."""
        buffer = Buffer(f"sums{self.number()}", dtype)
        self.levels[buffer] = FROZEN
        return buffer

    def add_weight(self, name: str, view: View, bounds: Bounds | None) -> View:
        self.weights[name], self.levels[view.buffer] = view, FROZEN
        if bounds is not None:
            self._bounds[view.buffer] = bounds
        return view

    def constant(self, tensor: torch.Tensor) -> View:
        view = self.allocate(tuple(tensor.shape), tensor.dtype, kind=CONSTANT)
        name = f"<constant {len(self.constants)}>"
        self.constants[name] = tensor
        return self.add_weight(name, view, bounds_of(tensor))

    def assume_bounds(self, buffer: Buffer) -> Bounds:
        """The range of a buffer's integers. The device compiles again if it is given weights outside it."""
        if buffer not in self._bounds:
            return bounds_of_type(buffer.dtype)
        return self.assumed.setdefault(buffer, self._bounds[buffer])

    def failure(self, error: type[Exception], message: str, subject: object = None) -> Index:
        self.failures.append(Failure(error, message, user_source(self.node), subject))
        return Literal(len(self.failures)).index

    def level_of(self, leaves: Iterable[Leaf]) -> int:
        return max([FROZEN, *(self.levels.get(leaf, 0) for leaf in leaves if isinstance(leaf, (Buffer, Symbol)))])

    def is_reused(self, leaves: Iterable[Leaf]) -> bool:
        """Whether what is computed from these alone will be computed once and used many times."""
        level = self.level_of(leaves)
        return level == FROZEN or (level < self.depth and self.blocks[-1].is_loop_body)

    @contextmanager
    def working_for(self, earlier: Origin) -> Iterator[None]:
        """Credit the tasks added inside to `earlier` nodes, if there are any, and no longer to the present one."""
        present = self.origin
        self.origin = earlier if earlier.ops else present
        yield
        rest = tuple(op for op in present.ops if op not in earlier.ops)
        self.origin = Origin(rest) if rest else present

    def add(self, work: Work, stays: bool = False) -> None:
        """Append a task. Unless it `stays`, it may be moved out to where its inputs last change."""
        self.blocks[-1].tasks.append(Task(work, self.origin))
        nodes = list(descendants(work, inside_leaves=True))
        stays = stays or isinstance(work, (Compound, HostWork)) or bool(of_type(Checked, nodes))
        level = self.depth if stays else self.level_of(node for node in nodes if isinstance(node, Leaf))
        if level != FROZEN and not self.blocks[-1].is_loop_body:
            level = self.depth
        for buffer in work.outputs():
            self.levels[buffer] = max(level, self.levels.get(buffer, 0))

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Lowering] = ContextVar("lowering")


def current() -> Lowering:
    return _current.get()
