"""Saved executables. A file holds the graph as it was traced, so code is generated afresh for the CPU that loads it."""

import hashlib
import io
import os
import pickle
import uuid
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from poptorch._batching import Batching
from poptorch._encoding import Decoder, encode
from poptorch._errors import Error, located
from poptorch._host_calls import rebind_host_functions
from poptorch._traced import Traced
from poptorch.options import Options

FORMAT, VERSION = "poptorch executable", 1
_DEFAULT_NAME = "model.poptorch"


@dataclass
class Contents:
    traced: Traced
    options: Options
    random_state: list[int] | None = None
    model: Any = None
    optimizer: torch.optim.Optimizer | None = None
    # Each replica's copy of the buffers that the program changes. The model on the host may not have them.
    device_buffers: dict[str, list[Tensor]] = field(default_factory=dict)
    # The name of each `CPU` function, by the key under which the graph calls it.
    host_functions: dict[str, str] = field(default_factory=dict)


def save(contents: Contents, filename: str | os.PathLike) -> None:
    """Write the whole file or, on any failure, leave the old one as it was."""
    path = _file_in(filename)
    try:
        user_objects = io.BytesIO()
        if contents.model is not None:
            torch.save((contents.model, contents.optimizer), user_objects)
        data = {
            "format": FORMAT,
            "version": VERSION,
            "traced": encode(replace(contents.traced, host_functions=[])),
            "host_functions": {function.key: function.name for function in contents.traced.host_functions},
            "options": encode(contents.options),
            "random_state": contents.random_state,
            "device_buffers": contents.device_buffers,
            "user_objects": torch.frombuffer(user_objects.getbuffer(), dtype=torch.uint8)
            if contents.model is not None
            else None,
        }
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise located(
            f"The model, or an object among its arguments or results, cannot be pickled: {error}.",
            "Define its class at the top level of a module, or save with export_model=False.",
        ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            torch.save(data, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(filename: str | os.PathLike, with_model: bool) -> Contents:
    path = _file_in(filename)
    data = _read(path)
    try:
        decoder = Decoder()
        contents = Contents(decoder.decode(data["traced"]), decoder.decode(data["options"]), data["random_state"])
        contents.host_functions = data["host_functions"]
    except (KeyError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise Error(
            f"{path} cannot be loaded here: {error!r}. Import the modules that define its custom operators and the "
            "classes of its arguments, or export it again with this version of PyTorch."
        ) from error
    contents.options.Precision.__dict__["_popart"] = contents.options._Popart
    if with_model:
        if data["user_objects"] is None:
            raise located(
                f"{path} was saved with export_model=False.", "Wrap the model again, and call loadExecutable(filename)."
            )
        contents.model, contents.optimizer = torch.load(
            io.BytesIO(data["user_objects"].numpy().data), weights_only=False
        )
        contents.device_buffers = data["device_buffers"]
    return contents


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():
                raise ValueError(f"the checksum of {damaged} is wrong")
            file.seek(0)
            data = torch.load(file, weights_only=True)
        except Exception as error:  # What a damaged archive raises depends on where the damage is.
            raise Error(f"{path} is damaged, or is not a saved executable ({error}). Export the model again.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Error(f"{path} is not a saved executable. Those are written by save() and compileAndExport().")
    if data.get("version") != VERSION:
        raise Error(
            f"{path} has format version {data.get('version')}, and this release reads version {VERSION}. Upgrade it."
        )
    return data


def adapt(contents: Contents, model: nn.Module, options: Options, training: bool) -> None:
    """Check that a loaded program suits an executor, and connect it to the model's host functions."""
    traced = contents.traced
    if traced.training != training:
        kind = "trainingModel" if traced.training else "inferenceModel"
        raise located(f"The saved program is that of a poptorch.{kind}.", f"Wrap the model with {kind}.")
    if Batching.of(options) != traced.batching:
        raise located(
            f"The saved program has {traced.batching}, and the options ask for {Batching.of(options)}.",
            "Use the same deviceIterations, gradientAccumulation and replicationFactor as when it was saved.",
        )
    traced.host_functions = rebind_host_functions(traced.compute.graph, contents.host_functions, model)


def cache_program(traced: Traced, options: Options) -> None:
    """Keep a file for this program in the options' cache folder, under a name that depends on the program alone."""
    shared_options = options.clone()
    shared_options.Distributed.configureProcessId(0, options.Distributed.numProcesses)
    description = (
        VERSION,
        traced.compute.graph.code,
        traced.compute.reads,
        traced.inputs,
        traced.weights,
        shared_options,
    )
    path = Path(options.cache_path, f"{hashlib.sha256(repr(description).encode()).hexdigest()[:16]}.poptorch")
    if not path.exists():
        save(Contents(traced, options), path)


def _file_in(filename: str | os.PathLike) -> Path:
    path = Path(filename)
    return path / _DEFAULT_NAME if path.is_dir() or os.fspath(filename).endswith(os.sep) else path
