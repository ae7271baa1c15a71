"""Scheduled tasks to a Program: generate the kernels, place the buffers, and give out the registers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ipu_dynamo.codegen.code import loading
from ipu_dynamo.codegen.loops.expressions import Buffer
from ipu_dynamo.codegen.loops.indices import Index, Literal, Poly, Quotient, Symbol, magnitude, round_up, typical
from ipu_dynamo.codegen.loops.nodes import descendants, digest, of_type
from ipu_dynamo.errors import CompileError
from ipu_dynamo.ir import debug
from ipu_dynamo.ir import program as p
from ipu_dynamo.ir.plan import Stream
from ipu_dynamo.ir.program import Operand
from ipu_dynamo.lowering import tasks as w
from ipu_dynamo.lowering.kernels.launch import Argument, KernelCompiler
from ipu_dynamo.lowering.schedule import memory
from ipu_dynamo.lowering.schedule.block import schedule
from ipu_dynamo.lowering.schedule.crews import Staffing, blocks_in, saved_bytes, state_to_save
from ipu_dynamo.lowering.schedule.forms import FormRecipe, Preparation, looking_up_in_panels, preparations
from ipu_dynamo.lowering.schedule.replicas import in_turns
from ipu_dynamo.lowering.tensors.context import Lowering

_PAGE = 4096


def assemble(
    lowering: Lowering,
    tasks: Sequence[w.Task],
    host_buffers: Sequence[Buffer],
    state: Mapping[str, w.View] = {},
    shared: frozenset[str] = frozenset(),
    streams: Mapping[Stream, w.View] = {},
    crews: int = 1,
) -> p.Program:
    """`host_buffers` are in the order in which a call passes their addresses. `streams` has the chunk of each."""
    tasks = looking_up_in_panels(tasks, lowering.packed, _buffers_of(lowering.preparation) & _buffers_of(tasks))
    used = _buffers_of(tasks)
    with loading(lowering.target) as loader:
        assembler = _Assembler(lowering, host_buffers, KernelCompiler(loader))
        for name, view in state.items():
            assembler.place_state(name, view, name in shared)
        assembler.place_weights(used)
        for preparation in preparations(lowering.preparation, used):
            assembler.place_form(preparation)
        for stream, chunk in streams.items():
            assembler.add_stream(stream, chunk)
        if lowering.replicas > 1:
            tasks = Staffing(lowering.target, lowering.replicas, tuple(streams)).with_crews(in_turns(tasks), crews)
        program = assembler.finish(tasks)
    debug.show("program", lambda: program)
    return program


def _buffers_of(tasks: Sequence[w.Task]) -> set[Buffer]:
    return {buffer for task in tasks for buffer in task.work.buffers()}


def formula(size: Index) -> p.Size:
    return size if isinstance(size, int) else repr(size)


def _layout(view: w.View) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    return view.dtype, tuple(map(typical, view.shape)), tuple(map(typical, view.strides))


def _largest(sizes: Sequence[Index]) -> p.Size:
    known = max([0, *(size for size in sizes if isinstance(size, int))])
    formulas = sorted({repr(size) for size in sizes if not isinstance(size, int)})
    return f"max({known}, {', '.join(formulas)})" if formulas else known


class _Assembler:
    def __init__(self, lowering: Lowering, host_buffers: Sequence[Buffer], kernels: KernelCompiler) -> None:
        self.lowering, self.kernels = lowering, kernels
        self.program = p.Program(replicas=lowering.replicas, host_tensors=len(host_buffers))
        self.addresses = {buffer: Operand(self._new_register()) for buffer in host_buffers}
        self.registers: dict[Index, int] = {w.REPLICA.index: p.REPLICA, w.SEED.index: p.SEED, w.ROUNDS.index: p.ROUNDS}
        self.counters = {w.REPLICA, w.SEED}  # the symbols that the runner sets
        self.scratch_sizes: list[Index] = []
        self.threads = lowering.target.threads  # that run the steps being assembled
        self._weight_names = {view.buffer: name for name, view in lowering.weights.items()}
        self._digests: dict[FormRecipe, str] = {}

    def finish(self, tasks: Sequence[w.Task]) -> p.Program:
        program = self.program
        program.arena_bytes = formula(self._place_temporaries(tasks))
        program.steps = self.steps(tasks)
        program.failures = [replace(failure, subject=None) for failure in self.lowering.failures]
        program.scratch_bytes = _largest([round_up(size, _PAGE) for size in self.scratch_sizes])
        return program

    def _new_register(self) -> int:
        self.program.register_count += 1
        return self.program.register_count - 1

    def _counter(self, symbol: Symbol) -> int:
        """The register of a value that the runner sets."""
        self.counters.add(symbol)
        if symbol.index not in self.registers:
            self.registers[symbol.index] = self._new_register()
        return self.registers[symbol.index]

    def size(self, size: Index) -> Operand:
        if isinstance(size, int):
            return Operand(p.ZERO, size)
        if size not in self.registers:
            self.registers[size] = self._new_register()
            self.program.sizes[self.registers[size]] = formula(size)
        return Operand(self.registers[size])

    def add_stream(self, stream: Stream, chunk: w.View) -> None:
        self.program.streams += (replace(stream, shape=tuple(map(formula, chunk.shape))),)
        self.program.chunk_bytes += (self.size(chunk.buffer.size * chunk.dtype.itemsize),)

    def place_state(self, name: str, view: w.View, is_shared: bool) -> None:
        program, size = self.program, typical(memory.size_in_bytes(view.buffer))
        if is_shared:
            offset, program.shared_bytes = program.shared_bytes, program.shared_bytes + size
        else:
            offset, program.state_bytes = program.state_bytes, program.state_bytes + size
        self.addresses[view.buffer] = Operand(p.SHARED if is_shared else p.STATE, offset)
        program.state[name] = p.Placement(is_shared, offset, *_layout(view))

    def place_weights(self, used: set[Buffer]) -> None:
        self.program.constants = self.lowering.constants
        for name, view in self.lowering.weights.items():
            register = self._new_register() if view.buffer in used else None
            if register is not None:
                self.addresses[view.buffer] = Operand(register)
            self.program.weights[name] = p.WeightUse(*_layout(view), register, self.lowering.assumed.get(view.buffer))

    def place_form(self, preparation: Preparation) -> None:
        recipe, register = preparation.recipe, self._new_register()
        *offsets, size = itertools.accumulate((typical(memory.size_in_bytes(b)) for b in recipe.results), initial=0)
        self.addresses |= {buffer: Operand(register, offset) for buffer, offset in zip(preparation.results, offsets)}
        if recipe not in self._digests:
            self._digests[recipe] = digest((recipe.works, recipe.sources, recipe.results))
            self.program.recipes[self._digests[recipe]] = self._program_of(preparation, offsets)
        source, panels = self.lowering.packed.get(preparation.results[0], (None, None))
        sources = tuple(self._weight_names[buffer] for buffer in preparation.sources)
        is_whole = list(preparation.sources) == [source]
        self.program.forms.append(p.Form(register, size, self._digests[recipe], sources, panels if is_whole else None))

    def _program_of(self, preparation: Preparation, offsets: Sequence[int]) -> p.Program:
        recipe, form = preparation.recipe, Buffer("form", torch.uint8)
        tasks = [w.Task(work, task.origin) for work, task in zip(recipe.works, preparation.tasks)]
        inner = _Assembler(Lowering(self.lowering.target), [*recipe.sources, form], self.kernels)
        inner.addresses |= {b: Operand(inner.addresses[form].register, at) for b, at in zip(recipe.results, offsets)}
        return inner.finish(schedule(tasks, _buffers_of(tasks) - inner.addresses.keys(), self.lowering))

    def _place_temporaries(self, tasks: Sequence[w.Task]) -> Index:
        for task in w.walk(tasks):
            if isinstance(task.work, w.NextChunkWork) and task.work.chunk not in self.addresses:
                self.addresses[task.work.chunk] = Operand(self._new_register())
        spans = {buffer: span for buffer, span in memory.lifetimes(tasks).items() if buffer not in self.addresses}
        private = {b: span for b, span in spans.items() if len(span.turns) > 1 and b.kind != w.MEETING}
        for buffer, span in spans.items():
            if buffer.kind == w.VARIABLE and self.lowering.replicas > 1:
                private[buffer] = span
        offsets, private_bytes = memory.place(private)
        if not isinstance(private_bytes, int):
            raise CompileError("Replicas cannot share a program that has run-time sizes.")
        blocks = [block for block in blocks_in(tasks) if block.crews > 1]
        self.program.saved_at = private_bytes
        self.program.private_bytes = private_bytes + max(map(saved_bytes, blocks), default=0)
        self.addresses |= {buffer: Operand(p.PRIVATE, typical(offset)) for buffer, offset in offsets.items()}

        start = self._place_for_crews(blocks, spans)
        offsets, arena_bytes = memory.place({b: span for b, span in spans.items() if b not in self.addresses})
        for buffer, offset in offsets.items():
            offset += start
            self.addresses[buffer] = Operand(p.ARENA, offset) if isinstance(offset, int) else self._in_arena(offset)
        return start + arena_bytes

    def _place_for_crews(self, blocks: Sequence[w.EachReplicaWork], spans: Mapping[Buffer, memory.Lifetime]) -> int:
        """Give each crew its own copy of the blocks' temporaries, and return the bytes of all the copies."""
        own = {b for block in blocks for b in block.buffers() if b.kind != w.MEETING and b not in self.addresses}
        offsets, size = memory.place({buffer: span for buffer, span in spans.items() if buffer in own})
        self.addresses |= {buffer: Operand(p.CREW_ARENA, typical(offset)) for buffer, offset in offsets.items()}
        program = self.program
        program.crews = max((block.crews for block in blocks), default=0)
        program.crew_bytes = typical(round_up(size, _PAGE))
        return program.crews * program.crew_bytes

    def _in_arena(self, offset: Index) -> Operand:
        key = offset + Symbol("arena").index
        if key not in self.registers:
            self.program.arena_registers.append(self._new_register())
            self.registers[key] = self.program.arena_registers[-1]
            self.program.sizes[self.registers[key]] = formula(offset)
        return Operand(self.registers[key])

    def _argument(self, argument: Argument) -> Operand:
        if isinstance(argument, Literal):
            return Operand(p.ZERO, argument.value)
        if isinstance(argument, Buffer):
            return self.addresses[argument]
        self.program.is_random |= argument is w.SEED
        return self.size(argument.index)

    def _address(self, view: w.View) -> Operand:
        base = self.addresses[view.buffer]
        return Operand(base.register, base.offset + view.offset * view.dtype.itemsize)

    def _tensor(self, view: w.View) -> p.TensorAt:
        return p.TensorAt(
            self._address(view), view.dtype, *(tuple(map(self.size, s)) for s in (view.shape, view.strides))
        )

    def steps(self, tasks: Sequence[w.Task]) -> list[p.Step]:
        return [self._step(task.work, task.origin) for task in tasks]

    def _step(self, work: w.Work, origin: p.Origin) -> p.Step:
        match work:
            case w.KernelWork():
                return self._kernel(work, origin)
            case w.LoopWork():
                return p.Repeat(
                    self._counter(work.counter), self.size(work.count), self.steps(work.body), work.interruptible
                )
            case w.BranchWork():
                return p.Branch(self._address(work.condition), self.steps(work.body), self.steps(work.otherwise))
            case w.BreakWork():
                return p.BreakUnless(self._address(work.condition))
            case w.TransferWork():
                return p.Transfer(work.stream, work.to_device, self.steps(work.body))
            case w.NextChunkWork():
                return p.NextChunk(work.stream, self.addresses[work.chunk].register)
            case w.NextSizesWork():
                return p.NextSizes()
            case w.CollectiveWork():
                return p.Collective(self.steps(work.body))
            case w.EachReplicaWork():
                return self._side_by_side(work) if work.crews > 1 else p.EachReplica(self.steps(work.body))
        assert isinstance(work, w.HostWork)
        arguments = tuple(
            self._tensor(item) if isinstance(item, w.View) else self.size(item) for item in work.arguments
        )
        return p.HostCall(
            work.name, work.function, arguments, tuple(map(self._tensor, work.results)), work.source, origin
        )

    def _side_by_side(self, block: w.EachReplicaWork) -> p.EachReplica:
        team, self.threads = self.threads, self.threads // block.crews
        body, self.threads = self.steps(block.body), team
        saved = sorted((self.addresses[b].offset, typical(memory.size_in_bytes(b))) for b in state_to_save(block))
        return p.EachReplica(body, True, tuple(saved))

    def _require_exact_indices(self, work: w.KernelWork) -> None:
        """Sums and products of int64 may wrap around on their way to an address. Only what is divided must fit."""
        for quotient in of_type(Quotient, descendants(work)):
            bound = magnitude(quotient.numerator) if quotient.depth else None
            if isinstance(bound, int) and bound > p.LARGEST_SIZE:
                raise CompileError("A tensor is so large that the arithmetic of its indices would overflow 64 bits.")
            if isinstance(bound, Poly) and quotient.depth > 1 and bound.leaves.isdisjoint(self.counters):
                self.size(bound)  # the device refuses a size that does not fit its register

    def _kernel(self, work: w.KernelWork, origin: p.Origin) -> p.RunKernel:
        self._require_exact_indices(work)
        kernel, arguments = self.kernels.compile(work, self.threads)
        self.scratch_sizes.append(kernel.scratch_bytes)
        return p.RunKernel(
            kernel.code,
            tuple(map(self._argument, arguments)),
            tiles=self.size(kernel.tiles),
            shares=self.size(work.cycles(self.lowering.target) // p.CYCLES_PER_SHARE),
            kind=type(work).__name__.lower(),
            origin=origin,
            unit=work.unit(),
            flops=self.size(work.flops()),
            bytes=self.size(work.bytes()),
        )
