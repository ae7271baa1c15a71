"""A whole program: its graphs, variables, streams and buffers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from popxl._values import Tensor, TensorSpec
from popxl._variables import Variable
from popxl.graph import Graph, Names, graph_input, graph_output
from popxl.module import Module
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream

__all__ = ["Ir"]


class Ir:
    def __init__(self, replication: int = 1) -> None:
        if isinstance(replication, str):
            raise NotImplementedError(f"replication={replication!r} is not supported. Give the number of replicas.")
        self.replication_factor = replication
        self.num_host_transfers = 1
        self._names = Names()
        self._variables: list[Variable] = []
        self._streams: list[Any] = []
        self._buffers: list[RemoteBuffer] = []
        self._estimate_options: dict[str, Any] = {}
        self._pb_ir = _Internals()
        self.main_graph = Graph(self, "main")

    @property
    def id(self) -> int:
        return id(self)

    @property
    def instance_replication_factor(self) -> int:
        return self.replication_factor

    def create_empty_graph(self, name: str | None = None) -> Graph:
        return Graph(self, name or "graph")

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Run `fn`, or a module's `build`, once. Tensors and specs become inputs; other arguments are fixed."""
        build = fn.build if isinstance(fn, Module) else fn
        signature = inspect.signature(build)
        bound = signature.bind(*args, **kwargs)
        with self.create_empty_graph(getattr(fn, "__name__", type(fn).__name__)) as graph:
            for name, value in bound.arguments.items():
                parameter = signature.parameters[name]
                # By its name, so that postponed annotations and those like `list[TensorByRef]` count too.
                by_ref = "TensorByRef" in str(parameter.annotation)
                if parameter.kind is parameter.VAR_KEYWORD:
                    bound.arguments[name] = {key: _as_inputs(item, key, by_ref) for key, item in value.items()}
                else:
                    bound.arguments[name] = _as_inputs(value, name, by_ref)
            result = build(*bound.args, **bound.kwargs)
            for output in result if isinstance(result, (list, tuple)) else [] if result is None else [result]:
                if not isinstance(output, Tensor):
                    raise ValueError(f"{graph.name} must return tensors or None, but returned {type(output).__name__}.")
                graph_output(output)
        return graph

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas, by default as many as fit, that are `stride` apart."""
        size = self.replication_factor // max(stride, 1) if group_size is None else group_size
        return ReplicaGrouping(self.replication_factor, int(stride), int(size))

    def replica_grouping_from_assignments(self, assignment: list[int]) -> ReplicaGrouping:
        """The grouping that puts each replica in the given group, if a constant stride can."""
        first = [replica for replica, group in enumerate(assignment) if group == 0]
        grouping = self.replica_grouping(first[1] - first[0] if len(first) > 1 else 1, len(first))
        if grouping.assignment != list(assignment):
            raise NotImplementedError(f"Irregular replica groups are not supported: {assignment}.")
        return grouping

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return {stream for stream in self._streams if isinstance(stream, HostToDeviceStream)}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return {stream for stream in self._streams if isinstance(stream, DeviceToHostStream)}

    def dot_checkpoint(self, check: str, save_dir: Any = None) -> None:
        raise NotImplementedError("dot_checkpoint is not supported. `ipu_dynamo.profile()` shows what runs.")


def _as_inputs(value: Any, name: str, by_ref: bool) -> Any:
    if isinstance(value, (Tensor, TensorSpec)):
        return graph_input(value.shape, value.dtype, name, by_ref, value.meta_shape)
    if isinstance(value, (list, tuple)):
        items = [_as_inputs(item, f"{name}_{position}", by_ref) for position, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value)):
            return getattr(type(value), "_make", type(value))(items)
    return value


class _Internals:
    """The one part of the original's private IR that ordinary programs use."""

    options: Any = None

    def getSessionOptions(self) -> Any:
        if self.options is None:
            import popart

            self.options = popart.SessionOptions()
        return self.options

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Of the original's private IR only `getSessionOptions` exists, not {name!r}.")
