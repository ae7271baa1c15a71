"""Tensors: the names of values in a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NewType

import popxl  # For `popxl.ops`, which builds on this module and is looked up only when a method is called.
from popxl import dtypes
from popxl.context import note

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir


def as_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape)
    if any(size < 0 or size != int(size) for size in sizes):
        raise ValueError(f"A shape holds whole numbers that are not negative, but got {sizes}.")
    return tuple(map(int, sizes))


@dataclass(frozen=True)
class TensorSpec(Mapping):
    """What a graph needs to know of an input. `meta_shape` is the whole shape of a tensor that is a replica's shard."""

    shape: tuple[int, ...]
    dtype: dtypes.dtype
    meta_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        object.__setattr__(self, "dtype", dtypes.dtype.as_dtype(self.dtype))
        object.__setattr__(self, "meta_shape", as_shape(self.meta_shape or ()))
        self.dtype.as_numpy()  # Refuses the types that exist only by name.

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    @property
    def spec(self) -> TensorSpec:
        return self


def _method(op: str) -> Callable[..., Tensor]:
    return lambda self, *args, **kwargs: getattr(popxl.ops, op)(self, *args, **kwargs)


def _reflected(op: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: getattr(popxl.ops, op)(other, self)


class Tensor:
    """A value in one graph. `==` means identity."""

    __array_ufunc__ = None  # So that `ndarray + tensor` reaches `__radd__`.
    __iter__ = None

    def __init__(self, graph: Graph, spec: TensorSpec, name: str, alias_of: Tensor | None = None) -> None:
        self.graph, self.spec = graph, spec
        self.name = graph._names.unique("/".join([*(note("scopes") or ()), name]))
        # The tensor that owns the memory: another one for a view or the result of an in-place operation.
        self._root: Tensor = self if alias_of is None else alias_of._root
        self._ipu: int | None = note("ipu")
        graph._tensors.append(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self} is a scalar, and has no length.")
        return self.shape[0]

    @property
    def id(self) -> str:
        return self.name if self.graph is self.ir.main_graph else f"{self.graph.id}/{self.name}"

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self.spec.dtype

    @property
    def meta_shape(self) -> tuple[int, ...]:
        return self.spec.meta_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    @property
    def ipu(self) -> int:
        return self._ipu or 0

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        return self.transpose_()

    def __getitem__(self, key: Any) -> Tensor:
        return popxl.ops._indexing.subscript(self, key)

    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    transpose, transpose_ = _method("transpose"), _method("transpose_")
    detach, detach_ = _method("detach"), _method("detach_")
    diag = _method("diag")
    copy_to_ipu = _method("ipu_copy")

    __add__, __radd__, __iadd__ = _method("add"), _reflected("add"), _method("add_")
    __sub__, __rsub__ = _method("sub"), _reflected("sub")
    __mul__, __rmul__ = _method("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _method("div"), _reflected("div")
    __mod__, __rmod__ = _method("fmod"), _reflected("fmod")
    __pow__, __rpow__ = _method("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _method("logical_or"), _reflected("logical_or")
    __gt__, __lt__ = _method("greater"), _reflected("greater")
    __neg__, __invert__, __abs__ = _method("negate"), _method("logical_not"), _method("abs")


# Annotates a parameter whose in-place changes the caller sees.
TensorByRef = NewType("TensorByRef", Tensor)
