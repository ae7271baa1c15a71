"""Lower a front end's plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from ipu_dynamo.codegen.loops.indices import Shape, Symbol
from ipu_dynamo.codegen.target import Cpu, current_target
from ipu_dynamo.errors import CompileError
from ipu_dynamo.ir import plan as p
from ipu_dynamo.ir.bounds import Bounds
from ipu_dynamo.ir.precision import allows_reduced_precision
from ipu_dynamo.ir.program import Origin, Program, SourceOp
from ipu_dynamo.ir.symbols import condition_on, symbol_name
from ipu_dynamo.lowering import tasks as w
from ipu_dynamo.lowering.assemble import assemble
from ipu_dynamo.lowering.graph import lower_graph, write_back
from ipu_dynamo.lowering.schedule.block import close_block, open_block
from ipu_dynamo.lowering.schedule.crews import Staffing
from ipu_dynamo.lowering.schedule.replicas import in_turns
from ipu_dynamo.lowering.schedule.streams import mapped_variables
from ipu_dynamo.lowering.tensors.context import Lowering
from ipu_dynamo.lowering.tensors.lazy import stored
from ipu_dynamo.lowering.tensors.sizes import to_shape


def lower_plan(
    plan: p.Plan,
    graphs: Mapping[p.Compute, fx.GraphModule],
    orders: Mapping[str, Sequence[int]],
    bounds: Mapping[str, Bounds | None],
) -> Program:
    """`graphs` are the optimized ones, `orders` the layouts chosen for state, and `bounds` those of frozen state."""
    target, crews = current_target(), 1
    planner = _PlanLowering(plan, graphs, orders, bounds, target)
    if plan.replicas > 1 and target.threads > 1 and not plan.symbols:
        crews, threads = Staffing(target, plan.replicas, tuple(planner.chunks)).choose(in_turns(planner.all_tasks))
        if threads != target.threads:  # rules cut products up for the threads, so they must run again
            planner = _PlanLowering(plan, graphs, orders, bounds, replace(target, threads=threads))
            planner.lowering.target = target
    shared = frozenset(name for name, each in plan.state.items() if each.shared)
    hosts = [view.buffer.with_(name=f"stream{n}") for n, view in enumerate(planner.chunks.values())]
    with planner.lowering.active():
        program = assemble(planner.lowering, planner.all_tasks, hosts, planner.state, shared, planner.chunks, crews)
    program.symbols, program.condition = tuple(map(symbol_name, plan.symbols)), condition_on(plan.symbols)
    return program


class _PlanLowering:
    def __init__(
        self,
        plan: p.Plan,
        graphs: Mapping[p.Compute, fx.GraphModule],
        orders: Mapping[str, Sequence[int]],
        bounds: Mapping[str, Bounds | None],
        target: Cpu,
    ) -> None:
        self.plan, self.graphs = plan, graphs
        self.lowering = lowering = Lowering(target, plan.replicas, allows_reduced_precision())
        self.state: dict[str, w.View] = {}
        for name, each in plan.state.items():
            if each.frozen and (each.shared or plan.replicas == 1):
                view = lowering.allocate(tuple(each.shape), each.dtype, kind=w.STATE)
                lowering.add_weight(name, view, bounds.get(name))
            else:
                self.state[name] = lowering.allocate(tuple(each.shape), each.dtype, orders.get(name), w.STATE)
        self.variables = self.state | lowering.weights
        with lowering.active():
            self._map_streams()
            self.all_tasks = self.tasks(plan.steps)

    def _map_streams(self) -> None:
        plan = self.plan
        transfers = [step for step in p.walk(plan.steps) if isinstance(step, (p.Receive, p.Send))]
        streams = dict.fromkeys(transfer.stream for transfer in transfers)
        # The device keeps each of these buffers' addresses at its stream's current chunk.
        self.chunks = {s: w.dense_view(f"chunk{n}", to_shape(s.shape), s.dtype, w.HOST) for n, s in enumerate(streams)}
        self.mapped = mapped_variables(plan)
        self.variables |= {name: self.chunks[transfer.stream] for name, transfer in self.mapped.items()}

    def tasks(self, steps: Sequence[p.Step]) -> tuple[w.Task, ...]:
        return tuple(task for step in steps for task in self._step(step))

    def _step(self, step: p.Step) -> Sequence[w.Task]:
        lowering = self.lowering
        match step:
            case p.Compute():
                open_block(lowering)
                results = lower_graph(self.graphs[step], [stored(self._read(name)) for name in step.reads])
                write_back([(self._written(name, x.shape, x.dtype), x) for name, x in zip(step.writes, results)])
                sends = [self.mapped[name] for name in step.writes if isinstance(self.mapped.get(name), p.Send)]
                return [*(self._next_chunk(send.stream) for send in sends), *close_block(lowering)]
            case p.Receive(stream, name):
                return self._transfer(
                    stream, self._written(name, to_shape(stream.shape), stream.dtype), self.chunks[stream], True
                )
            case p.Send(name, stream):
                if self._read(name).shape != to_shape(stream.shape):
                    raise CompileError(f"{name!r} has shape {self._read(name).shape}, but its stream {stream.shape}.")
                return self._transfer(stream, self.chunks[stream], self._read(name), False)
            case p.Repeat(count, body):
                counter, is_outermost = Symbol(f"iteration{len(lowering.counters)}"), not lowering.counters
                lowering.counters.append(counter)
                work: w.Work = w.LoopWork(self.tasks(body), counter, count, is_outermost and count > 1)
                lowering.counters.pop()
            case p.Branch(name, then, otherwise):
                condition = self._condition(name)
                work = w.BranchWork(self.tasks(then), self.tasks(otherwise), condition)
            case p.Rounds(body, name):
                tasks = w.Task(w.NextSizesWork(), Origin()), *self.tasks(body)
                leave = w.Task(w.BreakWork(self._condition(name)), Origin())
                work = w.LoopWork((*tasks, leave), Symbol("round"), w.ROUNDS.index, True)
        return [w.Task(work, Origin())]

    def _transfer(self, stream: p.Stream, target: w.View, source: w.View, to_device: bool) -> Sequence[w.Task]:
        self.lowering.origin = origin = Origin((SourceOp("receive" if to_device else "send", stream.name),))
        open_block(self.lowering)
        self.lowering.add(w.Copy(target, source), stays=True)
        copy = w.Task(w.TransferWork(close_block(self.lowering), list(self.chunks).index(stream), to_device), origin)
        return [copy] if target is source and not to_device else [self._next_chunk(stream), copy]

    def _next_chunk(self, stream: p.Stream) -> w.Task:
        return w.Task(w.NextChunkWork(list(self.chunks).index(stream), self.chunks[stream].buffer), Origin())

    def _condition(self, name: str) -> w.View:
        view = self._read(name)
        if view.dtype != torch.bool or view.buffer.size != 1:
            raise CompileError(f"The condition {name!r} must hold one bool, but is {view.dtype} {view.shape}.")
        return view

    def _read(self, name: str) -> w.View:
        if name not in self.variables:
            raise CompileError(f"The plan reads {name!r} before anything writes it.")
        return self.variables[name]

    def _written(self, name: str, shape: Shape, dtype: torch.dtype) -> w.View:
        state = self.plan.state.get(name)
        if state is not None and (state.frozen or state.shared):
            raise CompileError(f"The plan writes {name!r}, which is frozen or shared.")
        if name not in self.variables:
            self.variables[name] = self.lowering.allocate(tuple(shape), dtype, kind=w.VARIABLE)
        view = self.variables[name]
        if (view.shape, view.dtype) != (tuple(shape), dtype):
            raise CompileError(f"{name!r} is {view.dtype} {list(view.shape)}, but is written as {dtype} {list(shape)}.")
        return view
