"""The original's choice of graph rewrites. It never changes the mathematics, so it is only stored."""

from __future__ import annotations

from collections.abc import Iterable

from popart._enums import PatternsLevel


class Patterns:
    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        is_level = isinstance(level, PatternsLevel)
        self._default = is_level and level in (PatternsLevel.Default, PatternsLevel.All)
        self._choices = {} if isinstance(level, PatternsLevel) else dict.fromkeys(level, True)

    def isPatternEnabled(self, name: str) -> bool:
        return self._choices.get(name, self._default)

    def enablePattern(self, name: str, enable: bool) -> Patterns:
        self._choices[name] = bool(enable)
        return self

    def enableRuntimeAsserts(self, enable: bool) -> Patterns:
        return self

    def __getattr__(self, name: str) -> bool:
        if not name[:1].isupper():
            raise AttributeError(f"Patterns has no attribute {name!r}")
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.enablePattern(name, bool(value))
