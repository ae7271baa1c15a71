"""Replicas side by side. The team splits into crews, and each walks a block on its own frame, a replica at a time.

Thread `t` is in crew `t % crews`, so the first threads lead the crews. Replicas are dealt out to those as a kernel's
pieces are. A replica therefore tends to stay with the cores that have its state in their caches, but never waits for
a leader that has not turned up.
"""

import functools

import torch

from ipu_dynamo.codegen.loops.builder import CACHE_LINE, Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, apply, maximum, minimum, value_of
from ipu_dynamo.codegen.loops.indices import lane
from ipu_dynamo.device.encoding import Block
from ipu_dynamo.device.native.frames import NativeFrame, Slot, Stop
from ipu_dynamo.device.native.leader import walk_routine
from ipu_dynamo.device.native.quotas import Quotas, workers_reach
from ipu_dynamo.ir import program as p

_LINE_WORDS = CACHE_LINE // 8  # state variables are whole cache lines


class Crew:
    """The crew of the running thread. If the program has no block for crews, nothing of it may be used but `bell`."""

    def __init__(self, call: NativeFrame, thread: Expr, team: Expr) -> None:
        self.k = k = call.k
        self.call, self.replica_quotas = call, Quotas(k, call[Slot.REPLICA_QUOTAS])
        self.exists = k.let(call[Slot.CREWS] > 0)
        self.count = k.let(maximum(minimum(call[Slot.CREWS], team), 1))
        self.number, self.member = (k.let(apply(part, thread, self.count)) for part in ("remainder", "quotient"))
        self.size = k.let(_shares(team - self.number, self.count))
        # The quota that calls this thread to work for its crew.
        self.bell = k.variable(call.quotas.of(thread))
        with k.when(self.exists & self.member.eq(0)):
            k.assign(self.bell, self.replica_quotas.of(self.number))
            frame, stride = self._frame(), call[Slot.SCRATCH_STRIDE]
            frame[Slot.SCRATCH], frame[Slot.SCRATCH_STRIDE] = call[Slot.SCRATCH] + stride * thread, stride * self.count
            frame[Slot.ABREAST] = self.count
        with k.when(self.exists & self.member.ne(0)):
            k.assign(self.bell, self._frame().quotas.of(self.member))

    def _frame(self) -> NativeFrame:
        return self.call.crew(self.number)

    def run_block(self) -> None:
        """For the team's leader: have every replica run, and then report the lowest one that failed."""
        k, quotas, block = self.k, self.replica_quotas, _PostedBlock(self.call)
        quota = k.let(_shares(block[Block.REPLICAS], self.count))
        done = k.let(quotas.all_finished(self.count) + quota * self.count)
        quotas.post(self.count, quota)
        self._take_replicas(self.count)
        self.call.spin_until(lambda: quotas.all_finished(self.count).eq(done))
        block.report_failure()

    def answer(self) -> None:
        """For any other thread, when its bell has rung."""
        with self.k.when(self.exists & self.member.eq(0)):
            self._take_replicas(workers_reach(self.count))
        with self.k.when(self.exists & self.member.ne(0)):
            self._frame().take_pieces(self.member, self.size, workers_reach(self.size))

    def _take_replicas(self, reach: Expr) -> None:
        k = self.k
        with self.replica_quotas.taking(self.number, self.count, reach) as (owner, left):
            replicas = _PostedBlock(self.call)[Block.REPLICAS]
            replica = k.let(owner + self.count * (_shares(replicas, self.count) - left))
            with k.when(replica < replicas):
                k.call(replica_routine(), self.call.address, self.number, self.size, replica)


@functools.cache
def replica_routine() -> Kernel:
    """Lead a crew through the posted block, for one replica."""
    k = Kernel()
    call = NativeFrame(k, k.parameter("frame"))
    crew, size, replica = (value_of(k.parameter(name)) for name in ("crew", "size", "replica"))
    frame, block = call.crew(crew), _PostedBlock(call)
    with k.loop(k.size(block[Block.REGISTERS])) as register:
        k.store(frame.registers, register, call.registers[register])
    k.store(frame.registers, p.REPLICA, replica)
    k.store(frame.registers, p.STATE, block.state(replica))
    k.store(frame.registers, p.PRIVATE, block.private(replica))
    k.store(frame.registers, p.CREW_ARENA, call.registers[p.ARENA] + crew * block[Block.CREW_BYTES])
    block.copy_state(replica, is_saving=True)
    frame[Slot.POSITION] = call[Slot.BLOCK] + len(Block) + 1 + 2 * block[Block.SAVED_VARIABLES]
    k.call(walk_routine(), frame.address, size)
    with k.when(frame[Slot.STOP].eq(int(Stop.FAILED))):
        failure = block.failure(replica)
        k.store(failure, 0, frame[Slot.FAILURE])
        k.store(failure, 1, frame[Slot.FAILED_VALUE])
        frame[Slot.FAILURE] = 0
    return k


class _PostedBlock:
    def __init__(self, call: NativeFrame) -> None:
        self.k, self.call = call.k, call
        self._words = self.k.pointer(call[Slot.CODE] + call[Slot.BLOCK] * 8, torch.int64, changing=True)

    def __getitem__(self, word: Block) -> Expr:
        return self._words[int(word)]

    def state(self, replica: Expr) -> Expr:
        return self.call.registers[p.STATE] + replica * self[Block.STATE_BYTES]

    def private(self, replica: Expr) -> Expr:
        return self.call.registers[p.PRIVATE] + replica * self[Block.PRIVATE_BYTES]

    def failure(self, replica: Expr) -> Buffer:
        """The code and the value of the check that the replica has failed."""
        address = self.call.at(Slot.REGISTERS) + (self[Block.FAILURES] + 2 * replica) * 8
        return self.k.pointer(address, torch.int64, changing=True)

    def copy_state(self, replica: Expr, is_saving: bool) -> None:
        k = self.k
        place = k.variable(self.private(replica) + self[Block.SAVED_AT])
        with k.loop(k.size(self[Block.SAVED_VARIABLES])) as number:
            offset, size = (k.let(self._words[len(Block) + 1 + 2 * number + word]) for word in range(2))
            state, saved = (k.pointer(at, torch.int64, changing=True) for at in (self.state(replica) + offset, place))
            source, target = (state, saved) if is_saving else (saved, state)
            with k.loop(k.size(apply("quotient", size, CACHE_LINE))) as line:
                words = line * _LINE_WORDS + lane(_LINE_WORDS)
                k.store(target, words, source[words])
            k.assign(place, place + size)

    def report_failure(self) -> None:
        """Leave things as turns would have: the replicas after the first that failed have not run."""
        k, call = self.k, self.call
        with k.loop(k.size(self[Block.REPLICAS])) as number:
            replica = value_of(number)
            failure, is_too_late = self.failure(replica), k.let(call[Slot.FAILURE].ne(0))
            with k.when(is_too_late):
                self.copy_state(replica, is_saving=False)
            with k.when(~is_too_late & failure[0].ne(0)):
                call[Slot.FAILURE], call[Slot.FAILED_VALUE], call[Slot.STOP] = failure[0], failure[1], int(Stop.FAILED)


def _shares(total: Expr, among: Expr) -> Expr:
    """The largest share, when they are as equal as can be."""
    return apply("quotient", total + among - 1, among)
