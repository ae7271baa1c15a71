"""The stored form of a profile. docs/formats.md says what the fields mean."""

from typing import Any

from ipu_dynamo.storage.forms import COUNT, Maybe, Table, check

FORMAT = "ipu_dynamo profile"
VERSION = 1


def _numbers(names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), float)


_TILES = range(2**16)  # The page draws each one.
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
    "tile_runs": [{"tiles": _TILES, "bytes": COUNT}],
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
    "machine": {"cpu": str, "versions": Table(str), **_numbers("vector_bits threads measured_peak_flops")},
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
        raise ValueError(f"has version {data.get('version')!r:.40}, and this ipu_dynamo reads version {VERSION}.")
    try:
        check(data, _PROFILE, "profile")
        for number, call in enumerate(data["timeline"]):
            _check_references(call, data["programs"], f"profile.timeline[{number}]")
    except ValueError as error:
        raise ValueError(f"is damaged: {error}.") from None


def _check_references(call: dict[str, Any], programs: list[dict[str, Any]], where: str) -> None:
    check(call, {"program": range(len(programs))}, where)
    program = programs[call["program"]]
    kernels, streams = (
        [(range(len(rows)), float, float)] for rows in (program["kernels"], program["measured"]["streams"])
    )
    check(call, {"kernels": kernels, "host_calls": kernels, "transfers": streams}, where)
