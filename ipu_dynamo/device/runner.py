"""The runner: native code, the same for every Program, that walks its encoded steps with a team of threads.

The calling thread leads, and the others wait for pieces of its kernels, or for work in a crew. Which thread runs a tile
or a replica never changes a result.
"""

import ctypes

import torch

from ipu_dynamo.codegen.code import COMPILING, Code, load
from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Expr, constant, minimum, value_of, where
from ipu_dynamo.codegen.target import current_target
from ipu_dynamo.device.native.crews import Crew
from ipu_dynamo.device.native.frames import PATIENCE_NANOSECONDS, PAUSE_NANOSECONDS, NativeFrame, Slot, Stop
from ipu_dynamo.device.native.leader import walk_routine
from ipu_dynamo.device.native.quotas import workers_reach

_BACK_OFF = 16  # after a stall, run alone for this many times as long


def work_kernel() -> Kernel:
    """What each thread of the team runs."""
    k = Kernel()
    frame = NativeFrame(k, k.parameter("frame"))
    thread, team = k.variable(value_of(0)), k.variable(value_of(1))
    with k.when(frame[Slot.TEAM] > 1):
        k.assign(thread, k.call(frame[Slot.THREAD_NUMBER]).to(torch.int32))
        k.assign(team, k.call(frame[Slot.TEAM_SIZE]).to(torch.int32))
    crew = Crew(frame, thread, team)
    with k.when(thread.eq(0)):
        _lead(frame, crew, k.let(team))
    with k.when(thread.ne(0)):
        _follow(frame, crew, k.let(thread), k.let(team))
    return k


def _lead(frame: NativeFrame, crew: Crew, team: Expr) -> None:
    k, started = frame.k, frame.now()
    with k.forever():
        k.call(walk_routine(), frame.address, team)
        with k.when(frame[Slot.STOP].eq(int(Stop.SIDE_BY_SIDE))):
            crew.run_block()
        k.break_if(frame[Slot.STOP].ne(int(Stop.SIDE_BY_SIDE)))
    frame[Slot.WALKED] = frame.now() - started
    k.call("atomic_store", frame.at(Slot.DISMISSED), 1)


def _follow(frame: NativeFrame, crew: Crew, thread: Expr, team: Expr) -> None:
    k = frame.k
    dismissed, has_pieces, has_crew_work = (k.variable(constant(False, torch.bool)) for _ in range(3))

    def called() -> Expr:
        k.assign(dismissed, k.call("atomic_load", frame.at(Slot.DISMISSED)).ne(0))
        k.assign(has_pieces, k.call("atomic_load", frame.quotas.of(thread)) > 0)
        k.assign(has_crew_work, k.call("atomic_load", crew.bell) > 0)
        return dismissed | has_pieces | has_crew_work

    with k.forever():
        frame.spin_until(called, thread)
        k.break_if(dismissed)
        with k.when(has_pieces):
            frame.take_pieces(thread, team, workers_reach(team))
        with k.when(has_crew_work):
            crew.answer()


def entry_kernel() -> Kernel:
    """Run from the frame's position to the next stop."""
    k = Kernel()
    frame = NativeFrame(k, k.parameter("frame"))
    frame[Slot.RESUMED], frame[Slot.DISMISSED] = frame.now(), 0
    with k.when(frame[Slot.POSITION].eq(0)):
        frame[Slot.STARTED] = frame[Slot.RESUMED]
        frame.clear_counters()
        with k.loop(k.size(frame[Slot.CREWS])) as crew:
            frame.crew(crew).clear_counters()
    frame[Slot.TEAM] = where(frame[Slot.RESUMED] < frame[Slot.ALONE_UNTIL], 1, frame[Slot.THREADS])
    with k.when(frame[Slot.TEAM] <= 1):
        k.call(frame[Slot.WORK], frame.address)
        frame[Slot.STOPPED] = frame.now()
    with k.when(frame[Slot.TEAM] > 1):
        k.call(frame[Slot.PARALLEL], frame[Slot.WORK], frame.address, frame[Slot.TEAM], 0)
        frame[Slot.STOPPED] = frame.now()
        _back_off_if_crowded(frame)
    return k


def _back_off_if_crowded(frame: NativeFrame) -> None:
    """Entering and leaving the pool waits for every thread, which takes milliseconds if one has no core of its own."""
    waited = frame.k.let(frame[Slot.STOPPED] - frame[Slot.RESUMED] - frame[Slot.WALKED])
    stalled = (waited > frame[Slot.WALKED]) & (waited > PATIENCE_NANOSECONDS)
    frame[Slot.STALLS] = where(stalled, frame[Slot.STALLS] + 1, 0)
    with frame.k.when(frame[Slot.STALLS] > 1):
        frame[Slot.ALONE_UNTIL] = frame[Slot.STOPPED] + minimum(waited * _BACK_OFF, PAUSE_NANOSECONDS)


class Runner:
    def __init__(self, work: Code, entry: Code) -> None:
        self.work, self._entry = work, entry
        # It takes a frame's `c_void_p`, which passes quicker undeclared. ctypes releases the GIL for the call.
        self.enter = ctypes.CFUNCTYPE(None)(entry.address)

    def __reduce__(self) -> tuple:
        return _adopted, (self.work, self._entry)


_runner: Runner | None = None


def runner() -> Runner:
    """The process's runner: the one that came with a stored program, or else a new one."""
    return _runner or _adopted(load(work_kernel(), current_target()), load(entry_kernel(), current_target()))


def _adopted(work: Code, entry: Code) -> Runner:
    global _runner
    with COMPILING:
        _runner = _runner or Runner(work, entry)
        return _runner
