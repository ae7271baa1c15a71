"""What programs are told when they look for an IPU."""

import os

MAX_IPUS = 64


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True, since the emulated device is there, unless the environment asks for PopTorch's simulator."""
    simulated = any(os.environ.get(name) == "1" for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
    return not simulated and num_ipus <= MAX_IPUS


def ipuHardwareVersion() -> int:
    """2, for the Mk2 that is emulated."""
    return 2
