"""Decide where replicas run side by side, and in how many crews, from the kernels' estimated cycles.

A crew has fewer threads than the team, so small kernels fill it better and cost less to hand over. But each crew needs
its own temporaries, so there are no more of them than it takes.
"""

from collections.abc import Sequence
from functools import cache

from ipu_dynamo.codegen.loops.expressions import Buffer, Checked
from ipu_dynamo.codegen.loops.indices import typical
from ipu_dynamo.codegen.loops.nodes import descendants, of_type, remembered
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.ir.plan import Stream
from ipu_dynamo.ir.program import CYCLES_PER_SHARE
from ipu_dynamo.lowering import tasks as w
from ipu_dynamo.lowering.schedule import memory

_TOLERATED_LOSS = 0.02  # of the best estimate, for fewer crews; small, as estimates leave out data moving between cores
_SPARE_BYTES_PER_THREAD = 16 << 20  # the most memory that crews may add
_COPIED_BYTES_PER_CYCLE = 8
_CALL_CYCLES = 100  # of a kernel that does next to nothing
# The leader posts each thread's quota, looks at it again, and reads the thread's count: three cache lines.
# We assume that a line takes 250 cycles from core to core, and that eight are on their way at once.
_CYCLES_PER_THREAD = 3 * 250 / 8


def handover_cycles(threads: int) -> float:
    """What it costs to deal a job out to these threads and to wait for it."""
    return CYCLES_PER_SHARE / 2 + threads * _CYCLES_PER_THREAD if threads > 1 else 0


def saving_cycles(size: int) -> float:
    return size / _COPIED_BYTES_PER_CYCLE


def blocks_in(tasks: Sequence[w.Task]) -> list[w.EachReplicaWork]:
    return [task.work for task in w.walk(tasks) if isinstance(task.work, w.EachReplicaWork)]


@remembered
def state_to_save(block: w.EachReplicaWork) -> set[Buffer]:
    """What a replica may write while an earlier one fails a check, which in turns would have kept it from running."""
    written = {buffer for buffer in block.outputs() if buffer.kind == w.STATE}
    checks = (of_type(Checked, descendants(kernel, inside_leaves=True)) for kernel in _kernels_of(block))
    return written if written and any(checks) else set()


def saved_bytes(block: w.EachReplicaWork) -> int:
    return sum(typical(memory.size_in_bytes(buffer)) for buffer in state_to_save(block)) if block.crews > 1 else 0


def _kernels_of(block: w.EachReplicaWork) -> list[w.KernelWork]:
    return [task.work for task in w.walk(block.body) if isinstance(task.work, w.KernelWork)]


class Staffing:
    """Its methods take tasks whose replicas all take turns."""

    def __init__(self, target: Cpu, replicas: int, streams: Sequence[Stream]) -> None:
        self._team, self._replicas, self._streams = target.threads, replicas, streams
        self._kernel_cycles = cache(lambda kernel: typical(kernel.cycles(target)))

    def choose(self, tasks: Sequence[w.Task]) -> tuple[int, int]:
        """The number of crews, and the threads to cut products up for."""
        temporaries, cycles = _temporary_bytes(tasks), {1: self._cycles(tasks, self._team)}
        # For each number of replicas in a row, the fewest crews that it takes.
        for crews in {-(-self._replicas // each) for each in range(1, self._replicas)} & set(range(self._team + 1)):
            staffed = self.with_crews(tasks, crews)
            saved = max(map(saved_bytes, blocks_in(staffed)), default=0)
            if (crews - 1) * temporaries + self._replicas * saved <= _SPARE_BYTES_PER_THREAD * self._team:
                cycles[crews] = self._cycles(staffed, self._team)
        crews = min(count for count, time in cycles.items() if time <= (1 + _TOLERATED_LOSS) * min(cycles.values()))
        # A product that is cut up for a crew would leave threads idle in a block that takes turns.
        turns = (block for block in blocks_in(self.with_crews(tasks, crews)) if block.crews == 1)
        kernels = (kernel for block in turns for kernel in _kernels_of(block))
        needs_team = any(self._kernel_cycles(kernel) > CYCLES_PER_SHARE * self._team for kernel in kernels)
        return crews, self._team if needs_team else self._team // crews

    def with_crews(self, tasks: Sequence[w.Task], crews: int) -> tuple[w.Task, ...]:
        """Give crews to each block that may have them, and is quicker for it."""
        return tuple(w.Task(self._staffed(task.work, crews), task.origin) for task in tasks)

    def _staffed(self, work: w.Work, crews: int) -> w.Work:
        if crews > 1 and isinstance(work, w.EachReplicaWork) and not any(map(self._is_ordered, w.walk(work.body))):
            return min(work, work.with_(crews=crews), key=self._block_cycles)
        if isinstance(work, w.BranchWork):
            work = work.with_(otherwise=self.with_crews(work.otherwise, crews))
        if isinstance(work, (w.LoopWork, w.BranchWork)):
            work = work.with_(body=self.with_crews(work.body, crews))
        return work

    def _is_ordered(self, task: w.Task) -> bool:
        """Whether it returns to Python, or writes what other replicas write too."""
        work = task.work
        if isinstance(work, w.TransferWork) and not work.to_device:
            return len(set(self._streams[work.stream].columns_for(self._replicas))) < self._replicas
        return isinstance(work, (w.HostWork, w.NextSizesWork)) or (isinstance(work, w.LoopWork) and work.interruptible)

    def _block_cycles(self, block: w.EachReplicaWork) -> float:
        one = self._cycles(block.body, self._team // block.crews) + saving_cycles(saved_bytes(block))
        return -(-self._replicas // block.crews) * one + handover_cycles(block.crews)

    def _cycles(self, tasks: Sequence[w.Task], threads: int) -> float:
        """Both arms of a branch count, and a loop that the data end counts once."""
        total = 0.0
        for task in tasks:
            match work := task.work:
                case w.KernelWork():
                    cycles = self._kernel_cycles(work)
                    busy = max(min(cycles // CYCLES_PER_SHARE, threads), 1)
                    total += _CALL_CYCLES + cycles / busy + handover_cycles(busy)
                case w.EachReplicaWork():
                    total += self._block_cycles(work)
                case w.LoopWork() if not any(isinstance(inner.work, w.BreakWork) for inner in work.body):
                    total += typical(work.count) * self._cycles(work.body, threads)
                case w.Compound():
                    total += sum(self._cycles(body, threads) for body in work.bodies())
        return total


def _temporary_bytes(tasks: Sequence[w.Task]) -> int:
    """Of those that live within one block."""
    written = {buffer for block in blocks_in(tasks) for buffer in block.outputs() if buffer.kind == w.TEMPORARY}
    spans = {b: span for b, span in memory.lifetimes(tasks).items() if b in written and len(span.turns) == 1}
    return typical(memory.place(spans)[1])
