"""The exceptions that the compiler and the device raise."""


class CompileError(RuntimeError):
    """The program cannot be compiled as it stands."""


class DeviceError(RuntimeError):
    """A running program failed one of its checks. The message names the user's line."""


class DeviceIndexError(DeviceError, IndexError):
    """An index was out of range. Eager PyTorch raises either base class, depending on the op."""


class DeviceZeroDivisionError(DeviceError, ZeroDivisionError):
    """An integer was divided by zero."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The program needs more memory than the machine has."""
