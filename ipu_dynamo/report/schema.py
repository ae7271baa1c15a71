"""The stored form of a profile. docs/profiles.md says what the fields mean.

In a shape, a dict is an object with at least those keys, `[x]` is a list of any length, a tuple is a list of just
those entries, and `Maybe(x)` allows null.
"""

import math
from typing import Any, NamedTuple

FORMAT = "ipu_dynamo profile"
VERSION = 1


class Maybe(NamedTuple):
    shape: Any


def _numbers(names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), float)


_MEASURED = _numbers("calls seconds threads host_calls") | {
    "latency_seconds": _numbers("min p50 p90 p99 max"),
    "streams": [{"name": str, "to_device": bool, "transfers": int, "bytes": int}],
}
_KERNEL = _numbers("flops bytes measured_runs measured_seconds") | {
    "kind": str,
    "ops": [str],
    "module": str,
    "measured_share_of_peak": Maybe(float),
    "estimated_cycles": Maybe(int),
}
_CHIP = _numbers("ipu busy_cycles always_live_bytes code_bytes") | {
    "tile_runs": [{"tiles": int, "bytes": int}],
    "step_bytes": [int],
    "largest_tensors": [{"name": str, "layout": str, "bytes": int, "copies": int}],
}
_ESTIMATE = {
    **_numbers("replicas tiles tile_limit_bytes total_bytes max_tile_bytes seconds host_io_seconds"),
    **_numbers("cycles compute_cycles exchange_cycles sync_cycles bubble_cycles"),
    "target": str,
    "verdict": str,
    "remarks": [str],
    "steps": [str],
    "chips": [_CHIP],
}
_EVENTS = [(int, float, float)]
_PROFILE = {
    "machine": {"cpu": str, "versions": dict, **_numbers("vector_bits threads measured_peak_flops")},
    "programs": [
        {"name": str, "measured": _MEASURED, "kernels": [_KERNEL], "estimate": Maybe(_ESTIMATE), "why_no_estimate": str}
    ],
    "timeline": [
        {"program": int, "span": (float, float), "kernels": _EVENTS, "host_calls": _EVENTS, "transfers": _EVENTS}
    ],
}


def validate(data: Any) -> None:
    """Raise `ValueError`, with the end of a sentence about the file, unless `data` is a profile that can be shown."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("is not a profile. Only those saved as .json, and not as .trace.json, can be loaded.")
    if data.get("version") != VERSION:
        raise ValueError(f"has version {data.get('version')!r}, and this ipu_dynamo reads version {VERSION}.")
    _check(data, _PROFILE, "profile")
    for number, call in enumerate(data["timeline"]):
        if not 0 <= call["program"] < len(data["programs"]):
            raise ValueError(f"is damaged: call {number} of the timeline has no program.")
        program = data["programs"][call["program"]]
        tables = {"kernels": program["kernels"], "host_calls": program["kernels"]}
        for lane, table in (tables | {"transfers": program["measured"]["streams"]}).items():
            if not all(0 <= row < len(table) for row, _, _ in call[lane]):
                raise ValueError(f"is damaged: call {number} of the timeline names {lane} that do not exist.")


def _check(value: Any, shape: Any, where: str) -> None:
    if isinstance(shape, Maybe):
        if value is not None:
            _check(value, shape.shape, where)
    elif isinstance(shape, dict):
        _check(value, dict, where)
        for key, inner in shape.items():
            if key not in value:
                raise ValueError(f"is damaged: {where} has no {key!r}.")
            _check(value[key], inner, f"{where}.{key}")
    elif isinstance(shape, list | tuple):
        _check(value, list, where)
        if isinstance(shape, tuple) and len(value) != len(shape):
            raise ValueError(f"is damaged: {where} should have {len(shape)} entries.")
        for position, item in enumerate(value):
            _check(item, shape[position % len(shape)], f"{where}[{position}]")
    elif not _is_a(value, shape):
        raise ValueError(f"is damaged: {where} should be of type {shape.__name__}, and is {value!r:.40}.")


def _is_a(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is kind
