"""The host's copy of the weights and optimizer state, and checkpoints of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import onnx

from popart import _names as names
from popart._errors import popart_exception
from popart._importer.element_types import to_array, to_tensor
from popart._importer.files import serialize, write_tensor
from popart._planning.ports import readable, writable
from popart._planning.schedule import Schedule

if TYPE_CHECKING:
    from ipu_dynamo.compiler import Executable

_VERSION_KEY, _VERSION = "ipu_dynamo.checkpoint_version", "1"
_NARROW = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}


def check_checkpoint(model: onnx.ModelProto) -> None:
    version = {entry.key: entry.value for entry in model.metadata_props}.get(_VERSION_KEY)
    if version not in (None, _VERSION):
        raise popart_exception(f"The checkpoint has format {version!r}, and this release reads format {_VERSION}.")
    if version is None and any(tensor.name.startswith(names.VELOCITY) for tensor in model.graph.initializer):
        warnings.warn(
            "The model holds SGD velocities that were saved elsewhere. They are read as plain velocities, "
            "with no velocity scaling, momentum or weight decay folded in.",
            stacklevel=4,
        )


class HostWeights:
    def __init__(self, model: onnx.ModelProto, initializers: Mapping[str, np.ndarray], schedule: Schedule) -> None:
        self.arrays = {**initializers, **schedule.optimizer_state}
        self._schedule = schedule
        self.replace({name: initializers[name] for name in schedule.optimizer_state if name in initializers})
        # Their values are in `arrays`, and need not be held twice.
        del model.graph.initializer[:]
        self._bare_model = serialize(model)

    def upload(self, executable: Executable) -> None:
        sources: dict[str, str] = {}
        for name, variable in self._schedule.variables.items():
            first = sources.setdefault(variable, name)
            if first != name and self.arrays[first] != self.arrays[name]:
                raise popart_exception(f"{first!r} and {name!r} share one counter in this session, so they must agree.")
        for variable, name in sources.items():
            executable.write(variable, to_tensor(self.arrays[name]).to(self._schedule.plan.state[variable].dtype))

    def download(self, executable: Executable) -> None:
        for name, variable in self._schedule.variables.items():
            self.arrays[name] = to_array(executable.read(variable), self.arrays[name].dtype)

    def read(self, buffers: Mapping[str, np.ndarray]) -> None:
        for name, buffer in buffers.items():
            writable(name, buffer, self._buffer_type(name, buffer), self.arrays[name].size)
        for name, buffer in buffers.items():
            buffer[...] = self.arrays[name].reshape(buffer.shape)

    def write(self, buffers: Mapping[str, np.ndarray]) -> None:
        arrays = {}
        for name, buffer in buffers.items():
            array = readable(name, buffer, self._buffer_type(name, buffer), self.arrays[name].size)
            arrays[name] = array.reshape(self.arrays[name].shape).astype(self.arrays[name].dtype)
        self.replace(arrays)

    def replace(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take all of `arrays`, or none."""
        converted = {}
        for name, array in arrays.items():
            old = self._find(name)
            # A run may keep the optimizer's state in another precision than the run that saved it.
            if old.shape != array.shape or (old.dtype != array.dtype and name not in self._schedule.optimizer_state):
                raise popart_exception(
                    f"{name!r} is {old.dtype}{list(old.shape)}, not {array.dtype}{list(array.shape)}."
                )
            if name in self._schedule.baked and not np.array_equal(old, array):
                raise popart_exception(f"{name!r} was compiled into the program. Make a new session to change it.")
            converted[name] = array.astype(old.dtype, copy=False)
        self.arrays |= converted

    def checkpoint(self) -> bytes:
        model = onnx.ModelProto.FromString(self._bare_model)
        model.graph.initializer.extend(write_tensor(array, name) for name, array in self.arrays.items())
        if model.ir_version < 4:  # Until then, every initializer had to be listed as an input too.
            model.ir_version = 4
        properties = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, properties | {_VERSION_KEY: _VERSION})
        return serialize(model)

    def _find(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            raise popart_exception(f"{name!r} is neither a weight nor optimizer state in this session.")
        return self.arrays[name]

    def _buffer_type(self, name: str, buffer: np.ndarray) -> np.dtype:
        """The weight's own type, or the narrow one that `getInfo` reports for it."""
        dtype = self._find(name).dtype
        return buffer.dtype if dtype in _NARROW and buffer.dtype == _NARROW[dtype] else dtype
