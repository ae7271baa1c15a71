"""The work that each ATen operator comes down to. A rule is given the result and then the arguments, as tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil, log2, prod
from typing import Any

import torch
from torch import Tensor, fx

from ipu_dynamo.estimates.program import operators
from ipu_dynamo.estimates.program.operators import is_elementwise, itemsize, name_of, names, size_of, tensors_in
from ipu_dynamo.estimates.program.work import Footprint, LinkCopy, Lookup, Matmul, Move, Reduction, Stencil, Sweep, Work
from ipu_dynamo.estimates.targets import VECTOR_BYTES
from ipu_dynamo.ir.interpolation import NEAREST_MODES

Rule = Callable[..., Sequence[Work]]
_RULES: dict[str, Rule] = {}

# Cycles for each vector. Those of divide, exp, sqrt and tanh are published; the rest are assumed from them.
_TURNS = {
    **dict.fromkeys(names("div reciprocal exp exp2 expm1 log log2 log1p sigmoid remainder fmod") | operators.RANDOM, 3),
    **dict.fromkeys(names("sqrt rsqrt tanh silu elu"), 5),
    **dict.fromkeys(names("gelu gelu_backward erf erfc silu_backward sin cos tan atan atan2"), 10),
}
_ORDINARY_TURNS = 2  # two loads and a store


def has_rule(node: fx.Node) -> bool:
    return is_elementwise(node) or name_of(node) in _RULES


def hidden_bytes(node: fx.Node, work: Sequence[Work]) -> int:
    """The bytes of whole tensors that exist only inside the node: transposed operands, or attention's scores."""
    transposed = max((step.bytes for step in work if isinstance(step, Move) and step.transpose), default=0)
    if "attention" in name_of(node):
        return transposed + max((step.elements * step.itemsize for step in work if isinstance(step, Sweep)), default=0)
    return transposed


def work_of(node: fx.Node) -> Sequence[Work]:
    """The steps that a node takes. An operator without a rule is taken to move and sweep its tensors once."""
    if "work" in node.meta:
        return node.meta["work"]
    result = node.meta.get("val")
    arguments = fx.node.map_arg(node.args, lambda operand: operand.meta.get("val"))
    results, operands = list(tensors_in(result)), list(tensors_in(arguments))
    if not any(tensor.numel() for tensor in results):
        return ()
    name = name_of(node)
    if is_elementwise(node):
        widest = max(itemsize(tensor.dtype) for tensor in (results[0], *operands) if tensor.dim() == results[0].dim())
        return (Sweep(results[0].numel(), min(widest, 4), _TURNS.get(name, _ORDINARY_TURNS)),)
    if name in _RULES and all(tensor.numel() for tensor in operands[:2]):
        return _serialized(_RULES[name](result, *arguments), node.meta.get("notes", {}))
    largest = max((*results, *operands), key=size_of)
    return Move(size_of(largest)), _sweep(largest)


def _serialized(work: Sequence[Work], notes: Mapping[str, Any]) -> Sequence[Work]:
    """Split a matmul into the serial steps that `poptorch.serializedMatMul` noted on its node."""
    steps, extent, first = notes.get("serial_steps"), notes.get("serial_extent"), next(iter(work), None)
    if steps and isinstance(first, Matmul):
        for dimension in ("rows", "depth", "columns"):
            if getattr(first, dimension) == extent:
                return [*[replace(first, **{dimension: ceil(extent / steps)})] * steps, *work[1:]]  # type: ignore[arg-type]
    return work


def _rule(operator_names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names(operator_names), rule))
        return rule

    return register


def _element(tensor: Tensor) -> int:
    return min(itemsize(tensor.dtype), 4)


def _sweep(tensor: Tensor, turns: float = _ORDINARY_TURNS) -> Sweep:
    return Sweep(tensor.numel(), _element(tensor), turns)


def _per_dimension(value: int | Sequence[int], dimensions: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dimensions if len(values) == 1 else values


@_rule("mm bmm mv dot vdot _int_mm _scaled_mm")
def _matmul(out: Tensor, a: Tensor, b: Tensor, *_: Any) -> list[Work]:
    *groups, rows, depth = (1, *a.shape)
    return [Matmul(prod(groups), rows, depth, b.shape[-1] if b.dim() > 1 else 1, _element(a))]


@_rule("addmm baddbmm addmv addbmm")
def _matmul_and_add(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, *_: Any) -> list[Work]:
    return [*_matmul(out, a, b), Sweep(out.numel(), _element(out), _ORDINARY_TURNS, fused=True)]


def _convolution_passes(
    x: Tensor, weight: Tensor, out: Tensor, stride: Sequence[int], transposed: bool, groups: int
) -> tuple[Work, Work, Work]:
    """The work for the output, for the input's gradient and for the weight's."""
    if transposed:
        towards_input, towards_output, update = _convolution_passes(out, weight, x, stride, False, groups)
        return towards_output, towards_input, update
    batch, size = x.shape[0], _element(weight)
    field, kernel = tuple(out.shape[2:]), tuple(weight.shape[2:])
    window = Footprint(field, kernel, _per_dimension(stride, len(kernel)))
    fan_in, fan_out = weight.shape[1], weight.shape[0] // groups
    if fan_in == 1 and groups > 1:
        depthwise = Stencil(batch * weight.shape[0], window, size, has_weights=True)
        over_input = Footprint(tuple(x.shape[2:]), kernel, (1,) * len(kernel))
        return depthwise, replace(depthwise, window=over_input), depthwise
    positions, taps = batch * prod(field), prod(kernel)
    # With a stride, each input position is reached by only some of the kernel's.
    reach = tuple(ceil(extent / step) for extent, step in zip(kernel, window.stride))
    phases = prod(min(extent, step) for extent, step in zip(kernel, window.stride))
    backward = Footprint(field, reach, (1,) * len(kernel))
    for_input = Matmul(groups, positions * phases, fan_out * prod(reach), fan_in, size, backward)
    if fan_in * size < VECTOR_BYTES:  # too few channels to fill a vector, so columns span kernel positions too
        for_input = Matmul(groups, positions, fan_out, fan_in * taps, size)
    return (
        Matmul(groups, positions, fan_in * taps, fan_out, size, window),
        for_input,
        Matmul(groups, fan_in * taps, positions, fan_out, size),
    )


@_rule("convolution _convolution")
def _convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> list[Work]:
    stride, _, _, transposed, _, groups, *_ = options
    forward = _convolution_passes(x, weight, out, stride, transposed, groups)[0]
    return [forward] if bias is None else [forward, _sweep(out)]


@_rule("convolution_backward")
def _convolution_backward(_: Any, gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> list[Work]:
    _, stride, _, _, transposed, _, groups, wanted = options
    _, for_input, for_weight = _convolution_passes(x, weight, gradient, stride, transposed, groups)
    passes: list[list[Work]] = [
        [Move(size_of(weight), transpose=True), for_input],
        [Move(size_of(x) + size_of(gradient), transpose=True), for_weight],
        [Reduction(gradient.numel(), gradient.shape[1], _element(gradient))],
    ]
    return [work for steps, needed in zip(passes, wanted) if needed for work in steps]


def _pooling(pooled: Tensor, dimensions: int, kernel: Any, stride: Any = ()) -> list[Work]:
    sizes = _per_dimension(kernel, dimensions), _per_dimension(stride or kernel, dimensions)
    window = Footprint(tuple(pooled.shape[-dimensions:]), *sizes)
    if prod(window.field) == 1:
        return [Reduction(pooled.numel() * prod(window.kernel), pooled.numel(), _element(pooled))]
    return [Stencil(prod(pooled.shape[:-dimensions]), window, _element(pooled))]


for _n in (2, 3):
    _rule(f"max_pool{_n}d max_pool{_n}d_with_indices avg_pool{_n}d")(
        lambda out, x, *options, n=_n: _pooling(next(tensors_in(out)), n, *options[:2])
    )
    _rule(f"max_pool{_n}d_with_indices_backward avg_pool{_n}d_backward")(
        lambda out, gradient, x, *options, n=_n: _pooling(gradient, n, *options[:2])
    )


@_rule(" ".join(operators.REDUCTIONS))
def _reduce(out: Any, x: Tensor, *_: Any) -> list[Work]:
    return [Reduction(x.numel(), next(tensors_in(out)).numel(), _element(x))]


def _normalise(x: Tensor, statistics: int, turns: float) -> list[Work]:
    """Two reductions, whose results go back to the tiles for one sweep."""
    reduction = Reduction(x.numel(), statistics, _element(x))
    return [reduction, reduction, Move(2 * statistics * 4), _sweep(x, turns)]


@_rule("_softmax _log_softmax _safe_softmax")
def _softmax(out: Tensor, x: Tensor, dim: int, *_: Any) -> list[Work]:
    return _normalise(x, x.numel() // (x.shape[dim] if x.dim() else 1), turns=7)


@_rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(out: Tensor, gradient: Tensor, result: Tensor, dim: int, *_: Any) -> Sequence[Work]:
    return _softmax(out, gradient, dim)[1:]


@_rule(
    """native_layer_norm native_group_norm _fused_rms_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update_functional"""
)
def _norm(out: Sequence[Tensor], x: Tensor, *_: Any) -> list[Work]:
    statistics = out[1].numel()  # none are saved when the running ones are used
    return _normalise(x, statistics, turns=8) if statistics else [_sweep(x, 2 * _ORDINARY_TURNS)]


@_rule("native_layer_norm_backward native_group_norm_backward native_batch_norm_backward _fused_rms_norm_backward")
def _norm_backward(out: Any, gradient: Tensor, x: Tensor, *rest: Any) -> list[Work]:
    statistics = max((tensor.numel() for tensor in tensors_in(rest)), default=1)
    for_parameters = [Reduction(x.numel(), tensor.numel(), _element(x)) for tensor in tensors_in(out[1:])]
    return [*_normalise(x, statistics, turns=12), *for_parameters]


def _attention_passes(query: Tensor, key: Tensor, value: Tensor) -> tuple[Matmul, list[Work], Matmul]:
    heads, queries, keys, size = prod(query.shape[:-2]), query.shape[-2], key.shape[-2], _element(query)
    scores = heads * queries * keys
    reduction = Reduction(scores, heads * queries, size)
    return (
        Matmul(heads, queries, query.shape[-1], keys, size),
        [reduction, reduction, Sweep(scores, size, turns=9)],
        Matmul(heads, queries, keys, value.shape[-1], size),
    )


@_rule("_scaled_dot_product_flash_attention_for_cpu attention_with_dropout")
def _attention(out: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Work]:
    score, softmax, mix = _attention_passes(query, key, value)
    return [score, *softmax, mix]


@_rule("_scaled_dot_product_flash_attention_for_cpu_backward attention_with_dropout_backward")
def _attention_backward(out: Any, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Work]:
    score, softmax, mix = _attention_passes(query, key, value)
    transposed = Move(2 * score.groups * score.rows * score.columns * score.itemsize, transpose=True)
    return [score, score, *softmax, transposed, mix, mix, mix]


def _lookup(table: Tensor, selected: Tensor, indices: int, adds: bool = False) -> Lookup:
    width = max(1, selected.numel() // max(1, indices))
    return Lookup(max(1, table.numel() // width), width, max(1, indices), _element(table), adds)


def _index_count(indices: Any) -> int:
    return prod(torch.broadcast_shapes(*(index.shape for index in tensors_in(indices))))


@_rule(" ".join(operators.GATHERS))
def _gather_rows(out: Tensor, table: Tensor, *rest: Any) -> list[Work]:
    return [_lookup(table, out, _index_count(rest))]


@_rule("embedding_dense_backward")
def _embedding_backward(out: Tensor, gradient: Tensor, indices: Tensor, *_: Any) -> list[Work]:
    return [_sweep(out, turns=1), _lookup(out, gradient, indices.numel(), adds=True)]


@_rule("index_put _unsafe_index_put")
def _index_put(out: Tensor, table: Tensor, indices: Any, values: Tensor, *_: Any) -> list[Work]:
    if any(index.dtype == torch.bool for index in tensors_in(indices)):
        return [_sweep(out)]
    rows = prod(extent for extent, index in zip(table.shape, indices) if index is not None)
    return [Lookup(rows, table.numel() // rows, max(1, _index_count(indices)), _element(table))]


@_rule("index_add")
def _index_add(out: Tensor, table: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any) -> list[Work]:
    return [_lookup(table, source, index.numel(), adds=True)]


@_rule("sum_ranges")
def _sum_ranges(out: Tensor, terms: Tensor, *_: Any) -> list[Work]:
    return list(_reduce(out, terms))


@_rule("index_copy")
def _index_copy(out: Tensor, table: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any) -> list[Work]:
    return [_lookup(table, source, index.numel())]


@_rule("gather scatter scatter_add scatter_reduce")
def _gather_elements(out: Tensor, table: Tensor, dim: int, index: Tensor, *_: Any) -> list[Work]:
    """Each 1-D slice along `dim` is looked up separately, so the slices are spread like a table's columns."""
    rows, indices = (tensor.shape[dim] if tensor.dim() else 1 for tensor in (table, index))
    return [Lookup(rows, index.numel() // indices, indices, _element(table))]


@_rule("slice_scatter select_scatter diagonal_scatter as_strided_scatter")
def _overwrite_part(out: Tensor, base: Tensor, part: Tensor, *_: Any) -> list[Work]:
    return [Move(size_of(part))]


@_rule(
    """cat constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d repeat roll
    slice_backward select_backward nll_loss_backward
    _adaptive_avg_pool2d_backward pixel_shuffle im2col"""
)
def _copy(out: Tensor, *_: Any) -> list[Work]:
    return [Move(size_of(out))]


@_rule("interpolate interpolate_backward")
def _resize(out: Tensor, x: Tensor, size: Sequence[int], mode: str, *_: Any) -> list[Work]:
    """Elements move to where they are needed. Then each dimension's taps are weighted and summed."""
    larger = max(out, x, key=size_of)
    if mode in NEAREST_MODES:
        return [Move(size_of(out)), *[_sweep(x)] * (larger is not out)]
    return [Move(size_of(larger)), _sweep(larger, turns=len(size) * (4 if mode == "bicubic" else 2))]


@_rule("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
@_rule("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _fold_margins(out: Tensor, gradient: Tensor, *_: Any) -> list[Work]:
    return [Move(size_of(gradient)), _sweep(gradient)]


@_rule("ctc")
def _ctc(_: Any, log_probs: Tensor, targets: Tensor, *others: Any) -> list[Work]:
    """The labels' probabilities are looked up. Then each frame's states go to their neighbours, and are summed."""
    (frames, samples, classes), size = log_probs.shape, _element(log_probs)
    states = 2 * targets.shape[1] + 1
    step: list[Work] = [Move(2 * samples * states * size), Sweep(samples * states, size, turns=20)]
    return [Lookup(classes, frames * samples, states, size), *step * frames]


@_rule("ctc_backward")
def _ctc_backward(out: Tensor, start: Tensor, upstream: Tensor, losses: Tensor, _: Tensor, *others: Any) -> list[Work]:
    """It looks the labels up again, runs back through the frames, and adds to what it looked up."""
    work = list(_ctc(out, *others))
    return [*work, *(replace(step, adds=True) for step in work if isinstance(step, Lookup))]


@_rule("cumsum cumprod cummax cummin")
def _prefix(out: Any, x: Tensor, dim: int, *_: Any) -> list[Work]:
    return [Move(size_of(x)), _sweep(x)] * _halvings(x.shape[dim] if x.dim() else 1)


@_rule("sort topk")
def _sort(out: Sequence[Tensor], x: Tensor, *_: Any) -> list[Work]:
    """A bitonic network, along the dimension that `topk` shortened or else the last."""
    changed = [before for before, after in zip(x.shape, out[0].shape) if before != after]
    depth = _halvings((changed or x.shape or [1])[-1])
    return [Move(2 * size_of(x)), _sweep(x, turns=4)] * (depth * (depth + 1) // 2)


def _halvings(extent: int) -> int:
    return ceil(log2(extent))


@_rule("all_reduce")
def _all_reduce(out: Tensor, x: Tensor, reduction: str, members: Any, replicas: int) -> list[Work]:
    """Each shard goes round a ring of replicas to be summed, and again to be shared unless this is a reduce-scatter."""
    hops = (replicas - 1) * (2 if out.numel() == x.numel() else 1)
    return [_round_the_ring(size_of(x) // replicas, hops), _sweep(x)] if hops else []


@_rule("all_gather")
def _all_gather(out: Tensor, x: Tensor, members: Any, replicas: int) -> list[Work]:
    return [_round_the_ring(size_of(x), replicas - 1)]


def _round_the_ring(shard_bytes: int, hops: int) -> LinkCopy:
    """Links carry data both ways at once, so half of each shard goes in each direction."""
    return LinkCopy(shard_bytes * hops // 2, hops)
