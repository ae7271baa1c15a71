"""The sweep's table of shares, and the page of the manual that is made from its verdicts."""

from collections import defaultdict

from tests.operators.cases import MODULES, Case

INTRODUCTION = """\
# Operators

An operator that has no generated kernel runs in eager PyTorch as a host call, and is counted in
`ipu_dynamo.profile().host_ops`.

`scripts/sweep --page` wrote this page from PyTorch's `op_db` and `module_db`. An entry is captured if we or the
`aot_eager` backend match eager on one of its samples with no graph break, and right if we match on all that
`aot_eager` does. Of random and uninitialized results, only shapes and dtypes are compared. Modules, symbolic sizes,
`errors` and float32 `values` go through `torch.compile`; the rest call the backend directly, and go through it if that
fails.

| Check | Compares |
|---|---|
| `values`, `gradients` | Results and changed inputs; with them, the gradients of inputs and parameters |
| `strided`, `dynamic` | Values, with non-contiguous inputs or with symbolic sizes |
| `extremes` | Elementwise operators on zeros, infinities, NaN, and tiny and huge numbers |
| `dynamic_gradients`, `extreme_gradients` | The same as `dynamic` and `extremes`, with gradients |
| `errors` | That input which eager refuses raises. The exception's type and text may differ |

Samples is the most that an entry was run on, in a seeded choice. A combination that has no row was not run.\
"""

DIFFERENCES = """\
## Known to differ from eager

- Among equal values, `topk`, `kthvalue`, `mode` and an unstable `sort` or `argsort` may return other indices than eager
  does, and so send a gradient to another of them. PyTorch leaves that choice open.
- Sums are taken in another order. A case counts as wrong if that leaves it over three times as far from float64 as
  eager is.
- At a NaN, `hardtanh`, `relu6`, `hardshrink` and `softshrink` may have another gradient. Eager's own can depend on the
  element's position.
- For one unbatched sample with no reduction, `multilabel_margin_loss` has the shape `[1]`, and eager's has `[]`.
- Eager accepts some unsupported dtypes if the tensor is empty, such as bool in `log_softmax`. Tracing does not.

Tracing gets these graphs wrong or fails on them, so they run in eager, as a host call named `whole graph`:

- one that is called under forward-mode AD;
- one whose gradient PyTorch cannot trace, because an op has no formula for it, or none for symbolic sizes;
- one with several differentiable results, if a tensor subclass has a gradient;
- one with an `out=` of another dtype than the op would give;
- one that calls `interpolate` with a scale factor just over 1, or over 2 for `nearest`, that adds less than a pixel,
  if it antialiases, or is given integers or a tensor subclass, or the graph uses `torch.func`;
- one that calls `as_strided` with an offset, on an argument that has moved in its storage since the first call;
- one that writes through a view made by `unfold` or `expand`;
- one that returns a view made by `unfold` that needs a gradient;
- one that writes to arguments which overlap, if it returns a view of an argument, or if they were apart or overlapped
  otherwise on the first call, and with symbolic sizes also if neither is a view of the other for autograd;
- one that returns a view, with symbolic sizes, of a changed argument that is not contiguous from its storage's start;
- one that reshapes an argument after a write through a transpose, or returns a reshape of a changed argument that is
  not contiguous;
- one that returns an argument that it changed, and also changes another's shape or gradient.\
"""


def shares(verdicts):
    groups = defaultdict(list)
    for case, verdict in verdicts.items():
        groups["modules" if case.name in MODULES else "operators", case.dtype, case.mode].append(verdict)
    rows = []
    for (kind, dtype, mode), group in groups.items():
        captured = [verdict for verdict in group if verdict.status != "skipped"]
        right = [verdict for verdict in captured if verdict.status == "right"]
        crashed = sum(verdict.status == "crashed" for verdict in captured)
        generated = "-" if mode == "errors" else _share(sum(not verdict.host_ops for verdict in right), len(captured))
        samples = min((verdict.samples for verdict in group if verdict.samples), default="all")
        counts = len(group), len(captured), _share(len(right), len(captured)), crashed, generated
        rows.append([kind, dtype, mode, samples, *counts])
    return _table("Entries, Dtype, Check, Samples, Run, Captured, Right, Crashed, Wholly generated", rows)


def page(verdicts):
    right = {case: verdict for case, verdict in verdicts.items() if verdict.status == "right"}
    plain = {case.name: verdict.host_ops for case, verdict in right.items() if case == Case(case.name)}
    generated = [name for name, host_ops in plain.items() if not host_ops]
    backward = {name: right[case].host_ops for name in generated if (case := Case(name, mode="gradients")) in right}
    faults = [[f"`{case}`", v.status] for case, v in verdicts.items() if v.status in ("wrong", "crashed")]
    paragraphs = [
        INTRODUCTION,
        shares(verdicts),
        DIFFERENCES,
        "## Cases that fail",
        _table("Case, Verdict", faults) if faults else "None.",
        "## With a host call, in float32",
        _host_calls(plain),
        "These have one only in their gradients:",
        _host_calls(backward),
        "## Wholly generated, in float32",
        _listed(generated),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _host_calls(host_ops):
    return _table("Entry, Left to the host", [[f"`{name}`", _listed(ops)] for name, ops in host_ops.items() if ops])


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(heading, rows):
    columns = heading.split(", ")
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [columns, ["---"] * len(columns), *rows])


def _share(part, whole):
    return f"{part} ({part / whole:.1%})" if whole else "0"
