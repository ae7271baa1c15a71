"""The `torch.compile` entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ipu_dynamo.backend.caching import through_cache
from ipu_dynamo.backend.saving import compile_for_saving
from ipu_dynamo.ir.precision import allows_reduced_precision
from ipu_dynamo.torch_internals import guard_forward_mode, guard_module_hooks, guard_while, is_compiling_ahead_of_time

__all__ = ["backend"]

_OPTIONS = ("freeze",)
# PyTorch's modes choose Inductor's timed searches and CUDA graphs. We have neither, so they all compile alike.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """With `options={"freeze": True}`, calls without gradients use a packed copy of the parameters and buffers."""
    for name in options or ():
        if name not in _OPTIONS:
            raise ValueError(f"The ipu backend has no option {name!r}. Its options are: {', '.join(_OPTIONS)}.")
    if mode is not None and mode not in _MODES:
        raise ValueError(f"The ipu backend has no mode {mode!r}. It accepts: {', '.join(_MODES)}.")
    freeze = bool((options or {}).get("freeze"))
    guard_forward_mode()
    guard_module_hooks()
    if is_compiling_ahead_of_time():
        return compile_for_saving(module, example_inputs, freeze)
    if allows_reduced_precision():
        guard_while(allows_reduced_precision, "float32 convolutions may use reduced precision")
    return through_cache(module, example_inputs, freeze)
