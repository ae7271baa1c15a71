"""The base of objects that build graphs."""

from typing import Any

__all__ = ["Module"]


class Module:
    """Subclasses write `build`. Pass an instance to `Ir.create_graph`, or call it to build in line."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no `build` method.")
