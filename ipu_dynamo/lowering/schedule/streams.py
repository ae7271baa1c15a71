"""Find the variables that can be their stream's chunk in the host's tensor, so that no copy is needed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ipu_dynamo.ir.plan import Branch, Compute, Plan, Receive, Repeat, Rounds, Send, Step, walk


def mapped_variables(plan: Plan) -> dict[str, Receive | Send]:
    steps = list(walk(plan.steps))
    transfers = [step for step in steps if isinstance(step, (Receive, Send))]
    uses = Counter(transfer.stream for transfer in transfers)
    writes = Counter(transfer.variable for transfer in transfers if isinstance(transfer, Receive))
    writes.update(name for step in steps if isinstance(step, Compute) for name in step.writes)

    def is_mappable(transfer: Receive | Send) -> bool:
        # A chunk's address is one replica's, and does not last past a collective.
        alone = plan.replicas == 1 and uses[transfer.stream] == 1
        has_one_writer = writes[transfer.variable] == 1 or transfer.stream.in_place
        return transfer.stream.mapped and alone and has_one_writer and transfer.variable not in plan.state

    candidates: list[Receive | Send] = [transfer for transfer in transfers if isinstance(transfer, Receive)]
    return {each.variable: each for each in [*candidates, *_sends_of_results(plan.steps)] if is_mappable(each)}


def _sends_of_results(steps: Sequence[Step]) -> Iterator[Send]:
    """The sends that run once for each time that their variable is computed, in the stream's own dtype."""
    computed: dict[str, object] = {}
    for step in steps:
        if isinstance(step, Compute):
            computed |= {name: (tuple(value.shape), value.dtype) for name, value in step.results().items()}
        elif isinstance(step, Send):
            if computed.pop(step.variable, None) == (tuple(step.stream.shape), step.stream.dtype):
                yield step
        elif isinstance(step, (Repeat, Rounds)):
            yield from _sends_of_results(step.body)
        elif isinstance(step, Branch):
            yield from (*_sends_of_results(step.then), *_sends_of_results(step.otherwise))
