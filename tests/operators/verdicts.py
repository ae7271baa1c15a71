"""Judge one case: is the backend right on its samples, and what did it leave to the host?"""

import functools
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import ipu_dynamo
from tests.operators.cases import Together
from tests.oracle import assert_compiles_faithfully, assert_same, observe

SAMPLES_PER_GRAPH = 8


@dataclass
class Verdict:
    """`status` is "right", "wrong", "crashed", or "skipped" if `aot_eager` itself gets none of the samples right."""

    status: str
    host_ops: list[str] = field(default_factory=list)
    detail: str = ""


def judge(case, count=0):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch._dynamo.config.patch(allow_rnn=True):
            samples = case.samples(count)
            if case.mode == "errors":
                verdicts = [_judge_error(case, sample) for sample in samples]
            else:
                groups = [samples[i : i + SAMPLES_PER_GRAPH] for i in range(0, len(samples), SAMPLES_PER_GRAPH)]
                verdicts = [verdict for group in groups for verdict in _judge_together(case, group)]

    host_ops = sorted({op for verdict in verdicts for op in verdict.host_ops})
    for status in ("wrong", "right", "skipped"):
        for verdict in verdicts:
            if verdict.status == status:
                return Verdict(status, host_ops, verdict.detail)
    return Verdict("skipped", detail="no samples")


def _judge_together(case, samples):
    with ipu_dynamo.profile() as profile:
        failure = _failure(case, samples, "ipu")
    if not failure:
        return [Verdict("right", list(map(str, profile.host_ops)))]
    if len(samples) > 1:
        alone = [verdict for sample in samples for verdict in _judge_together(case, [sample])]
        if any(verdict.status != "right" for verdict in alone):
            return alone
    return [_blame(case, samples, failure, _failure(case, samples, "aot_eager"))]


def _blame(case, samples, our_failure, their_failure):
    if their_failure:
        return Verdict("skipped", detail=their_failure)
    shapes = [tuple(tensor.shape) for tensor in samples[0].tensors]
    return Verdict("wrong", detail=f"tensors {shapes}, arguments {samples[0].fixed}: {our_failure}")


def _failure(case, samples, backend):
    """What went wrong, if anything. Of random or uninitialized results, only shapes and dtypes count."""
    torch.compiler.reset()
    program, args, gradients = Together(samples), [sample.tensors for sample in samples], case.mode == "gradients"
    compiler = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=case.mode == "dynamic")
    try:
        random_state = torch.get_rng_state()
        expected = observe(program, args, gradients=gradients)
        if case.is_uninitialized or not torch.equal(random_state, torch.get_rng_state()):
            actual = observe(program, args, gradients=gradients, compiler=compiler)
            assert_same(*tree_map_only(Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (actual, expected)))
        else:
            assert_compiles_faithfully(compiler, program, args, gradients=gradients)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:600]
    return None


def _judge_error(case, sample):
    """Input that eager refuses must raise. Tracing changes the exception's type and text, so those are not compared."""

    def accepted(run):
        torch.compiler.reset()
        try:
            run(sample.tensors)
        except Exception:
            return None
        return "no error was raised"

    if accepted(sample):
        return Verdict("skipped", detail="eager accepts it")
    if failure := accepted(torch.compile(sample, backend="ipu", fullgraph=True, dynamic=False)):
        return _blame(case, [sample], failure, accepted(torch.compile(sample, backend="aot_eager", dynamic=False)))
    return Verdict("right")
