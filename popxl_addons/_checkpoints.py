"""A `TaskSession`'s checkpoint: a folder with `model/<name>.npz` for each variable, and `session_info.json`.

Two entries cannot be replaced in one step. So both are written to a folder of their own, and the save counts from the
moment that it is renamed to `.saved`. They then move to their places, and a reader prefers those that have not yet.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ipu_dynamo.storage.atomic import replacing
from ipu_dynamo.storage.forms import POSITIVE, check, require

_VERSION = 1
_MODEL, _INFO, _SAVED = "model", "session_info.json", ".saved"


def write_checkpoint(folder: Path, arrays: Mapping[str, np.ndarray], session_state: dict[str, Any]) -> None:
    info = json.dumps({"format_version": _VERSION, "session_state": session_state})
    if strangers := [path for path in (folder / _MODEL).glob("*") if path.suffix != ".npz"]:
        raise FileExistsError(f"Saving here would delete {min(strangers)}, which is no part of a checkpoint.")
    folder.mkdir(parents=True, exist_ok=True)
    _move_into_place(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        draft = Path(scratch, _SAVED)
        (draft / _MODEL).mkdir(parents=True)
        for name, array in arrays.items():
            with replacing(draft / _MODEL / _file_name(name)) as file:
                np.savez(file, data=array)
        with replacing(draft / _INFO) as file:
            file.write(info.encode())
        draft.replace(folder / _SAVED)
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    saved = folder / _SAVED
    if (saved / _MODEL).exists():
        if (folder / _MODEL).exists():
            shutil.rmtree(folder / _MODEL)
        (saved / _MODEL).replace(folder / _MODEL)
    if (saved / _INFO).exists():
        (saved / _INFO).replace(folder / _INFO)
    if saved.exists():
        saved.rmdir()


def read_checkpoint(folder: Path, names: Iterable[str]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Those of the named arrays that it has, and the session's state."""
    model, info = (_latest(folder, entry) for entry in (_MODEL, _INFO))
    if not model.is_dir():
        raise FileNotFoundError(f"{folder} holds no checkpoint.")
    session_state = _read_info(info) if info.exists() else {}
    paths = {name: model / _file_name(name) for name in names}
    return {name: _read_array(path) for name, path in paths.items() if path.exists()}, session_state


def _latest(folder: Path, entry: str) -> Path:
    return folder / _SAVED / entry if (folder / _SAVED / entry).exists() else folder / entry


def _file_name(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F") + ".npz"


def _read_info(path: Path) -> dict[str, Any]:
    try:
        info = json.loads(path.read_bytes())
        check(info, dict, "the file")
        info = {"format_version": _VERSION, "session_state": {}} | info
        check(info, {"format_version": POSITIVE, "session_state": dict}, "the file")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if info["format_version"] > _VERSION:
        raise ValueError(f"{path} has format {info['format_version']}, but this version reads {_VERSION}.")
    return info["session_state"]


def _read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            array = archive[archive.files[0]]
            require(isinstance(array, np.ndarray), "it holds no array")
            return array
        except Exception as error:  # What a bad file raises depends on where the damage is.
            raise ValueError(f"{path} is damaged: {error}") from None
