"""A session that knows its streams and its state, and can save and resume."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import popxl
from popxl_addons._checkpoints import read_checkpoint, write_checkpoint
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.streams import InputStreams, OutputStreams

__all__ = ["TaskSession"]


class TaskSession(popxl.Session):
    """A checkpoint is a folder: `model/<name>.npz` for each variable of `state`, and `session_state` as JSON."""

    def __init__(
        self,
        inputs: InputStreams | Iterable[popxl.HostToDeviceStream],
        outputs: OutputStreams | Iterable[popxl.DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.inputs = inputs if isinstance(inputs, InputStreams) else InputStreams.from_streams(inputs)
        self.outputs = outputs if isinstance(outputs, OutputStreams) else OutputStreams.from_streams(outputs)
        self.state, self.max_checkpoints = state, max_checkpoints
        self.session_state: dict[str, Any] = {"steps": 0}

    @property
    def model(self) -> NamedTensors:
        return self.state

    def add_session_state_info(self, info: dict[str, Any]) -> None:
        self.session_state |= info

    def get_named_tensors_data(self) -> DotTree[Any]:
        return self.state.map(self.get_tensors_data(self.state.tensors).__getitem__)

    def save_checkpoint(self, checkpoint_dir: str | os.PathLike[str]) -> None:
        """An earlier checkpoint in the same folder is replaced whole, once the new one has been written."""
        write_checkpoint(_local(checkpoint_dir), self.get_named_tensors_data().to_dict(), self.session_state)

    def load_checkpoint(
        self, checkpoint_dir: str | os.PathLike[str], report_missing: str = "warn", skip_memmap: bool = False
    ) -> None:
        """A variable that the checkpoint lacks is an "error", draws a "warn"ing, or is passed over ("none")."""
        arrays, session_state = read_checkpoint(_local(checkpoint_dir), self.state.keys_flat())
        self._load(arrays.get, report_missing)
        self.session_state |= session_state

    def load_from_session(self, src: "TaskSession", report_missing: str = "warn") -> None:
        """Copy the variables that have the same names."""
        self._load(src.get_named_tensors_data().to_dict().get, report_missing)

    def _load(self, read: Callable[[str], Any], report_missing: str) -> None:
        if report_missing not in ("error", "warn", "none"):
            raise ValueError(f"report_missing is 'error', 'warn' or 'none', but got {report_missing!r}.")
        found = {name: read(name) for name in self.state.keys_flat()}
        if missing := [name for name, data in found.items() if data is None]:
            if report_missing == "error":
                raise ValueError(f"There is no data for {missing}.")
            if report_missing == "warn":
                warnings.warn(f"There is no data for {missing}, which keep their values.", stacklevel=3)
        self.write_variables_data({self.state[name]: data for name, data in found.items() if data is not None})


def _local(location: str | os.PathLike[str]) -> Path:
    if "://" in str(location):
        raise NotImplementedError(f"Checkpoints are local folders, but got {location}.")
    return Path(location).expanduser()
