"""The words of a frame, which Python and native code both read."""

import time
from collections.abc import Callable
from enum import IntEnum

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Expr, Operand, apply, value_of, where
from ipu_dynamo.device.native.quotas import LINE, Quotas

CLOCK = time.CLOCK_MONOTONIC
PATIENCE_NANOSECONDS = 400_000  # yielding sooner would hand a shared core away for milliseconds, at every step
PAUSE_NANOSECONDS = 100_000_000  # how long Ctrl-C may wait, at most, for Python to get a turn
_SPINS_PER_LOOK = 256  # spins between two readings of the clock


class Stop(IntEnum):
    FINISHED = 0
    FAILED = 1
    HOST_CALL = 2
    PAUSED = 3
    SIDE_BY_SIDE = 4  # Python never sees this one


class Slot(IntEnum):
    """A frame holds everything about one running call, or one of its crews. The registers follow these words."""

    CODE = 0
    CLOCK_GETTIME = 1
    SCHED_YIELD = 2
    PARALLEL = 3
    THREAD_NUMBER = 4
    TEAM_SIZE = 5
    QUOTAS = 6  # the address of one line for each thread
    WORK = 7  # the address of the function that each thread of the team enters
    FAILURE = 8
    FAILED_VALUE = 9
    THREADS = 10
    SCRATCH = 11
    SCRATCH_STRIDE = 12
    DISMISSED = 13
    FIRST_COUNTER = 14  # the registers that start each call at zero
    LAST_COUNTER = 15
    JOB_CODE = LINE
    JOB_OPERANDS = LINE + 1
    JOB_TILES = LINE + 2
    JOB_PIECES = LINE + 3
    JOB_QUOTA = LINE + 4
    BLOCK = LINE + 5  # the position of the SIDE_BY_SIDE instruction that the crews are running
    POSITION = 2 * LINE  # in the code; zero starts a call
    STOP = 2 * LINE + 1
    HOST_CALL = 2 * LINE + 2
    KERNELS_RUN = 2 * LINE + 3
    STARTED = 2 * LINE + 4
    RESUMED = 2 * LINE + 5
    STOPPED = 2 * LINE + 6
    LAST_TIME = 2 * LINE + 7
    TEAM = 2 * LINE + 8  # THREADS, or 1 while the cores are crowded
    WALKED = 2 * LINE + 9  # nanoseconds
    STALLS = 2 * LINE + 10  # calls in a row that waited for the pool longer than they worked
    ALONE_UNTIL = 2 * LINE + 11
    ABREAST = 2 * LINE + 12  # how many frames are walked at once, this one included
    CALL_REGISTERS = 3 * LINE  # the address of the call's own, which have the streams' cursors and times
    CREWS = 3 * LINE + 1  # how many have a frame
    CREW_FRAMES = 3 * LINE + 2  # the address of their addresses
    REPLICA_QUOTAS = 3 * LINE + 3  # the address of one line for each crew
    REGISTERS = 4 * LINE


class NativeFrame:
    """A frame, as seen from native code."""

    def __init__(self, k: Kernel, address: Operand) -> None:
        self.k, self.address = k, address
        self.words = k.pointer(address, torch.int64, changing=True)
        self.registers = k.pointer(self.at(Slot.REGISTERS), torch.int64, changing=True)
        self.quotas = Quotas(k, self[Slot.QUOTAS])

    def __getitem__(self, slot: Slot) -> Expr:
        return self.words[int(slot)]

    def __setitem__(self, slot: Slot, value: Operand) -> None:
        self.k.store(self.words, int(slot), value)

    def at(self, slot: Slot) -> Expr:
        return address_of(self.words, int(slot))

    def crew(self, number: Operand) -> "NativeFrame":
        address = self.k.pointer(self[Slot.CREW_FRAMES] + apply("mul", number, 8), torch.int64, changing=True)
        return NativeFrame(self.k, self.k.let(address[0]))

    def clear_counters(self) -> None:
        k = self.k
        self[Slot.KERNELS_RUN], self[Slot.FAILURE] = 0, 0
        with k.loop(k.size(self[Slot.LAST_COUNTER]), k.size(self[Slot.FIRST_COUNTER])) as counter:
            k.store(self.registers, counter, 0)

    def now(self, thread: Operand = 0) -> Expr:
        time = self.k.pointer(self.quotas.spare_words(thread), torch.int64, changing=True)
        self.k.call(self[Slot.CLOCK_GETTIME], CLOCK, address_of(time))
        return self.k.let(time[0] * 1_000_000_000 + time[1])

    def spin_until(self, ready: Callable[[], Expr], thread: Operand = 0) -> None:
        k = self.k
        spins, since = k.variable(value_of(0)), k.variable(value_of(0))
        with k.forever():
            k.break_if(ready())
            k.call("pause")
            k.assign(spins, spins + 1)
            with k.when((spins & (_SPINS_PER_LOOK - 1)).eq(0)):
                now = self.now(thread)
                k.assign(since, where(since.eq(0), now, since))
                with k.when(now - since > PATIENCE_NANOSECONDS):
                    k.call(self[Slot.SCHED_YIELD])

    def run_tiles(self, code: Expr, operands: Expr, first: Operand, last: Operand, thread: Operand) -> None:
        scratch = self[Slot.SCRATCH] + self[Slot.SCRATCH_STRIDE] * thread
        self.k.call(code, operands, self.at(Slot.REGISTERS), first, last, scratch, self.at(Slot.FAILURE))

    def take_pieces(self, thread: Expr, team: Expr, reach: Expr) -> None:
        """Run pieces of the posted kernel."""
        with self.quotas.taking(thread, team, reach) as (owner, left):
            piece = (owner + 1) * self[Slot.JOB_QUOTA] - left
            first, last = (
                apply("quotient", self[Slot.JOB_TILES] * edge, self[Slot.JOB_PIECES]) for edge in (piece, piece + 1)
            )
            self.run_tiles(self[Slot.JOB_CODE], self[Slot.JOB_OPERANDS], first, last, thread)
