"""What the device runs. It names its weights and holds no address but its code's, so it can be stored and loaded.

The device has a file of int64 registers. They hold base addresses, run-time sizes and loop counters, and every
argument of a step is a register plus a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ipu_dynamo.ir.bounds import Bounds
from ipu_dynamo.ir.plan import Stream

ZERO = 0
ARENA = 1  # temporaries
SHARED = 2  # the state that all replicas share
STATE = 3  # the running replica's state
PRIVATE = 4  # the running replica's temporaries that live across a collective
REPLICA = 5
ROUNDS = 6  # the rows of the call's table of sizes
TABLE = 7  # the address of the next one
CREW_ARENA = 8  # the running crew's part of the arena
SEED = 9
FIRST_FREE_REGISTER = 10
LARGEST_SIZE = 2**63 - 1
CYCLES_PER_SHARE = 3000  # about twice what it costs to hand work to another thread and wait for it

Size = int | str  # a constant, or a Python formula over the names of run-time sizes
SourceLine = tuple[str, int, str]  # a file, a line's number and a function


class Operand(NamedTuple):
    register: int
    offset: int = 0

    def __str__(self) -> str:
        return f"r{self.register}{self.offset:+}" if self.register else str(self.offset)


class MachineCode(Protocol):
    address: int


class SourceOp(NamedTuple):
    """An op of the captured graph, and where the user's code asked for it."""

    name: str
    node: str = ""  # tells it from every other op of its program
    module: str = ""
    stack: tuple[SourceLine, ...] = ()  # innermost first
    phase: str = "forward"
    elements: int = 0  # of its largest operand, at the first sizes seen


@dataclass(frozen=True)
class Origin:
    """What a step was made from. The op whose rule began the step comes first."""

    ops: tuple[SourceOp, ...] = ()
    is_recomputed: bool = False  # it makes a value again, so that the first one need not be kept

    def __str__(self) -> str:
        return " ".join(op.name for op in self.ops)


@dataclass(frozen=True, eq=False)
class RunKernel:
    """Call `code(operands, registers, first_tile, last_tile, scratch, status)` until every tile has run."""

    code: MachineCode
    operands: tuple[Operand, ...]
    tiles: Operand
    shares: Operand  # its estimated time in `CYCLES_PER_SHARE`, and so the most pieces that it is worth cutting into
    kind: str
    origin: Origin
    unit: str  # these three are for profiles, and `KernelWork` defines them
    flops: Operand
    bytes: Operand


@dataclass(frozen=True, eq=False)
class NextChunk:
    """Put the address of the stream's next chunk, in the host's tensor, in a register."""

    stream: int
    register: int


@dataclass(frozen=True, eq=False)
class NextSizes:
    """Load every run-time size from the next row of the table that the call has passed."""


@dataclass(frozen=True, eq=False)
class Transfer:
    """Move the stream's current chunk, and note the time. The body is empty if kernels use the chunk in place."""

    stream: int
    to_device: bool
    body: Sequence[Step]


@dataclass(frozen=True, eq=False)
class Repeat:
    counter: int
    count: Operand
    body: Sequence[Step]
    interruptible: bool = False  # Python may handle signals between iterations


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Operand  # the address of a bool
    then: Sequence[Step]
    otherwise: Sequence[Step]


@dataclass(frozen=True, eq=False)
class BreakUnless:
    """Leave the innermost `Repeat` unless the bool at this address is true."""

    condition: Operand


@dataclass(frozen=True, eq=False)
class EachReplica:
    """Run the body on one replica after another, or on several at once, each by a crew of the threads."""

    body: Sequence[Step]
    side_by_side: bool = False
    # The offset and bytes of each state variable that a replica saves first. It is put back if an earlier one fails.
    saved: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Collective:
    """Run the body once for all replicas, after each has finished what comes before."""

    body: Sequence[Step]


@dataclass(frozen=True)
class TensorAt:
    address: Operand
    dtype: torch.dtype
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class HostCall:
    """Return to Python, call `function(*arguments)` on tensors and ints, and copy what it returns to `results`."""

    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    arguments: tuple[TensorAt | Operand, ...]
    results: tuple[TensorAt, ...]
    source: str  # the user's line
    origin: Origin


Step = (
    RunKernel | NextChunk | NextSizes | Transfer | Repeat | Branch | BreakUnless | EachReplica | Collective | HostCall
)


@dataclass(frozen=True)
class Failure:
    """What to raise when a check fails. `{}` in the message stands for the offending value."""

    error: type[Exception]
    message: str
    source: str
    subject: object = None  # while scheduling: checks with the same subject test the same thing


@dataclass(frozen=True)
class Placement:
    """Where a state variable lives, unless it is frozen."""

    shared: bool
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class WeightUse:
    """A tensor that no call changes. The device's store holds it, for all programs."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    register: int | None  # of its address, if steps read it as it is and not only its forms
    bounds: Bounds | None = None  # of its values, if the kernels count on them


@dataclass(frozen=True)
class Panels:
    """A matrix packed as `[batch][panel][run][word][column]`, where a word holds `together` steps of one column.

    Integers narrower than a byte are signed fields. Field `i` of the word's byte `j` holds its step `4 * i + j`.
    """

    shape: tuple[int, int, int, int]  # batches, runs, steps, columns
    strides: tuple[int, ...]  # of those, in the tensor that was packed
    width: int  # columns in a panel
    together: int = 1
    shift: int = 0  # what was taken from each integer to make it fit its field


@dataclass(frozen=True)
class Form:
    """Memory that is computed once from weights alone: a packed matrix, or a folded constant."""

    register: int
    bytes: int
    recipe: str  # a digest of how it is made. Programs share the forms that have one recipe and the same sources
    sources: tuple[str, ...]
    panels: Panels | None = None  # set if it holds the whole of its one source, which then need not be kept


@dataclass
class Program:
    steps: Sequence[Step] = ()
    replicas: int = 1
    register_count: int = FIRST_FREE_REGISTER
    # The registers from FIRST_FREE_REGISTER on hold the addresses of this many host tensors, and then these sizes.
    host_tensors: int = 0
    sizes: dict[int, Size] = field(default_factory=dict)
    symbols: tuple[str, ...] = ()  # the run-time sizes that formulas name, in the order in which a call gives them
    condition: str = "True"  # a formula for whether the program is right at those sizes
    arena_registers: list[int] = field(default_factory=list)  # sizes that are offsets in the arena
    streams: tuple[Stream, ...] = ()  # the extents of their shapes are of type `Size`
    chunk_bytes: tuple[Operand, ...] = ()  # for each stream
    state: dict[str, Placement] = field(default_factory=dict)
    weights: dict[str, WeightUse] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # the weights that come with the program
    forms: list[Form] = field(default_factory=list)
    # The program of each recipe. Its host tensors are the form's sources, and then the form.
    recipes: dict[str, Program] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)  # a check reports its position here, plus one
    is_random: bool = False
    shared_bytes: int = 0
    state_bytes: int = 0  # for each replica
    private_bytes: int = 0  # for each replica
    saved_at: int = 0  # the offset in those bytes of the state that it saves
    crews: int = 0  # the most that run side by side
    crew_bytes: int = 0  # for each crew, at the start of the arena
    arena_bytes: Size = 0
    scratch_bytes: Size = 0  # for each thread

    def __str__(self) -> str:
        sizes = [f"r{register} = {size}" for register, size in self.sizes.items()]
        forms = [f"r{form.register} = recipe {form.recipe[:8]}({', '.join(form.sources)})" for form in self.forms]
        lines = [f"arena: {self.arena_bytes} bytes", *sizes, *forms]
        for recipe, program in self.recipes.items():
            lines += [f"recipe {recipe[:8]}:", *_lines(program.steps, "  ")]
        return "\n".join([*lines, "steps:", *_lines(self.steps, "  ")])


@dataclass(frozen=True)
class Allocation:
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True)
class Alias:
    """An argument or an allocation, whole or as a view."""

    of_input: bool
    base: int
    view: Allocation | None = None
    offset: Size = 0


@dataclass(frozen=True)
class Formula:
    text: str


@dataclass(frozen=True)
class Interface:
    """How a Program is called as a function. Its host tensors are the `inputs`, then the `allocations`."""

    inputs: dict[int, Allocation]  # by position among the arguments
    written: tuple[int, ...]
    allocations: tuple[Allocation, ...]
    outputs: tuple[object, ...]  # each an Alias, a Formula or a constant
    symbols: tuple[str, ...]  # for each of the program's, the Python expression that reads it from `args`
    weights: dict[str, int]  # the position among the arguments of each frozen one


def bodies(step: Step) -> tuple[Sequence[Step], ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, (Transfer, Repeat, EachReplica, Collective)) else ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, nested ones included, in program order."""
    for step in steps:
        yield step
        for body in bodies(step):
            yield from walk(body)


def _heading(step: Step) -> str:
    match step:
        case RunKernel():
            return f"{step.kind}[{step.tiles} tiles]({', '.join(map(str, step.operands))})  # {step.origin}"
        case NextChunk():
            return f"r{step.register} = next chunk of stream {step.stream}"
        case NextSizes():
            return "next sizes"
        case Transfer():
            return f"{'receive' if step.to_device else 'send'} stream {step.stream}:"
        case Repeat():
            return f"repeat r{step.counter} < {step.count}:"
        case Branch() | BreakUnless():
            return f"{'if' if isinstance(step, Branch) else 'break unless'} *{step.condition}"
        case HostCall():
            return f"host {step.name}"
        case EachReplica():
            return "each replica, side by side:" if step.side_by_side else "each replica:"
    return "collective:"


def _lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    for step in steps:
        yield indent + _heading(step)
        for position, body in enumerate(bodies(step)):
            if position:
                yield f"{indent}else:"
            yield from _lines(body, indent + "  ")
