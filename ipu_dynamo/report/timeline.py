"""The calls of a recording over time, in microseconds from the first."""

import math
from collections import Counter
from itertools import groupby
from typing import Any

from ipu_dynamo.device.counters import CallRecord
from ipu_dynamo.frontend.tracepoints import Tracepoint
from ipu_dynamo.report.recording import Recording

Data = dict[str, Any]


def describe_timeline(recording: Recording) -> Data:
    """`timeline` has the calls whose events were kept, and `unrecorded` the stretches of those between them."""
    events = _Events(recording)
    counts: Counter[int] = Counter()
    calls: list[tuple[CallRecord, Data | None]] = []
    for position, call in sorted(enumerate(recording.calls), key=lambda entry: entry[1].start):
        counts[id(call.program)] += 1
        slowest = recording.programs[id(call.program)].slowest
        is_slowest = (call.start, call.end) == (slowest.start, slowest.end)
        is_kept = is_slowest or position in recording.with_events
        calls.append((call, events.of(slowest if is_slowest else call, counts[id(call.program)]) if is_kept else None))

    unrecorded = []
    for is_dropped, group in groupby(calls, lambda entry: entry[1] is None):
        if is_dropped:
            run = [call for call, _ in group]
            start, end = run[0].start, max(call.end for call in run)
            unrecorded.append({"span": events.span(start, end - start), "calls": len(run)})
    tracepoints = list(map(events.of_tracepoint, recording.tracepoints))
    return {"timeline": [entry for _, entry in calls if entry], "unrecorded": unrecorded, "tracepoints": tracepoints}


class _Events:
    """An event is [row of its program's kernels or streams, start, duration]."""

    def __init__(self, recording: Recording) -> None:
        self._origin = min((call.start for call in recording.calls or recording.tracepoints), default=0)
        self._numbers = {key: number for number, key in enumerate(recording.programs)}
        self._rows: dict[int, dict[object, int]] = {
            key: {item: row for table in (totals.steps, totals.transfers) for row, item in enumerate(table)}
            for key, totals in recording.programs.items()
        }

    def span(self, start: float, seconds: float) -> list[float]:
        return [round((start - self._origin) * 1e6, 3), round(seconds * 1e6, 3)]

    def of_tracepoint(self, point: Tracepoint) -> Data:
        start, duration = self.span(point.start, 0 if point.end is None else point.end - point.start)
        return {
            "channel": point.channel,
            "name": point.name,
            "thread": point.thread,
            "start": start,
            "duration": None if point.end is None else duration,
            "values": {name: value if math.isfinite(value) else None for name, value in point.values.items()},
        }

    def of(self, call: CallRecord, number: int) -> Data:
        rows, span = self._rows[id(call.program)], self.span
        return {
            "program": self._numbers[id(call.program)],
            "number": number,
            "span": span(call.start, call.end - call.start),
            "kernels": [
                [rows[timed.kernel], *span(timed.first_start, timed.mean_seconds)] for timed in call.kernel_times
            ],
            "host_calls": [[rows[host.call], *span(host.start, host.end - host.start)] for host in call.host_calls],
            "transfers": [
                [rows[traffic.name, traffic.to_device], *span(start, end - start)]
                for traffic in call.traffic
                for start, end in traffic.spans
            ],
        }
