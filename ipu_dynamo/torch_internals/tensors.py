"""What kind of tensor this is, and what lies beneath it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    is_fake,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ipu_dynamo.torch_internals.autograd import is_in_forward_mode
from ipu_dynamo.torch_internals.sizes import data_dependent_sizes

empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
assert_size_stride = torch._C._dynamo.guards.assert_size_stride


def is_traced_whole(tensor: torch.Tensor) -> bool:
    """Whether it stands in for a tensor during a capture, and has a shape that does not depend on data."""
    return is_fake(tensor) and not tensor.is_nested and not data_dependent_sizes(tensor)


_Key = torch._C.DispatchKey
_PLAIN_KEYS = functools.reduce(
    torch._C.DispatchKeySet.add,
    (_Key.ADInplaceOrView, _Key.AutogradCPU, _Key.AutocastCPU),  # type: ignore[attr-defined]
    torch._C.DispatchKeySet(_Key.CPU),
).raw_repr()


def has_plain_dispatch(tensor: torch.Tensor) -> bool:
    """Whether ops on it go straight to the dense CPU kernels. Every lazy flag, layout and wrapper adds a key."""
    return torch._C._dispatch_keys(tensor).raw_repr() | _PLAIN_KEYS == _PLAIN_KEYS


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Whether it is all zeros by a flag, and has no memory."""
    return tensor._is_zerotensor()


def was_written(tensor: torch.Tensor) -> bool:
    return version_of(tensor) > 0


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` has wrapped it, or it may carry a tangent."""
    return is_in_forward_mode() or torch.func.debug_unwrap(tensor) is not tensor


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows this one to be a view of."""
    return tensor._base


def view_again(view: torch.Tensor, parent: torch.Tensor) -> torch.Tensor:
    """The same view of the same memory, which autograd knows as one of `parent`."""
    replay = view._view_func  # type: ignore[attr-defined]
    replayed = replay(parent) if view_base(parent) is None else None  # None too if its base is laid out otherwise
    return parent.as_strided(view.shape, view.stride(), view.storage_offset()) if replayed is None else replayed


def lazy_zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def latest_value(tensor: torch.Tensor) -> torch.Tensor:
    """The traced value behind a functional tensor, after all writes to it and to its aliases."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    torch._sync(tensor)
    return tensor.from_functional()


def storage_key(tensor: Any) -> int:
    """Equal for functional tensors that are views of one another."""
    return tensor.elem.untyped_storage()._cdata


def wrapper_parts(tensor: Any) -> tuple[list[torch.Tensor], Any] | None:
    """The tensors inside a wrapper subclass, and all else that it holds."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    return [getattr(tensor, name) for name in names], (names, context)


def version_of(tensor: torch.Tensor) -> int:
    """A count that each write in place raises. Tensors made in inference mode have none."""
    return 0 if tensor.is_inference() else tensor._version


def plain_arguments(values: Sequence[Any]) -> list[Any]:
    """The values with each wrapper subclass replaced by the tensors inside it, in AOT autograd's order."""
    plain = []
    for value in values:
        if is_traceable_wrapper_subclass(value):
            plain += plain_arguments([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        else:
            plain.append(value)
    return plain


def untyped_storage(value: Any) -> tuple[torch.UntypedStorage, torch.dtype] | None:
    """If `value` is the storage that pickling a tensor hands over: its memory, and the type of its elements."""
    return (value._untyped_storage, value.dtype) if isinstance(value, torch.TypedStorage) else None


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
