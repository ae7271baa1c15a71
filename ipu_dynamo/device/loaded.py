"""A Program with its memory, ready to be called from any thread."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ipu_dynamo.device.counters import LISTENERS, CallRecord, Traffic
from ipu_dynamo.device.encoding import Encoding
from ipu_dynamo.device.frame import Frame
from ipu_dynamo.device.memory import ARENAS, Pages
from ipu_dynamo.device.native.frames import Slot
from ipu_dynamo.device.plain import as_plain
from ipu_dynamo.device.weights import Weight, make_resident
from ipu_dynamo.ir import program as p
from ipu_dynamo.torch_internals import profiler_is_on

Sizes = Sequence[int] | np.ndarray  # as `Frame.run` takes them


class StateMemory:
    """The state that is not frozen: what all replicas share, and what each has of its own."""

    def __init__(self, program: p.Program) -> None:
        self._replica_bytes = program.state_bytes
        self.shared, self.own = Pages(program.shared_bytes), Pages(program.state_bytes * program.replicas)

    def tensor(self, placement: p.Placement, replica: int) -> torch.Tensor:
        block = self.shared if placement.shared else self.own
        offset = placement.offset + (0 if placement.shared else replica * self._replica_bytes)
        return block.tensor(offset, placement.dtype, placement.shape, placement.strides)


class LoadedProgram:
    """`ready` has the program's forms, if they were stored with it."""

    def __init__(
        self,
        program: p.Program,
        source: Callable[[], object],
        weights: Mapping[str, Weight],
        state: StateMemory | None = None,
        ready: Sequence[torch.Tensor] = (),
    ) -> None:
        self.program, self.source, self._state = program, source, state
        constants = {name: Weight(as_plain(tensor).contiguous(), True) for name, tensor in program.constants.items()}
        self._weights = {**weights, **constants}
        self.resident = make_resident(program, self._weights, _run_once, ready)
        self._addresses = {register: tensor.data_ptr() for register, tensor in self.resident.items()}
        if state is not None:
            self._addresses |= {p.SHARED: state.shared.address, p.STATE: state.own.address}
        # The frames that no call is using, timed and not: one for each thread that has called at the same time.
        self._idle: dict[bool, list[Frame]] = {False: [], True: []}
        # The pool's arenas may have grown for this program's sake. Whoever needs one next maps it again.
        weakref.finalize(self, ARENAS.clear)

    def call(
        self, addresses: Sequence[int], sizes: Sizes, seed: int, traffic: Callable[[Frame], list[Traffic]]
    ) -> Frame:
        """Run once, and return the frame with the call's counters. `traffic` is asked only if someone is listening."""
        if LISTENERS or profiler_is_on():
            return self._call_watched(addresses, sizes, seed, traffic)
        frame = self._frame(False)
        frame.run(addresses, sizes, seed)
        self._idle[False].append(frame)
        return frame

    def _frame(self, timed: bool) -> Frame:
        try:
            return self._idle[timed].pop()
        except IndexError:
            return Frame(Encoding(self.program, timed), self._addresses)

    def _call_watched(
        self, addresses: Sequence[int], sizes: Sizes, seed: int, traffic: Callable[[Frame], list[Traffic]]
    ) -> Frame:
        listeners = list(LISTENERS)
        timed = any(listener.times_kernels for listener in listeners)
        frame = self._frame(timed)
        with torch.profiler.record_function("ipu_dynamo::run"):
            frame.run(addresses, sizes, seed)
        for listener in listeners:
            listener.on_call(self._record(frame, traffic(frame)))
        self._idle[timed].append(frame)
        return frame

    def _record(self, frame: Frame, traffic: list[Traffic]) -> CallRecord:
        return CallRecord(
            self.program,
            self.source(),
            start=frame.seconds(Slot.STARTED),
            end=frame.seconds(Slot.STOPPED),
            threads=frame.slot(Slot.TEAM),
            native_calls=frame.native_calls,
            kernels_run=frame.kernels_run(),
            traffic=traffic,
            host_calls=list(frame.host_calls),
            kernel_times=frame.kernel_times(),
        )


def _run_once(program: p.Program, tensors: Sequence[torch.Tensor]) -> None:
    sizes = int(program.arena_bytes), int(program.scratch_bytes)
    Frame(Encoding(program), {}).run([tensor.data_ptr() for tensor in tensors], sizes, 0)
