"""The kinds of operation that a graph holds. Their functions are plain torch, on tensors as the device holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from popxl._values import Tensor
from popxl.context import current_notes

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.remote_buffer import RemoteBuffer
    from popxl.streams import DeviceToHostStream, HostToDeviceStream

Function = Callable[..., Sequence[torch.Tensor]]


@dataclass(eq=False)
class Op:
    name: str
    inputs: list[Tensor | RemoteBuffer]
    outputs: list[Tensor]
    notes: dict[str, Any] = field(default_factory=current_notes, kw_only=True)


@dataclass(eq=False)
class Literal(Op):
    make: Callable[[], torch.Tensor]


@dataclass(eq=False)
class Pure(Op):
    function: Function


@dataclass(eq=False)
class Update(Op):
    """Overwrites its first input with the function's result. Its output, if it has one, is an alias of that input."""

    function: Function


@dataclass(eq=False)
class View(Op):
    """Its output is `get(input)`. A write to that makes the input `put(input, new_output)`."""

    get: Callable[[torch.Tensor], torch.Tensor]
    put: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Load(Op):
    stream: HostToDeviceStream


@dataclass(eq=False)
class Store(Op):
    stream: DeviceToHostStream


@dataclass(eq=False)
class Call(Op):
    """Runs a graph. That graph may have gained outputs since; `output` adds them here as they are asked for."""

    caller: Graph
    graph: Graph
    # The positions of inputs that are passed by reference at this site, whatever the graph says.
    by_reference: set[int] = field(default_factory=set)

    def output(self, position: int) -> Tensor:
        for inner in self.graph.outputs[len(self.outputs) : position + 1]:
            self.outputs.append(Tensor(self.caller, inner.spec, f"{self.graph.name}.{inner.name}"))
        return self.outputs[position]

    def passes_by_reference(self, position: int) -> bool:
        return position in self.by_reference or self.graph.inputs[position] in self.graph._by_ref_inputs


@dataclass(eq=False)
class Repeat(Op):
    """Makes a call `count` times. As many of its results as this has outputs feed its first inputs."""

    count: int
    call: Call


@dataclass(eq=False)
class Conditional(Op):
    then: Call
    otherwise: Call


@dataclass(eq=False)
class Block(Op):
    """Runs operations of the enclosing graph `count` times."""

    count: int
    body: list[Op]
    pipelined: bool = False
