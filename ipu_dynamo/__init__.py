"""A PyTorch compiler and an emulated Graphcore IPU.

`torch.compile(model, backend="ipu")` needs no import. The names here load on first use, so importing is quick.
"""

import importlib
from typing import Any

__version__ = "0.1.0.dev0"

_HOMES = {
    "ipu_dynamo.errors": (
        "CompileError",
        "DeviceError",
        "DeviceIndexError",
        "DeviceMemoryError",
        "DeviceZeroDivisionError",
    ),
    "ipu_dynamo.estimation": ("balanced_split", "estimate", "largest_micro_batch"),
    "ipu_dynamo.hardware": ("DoesNotFitError", "DoesNotFitWarning", "Estimate"),
    "ipu_dynamo.report": ("Profile", "load_profile", "profile"),
    "poptorch": ("inferenceModel", "trainingModel"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
