"""Rewrites of a whole ONNX model, before a session is made from it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import onnx
from onnx import TensorProto

from popart._errors import popart_exception
from popart._importer.files import ModelSource, load_model, read_tensor, serialize, write_tensor
from popart._importer.graph import read_opsets

_FLOATING = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# The attributes that name the type of a node's result.
_TYPE_ATTRIBUTES = ("to", "dtype", "data_type")


class GraphTransformer:
    """Changes its own copy of a model. A conversion reaches every tensor of the type, those of subgraphs too."""

    def __init__(self, modelProtoOrFilename: ModelSource) -> None:
        self._model = load_model(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        return serialize(self._model)

    def convertFloatsToHalfs(self) -> None:
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertUINT8ToINT32(self) -> None:
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """A value that does not fit is an error, or with `clip` becomes the nearest that does."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Constants are not trained."""
        graph, chosen = self._model.graph, set(ids)
        if unknown := chosen - {tensor.name for tensor in graph.initializer}:
            raise popart_exception(f"{min(unknown)!r} is not an initializer of the model.")
        for tensor in graph.initializer:
            if tensor.name in chosen:
                graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        self._remove_inputs(chosen)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        initializers = self._model.graph.initializer
        self.convertInitializersToConstants(each.name for each in initializers if each.data_type not in _FLOATING)

    def removeUnusedInputs(self) -> None:
        graph = self._model.graph
        read = {name for part in _graphs(graph) for node in part.node for name in node.input}
        read |= {value.name for part in _graphs(graph) for value in part.output}
        self._remove_inputs({each.name for each in (*graph.input, *graph.initializer)} - read)

    def prepareNodesForTraining(self) -> None:
        """Make each `BatchNormalization` use the statistics of its batch, and update the running ones."""
        has_training_mode = read_opsets(self._model).get("", 0) >= 14
        statistics = ("mean", "var") if has_training_mode else ("mean", "var", "saved_mean", "saved_var")
        for node in (node for part in _graphs(self._model.graph) for node in part.node):
            if node.op_type == "BatchNormalization" and len(node.output) == 1:
                node.output.extend(f"{node.output[0]}/{name}" for name in statistics)
                kept = [each for each in node.attribute if each.name not in ("training_mode", "is_test")]
                del node.attribute[:]
                node.attribute.extend(kept + [onnx.helper.make_attribute("training_mode", 1)] * has_training_mode)

    def saveInitializersExternally(self, ids: Sequence[str], filename: str) -> NoReturn:
        raise popart_exception("External weights are not written here. Use onnx.save_model: sessions read those.")

    def _remove_inputs(self, names: set[str]) -> None:
        for entries in (self._model.graph.input, self._model.graph.initializer):
            for position in reversed(range(len(entries))):
                if entries[position].name in names:
                    del entries[position]

    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        """All of the model, or on an error none of it."""
        graphs = list(_graphs(self._model.graph))
        nodes = [node for part in (*graphs, *self._model.functions) for node in part.node]
        attributes = [attribute for node in nodes for attribute in node.attribute]
        tensors = [*(each for graph in graphs for each in graph.initializer), *(each.t for each in attributes)]
        converted = [(tensor, _converted(tensor, new, clip)) for tensor in tensors if tensor.data_type == old]
        for tensor, replacement in converted:
            tensor.CopyFrom(replacement)
        for attribute in attributes:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == old:
                attribute.i = new
        for value in (value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)):
            if value.type.tensor_type.elem_type == old:
                value.type.tensor_type.elem_type = new


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _converted(tensor: TensorProto, element_type: int, clip: bool) -> TensorProto:
    """A finite number that is too large for a floating type becomes its largest: masks are often such numbers."""
    array, dtype = read_tensor(tensor), onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if element_type in _FLOATING:
        wide, largest = array.astype(np.float64), float(np.finfo(dtype).max)
        fitting = np.where(np.isfinite(wide), wide.clip(-largest, largest), wide)
    else:
        fitting = array.astype(np.int64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not clip and not np.array_equal(fitting, array):
            raise popart_exception(f"{tensor.name!r} has values that do not fit {dtype}. Pass clip=True to clip them.")
    return write_tensor(np.asarray(fitting, dtype), tensor.name)
