"""Make a stream and use it, in one step."""

from typing import Any

import numpy as np

import popxl
from popxl.utils import to_numpy

__all__ = ["host_load", "host_store"]


def host_load(
    t: Any, dtype: popxl.dtype | None = None, name: str | None = None
) -> tuple[np.ndarray, popxl.HostToDeviceStream, popxl.Tensor]:
    """The data as `dtype`, a stream of its shape, and the tensor that is loaded from it."""
    data = to_numpy(t, dtype)
    stream = popxl.h2d_stream(data.shape, popxl.dtype.as_dtype(data), name and f"{name}_stream")
    return data, stream, popxl.ops.host_load(stream, name)


def host_store(t: popxl.Tensor) -> popxl.DeviceToHostStream:
    stream = popxl.d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    popxl.ops.host_store(stream, t)
    return stream
