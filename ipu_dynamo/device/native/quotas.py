"""How a leader deals out the pieces of a job.

Every thread gets a quota of pieces, and one that finishes early takes pieces from the others. So the job ends when its
work is done, not when every thread has turned up, and a sleeping or descheduled thread delays nobody. Each thread
counts the pieces that it has finished in a line of its own, since threads would queue for a shared counter.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Expr, Operand, apply, minimum, value_of

LINE = 16  # words between values that different threads write; two cache lines, as CPUs fetch them in pairs
_SPARE, _FINISHED = LINE // 2, LINE // 2 + 2  # words in a thread's line, well after its quota, which others write
_NEIGHBOURS = 4  # how many other quotas a worker looks at; the leader looks at all


def workers_reach(team: Expr) -> Expr:
    return minimum(team, 1 + _NEIGHBOURS)


class Quotas:
    """One line for each thread, from an address on."""

    def __init__(self, k: Kernel, address: Expr) -> None:
        self.k, self._address = k, address

    def of(self, thread: Operand) -> Expr:
        """The address of the number of pieces that are left in its quota."""
        return self._address + apply("mul", thread, LINE * 8)

    def spare_words(self, thread: Operand) -> Expr:
        """The address of two words for the thread's own use."""
        return self.of(thread) + 8 * _SPARE

    def _finished(self, thread: Operand) -> Expr:
        return self.of(thread) + 8 * _FINISHED

    def all_finished(self, team: Expr) -> Expr:
        """The pieces that the team has ever finished. Any of its threads may have taken a piece of any job."""
        k = self.k
        total = k.variable(value_of(0))
        with k.loop(k.size(team)) as thread:
            k.assign(total, total + k.call("atomic_load", self._finished(thread)))
        return total

    def post(self, threads: Expr, quota: Expr) -> None:
        with self.k.loop(self.k.size(threads)) as thread:
            self.k.call("atomic_store", self.of(thread), quota)

    @contextmanager
    def taking(self, thread: Expr, team: Expr, reach: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the pieces in `reach` quotas, this thread's first. A job stays posted while a piece of it is held.

        Yields the thread whose quota had the piece, and how many it had left, this one included.
        """
        k = self.k
        finished = k.variable(value_of(0))
        with k.loop(k.size(reach)) as distance:
            owner = k.let(apply("remainder", thread + distance, team))
            with k.forever():
                k.break_if(k.call("atomic_load", self.of(owner)) <= 0)
                left = k.call("atomic_add", self.of(owner), -1)
                k.break_if(left <= 0)
                yield owner, left
                k.assign(finished, finished + 1)
        with k.when(finished > 0):
            k.call("atomic_store", self._finished(thread), k.call("atomic_load", self._finished(thread)) + finished)
