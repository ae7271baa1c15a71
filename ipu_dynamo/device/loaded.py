"""A Program with its memory, ready to be called from any thread."""

import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from ipu_dynamo import program as p
from ipu_dynamo.device import threads
from ipu_dynamo.device.counters import LISTENERS, CallRecord, Traffic
from ipu_dynamo.device.encoding import Encoding
from ipu_dynamo.device.frame import Frame
from ipu_dynamo.device.memory import ARENAS, Block, require_memory
from ipu_dynamo.device.runner import Slot
from ipu_dynamo.torch_internals import profiler_is_on

_SMALL_ARENA = 256 * 1024  # a tiny program keeps its own, and so has nothing to set up for a call


class LoadedProgram:
    def __init__(self, program: p.Program, source: object) -> None:
        self.program, self.source = program, source
        state_bytes = program.state_bytes * program.replicas
        self._private_bytes = program.private_bytes * program.replicas
        arena_bytes = program.arena_bytes if isinstance(program.arena_bytes, int) else 0
        require_memory(program.shared_bytes + state_bytes + self._private_bytes + arena_bytes)
        self._shared, self._state = Block(program.shared_bytes), Block(state_bytes)
        self._encodings = {False: Encoding(program, program.steps)}  # by whether kernels are timed
        self._is_parallel = self._encodings[False].is_parallel
        is_static = (
            not program.sizes and isinstance(program.arena_bytes, int) and isinstance(program.scratch_bytes, int)
        )
        self._is_fixed = is_static and not self._is_parallel
        self._idle: list[Frame] = []
        self.last_frame: Frame | None = None
        self._preparing = threading.RLock()
        self.is_prepared = not program.preparation
        # The pool's arenas may have grown for this program's sake. Whoever needs one next maps it again.
        weakref.finalize(self, ARENAS.clear)
        for placement, constant in program.constants:
            self.tensor(placement).copy_(constant)

    def tensor(self, placement: p.Placement, replica: int = 0) -> torch.Tensor:
        block = self._shared if placement.shared else self._state
        offset = placement.offset + (0 if placement.shared else replica * self.program.state_bytes)
        return block.tensor(offset, placement.dtype, placement.shape, placement.strides)

    def call(
        self, addresses: Sequence[int], sizes: Sequence[int], seed: int, traffic: Callable[[Frame], list[Traffic]]
    ) -> None:
        """Run once. `sizes` is as `Frame.configure` takes it, and `traffic` is asked only if someone is listening."""
        if not self.is_prepared or LISTENERS or profiler_is_on():
            self._call_with_care(addresses, sizes, seed, traffic)
            return
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame(self._encodings[False])
        if frame.own_arena is not None and frame.setting is not None:
            frame.run(addresses, seed)
            self.last_frame = frame
        else:
            self._run(frame, addresses, sizes, seed, threads.team_size() if self._is_parallel else 1)
        self._idle.append(frame)

    def _new_frame(self, encoding: Encoding) -> Frame:
        return Frame(encoding, self._shared, self._state)

    def _run(self, frame: Frame, addresses: Sequence[int], sizes: Sequence[int], seed: int, team: int) -> None:
        needed = sizes[0] + self._private_bytes + sizes[1] * team
        if frame.own_arena is None and needed <= _SMALL_ARENA and self._is_fixed and team == 1:
            frame.own_arena = Block(needed)
        arena = frame.own_arena or ARENAS.take(needed)
        try:
            setting = sizes, arena.address, team
            if frame.setting != setting:
                frame.configure(sizes, arena, team)
                frame.setting = setting
            frame.run(addresses, seed)
            self.last_frame = frame
        finally:
            if arena is not frame.own_arena:
                ARENAS.give_back(arena)

    def _call_with_care(
        self, addresses: Sequence[int], sizes: Sequence[int], seed: int, traffic: Callable[[Frame], list[Traffic]]
    ) -> None:
        """The first call, and those that someone is watching."""
        listeners = list(LISTENERS)
        with self._preparing:
            if not self.is_prepared:
                preparation = self._new_frame(Encoding(self.program, self.program.preparation))
                self._run(
                    preparation, addresses, (int(self.program.preparation_bytes), *sizes[1:]), seed, threads.team_size()
                )
                self.is_prepared = True
        timed = any(listener.times_kernels for listener in listeners)
        if timed not in self._encodings:
            self._encodings[timed] = Encoding(self.program, self.program.steps, timed)
        frame = self._new_frame(self._encodings[timed])
        with torch.profiler.record_function("ipu_dynamo::run"):
            self._run(frame, addresses, sizes, seed, threads.team_size() if self._is_parallel else 1)
        for listener in listeners:
            listener.on_call(self._record(frame, traffic(frame)))

    def _record(self, frame: Frame, traffic: list[Traffic]) -> CallRecord:
        return CallRecord(
            self.program,
            self.source,
            start=frame.seconds(Slot.STARTED),
            end=frame.seconds(Slot.STOPPED),
            threads=frame.slot(Slot.TEAM),
            native_calls=frame.native_calls,
            kernels_run=frame.slot(Slot.KERNELS_RUN),
            traffic=traffic,
            host_calls=frame.host_calls,
            kernel_times=frame.kernel_times(),
        )
