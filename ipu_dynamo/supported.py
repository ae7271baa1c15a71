"""What this release runs on. The CPU is checked when code is first generated, since estimates need none."""

import sys
import warnings

import torch

OLDEST_TORCH, NEWEST_TORCH = (2, 13), (2, 14)


def check_system() -> None:
    """Say so plainly, before a name that is missing from the system or from PyTorch says it obscurely."""
    if sys.platform != "linux":
        raise ImportError(f"ipu_dynamo runs on Linux only, and this system is {sys.platform}.")
    version = tuple(int(number) for number in torch.__version__.split(".")[:2])
    supported = "torch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    if version < OLDEST_TORCH:
        raise ImportError(f"ipu_dynamo needs {supported}, and this is torch {torch.__version__}.")
    if version > NEWEST_TORCH:
        warnings.warn(
            f"ipu_dynamo supports {supported}, and this is torch {torch.__version__}. It relies on private parts of "
            "PyTorch, so it may fail.",
            stacklevel=2,
        )
