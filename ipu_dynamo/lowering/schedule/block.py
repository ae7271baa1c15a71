"""Schedule one block of tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ipu_dynamo.codegen.loops.expressions import SUPPORTED_TYPES, Buffer
from ipu_dynamo.codegen.loops.indices import axes_for, positions
from ipu_dynamo.ir import debug
from ipu_dynamo.lowering.kernels import domains
from ipu_dynamo.lowering.kernels.attention import Attention
from ipu_dynamo.lowering.kernels.nest import Nest
from ipu_dynamo.lowering.kernels.statements import Fused, Statement
from ipu_dynamo.lowering.schedule.depth_first import join_depth_first
from ipu_dynamo.lowering.schedule.fusion import fuse
from ipu_dynamo.lowering.schedule.in_place import remove_copies
from ipu_dynamo.lowering.schedule.siblings import join_siblings
from ipu_dynamo.lowering.schedule.unread_rows import without_unread_rows
from ipu_dynamo.lowering.tasks import Copy, HostWork, Task, Work, show
from ipu_dynamo.lowering.tensors.context import Lowering, TaskBlock


def close_block(lowering: Lowering) -> tuple[Task, ...]:
    """Finish the innermost block, and return its tasks in the order in which they run."""
    block = lowering.blocks[-1]
    debug.show("tasks", lambda: show(block.tasks))
    staying = _hoist(lowering, without_unread_rows(without_dead(block.tasks, block.owned), block.owned, lowering))
    lowering.blocks.pop()
    return schedule(staying, block.owned, lowering)


def open_block(lowering: Lowering, is_loop_body: bool = False) -> None:
    lowering.blocks.append(TaskBlock(is_loop_body))


def without_dead(tasks: Sequence[Task], owned: set[Buffer]) -> list[Task]:
    needed: set[Buffer] = set()
    kept = []
    for task in reversed(tasks):
        work, outputs = task.work, task.work.outputs()
        if work.has_effect or not outputs or not outputs <= owned or outputs & needed:
            if isinstance(work, Attention):
                work = work.with_(is_trained=work.logsumexp[0].buffer in needed)
            needed |= work.inputs()
            kept.append(Task(work, task.origin))
    return kept[::-1]


def _hoist(lowering: Lowering, tasks: Sequence[Task]) -> list[Task]:
    """Move what is frozen to the preparation, and what a loop does not change to the block around it."""
    staying, block = [], lowering.blocks[-1]
    moved: set[Buffer] = set()
    for task in tasks:
        outputs = task.work.outputs()
        level = lowering.level_of(outputs)
        if not outputs or level >= lowering.depth or not outputs <= block.owned:
            staying.append(task)
            continue
        moved |= outputs
        if len(lowering.blocks) == 1:
            lowering.preparation.append(task)
        else:  # frozen work too moves a block at a time, so that it stays after what it reads
            lowering.blocks[-2].tasks.append(task)
            lowering.blocks[-2].owned |= outputs
    block.owned -= moved
    return staying


def schedule(tasks: Sequence[Task], owned: set[Buffer], lowering: Lowering) -> tuple[Task, ...]:
    """`owned` are the buffers that nothing outside these tasks touches."""
    graph = fuse(tasks)
    remove_copies(graph, owned, lowering.failures)
    ordered = [Task(vertex.work, vertex.origin) for vertex in graph.in_order() if not _does_nothing(vertex.work)]
    users = Counter(buffer for task in ordered for buffer in task.work.buffers())
    private = {buffer for buffer in owned if users[buffer] == 1}
    finished = [Task(_finished(task.work, private), task.origin) for task in ordered]
    result = join_siblings(join_depth_first(finished, owned, lowering))
    debug.show("schedule", lambda: show(result))
    return result


def _does_nothing(work: Work) -> bool:
    if not isinstance(work, Copy):
        return False
    target, source = work.target, work.source
    return 0 in target.shape or (target.buffer, target.offset, target.layout()) == (
        source.buffer,
        source.offset,
        source.layout(),
    )


def _finished(work: Work, private: set[Buffer]) -> Work:
    if isinstance(work, Copy):
        work = _copy_kernel(work)
    if isinstance(work, Fused):
        statements = (s.with_(is_stored=False) if s.target.buffer in private else s for s in work.statements)
        work = work.with_(statements=tuple(statements))
    return domains.merged(work) if isinstance(work, Nest) else work


def _copy_kernel(copy: Copy) -> Work:
    if copy.source.dtype not in SUPPORTED_TYPES:
        return HostWork("copy", _as_results, (copy.source,), (copy.target,), "", False)
    axes = axes_for(copy.target.shape)
    statement = Statement(copy.target[positions(axes)], copy.source[positions(axes)].to(copy.target.dtype))
    return domains.normalized(Nest((statement,), axes))


def _as_results(*tensors: Tensor) -> Sequence[Tensor]:
    return tensors
