"""Check data that was read from JSON against the form that it should have.

| Form | Allows |
|---|---|
| A type | Its values. `float` is any finite number, and no integer is wider than 64 bits |
| A `range` | Its integers |
| `{"key": x}` | An object with at least those keys |
| `[x]` | A list of any length |
| `(x, y)` | A list of just those entries |
| `Table(x)` | An object with any keys |
| `Maybe(x)` | Null too |
"""

import math
from dataclasses import dataclass
from typing import Any

COUNT = range(2**63)
POSITIVE = range(1, 2**63)


@dataclass(frozen=True)
class Maybe:
    form: Any


@dataclass(frozen=True)
class Table:
    form: Any


def check(value: Any, form: Any, where: str) -> None:
    """Raise `ValueError`, which names the place, unless `value` has the form."""
    match form:
        case Maybe(inner):
            if value is not None:
                check(value, inner, where)
        case Table(inner):
            check(value, dict, where)
            check(value, dict.fromkeys(value, inner), where)
        case dict():
            check(value, dict, where)
            for key, inner in form.items():
                require(key in value, f"{where} has no {key!r}")
                check(value[key], inner, f"{where}.{key}")
        case list() | tuple():
            check(value, list, where)
            require(isinstance(form, list) or len(value) == len(form), f"{where} should have {len(form)} entries")
            for position, item in enumerate(value):
                check(item, form[position % len(form)], f"{where}[{position}]")
        case range():
            check(value, int, where)
            require(value in form, f"{where} is out of range: {value}")
        case _ if not _is_a(value, form):
            raise ValueError(f"{where} should be of type {form.__name__}, and is {value!r:.40}")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _is_a(value: Any, kind: type) -> bool:
    if type(value) is int:
        return kind in (int, float, object) and -(2**63) <= value < 2**63
    if kind is float:
        return type(value) is float and math.isfinite(value)
    return isinstance(value, kind) and not (kind is int and isinstance(value, bool))
