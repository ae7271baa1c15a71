"""What the device measures about each call, and who is listening. Times are seconds on `time.monotonic`'s clock."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from ipu_dynamo.ir.program import HostCall, Origin, Program, RunKernel, SourceOp


@dataclass(frozen=True)
class Traffic:
    """The transfers of one stream or argument during a call."""

    name: str
    to_device: bool
    count: int
    bytes: int
    # The start and end of each chunk's copy. Empty under torch.compile, whose tensors are used where they are.
    spans: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class KernelTime:
    kernel: RunKernel
    runs: int
    seconds: float  # over all runs. Crews that run side by side each have their share of a second
    mean_seconds: float  # from the start of a run to its end
    first_start: float
    flops: int  # these two are of one run, at this call's sizes
    bytes: int


@dataclass(frozen=True)
class HostCallTime:
    call: HostCall
    start: float
    end: float


@dataclass(frozen=True)
class CallRecord:
    program: Program
    source: object  # the plan or graph that the program was compiled from
    start: float
    end: float
    threads: int
    native_calls: int
    kernels_run: int
    traffic: list[Traffic]
    host_calls: list[HostCallTime]
    kernel_times: list[KernelTime]  # empty unless a listener asked for them


@dataclass(frozen=True, eq=False)
class Listener:
    on_call: Callable[[CallRecord], None]
    times_kernels: bool = False


# While this is empty, a call records only its timestamps.
LISTENERS: list[Listener] = []


def report_host_call(op: SourceOp, source: str, start: float, end: float) -> None:
    """Count an op that ran on the host between two programs."""
    for listener in list(LISTENERS):
        program, call = _lone_host_call(op, source)
        listener.on_call(CallRecord(program, None, start, end, 1, 0, 0, [], [HostCallTime(call, start, end)], []))


@functools.cache
def _lone_host_call(op: SourceOp, source: str) -> tuple[Program, HostCall]:
    """The same objects for each run of a line, so that a profile adds them up."""
    return Program(), HostCall(op.name, lambda: (), (), (), source, Origin((op,)))
