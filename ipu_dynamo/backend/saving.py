"""Our part of what `torch.compile(...).aot_compile(...)` saves: Dynamo's graph, and an image that is disposable.

Saved files name `SavedFunction.deserialize_compile_artifacts` and this module, so neither may be renamed.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from ipu_dynamo.backend.tracing import Parts, trace_and_compile, weight_bounds
from ipu_dynamo.device.images import build_identity, from_image, to_image
from ipu_dynamo.errors import CompileError
from ipu_dynamo.storage.graph_pickles import pickle_graph, unpickle_graph
from ipu_dynamo.storage.values import Unstorable
from ipu_dynamo.torch_internals import LazyGraphModule, outside_capture, serializable_callable, without_autograd_cache

VERSION = 1
_START = struct.Struct("<32sI")  # the SHA-256 of all that follows it, and the version
_HEADER = struct.Struct("<?I64sQ")  # frozen or not, the image's threads and identity, and the bytes of the graph


def compile_for_saving(module: fx.GraphModule, example_inputs: Sequence[Any], freeze: bool) -> SavedFunction:
    try:
        graph = pickle_graph(module, with_results=False)  # first, since compiling edits it
    except Unstorable as error:
        raise CompileError(f"This function cannot be saved: {error}. Call it without aot_compile.") from error
    frozen = weight_bounds(module, example_inputs) if freeze else None
    with without_autograd_cache():
        function, parts = trace_and_compile(module, example_inputs, frozen)
    image = b"" if parts is None else _image_of(parts)
    header = _HEADER.pack(freeze, torch.get_num_threads(), build_identity().encode(), len(graph))
    checked = b"".join([struct.pack("<I", VERSION), header, graph, image])
    return SavedFunction(function, hashlib.sha256(checked).digest() + checked)


def _image_of(parts: Parts) -> bytes:
    if parts.backward is not None:
        parts.backward.variant(absent=())
    with suppress(Unstorable), outside_capture():
        return to_image(parts)
    return b""


class SavedFunction(serializable_callable()):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], data: bytes) -> None:
        self._function, self._data = function, data

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, function: SavedFunction) -> bytes:
        return function._data

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedFunction:
        if len(data) < _START.size or hashlib.sha256(data[32:]).digest() != data[:32]:
            raise ValueError("The saved function is damaged: its checksum is wrong. Compile and save it again.")
        if (version := _START.unpack_from(data)[1]) > VERSION:
            raise ValueError(f"The saved function has format version {version}. Upgrade ipu_dynamo to read it.")
        freeze, threads, identity, graph_bytes = _HEADER.unpack_from(data, _START.size)
        body = data[_START.size + _HEADER.size :]
        module, image = unpickle_graph(body[:graph_bytes]), body[graph_bytes:]
        # Work that was cut up for a few threads would leave the rest of a larger machine idle.
        if image and identity == build_identity().encode() and threads >= torch.get_num_threads():
            return cls(from_image(image).join(module), data)
        LazyGraphModule.force_recompile(module)  # or Dynamo would not find the user's lines behind its code
        return cls(torch.compile(module, backend="ipu", options={"freeze": freeze}), data)
