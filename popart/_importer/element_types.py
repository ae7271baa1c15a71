"""ONNX element types as the device holds them.

PyTorch has almost no arithmetic on unsigned types wider than a byte, so they are held in int64 and wrapped after each
operator. They cross to the host as the signed type of the same width.
"""

import numpy as np
import onnx
import torch
from torch import Tensor

from popart._enums import DataType
from popart._errors import popart_exception
from popart._tensor_info import data_type

_NATIVE = {
    DataType.BOOL: torch.bool,
    DataType.UINT8: torch.uint8,
    DataType.INT8: torch.int8,
    DataType.INT16: torch.int16,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
    DataType.FLOAT16: torch.float16,
    DataType.BFLOAT16: torch.bfloat16,
    DataType.FLOAT: torch.float32,
    DataType.DOUBLE: torch.float64,
}
_FROM_TORCH = {dtype: member for member, dtype in _NATIVE.items()}
# As on an IPU, UINT64 has 32 bits.
_UNSIGNED_MASKS = {DataType.UINT16: 0xFFFF, DataType.UINT32: 0xFFFF_FFFF, DataType.UINT64: 0xFFFF_FFFF}
SUPPORTED = (*_NATIVE, *_UNSIGNED_MASKS)
_SIGNED = {DataType.UINT16: torch.int16, DataType.UINT32: torch.int32}


def from_onnx(code: int) -> DataType:
    names = onnx.TensorProto.DataType
    member = data_type(names.Name(code) if code in names.values() else f"type {code}")
    storage(member)
    return member


def to_onnx(member: DataType) -> int:
    return onnx.TensorProto.DataType.Value(member.name)


def from_torch(dtype: torch.dtype) -> DataType:
    return _FROM_TORCH[dtype]


def storage(member: DataType) -> torch.dtype:
    if member in _UNSIGNED_MASKS:
        return torch.int64
    if member not in _NATIVE:
        raise popart_exception(f"{member.name} tensors are not supported.")
    return _NATIVE[member]


def transport(member: DataType) -> torch.dtype:
    """The type of a stream of `member`, which has the same width."""
    return _SIGNED.get(member) or storage(member)


def narrowed(member: DataType) -> DataType:
    return {DataType.INT64: DataType.INT32, DataType.UINT64: DataType.UINT32}.get(member, member)


def convert(tensor: Tensor, member: DataType) -> Tensor:
    if tensor.dtype != storage(member):
        tensor = tensor.to(storage(member))
    return tensor & _UNSIGNED_MASKS[member] if member in _UNSIGNED_MASKS else tensor


def share_memory(array: np.ndarray) -> Tensor:
    """A tensor of the transport type on the memory of `array`."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.view(f"i{array.itemsize}")
    return torch.from_numpy(array)


def to_tensor(array: np.ndarray) -> Tensor:
    """A copy of `array` in its storage type."""
    if array.dtype == np.uint64 and (array > _UNSIGNED_MASKS[DataType.UINT64]).any():
        raise popart_exception("UINT64 tensors have 32 bits on the device, and a value needs more.")
    member = data_type(array.dtype)
    storage(member)
    return convert(share_memory(np.array(array, order="C")), member)


def to_array(tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().astype(dtype, copy=False)
