"""Loops and branches, as steps of the device. A body is lowered once, whatever the count."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from ipu_dynamo.codegen.loops.expressions import Buffer
from ipu_dynamo.codegen.loops.indices import Index, Symbol
from ipu_dynamo.ir.program import Origin
from ipu_dynamo.lowering.graph import lower_graph, write_back
from ipu_dynamo.lowering.host import addressable
from ipu_dynamo.lowering.registry import READS_MEMORY, expected, lowers
from ipu_dynamo.lowering.schedule.block import close_block, open_block
from ipu_dynamo.lowering.tasks import STATE, VARIABLE, BranchWork, BreakWork, LoopWork, Task, View
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, full, stored

higher_order = torch.ops.higher_order

_UNBOUNDED = 2**62


def _kept(values: Sequence[Any]) -> list[Any]:
    """Store outer values, and wrap them for a body, so that copies which it makes are not reused outside it."""
    kept = [value.keep() if isinstance(value, Lazy) else value for value in values]
    return [Lazy(value.shape, value.dtype, value.__getitem__) if isinstance(value, Lazy) else value for value in kept]


def _carriers(initial: Sequence[Lazy]) -> list[View]:
    lowering = current()
    views = [lowering.allocate(x.shape, x.dtype, kind=VARIABLE) for x in initial]
    for view, x in zip(views, initial):
        assign(view, x, stays=True)
        lowering.levels[view.buffer] = lowering.depth + 1
    return views


@contextmanager
def _loop(count: Index) -> Iterator[tuple[Index, list[Task]]]:
    """Yields the counter and the list of the body's tasks."""
    lowering = current()
    counter = Symbol(f"iteration{len(lowering.counters)}")
    lowering.counters.append(counter)
    lowering.levels[counter] = lowering.depth + 1
    body: list[Task] = []
    yield counter.index, body
    lowering.counters.pop()
    del lowering.levels[counter]
    # Ctrl-C may stop a loop that might never end, unless that could leave the device's state half written.
    has_state = any(isinstance(leaf, Buffer) and leaf.kind == STATE for leaf in lowering.levels)
    loop = LoopWork(tuple(body), counter, count, count == _UNBOUNDED and lowering.replicas == 1 and not has_state)
    lowering.add(loop)
    for buffer in loop.outputs():
        lowering.levels[buffer] = lowering.depth


def _stacked(position: int) -> View:
    """Memory for a result of the scan being lowered. One that will be flipped, as a gradient is, fills from its end."""
    lowering = current()
    view = lowering.allocate(*expected(position), kind=VARIABLE)
    # Only this block's tasks read it, so scheduling may have the loop write where it is to be copied.
    lowering.blocks[-1].owned.add(view.buffer)
    results = [result for result in lowering.node.users if result.args[1:] == (position,)]
    if not any(_flips_steps(user) for result in results for user in result.users):
        return view
    step, *others = view.strides
    return view.with_(strides=(-step, *others), offset=(view.shape[0] - 1) * step)


def _flips_steps(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.flip.default and node.args[1] == [0]


@lowers(higher_order.scan, kind=READS_MEMORY)
def scan(body: fx.GraphModule, initial: Sequence[Lazy], xs: Sequence[Lazy], operands: Sequence[Any]) -> list[Lazy]:
    lowering, xs, operands = current(), _kept(xs), _kept(operands)
    carriers = _carriers(initial)
    ys = [_stacked(number) for number in range(len(initial), len(lowering.node.meta["val"]))]
    with _loop(xs[0].shape[0]) as (step, tasks):
        open_block(lowering, is_loop_body=True)
        slices = [x.reindex(x.shape[1:], lambda index: (step, *index)) for x in xs]
        results = lower_graph(body, [*map(stored, carriers), *_kept(slices), *operands])
        for y, value in zip(ys, results[len(carriers) :]):
            assign(View(y.buffer, y.shape[1:], y.strides[1:], y.offset + step * y.strides[0]), value, stays=True)
        write_back(list(zip(carriers, results)))
        tasks += close_block(lowering)
    return [stored(view) for view in (*carriers, *ys)]


@lowers(higher_order.while_loop, kind=READS_MEMORY)
def while_loop(
    test: fx.GraphModule, body: fx.GraphModule, initial: Sequence[Any], operands: Sequence[Any]
) -> list[Lazy]:
    if not all(isinstance(x, Lazy) for x in initial):
        raise Unsupported
    lowering, operands = current(), _kept(operands)
    carriers, condition = _carriers(initial), lowering.allocate((), torch.bool, kind=VARIABLE)
    with _loop(_UNBOUNDED) as (_, tasks):
        for graph, targets in ((test, [condition]), (body, carriers)):
            open_block(lowering, is_loop_body=True)
            results = lower_graph(graph, [*map(stored, carriers), *_kept(operands)])
            write_back([(target, x.reshape(target.shape)) for target, x in zip(targets, results)])
            tasks += close_block(lowering)
            tasks += [Task(BreakWork(condition), Origin())] * (graph is test)
    return [stored(view) for view in carriers]


@lowers(higher_order.cond, kind=READS_MEMORY)
def cond(predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
    lowering, operands = current(), _kept(operands)
    predicate = predicate.reshape(()) if isinstance(predicate, Lazy) else full((), predicate, torch.bool)
    condition = addressable(predicate.to(torch.bool), [])
    metas = lowering.node.meta["val"]
    results = {
        n: lowering.allocate(*expected(n), kind=VARIABLE) for n, meta in enumerate(metas) if torch.is_tensor(meta)
    }
    bodies = []
    for graph in (then, otherwise):
        open_block(lowering)
        values = lower_graph(graph, _kept(operands))
        write_back([(view, values[number]) for number, view in results.items()])
        bodies.append(close_block(lowering))
    lowering.add(BranchWork(bodies[0], bodies[1], condition))
    # A result that is not a tensor is the same in both arms. Otherwise it would be a data-dependent size, and the
    # branch would run on the host.
    return [stored(results[number]) if number in results else value for number, value in enumerate(values)]
