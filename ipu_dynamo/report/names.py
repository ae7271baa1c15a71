"""What a profile calls programs and kernels: the user's names, and the field's."""

import re
from collections import Counter
from collections.abc import Sequence

from torch import fx

from ipu_dynamo.ir import plan
from ipu_dynamo.ir.program import ZERO, HostCall, NextSizes, Operand, RunKernel, SourceOp, walk
from ipu_dynamo.ir.provenance import input_name
from ipu_dynamo.report.recording import ProgramCalls, TimedStep
from ipu_dynamo.report.sources import is_model_code, qualified_name

HOST_CALL = "host call"
DECODE = "decode"
_KINDS = {
    "nest": "fused loop",
    "product": "GEMM",
    "siblings": "GEMM",
    "decodeattention": "attention",
    "pack": "GEMM packing",
    "depthwise": "narrow convolution",
    "depthwisegradient": "narrow convolution",
    "depthfirst": "depthwise convolution and GEMMs",
    "attentiongradient": "attention",
    "bandedsum": "banded sum",
    "ctcloss": "CTC",
    "ctcgradient": "CTC",
    "runningtotal": "running total",
    "runninglogsumexp": "running total",
    "fourier": "FFT",
    "rangesums": "embedding bags",
    "ordered": "scatter",
    "routing": "scatter",
    "iteration": "iterative loop",
    "guardedwinograd": "Winograd convolution",
    "tiletransform": "Winograd transform",
    "tiledresult": "Winograd transform",
}
_OPS = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), "matmul"),
    **dict.fromkeys(("int_mm", "weight_int8pack_mm", "weight_int4pack_mm_for_cpu"), "matmul"),
    "weigh_values": "attention",
    "to_copy": "cast",
    "clone": "copy",
    "threshold": "relu",  # ReLU's gradient is `threshold_backward`
}
_DECORATION = re.compile(r"^_*(native_|safe_|unsafe_)?|_with_indices|_legit.*|_dense|_data$")
# Rough cycles per vector, which pick the op that takes a fused loop's time. Other ops cost one.
_COSTLY_OPS = (
    (re.compile(r"exp($|m|2)|log|tan|sin|cos|erf|gelu|silu|sigmoid|soft|mish|^elu|gamma|rand|drop|bernoulli"), 20),
    (re.compile(r"norm|pool|var|std|interpolate|cum"), 10),
    (re.compile(r"sum|mean|amax|amin|arg|prod|sqrt|div"), 4),
)
_PRODUCT = re.compile(r"mm(_for_cpu)?$|convolution")


def kind_name(kind: str) -> str:
    return _KINDS.get(kind, kind)


def op_name(op: str) -> str:
    """`layer_norm gradient` for `native_layer_norm_backward`."""
    base, backward, _ = _DECORATION.sub("", op).partition("_backward")
    name = "attention" if "attention" in base else _OPS.get(base, base)
    return f"{name} gradient" if backward else name


def copies_an_operand(kernel: RunKernel) -> bool:
    """Whether it only copies or pads a tensor for a matmul or a convolution."""
    is_for_product = any(_PRODUCT.search(op.name) for op in kernel.origin.ops[:1])
    return kernel.kind == "nest" and is_for_product and kernel.flops == Operand(ZERO)


def ranked_ops(step: TimedStep) -> list[SourceOp]:
    """The step's ops, beginning with the one that takes its time."""
    ops = step.origin.ops
    if not ops or isinstance(step, HostCall) or step.kind != "nest":
        return list(ops)
    if copies_an_operand(step):
        return list(ops)

    def work(op: SourceOp) -> int:
        if op is not ops[0] and _PRODUCT.search(op.name):
            return 0  # it has a kernel of its own, and only its bias is added here
        return op.elements * next((cost for pattern, cost in _COSTLY_OPS if pattern.search(op.name)), 1)

    leading = max(ops, key=work)
    return [leading, *(op for op in ops if op is not leading)]


def ops_of(totals: ProgramCalls) -> list[SourceOp]:
    """The source ops of the whole program, even if its kernels were not timed."""
    steps = [step for step in walk(totals.program.steps) if isinstance(step, RunKernel | HostCall)]
    return [op for step in steps or totals.steps for op in step.origin.ops]


def direction_of(totals: ProgramCalls) -> str:
    if any(isinstance(step, NextSizes) for step in walk(totals.program.steps)):
        return DECODE  # only generation changes its sizes within a call, once for each token
    phases = {op.phase for op in ops_of(totals)}
    if isinstance(totals.source, plan.Plan):
        return "training step" if phases - {"forward"} else "forward"
    return "backward" if "backward" in phases else "forward"


def program_names(programs: Sequence[ProgramCalls]) -> list[str]:
    """The graphs of one function, after a graph break or a recompilation, are numbered."""
    seen: Counter[tuple[str, str]] = Counter()
    names = []
    for totals in programs:
        key = name, _ = _model_name(totals), direction_of(totals)
        seen[key] += 1
        names.append(name if seen[key] == 1 else f"{name} ({seen[key]})")
    return names


def _model_name(totals: ProgramCalls) -> str:
    ops = ops_of(totals)
    if totals.source is None and not totals.program.steps:
        return f"{ops[0].name} on the host"
    if isinstance(totals.source, plan.Plan):
        graphs = (step.graph.graph for step in plan.walk(totals.source.steps) if isinstance(step, plan.Compute))
        models = (node.meta.get("notes", {}).get("model") for graph in graphs for node in graph.nodes)
        return next(filter(None, models), "Session")
    compiled = next((line for op in ops for line in reversed(op.stack) if is_model_code(line)), None)
    return _root_class(totals.source) or (qualified_name(compiled).removesuffix(".forward") if compiled else "Graph")


def _root_class(source: object) -> str | None:
    """The class of a compiled module whose `forward` is torch's own, such as `Sequential`'s."""
    for node in source.graph.nodes if isinstance(source, fx.GraphModule) else ():
        for path, kind in (node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values():
            return getattr(kind, "__name__", str(kind)) if path == "L['fn']" else None
    return None


def stream_names(source: object) -> dict[str, str]:
    """The user's names for the arguments of a graph from `torch.compile`, which the device knows by position."""
    inputs = source.graph.find_nodes(op="placeholder") if isinstance(source, fx.GraphModule) else []
    return {f"input {number}": input_name(node) for number, node in enumerate(inputs)}
