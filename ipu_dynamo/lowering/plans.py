"""Lower a front end's plan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from ipu_dynamo import plan as p
from ipu_dynamo.errors import CompileError
from ipu_dynamo.lowering import work as w
from ipu_dynamo.lowering.assemble import assemble
from ipu_dynamo.lowering.context import FROZEN, Lowering
from ipu_dynamo.lowering.graph import lower_graph, write_back
from ipu_dynamo.lowering.lazy import stored
from ipu_dynamo.lowering.llvm.target import Target
from ipu_dynamo.lowering.loops.expressions import Buffer
from ipu_dynamo.lowering.loops.indices import Symbol, dense_strides
from ipu_dynamo.lowering.schedule.block import close_block, open_block
from ipu_dynamo.program import Origin, Program


def lower_plan(
    plan: p.Plan, graphs: Mapping[p.Compute, fx.GraphModule], orders: Mapping[str, Sequence[int]], target: Target
) -> Program:
    """`graphs` are the optimized ones, and `orders` the layouts chosen for state."""
    lowering = Lowering(target, plan.replicas)
    with lowering.active():
        planner = _PlanLowering(lowering, plan, graphs, orders)
        tasks = planner.tasks(plan.steps)
        shared = frozenset(name for name, state in plan.state.items() if state.shared)
        state = {name: planner.variables[name] for name in plan.state}
        program = assemble(lowering, tasks, [view.buffer for view in planner.chunks.values()], state, shared)
    program.streams = tuple(planner.chunks)
    return program


class _PlanLowering:
    def __init__(
        self,
        lowering: Lowering,
        plan: p.Plan,
        graphs: Mapping[p.Compute, fx.GraphModule],
        orders: Mapping[str, Sequence[int]],
    ) -> None:
        self.lowering, self.plan, self.graphs = lowering, plan, graphs
        self.variables: dict[str, w.View] = {}
        for name, state in plan.state.items():
            self.variables[name] = view = lowering.allocate(tuple(state.shape), state.dtype, orders.get(name), w.STATE)
            if state.frozen and (state.shared or plan.replicas == 1):
                lowering.levels[view.buffer] = FROZEN
        transfers = [step for step in p.walk(plan.steps) if isinstance(step, (p.Receive, p.Send))]
        self.chunks = {
            stream: self._chunk(stream, number)
            for number, stream in enumerate(dict.fromkeys(t.stream for t in transfers))
        }
        self.uses = Counter(transfer.stream for transfer in transfers)

    def _chunk(self, stream: p.Stream, number: int) -> w.View:
        """The stream's current chunk, in the host's tensor."""
        size = math.prod(stream.shape)
        offset = 0 if stream.length == 1 and self.plan.replicas == 1 else Symbol(f"chunk{number}").index * size
        return w.View(
            Buffer(f"stream{number}", stream.dtype, size, w.HOST),
            tuple(stream.shape),
            dense_strides(stream.shape),
            offset,
        )

    def tasks(self, steps: Sequence[p.Step]) -> tuple[w.Task, ...]:
        return tuple(task for step in steps for task in self._step(step))

    def _step(self, step: p.Step) -> Sequence[w.Task]:
        lowering = self.lowering
        match step:
            case p.Compute():
                open_block(lowering)
                results = lower_graph(self.graphs[step], [stored(self._read(name)) for name in step.reads])
                write_back([(self._written(name, x.shape, x.dtype), x) for name, x in zip(step.writes, results)])
                return close_block(lowering)
            case p.Receive(stream, name):
                return self._transfer(stream, self._written(name, stream.shape, stream.dtype), self.chunks[stream])
            case p.Send(name, stream):
                if self._read(name).shape != tuple(stream.shape):
                    raise CompileError(f"{name!r} has shape {self._read(name).shape}, but its stream {stream.shape}.")
                return self._transfer(stream, self.chunks[stream], self._read(name))
            case p.Repeat(count, body):
                counter, is_outermost = Symbol(f"iteration{len(lowering.counters)}"), not lowering.counters
                lowering.counters.append(counter)
                work: w.Work = w.LoopWork(self.tasks(body), counter, count, is_outermost and count > 1)
                lowering.counters.pop()
            case p.Branch(name, then, otherwise):
                condition = self._read(name)
                if condition.dtype != torch.bool or condition.buffer.size != 1:
                    raise CompileError(
                        f"The condition {name!r} must hold one bool, but is {condition.dtype} {condition.shape}."
                    )
                work = w.BranchWork(self.tasks(then), self.tasks(otherwise), condition)
        return [w.Task(work, Origin())]

    def _transfer(self, stream: p.Stream, target: w.View, source: w.View) -> Sequence[w.Task]:
        number, to_device = list(self.chunks).index(stream), source is self.chunks[stream]
        self.lowering.origin = origin = Origin(("receive" if to_device else "send",), "", (stream.name,))
        open_block(self.lowering)
        self.lowering.add(w.Copy(target, source), stays=True)
        return [w.Task(w.TransferWork(close_block(self.lowering), number, to_device, Symbol(f"chunk{number}")), origin)]

    def _read(self, name: str) -> w.View:
        if name not in self.variables:
            raise CompileError(f"The plan reads {name!r} before anything writes it.")
        return self.variables[name]

    def _written(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> w.View:
        state = self.plan.state.get(name)
        if state is not None and (state.frozen or state.shared):
            raise CompileError(f"The plan writes {name!r}, which is frozen or shared.")
        if name not in self.variables:
            self.variables[name] = self.lowering.allocate(tuple(shape), dtype, kind=w.VARIABLE)
        view = self.variables[name]
        if (view.shape, view.dtype) != (tuple(shape), dtype):
            raise CompileError(f"{name!r} is {view.dtype} {list(view.shape)}, but is written as {dtype} {list(shape)}.")
        return view
