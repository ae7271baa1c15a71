"""One running call: its registers, and the Python side of host calls and failures."""

import ctypes
import struct
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ipu_dynamo.device import threads
from ipu_dynamo.device.counters import HostCallTime, KernelTime
from ipu_dynamo.device.encoding import TIMER_WORDS, Encoding
from ipu_dynamo.device.memory import ARENAS, tensor_at
from ipu_dynamo.device.native.frames import Slot, Stop
from ipu_dynamo.device.native.quotas import LINE
from ipu_dynamo.device.runner import runner
from ipu_dynamo.ir import program as p

_NANOSECOND = 1e-9
_REGISTERS, _STOP, _FINISHED = int(Slot.REGISTERS), int(Slot.STOP), int(Stop.FINISHED)
_SEED_BYTE = 8 * (_REGISTERS + p.SEED)  # the addresses of the host's tensors follow the seed


class Frame:
    """Frames are reused from call to call, so a call writes only what has changed."""

    def __init__(self, encoding: Encoding, addresses: Mapping[int, int]) -> None:
        """`addresses` has the registers that never change: those of weights, forms and state."""
        self.encoding, self.program = encoding, encoding.program
        self._memory = _aligned_words(_REGISTERS + encoding.register_count)
        self._words = words = self._memory.data.cast("B").cast("q")
        self._address = ctypes.c_void_p(self._memory.ctypes.data)
        self._pack_arguments = struct.Struct(f"{1 + self.program.host_tensors}q").pack_into
        self._enter = runner().enter
        self._quotas = _aligned_words(0)
        self._crews: list[np.ndarray] = []
        self._table = np.empty(0)
        self._is_in_arena = np.isin(list(self.program.sizes), self.program.arena_registers)
        self._private_bytes = self.program.private_bytes * self.program.replicas
        # What the registers are set up for.
        self._sizes: Sequence[int] | np.ndarray = ()
        self._largest: Sequence[int] = ()  # arena and scratch bytes
        self._team = self._arena_address = self._needed_bytes = 0
        # Of the last call.
        self.host_calls: Sequence[HostCallTime] = ()
        self.native_calls = 1

        for register, address in addresses.items():
            words[_REGISTERS + register] = address
        words[Slot.CODE], words[Slot.WORK] = encoding.address, runner().work.address
        words[Slot.CLOCK_GETTIME], words[Slot.SCHED_YIELD] = map(threads.c_function, ("clock_gettime", "sched_yield"))
        words[Slot.PARALLEL], words[Slot.THREAD_NUMBER], words[Slot.TEAM_SIZE] = threads.pool()
        words[Slot.FIRST_COUNTER], words[Slot.LAST_COUNTER] = encoding.counters.start, encoding.counters.stop
        words[Slot.CALL_REGISTERS], words[Slot.ABREAST] = self._memory[_REGISTERS:].ctypes.data, 1

    def run(self, addresses: Sequence[int], sizes: Sequence[int] | np.ndarray, seed: int) -> None:
        """`sizes` holds the arena's bytes, a thread's scratch bytes and then the values of the program's sizes.

        A program that runs in rounds takes an array with such a row for each. A frame whose call has raised is left
        somewhere in the program, and must not run again.
        """
        team = threads.join() if self.encoding.is_parallel else 1
        try:
            if sizes is not self._sizes or team != self._team:
                self._resize(sizes, team)
            arena = ARENAS.take(self._needed_bytes)
            try:
                if arena.address != self._arena_address:
                    self._set_registers(arena.address)
                self._pack_arguments(self._words, _SEED_BYTE, seed, *addresses)
                self._enter(self._address)
                self.native_calls, self.host_calls = 1, ()
                if self._words[_STOP] != _FINISHED:
                    self._serve()
            finally:
                ARENAS.give_back(arena)
        finally:
            if self.encoding.is_parallel:
                threads.leave()

    def _resize(self, sizes: Sequence[int] | np.ndarray, team: int) -> None:
        self._sizes, self._team, self._arena_address = sizes, team, 0
        self._largest = sizes[:, :2].max(0).tolist() if isinstance(sizes, np.ndarray) else sizes[:2]
        self._needed_bytes = self._largest[0] + self._private_bytes + self._largest[1] * team
        if len(self._quotas) < team * LINE:
            self._quotas = _aligned_words(team * LINE)
            self._words[Slot.QUOTAS] = self._quotas.ctypes.data
        if self.program.crews:
            self._form_crews(min(self.program.crews, team), team)

    def _form_crews(self, count: int, team: int) -> None:
        self._crews = [self._crew_frame(members=-(-team // count)) for _ in range(count)]
        self._crew_addresses = np.array([crew.ctypes.data for crew in self._crews], dtype=np.int64)
        self._replica_quotas = _aligned_words(count * LINE)
        words = self._words
        words[Slot.CREWS], words[Slot.CREW_FRAMES] = count, self._crew_addresses.ctypes.data
        words[Slot.REPLICA_QUOTAS] = self._replica_quotas.ctypes.data

    def _crew_frame(self, members: int) -> np.ndarray:
        """Its members' quotas follow its registers."""
        counters = self.encoding.crew_counters
        lines = -(-(_REGISTERS + counters.stop) // LINE)
        frame = _aligned_words((lines + members) * LINE)
        for slot in (Slot.CODE, Slot.CLOCK_GETTIME, Slot.SCHED_YIELD, Slot.CALL_REGISTERS):
            frame[slot] = self._words[slot]
        frame[Slot.FIRST_COUNTER], frame[Slot.LAST_COUNTER] = counters.start, counters.stop
        frame[Slot.QUOTAS] = frame[lines * LINE :].ctypes.data
        return frame

    def _set_registers(self, arena: int) -> None:
        words, registers = self._words, self._words[_REGISTERS:]
        arena_bytes, scratch_bytes = self._largest
        if isinstance(self._sizes, np.ndarray):
            self._table = np.ascontiguousarray(self._sizes[:, 2:] + arena * self._is_in_arena)
            registers[p.ROUNDS], registers[p.TABLE] = len(self._table), self._table.ctypes.data
        else:
            for register, value in zip(self.program.sizes, self._sizes[2:]):
                registers[register] = value
            for register in self.program.arena_registers:
                registers[register] += arena
            self._arena_address = arena
        registers[p.ARENA], registers[p.PRIVATE] = arena, arena + arena_bytes
        words[Slot.SCRATCH] = registers[p.PRIVATE] + self._private_bytes
        words[Slot.SCRATCH_STRIDE], words[Slot.THREADS] = scratch_bytes, self._team

    def _serve(self) -> None:
        """Handle the runner's stops until it finishes. Merely being back in Python lets Ctrl-C through."""
        words, host_calls = self._words, []
        while words[_STOP] != _FINISHED:
            if words[_STOP] == Stop.FAILED:
                failure = self.program.failures[words[Slot.FAILURE] - 1]
                message = failure.message.replace("{}", str(words[Slot.FAILED_VALUE]))
                raise failure.error(f"{message}\n  {failure.source}".rstrip())
            if words[_STOP] == Stop.HOST_CALL:
                host_calls.append(self._call_host(self.encoding.host_calls[words[Slot.HOST_CALL]]))
            self._enter(self._address)
            self.native_calls += 1
        self.host_calls = host_calls

    def value(self, operand: p.Operand) -> int:
        return self._words[_REGISTERS + operand.register] + operand.offset

    def _tensor(self, at: p.TensorAt) -> torch.Tensor:
        shape, strides = ([self.value(size) for size in sizes] for sizes in (at.shape, at.strides))
        return tensor_at(self.value(at.address), at.dtype, shape, strides)

    def _call_host(self, call: p.HostCall) -> HostCallTime:
        start = time.monotonic()
        arguments = [
            self._tensor(item) if isinstance(item, p.TensorAt) else self.value(item) for item in call.arguments
        ]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for at, result in zip(call.results, call.function(*arguments), strict=True):
                place = self._tensor(at)
                if result is None:  # a gradient that the op leaves undefined
                    result = torch.zeros_like(place)
                if result.shape != place.shape:
                    raise RuntimeError(
                        f"{call.name} returned shape {list(result.shape)}, but {list(place.shape)} was promised when "
                        f"it was compiled.\n  {call.source}"
                    )
                place.copy_(result)
        return HostCallTime(call, start, time.monotonic())

    def slot(self, slot: Slot) -> int:
        return self._words[slot]

    def seconds(self, slot: Slot) -> float:
        return self._words[slot] * _NANOSECOND

    def transfers(self, stream: int) -> int:
        first = _REGISTERS + self.encoding.cursors[stream]
        return sum(self._words[first : first + self.program.replicas])

    def spans(self, stream: int) -> list[tuple[float, float]]:
        first = _REGISTERS + self.encoding.stamps[stream]
        count = min(self.transfers(stream), self.program.streams[stream].length * self.program.replicas)
        times = [time * _NANOSECOND for time in self._words[first : first + 2 * count]]
        return list(zip(times[::2], times[1::2]))

    def kernels_run(self) -> int:
        return sum(int(frame[Slot.KERNELS_RUN]) for frame in (self._memory, *self._crews))

    def kernel_times(self) -> list[KernelTime]:
        times, frames = [], [frame[_REGISTERS:].data for frame in (self._memory, *self._crews)]
        for kernel, register in self.encoding.timers.items():
            timers = [frame[register : register + TIMER_WORDS] for frame in frames]
            spent, share, runs, firsts = zip(*timers)
            if count := sum(runs):
                # The first start is always the same crew's where it can be, so that kernels start in their order.
                first = next(filter(None, firsts)) * _NANOSECOND
                seconds, mean = sum(share) * _NANOSECOND, sum(spent) / count * _NANOSECOND
                counts = self.value(kernel.flops), self.value(kernel.bytes)
                times.append(KernelTime(kernel, count, seconds, mean, first, *counts))
        return times


def _aligned_words(count: int) -> np.ndarray:
    words = np.zeros(count + LINE, dtype=np.int64)
    skipped = -words.ctypes.data // 8 % LINE
    return words[skipped : skipped + count]
