"""Named sets of streams."""

from collections.abc import Callable, Iterator
from typing import Any

import popxl

__all__ = ["InputStreams", "OutputStreams"]


class _Streams:
    """Each keyword is a stream, a `TensorSpec`, or `(shape, dtype)`. They are read by name or by position."""

    def __init__(self, create: Callable[..., Any], streams: dict[str, Any]) -> None:
        self._streams = {}
        for name, given in streams.items():
            if isinstance(given, popxl.TensorSpec):
                given = given.shape, given.dtype
            self._streams[name] = create(*given, name) if isinstance(given, (tuple, list)) else given
        vars(self).update(self._streams)

    def __getitem__(self, key: int | str) -> Any:
        return self._streams[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._streams.values())

    def __len__(self) -> int:
        return len(self._streams)

    @classmethod
    def from_streams(cls, streams: Any) -> Any:
        return cls(**{stream.tensor_id: stream for stream in streams})


class InputStreams(_Streams):
    def __init__(self, /, **streams: Any) -> None:
        super().__init__(popxl.h2d_stream, streams)


class OutputStreams(_Streams):
    def __init__(self, /, **streams: Any) -> None:
        super().__init__(popxl.d2h_stream, streams)
