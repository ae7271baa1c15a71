"""A Program as the table of int64 words that the runner walks."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ipu_dynamo.ir import program as p
from ipu_dynamo.ir.program import Operand

TIMER_WORDS = 4


class Op(IntEnum):
    """Each instruction is its number and then the words named here. An operand takes two words."""

    KERNEL = 0  # code, tiles operand, shares operand, length of the operands, operands
    SET = 1  # register, operand
    JUMP = 2  # target
    JUMP_UNLESS_LESS = 3  # target, register, operand
    JUMP_UNLESS_TRUE = 4  # target, address operand
    # Registers of address, stamp, first cursor and tensor; rows, columns, chunk bytes operand, replicas, their columns.
    NEXT_CHUNK = 5
    STAMP = 6  # register and offset that give the register to write the time to
    # First of four registers: the time since the last TIME, summed; that over the crews; a count; when it first began.
    TIME = 7
    PAUSE_IF_DUE = 8
    HOST = 9  # number of the host call
    END = 10
    NEXT_SIZES = 11  # how many, their registers
    SIDE_BY_SIDE = 12  # the words of `Block`, each saved variable's offset and bytes, the body, END


class Block(IntEnum):
    """The words of a SIDE_BY_SIDE instruction, after its number."""

    TARGET = 1
    REPLICAS = 2
    REGISTERS = 3  # how many a crew copies from the call's
    FAILURES = 4  # first of two registers for each replica
    STATE_BYTES = 5
    PRIVATE_BYTES = 6
    CREW_BYTES = 7
    SAVED_AT = 8
    SAVED_VARIABLES = 9


class Encoding:
    """The words of a Program's steps, and the registers that its counters use beyond the Program's own."""

    def __init__(self, program: p.Program, timed: bool = False) -> None:
        self.program, steps = program, program.steps
        self.host_calls: list[p.HostCall] = []
        self.register_count = program.register_count
        self._stamp_at = [self._reserve(1) for _ in program.streams]
        self._untimed = self._reserve(TIMER_WORDS)
        kernels = [step for step in p.walk(steps) if isinstance(step, p.RunKernel)] if timed else []
        self.timers = {kernel: self._reserve(TIMER_WORDS) for kernel in kernels}
        self.crew_counters = range(self._untimed, self.register_count)  # a crew has no registers beyond these
        self._failures = self._reserve(2 * program.replicas if program.crews else 0)
        # Each stream has a cursor for each replica, and a start and an end time for each chunk.
        self.cursors = [self._reserve(program.replicas) for _ in program.streams]
        self.counters = range(self._untimed, self.register_count)  # zeroed before each call
        self.stamps = [self._reserve(2 * stream.length * program.replicas) for stream in program.streams]
        self.is_parallel = program.crews > 1 or any(
            isinstance(step, p.RunKernel) and min(step.tiles, step.shares) > Operand(p.ZERO, 1)
            for step in p.walk(steps)
        )

        self._words: list[int] = []
        self._breaks: list[list[int]] = []
        self._steps(steps)
        self.words = np.array([*self._words, Op.END], dtype=np.int64)
        self.address = self.words.ctypes.data
        del self._words

    def _reserve(self, count: int) -> int:
        self.register_count += count
        return self.register_count - count

    def _add(self, *words: int | Operand) -> int:
        start = len(self._words)
        for word in words:
            self._words.extend(word if isinstance(word, tuple) else (word,))
        return start

    def _land(self, jump: int) -> None:
        self._words[jump + 1] = len(self._words)

    def _steps(self, steps: Sequence[p.Step]) -> None:
        for step in steps:
            match step:
                case p.RunKernel():
                    self._kernel(step)
                case p.NextChunk():
                    self._next_chunk(step)
                case p.NextSizes():
                    self._add(Op.NEXT_SIZES, len(self.program.sizes), *self.program.sizes)
                case p.Transfer():
                    self._transfer(step)
                case p.Repeat():
                    self._repeat(step.counter, step.count, step.body, pause=step.interruptible)
                case p.EachReplica(side_by_side=True):
                    self._side_by_side(step)
                case p.EachReplica():
                    self._each_replica(step.body)
                case p.Collective():
                    self._steps(step.body)
                case p.Branch():
                    skip = self._add(Op.JUMP_UNLESS_TRUE, 0, step.condition)
                    self._steps(step.then)
                    leave = self._add(Op.JUMP, 0)
                    self._land(skip)
                    self._steps(step.otherwise)
                    self._land(leave)
                case p.BreakUnless():
                    self._breaks[-1].append(self._add(Op.JUMP_UNLESS_TRUE, 0, step.condition))
                case p.HostCall():
                    self._add(Op.HOST, len(self.host_calls))
                    self.host_calls.append(step)

    def _kernel(self, step: p.RunKernel) -> None:
        if self.timers:
            self._add(Op.TIME, self._untimed)
        self._add(Op.KERNEL, step.code.address, step.tiles, step.shares, 2 * len(step.operands), *step.operands)
        if self.timers:
            self._add(Op.TIME, self.timers[step])

    def _next_chunk(self, step: p.NextChunk) -> None:
        stream, replicas = self.program.streams[step.stream], self.program.replicas
        columns, size = stream.columns_for(replicas), self.program.chunk_bytes[step.stream]
        registers = step.register, self._stamp_at[step.stream], self.cursors[step.stream]
        tensor = p.FIRST_FREE_REGISTER + step.stream, stream.length, max(columns) + 1, size
        self._add(Op.NEXT_CHUNK, *registers, *tensor, replicas, *columns)

    def _transfer(self, step: p.Transfer) -> None:
        start = Operand(self._stamp_at[step.stream], self.stamps[step.stream])
        self._add(Op.STAMP, start)
        self._steps(step.body)
        self._add(Op.STAMP, Operand(start.register, start.offset + 1))

    def _repeat(
        self, counter: int, count: Operand, body: Sequence[p.Step], pause: bool = False, bumps: Sequence[Operand] = ()
    ) -> None:
        self._add(Op.SET, counter, Operand(p.ZERO))
        top = self._add(Op.JUMP_UNLESS_LESS, 0, counter, count)
        self._breaks.append([top])
        self._steps(body)
        for bump in (Operand(counter, 1), *bumps):
            self._add(Op.SET, bump.register, bump)
        if pause:
            self._add(Op.PAUSE_IF_DUE)
        self._add(Op.JUMP, top)
        for jump in self._breaks.pop():
            self._land(jump)

    def _side_by_side(self, step: p.EachReplica) -> None:
        program = self.program
        start = self._add(Op.SIDE_BY_SIDE, 0, program.replicas, program.register_count, self._failures)
        self._add(program.state_bytes, program.private_bytes, program.crew_bytes, program.saved_at, len(step.saved))
        self._add(*(word for variable in step.saved for word in variable))
        self._steps(step.body)
        self._add(Op.END)
        self._land(start)

    def _each_replica(self, body: Sequence[p.Step]) -> None:
        """Outside this loop, the registers point at replica 0."""
        bumps = Operand(p.STATE, self.program.state_bytes), Operand(p.PRIVATE, self.program.private_bytes)
        self._repeat(p.REPLICA, Operand(p.ZERO, self.program.replicas), body, bumps=bumps)
        for bump in (Operand(p.REPLICA, 1), *bumps):
            self._add(Op.SET, bump.register, Operand(bump.register, -bump.offset * self.program.replicas))
