"""Join neighbouring products that read the same few rows into one kernel."""

from collections.abc import Sequence

from ipu_dynamo.codegen.loops.indices import typical
from ipu_dynamo.lowering.kernels.gemm.product import Product
from ipu_dynamo.lowering.kernels.gemm.siblings import Siblings
from ipu_dynamo.lowering.kernels.gemm.tiling import PACKED
from ipu_dynamo.lowering.products.reading import FEW_ROWS
from ipu_dynamo.lowering.schedule.fusion import combined
from ipu_dynamo.lowering.tasks import STATE, Task, Work

_MOST_MEMBERS = 4  # each is code to compile


def join_siblings(tasks: Sequence[Task]) -> tuple[Task, ...]:
    result: list[Task] = []
    for task in tasks:
        if result and (joined := _joined(result[-1].work, task.work)) is not None:
            task = Task(joined, combined(result.pop().origin, task.origin))
        result.append(task)
    return tuple(result)


def _joined(earlier: Work, work: Work) -> Siblings | None:
    earlier = Siblings(((earlier,),)) if isinstance(earlier, Product) else earlier
    if not (isinstance(earlier, Siblings) and isinstance(work, Product)) or len(earlier.members) == _MOST_MEMBERS:
        return None
    first, (*others, chain) = earlier.members[0], earlier.chains
    is_streaming = all(each.tiling.mode == PACKED and not each.tiling.shape.pieces for each in (first, work))
    if not is_streaming or work.left.buffer is not first.left.buffer or work.unit() != first.unit():
        return None
    if typical(work.axes.row.extent) > FEW_ROWS or not work.outputs().isdisjoint(earlier.buffers()):
        return None
    if any(buffer.kind == STATE for buffer in work.outputs()) and earlier.can_fail():
        return None
    needed = work.buffers() & earlier.outputs()
    if (work.result_axes, work.tiling) == (chain[0].result_axes, chain[0].tiling) and _reads_own_tile(
        work, chain, needed
    ):
        return Siblings((*others, (*chain, work)))
    return None if needed else Siblings((*earlier.chains, (work,)))


def _reads_own_tile(work: Product, chain: Sequence[Product], needed: set) -> bool:
    """Whether `work` reads these buffers only in its epilogue, at elements that the same tile of `chain` wrote."""
    written = {statement.target for member in chain for statement in member.statements}
    loads = {load for statement in work.statements for load in statement.value.loads if load.buffer in needed}
    return needed.isdisjoint(work.operands()) and loads <= written
