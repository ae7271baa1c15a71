"""A session that knows its streams and its state, and can save and resume."""

import json
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import popxl
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.streams import InputStreams, OutputStreams

_FORMAT_VERSION = 1
_INFO = "session_info.json"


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
        folder = _local(checkpoint_dir)
        info = json.dumps({"format_version": _FORMAT_VERSION, "session_state": self.session_state})
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:
            new = Path(scratch, "model")
            new.mkdir()
            for name, data in self.get_named_tensors_data().to_dict().items():
                np.savez(new / f"{name}.npz", data=data)
            Path(scratch, _INFO).write_text(info)
            if (folder / "model").exists():
                (folder / "model").replace(Path(scratch, "previous"))
            new.replace(folder / "model")
            Path(scratch, _INFO).replace(folder / _INFO)

    def load_checkpoint(
        self, checkpoint_dir: str | os.PathLike[str], report_missing: str = "warn", skip_memmap: bool = False
    ) -> None:
        """A variable that the checkpoint lacks is an "error", draws a "warn"ing, or is passed over ("none")."""
        folder = _local(checkpoint_dir)
        if not (folder / "model").is_dir():
            raise FileNotFoundError(f"{folder} holds no checkpoint.")
        info = json.loads((folder / _INFO).read_text()) if (folder / _INFO).exists() else {}
        if info.get("format_version", _FORMAT_VERSION) > _FORMAT_VERSION:
            raise ValueError(f"{folder} has format {info['format_version']}, but this version reads {_FORMAT_VERSION}.")

        def read(name: str) -> np.ndarray | None:
            path = folder / "model" / f"{name}.npz"
            if not path.exists():
                return None
            with np.load(path, allow_pickle=False) as archive:
                return archive[archive.files[0]]

        self._load(read, report_missing)
        self.session_state |= info.get("session_state", {})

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
