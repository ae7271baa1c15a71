"""Cut the tasks into blocks that each replica runs on its own, from one collective to the next."""

from collections.abc import Sequence
from itertools import groupby

from ipu_dynamo.ir.program import Origin
from ipu_dynamo.lowering.tasks import BranchWork, BreakWork, CollectiveWork, EachReplicaWork, LoopWork, Task, walk


def in_turns(tasks: Sequence[Task]) -> tuple[Task, ...]:
    """Where replicas meet inside a branch or a while loop, they all follow the first one's condition."""
    result: list[Task] = []
    for together, run in groupby(tasks, _is_run_together):
        if together:
            result.extend(map(_entered_together, run))
        else:
            result.append(Task(EachReplicaWork(tuple(run)), Origin()))
    return tuple(result)


def _is_run_together(task: Task) -> bool:
    """An interruptible loop is too, so that Ctrl-C finds all replicas at the same iteration."""
    if isinstance(task.work, BreakWork) or (isinstance(task.work, LoopWork) and task.work.interruptible):
        return True
    return any(isinstance(inner.work, CollectiveWork) for inner in walk([task]))


def _entered_together(task: Task) -> Task:
    work = task.work
    if isinstance(work, BranchWork):
        work = work.with_(otherwise=in_turns(work.otherwise))
    if isinstance(work, (LoopWork, BranchWork)):
        work = work.with_(body=in_turns(work.body))
    return Task(work, task.origin)
