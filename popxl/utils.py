"""Host data as NumPy arrays. Programs import this module by its name."""

from typing import Any

import numpy as np
import torch

from popxl import dtypes

__all__ = ["downcast_np_dtypes", "to_numpy"]

downcast_np_dtypes = {
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
    np.dtype("float64"): np.dtype("float32"),
}


def to_numpy(x: Any, dtype: dtypes.dtype | None = None, downcast: bool = True, copy: bool = True) -> np.ndarray:
    """A contiguous array from an array, a torch tensor, a list or a scalar.

    It has `dtype` if one is given. Otherwise `downcast` narrows 64-bit data to 32 bits.
    """
    if isinstance(x, torch.Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    array = np.asarray(x)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Expected numbers on the host, but got {type(x).__name__} of {array.dtype}.")
    if dtype is not None:
        wanted = np.dtype(dtypes.dtype.as_dtype(dtype).as_numpy())
    else:
        wanted = downcast_np_dtypes.get(array.dtype, array.dtype) if downcast else array.dtype
        # Seeds come with either signedness, so only what would lose bits is refused.
        if wanted != array.dtype and wanted.kind in "iu" and ((array < -(2**31)) | (array >= 2**32)).any():
            raise ValueError(f"These {array.dtype} values need more than 32 bits. Give a dtype, or turn downcast off.")
    return array.astype(wanted, order="C", copy=copy)
