"""The machine's limits, measured by loops that do nothing else: fused multiply-adds, and reads from memory."""

import ctypes
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch
from llvmlite import ir

FMA_TRIPS = 20_000_000
# Far larger than any last-level cache.
STREAM_BYTES = 1 << 30
# One sequential stream seldom saturates a core's prefetchers, so the best of these counts is taken.
STREAM_COUNTS = (1, 2, 4, 8)
ATTEMPTS = 4

INDEX = ir.IntType(64)


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    vector_bits: int
    flops_per_second: float
    bytes_per_second: float

    @property
    def is_avx512_amd(self) -> bool:
        return self.vector_bits == 512 and "AMD" in self.cpu


def measure() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features, threads = llvm.get_host_cpu_features(), torch.get_num_threads()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    chains = 12 if lanes == 8 else 24  # Enough to fill the pipelines, few enough to stay in registers.

    parts = torch.ones(threads, STREAM_BYTES // 4 // threads // 1024 * 1024)
    flops = threads * FMA_TRIPS * chains * lanes * 2 / _fastest(_probe(lanes, chains, False), parts, FMA_TRIPS)
    reads = min(_fastest(_probe(lanes, n, True), parts, parts.shape[1] // lanes // n) for n in STREAM_COUNTS)
    return Machine(f"{_model_name()} ({llvm.get_host_cpu_name()})", threads, lanes * 32, flops, parts.nbytes / reads)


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


def _fastest(module: ir.Module, parts: torch.Tensor, trips: int) -> float:
    """The best time for all threads to run the probe at once, each on its own row of `parts`."""
    target = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
    engine.finalize_object()
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("probe"))
    times = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(ATTEMPTS):
            start = time.perf_counter()
            list(pool.map(lambda part: probe(part.data_ptr(), trips), parts))
            times.append(time.perf_counter() - start)
    return min(times)


def _model_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
