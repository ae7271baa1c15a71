"""Prefetching rows that are looked up by index, which no hardware prefetcher can foresee."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ipu_dynamo.codegen.loops.builder import CACHE_LINE, Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Load, index_minimum
from ipu_dynamo.codegen.loops.indices import Axis, Computed, Index, stride_along
from ipu_dynamo.codegen.loops.nodes import descendants, leaves_of, of_type, substitute

_STEPS_AHEAD = 32  # enough to cover the latency of memory


def prefetch_rows(
    k: Kernel, loads: Iterable[Load], at: Mapping[Axis, Index], stepping: Axis, along: Axis, length: int
) -> None:
    """Of each load that jumps to another row at every step, ask for `length` elements of a later one."""
    later = {**at, stepping: index_minimum(at[stepping] + _STEPS_AHEAD, stepping.extent - 1)}  # its index is read
    for load in loads:
        jumps = stepping in leaves_of(tuple(of_type(Computed, descendants(load.index))))
        if jumps and load.mask is None and stride_along(load.index, along) == 1:
            start = k.let(address_of(load.buffer, substitute(load.index, later)))
            for offset in range(0, length * load.buffer.dtype.itemsize, CACHE_LINE):
                k.call("prefetch", start + offset)
