"""The buffers of a run, and those of weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from popart._errors import popart_exception


class PyStepIO:
    """Arrays for a whole run. They are kept by reference: refill them and run again."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, np.ndarray]) -> None:
        self.inputs = {name: contiguous(name, np.asarray(array)) for name, array in inputs.items()}
        self.outputs = {name: contiguous(name, array) for name, array in outputs.items()}

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Buffers are always checked, since a wrong one would corrupt memory."""


class PyStepIOCallback:
    """Functions that give the arrays for one micro-batch on one replica at a time.

    All of a run's inputs are fetched before it starts, and its outputs are delivered after it ends.
    """

    def __init__(
        self,
        input_callback: Callable[[str, bool], np.ndarray],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self.input_callback, self.input_complete_callback = input_callback, input_complete_callback
        self.output_callback, self.output_complete_callback = output_callback, output_complete_callback


class PyWeightsIO:
    """Arrays to read weights into, or to write them from."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = {name: contiguous(name, array) for name, array in weights.items()}


def contiguous(name: str, array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise popart_exception(f"The buffer for {name!r} must be a NumPy array, not {type(array).__name__}.")
    if not array.flags.c_contiguous:
        raise popart_exception(f"The buffer for {name!r} is not C-contiguous. Use np.ascontiguousarray.")
    return array
