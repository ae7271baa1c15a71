"""What the device measured while a block of code ran."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ipu_dynamo.device.counters import LISTENERS, CallRecord, Listener


class Profile:
    def __init__(self) -> None:
        self.calls: list[CallRecord] = []

    @property
    def host_ops(self) -> Counter[str]:
        return Counter(host.call.name for call in self.calls for host in call.host_calls)

    @property
    def kernels_run(self) -> int:
        return sum(call.kernels_run for call in self.calls)


@contextmanager
def profile(time_kernels: bool = True) -> Iterator[Profile]:
    result = Profile()
    listener = Listener(result.calls.append, time_kernels)
    LISTENERS.append(listener)
    try:
        yield result
    finally:
        LISTENERS.remove(listener)
