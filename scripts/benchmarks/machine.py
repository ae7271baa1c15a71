"""The machine's limits, measured by loops that do nothing else: fused multiply-adds, and reads from memory."""

import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from ipu_dynamo.device.memory import Block
from scripts.benchmarks.timing import interleave

FMA_TRIPS = 10_000_000
# Far larger than any last-level cache.
STREAM_BYTES = 1 << 30
# One sequential stream seldom saturates a core's prefetchers, so the best of these counts is taken.
STREAM_COUNTS = (1, 2, 4, 8)

INDEX = ir.IntType(64)


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    vector_bits: int

    @property
    def is_avx512_amd(self) -> bool:
        return self.vector_bits == 512 and "AMD" in self.cpu


class Probe(NamedTuple):
    """A call that does a known amount of work. It takes its turns with the contestants, as the limits drift too."""

    call: Callable[[], object]
    work: int


def describe() -> Machine:
    features = llvm.get_host_cpu_features()
    bits = 512 if features.get("avx512f") else 256 if features.get("avx") else 128
    return Machine(f"{_model_name()} ({llvm.get_host_cpu_name()})", torch.get_num_threads(), bits)


@functools.cache
def probes() -> dict[str, Probe]:
    """The work of "peak" is in floating-point operations, and that of "bandwidth" in bytes."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    threads, lanes = torch.get_num_threads(), describe().vector_bits // 32
    chains = 12 if lanes == 8 else 24  # Enough to fill the pipelines, few enough to stay in registers.
    length = STREAM_BYTES // 4 // threads // 1024 * 1024
    parts = Block(STREAM_BYTES).tensor(0, torch.float32, (threads, length), (length, 1)).fill_(1)
    reads = {str(n): _on_all_threads(_probe(lanes, n, True), parts, length // lanes // n) for n in STREAM_COUNTS}
    seconds = interleave(reads, rounds=3)
    multiply = _on_all_threads(_probe(lanes, chains, False), torch.zeros(threads, 4096), FMA_TRIPS)
    return {
        "peak": Probe(multiply, threads * FMA_TRIPS * chains * lanes * 2),
        "bandwidth": Probe(reads[min(seconds, key=seconds.get)], parts.nbytes),
    }


def _probe(lanes: int, chains: int, streaming: bool) -> ir.Module:
    """`probe(data, trips)`: independent chains of multiply-adds, each fed from its own part of `data` if streaming."""
    vector, module = ir.VectorType(ir.FloatType(), lanes), ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer(), INDEX]), "probe")
    data, trips = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(entry)
    factor, *seeds = (builder.load(builder.gep(data, [INDEX(i)]), align=4) for i in range(chains + 1))
    builder.branch(loop)

    builder.position_at_end(loop)
    trip, sums, totals = builder.phi(INDEX), [builder.phi(vector) for _ in seeds], []
    for chain, (total, seed) in enumerate(zip(sums, seeds)):
        term = factor
        if streaming:
            term = builder.load(builder.gep(data, [builder.add(trip, builder.mul(trips, INDEX(chain)))]), align=4)
        totals.append(builder.call(fma, [term, factor, total]))
        total.add_incoming(seed, entry)
        total.add_incoming(totals[-1], loop)
    next_trip = builder.add(trip, INDEX(1))
    trip.add_incoming(INDEX(0), entry)
    trip.add_incoming(next_trip, loop)
    builder.cbranch(builder.icmp_signed("<", next_trip, trips), loop, done)

    builder.position_at_end(done)
    for chain, total in enumerate(totals):
        builder.store(total, builder.gep(data, [INDEX(chains + 1 + chain)]), align=4)
    builder.ret_void()
    return module


def _on_all_threads(module: ir.Module, parts: torch.Tensor, trips: int) -> Callable[[], object]:
    """A call that runs the probe on every thread at once, each on its own row of `parts`."""
    target = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
    engine.finalize_object()
    signature, pool = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64), ThreadPoolExecutor(len(parts))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def run(number: int) -> None:
        if cores:  # or two threads that wake together may start on one core
            os.sched_setaffinity(0, {cores[number % len(cores)]})
        signature(engine.get_function_address("probe"))(parts[number].data_ptr(), trips)

    return lambda: list(pool.map(run, range(len(parts))))


def _model_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
