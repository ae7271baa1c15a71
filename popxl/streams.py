"""Streams between the host and the device."""

from collections.abc import Iterable

from popxl import dtypes
from popxl._values import TensorSpec
from popxl.context import get_ir

__all__ = ["DeviceToHostStream", "HostToDeviceStream", "d2h_stream", "h2d_stream"]


class _Stream:
    def __init__(self, spec: TensorSpec, name: str) -> None:
        self.ir, self.spec, self.shape, self.dtype = get_ir(), spec, spec.shape, spec.dtype
        self.tensor_id = self.ir._names.unique(name)
        self.ir._streams.append(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"


class HostToDeviceStream(_Stream):
    """Read by `ops.host_load`."""


class DeviceToHostStream(_Stream):
    """Filled by `ops.host_store`."""


def h2d_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream(TensorSpec(tuple(shape), dtype), name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream(TensorSpec(tuple(shape), dtype), name or "d2h_stream")
