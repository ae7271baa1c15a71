"""Check a call's arguments against those that a program was compiled for, and hand over their tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from poptorch._arguments import Call, Signature, plain_keywords
from poptorch._errors import Error, user_line
from poptorch._logging import warn_once
from poptorch._traced import Spec, Traced
from poptorch._trees import Mismatch


class ArgumentsChanged(Error):
    """A call's arguments differ from the compiled ones."""


class Binding:
    def __init__(self, traced: Traced, signature: Signature) -> None:
        self._traced, self._signature = traced, signature
        self._specs = [(spec.shape, spec.dtype) for spec in traced.inputs.values()]
        # The spelling of the last call that passed nothing but tensors. Calls spelt alike need no binding.
        self._positional_count = -1
        self._keywords: tuple[str, ...] = ()

    def ready_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor] | None:
        """The arguments themselves, in the common case that the device can read them just as they are."""
        if len(args) != self._positional_count or len(kwargs) != len(self._keywords):
            return None
        if kwargs:
            args = (*args, *map(kwargs.get, self._keywords))
        for tensor, (shape, dtype) in zip(args, self._specs):
            if type(tensor) is not Tensor or tensor.dtype is not dtype or tensor.shape != shape:
                return None
            if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
                return None
        return args

    def tensors(self, call: Call) -> list[Tensor]:
        """The call's tensors in the program's order, or `ArgumentsChanged`."""
        found: list[Tensor] = []
        try:
            self._traced.arguments.collect(self._signature.bind(call), "", found)
            for tensor, (path, spec) in zip(found, self._traced.inputs.items()):
                if tensor.shape != spec.shape or tensor.dtype != spec.dtype:
                    raise Mismatch(f"{path} was {spec} and is now {Spec.of(tensor)}")
        except Mismatch as mismatch:
            raise ArgumentsChanged(
                f"The arguments differ from those that the model was compiled for: {mismatch}.\n  {user_line()}\n"
                "Keep them alike, call destroy() before changing them, or set Options.recompileOnNewShapes(True)."
            ) from None
        keywords = plain_keywords(call, list(self._traced.inputs))
        if keywords is not None and not any(tensor.is_complex() for tensor in found):  # Those may be lazy conjugates.
            self._positional_count, self._keywords = len(call.args), keywords
        return found

    def readable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous host tensors with the same values."""
        for tensor, path in zip(tensors, self._traced.inputs):
            if not tensor.is_cpu:
                raise Error(f"{path} is on the device {tensor.device}. An executor takes its arguments from the CPU.")
            if tensor.requires_grad:
                warn_once(f"{path} requires a gradient, and gets none: an executor detaches its arguments.")
            if not tensor.is_contiguous():
                warn_once(f"{path} is not contiguous, so it is copied on every call.")
        return [tensor.resolve_conj().resolve_neg().contiguous() for tensor in tensors]
