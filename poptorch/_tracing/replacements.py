"""Torch functions that cannot be traced as they stand, and what is traced in their place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_dynamo.capture import control_flow, replacements
from ipu_dynamo.ir.primitives import check
from ipu_dynamo.torch_internals import pytree
from poptorch._errors import located
from poptorch._torch_internals import memory_of, unchecked_istft, unfused_flex_attention
from poptorch._tracing import dynamic_quantisation, indexing, sparse
from poptorch._tracing.context import current_trace


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    """As in eager mode, `tensor` becomes an alias of `value`, and its earlier views keep the old values."""
    old, new = (f"{each.dtype} of shape {list(each.shape)}" for each in (tensor, value))
    if old != new:
        raise located(
            f"A tensor's data was {old}, and is assigned {new}.",
            "On the device a tensor keeps its shape and dtype. Use another tensor for the new values.",
        )
    with torch.no_grad():
        if memory_of(tensor) == memory_of(value) and _layout(tensor) == _layout(value):  # As after `x.data += 1`.
            return
        # `set_` makes the old storage read-only. Had two tensors shared one, moving either would freeze the other,
        # so `tensor` gets a copy of `value`, and the two are kept in sync.
        views = current_trace().dynamic_views  # type: ignore[union-attr]
        views.note_abandoned(tensor)
        tensor.set_(torch.empty_like(tensor).copy_(value))  # type: ignore[call-overload]
        views.tie(tensor, value)


def _layout(tensor: Tensor) -> tuple:
    return tensor.stride(), tensor.storage_offset()


def _rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """Traced, torch's `rrelu` saves its random slopes for the backward pass before it has drawn them."""
    slope = torch.rand_like(input) * (upper - lower) + lower if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slope)
    return input.copy_(result) if inplace else result


def _cond(pred: Tensor, then: Callable, otherwise: Callable, operands: tuple) -> Any:
    structures = []

    def flattened(branch: Callable) -> list[Tensor]:
        leaves, structure = pytree.tree_flatten(branch(*operands))
        structures.append(structure)
        if structure != structures[0]:
            raise located("The branches of torch.cond return different structures.", "Return the same from both.")
        return leaves

    results = control_flow.cond(pred, partial(flattened, then), partial(flattened, otherwise))
    return pytree.tree_unflatten(results, structures[0])


def _while_loop(condition: Callable, body: Callable, carried: tuple, others: tuple) -> tuple[Tensor, ...]:
    start = [torch.as_tensor(value) for value in carried]
    return tuple(
        control_flow.while_loop(lambda *now: condition(*now, *others), lambda *now: body(*now, *others), start)
    )


def _scan(step: Callable, initial: list, xs: list, others: tuple = (), additional_inputs: tuple = ()) -> Any:
    structures: list[Any] = []

    def flattened(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following, results = step(*carried, *slices, *others, *additional_inputs)
        (following, carried_structure), (results, structure) = map(pytree.tree_flatten, (following, results))
        structures[:] = carried_structure, structure
        return following, results

    flat = control_flow.scan(flattened, initial, xs)
    return tuple(map(pytree.tree_unflatten, flat, structures))


def _map(body: Callable, xs: list, others: list) -> Any:
    return _scan(lambda *slices: ((), body(*slices, *others)), [], xs)[1]


# What `torch.cond` and its like call while a graph is traced, by the names of those higher-order operators.
HIGHER_ORDER: dict[str, Callable] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "flex_attention": unfused_flex_attention,
}


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Torch's `istft` reads the window's values on the host, to check that they cover the signal."""
    settings = (n_fft, hop_length, win_length, window, *args)
    # Each sample is divided by the sum of the squared windows over it, so a gap makes even silence undefined.
    silence = unchecked_istft(torch.zeros(input.shape[-2:], dtype=input.dtype), *settings, **kwargs)
    check(silence == 0, "The windows of istft leave a gap: their overlapped sum is zero somewhere")
    return unchecked_istft(input, *settings, **kwargs)


REPLACEMENTS: dict[Any, Callable] = {
    Tensor.ipu: lambda tensor, *args, **kwargs: tensor,  # type: ignore[attr-defined]
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.data.__set__: _assign_data,  # type: ignore[attr-defined]
    Tensor.__getitem__: indexing.get_item,
    Tensor.__setitem__: indexing.set_item,
    Tensor.bincount: indexing.bincount,
    torch.bincount: indexing.bincount,
    functional.rrelu: _rrelu,
    torch.rrelu: _rrelu,
    torch.rrelu_: partial(_rrelu, inplace=True),
    torch.istft: _istft,
    Tensor.istft: _istft,
    **sparse.REPLACEMENTS,
    **dynamic_quantisation.REPLACEMENTS,
    **replacements.REPLACEMENTS,
}
