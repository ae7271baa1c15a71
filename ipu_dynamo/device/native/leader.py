"""Walk a Program's encoded steps, and deal each parallel kernel out to the threads that this one leads."""

import functools

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Operand, apply, index_of, minimum, value_of
from ipu_dynamo.codegen.loops.indices import Index
from ipu_dynamo.device.encoding import Op
from ipu_dynamo.device.native.frames import PAUSE_NANOSECONDS, NativeFrame, Slot, Stop
from ipu_dynamo.ir.program import REPLICA, TABLE

_PIECES_PER_THREAD = 8


@functools.cache
def walk_routine() -> Kernel:
    """Run from a frame's position to its next stop."""
    k = Kernel()
    _Leader(NativeFrame(k, k.parameter("frame")), value_of(k.parameter("team"))).walk()
    return k


class _Leader:
    """One method for each instruction. Each leaves `position` at the next one to run."""

    def __init__(self, frame: NativeFrame, team: Expr) -> None:
        self.k, self.frame, self.team, self.registers = frame.k, frame, team, frame.registers
        self.call_registers = self.k.pointer(frame[Slot.CALL_REGISTERS], torch.int64, changing=True)
        self.position = self.k.variable(frame[Slot.POSITION])
        self.stop = self.k.variable(value_of(-1))
        self.posted = self.k.variable(frame.quotas.all_finished(team))  # what that will be when every job is done
        self.words: Buffer

    def walk(self) -> None:
        k = self.k
        with k.forever():
            self.words = k.pointer(self.frame[Slot.CODE] + self.position * 8, torch.int64)
            for op in Op:
                with k.when(self.words[0].eq(int(op))):
                    getattr(self, op.name.lower())()
            k.break_if(self.stop >= 0)
        self.frame[Slot.POSITION], self.frame[Slot.STOP] = self.position, self.stop

    def _register(self, word: int, plus: Index = 0) -> Index:
        return index_of(self.words[word]) + plus

    def _operand(self, word: int) -> Expr:
        return self.k.let(self.registers[self._register(word)] + self.words[word + 1])

    def _advance(self, words: Operand) -> None:
        self.k.assign(self.position, self.position + words)

    def _jump_unless(self, condition: Expr, length: int) -> None:
        self._advance(length)
        with self.k.when(~condition):
            self.jump()

    def kernel(self) -> None:
        k, frame = self.k, self.frame
        tiles, operands = self._operand(2), address_of(self.words, 7)
        worth = k.let(minimum(tiles, self._operand(4)))
        alone = k.let((worth <= 1) | self.team.eq(1))
        with k.when(alone):
            frame.run_tiles(self.words[1], operands, 0, tiles, 0)
        with k.when(~alone):
            busy = k.let(minimum(worth, self.team))
            quota = k.let(minimum(apply("quotient", worth + busy - 1, busy), _PIECES_PER_THREAD))
            frame[Slot.JOB_CODE], frame[Slot.JOB_OPERANDS], frame[Slot.JOB_TILES] = self.words[1], operands, tiles
            frame[Slot.JOB_PIECES], frame[Slot.JOB_QUOTA] = quota * busy, quota
            k.assign(self.posted, self.posted + quota * busy)
            frame.quotas.post(busy, quota)
            frame.take_pieces(value_of(0), busy, busy)
            frame.spin_until(lambda: frame.quotas.all_finished(self.team).eq(self.posted))
        frame[Slot.KERNELS_RUN] = frame[Slot.KERNELS_RUN] + 1
        self._advance(self.words[6] + 7)
        with k.when(frame[Slot.FAILURE].ne(0)):
            k.assign(self.stop, int(Stop.FAILED))

    def set(self) -> None:
        self.k.store(self.registers, self._register(1), self._operand(2))
        self._advance(4)

    def jump(self) -> None:
        self.k.assign(self.position, self.words[1])

    def jump_unless_less(self) -> None:
        self._jump_unless(self.registers[self._register(2)] < self._operand(3), 5)

    def jump_unless_true(self) -> None:
        self._jump_unless(self.k.pointer(self._operand(2), torch.bool, changing=True)[0], 4)

    def next_chunk(self) -> None:
        k, replica = self.k, self.k.let(self.registers[REPLICA])
        length, columns, replicas = (self.words[word] for word in (5, 6, 9))
        cursor = self._register(3, index_of(replica))
        row = k.let(apply("remainder", self.call_registers[cursor], length))
        k.store(self.call_registers, cursor, self.call_registers[cursor] + 1)
        offset = (row * columns + self.words[10 + index_of(replica)]) * self._operand(7)
        k.store(self.registers, self._register(1), self.registers[self._register(4)] + offset)
        k.store(self.registers, self._register(2), (row * replicas + replica) * 2)
        self._advance(replicas + 10)

    def next_sizes(self) -> None:
        k, count = self.k, self.k.size(self.words[1])
        row = k.pointer(self.registers[TABLE], torch.int64, changing=True)
        with k.loop(count) as number:
            k.store(self.registers, index_of(self.words[2 + number]), row[number])
        k.store(self.registers, TABLE, self.registers[TABLE] + 8 * count)
        self._advance(count + 2)

    def stamp(self) -> None:
        self.k.store(self.call_registers, index_of(self._operand(1)), self.frame.now())
        self._advance(3)

    def time(self) -> None:
        k, frame, now = self.k, self.frame, self.frame.now()
        spent, share, runs, first = (self._register(1, offset) for offset in range(4))
        elapsed = k.let(now - frame[Slot.LAST_TIME])
        with k.when(self.registers[runs].eq(0)):
            k.store(self.registers, first, frame[Slot.LAST_TIME])
        k.store(self.registers, spent, self.registers[spent] + elapsed)
        k.store(self.registers, share, self.registers[share] + apply("quotient", elapsed, frame[Slot.ABREAST]))
        k.store(self.registers, runs, self.registers[runs] + 1)
        frame[Slot.LAST_TIME] = now
        self._advance(2)

    def pause_if_due(self) -> None:
        with self.k.when(self.frame.now() - self.frame[Slot.RESUMED] > PAUSE_NANOSECONDS):
            self.k.assign(self.stop, int(Stop.PAUSED))
        self._advance(1)

    def host(self) -> None:
        self.frame[Slot.HOST_CALL] = self.words[1]
        self.k.assign(self.stop, int(Stop.HOST_CALL))
        self._advance(2)

    def side_by_side(self) -> None:
        self.frame[Slot.BLOCK] = self.position
        self.k.assign(self.stop, int(Stop.SIDE_BY_SIDE))
        self.jump()

    def end(self) -> None:
        self.k.assign(self.stop, int(Stop.FINISHED))
        self.k.assign(self.position, 0)
