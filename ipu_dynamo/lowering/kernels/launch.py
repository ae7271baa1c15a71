"""Turn a piece of work into machine code that the runner can call, compiling each distinct kernel once."""

from dataclasses import dataclass, replace

import torch

from ipu_dynamo.codegen.code import Code, Loader
from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer
from ipu_dynamo.codegen.loops.indices import Index, Literal, Symbol
from ipu_dynamo.codegen.loops.nodes import descendants, of_type, substitute
from ipu_dynamo.lowering.tasks import KernelWork

Argument = Buffer | Literal | Symbol


@dataclass(frozen=True)
class CompiledKernel:
    code: Code
    sizes: tuple[Symbol, ...]  # passed after the buffers and literals
    tiles: Index
    scratch_bytes: Index


class KernelCompiler:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._compiled: dict[tuple[KernelWork, int], CompiledKernel] = {}

    def compile(self, work: KernelWork, threads: int) -> tuple[CompiledKernel, list[Argument]]:
        """The kernel and its arguments. Work that differs only in its buffers and literals gets the same kernel."""
        renamed: dict[Buffer | Literal, Buffer | Symbol] = {}
        for leaf in descendants(work):
            if isinstance(leaf, Buffer):
                renamed[leaf] = Buffer(f"b{len(renamed)}", leaf.dtype)
            elif isinstance(leaf, Literal):
                renamed[leaf] = Symbol(f"c{len(renamed)}", 0, None)
        general = substitute(work, renamed)
        in_memory = general.buffers() | set(of_type(Symbol, renamed.values()))
        if (general, threads) not in self._compiled:
            names = [name for name in renamed.values() if name in in_memory]
            self._compiled[general, threads] = self._generate(general, names, threads)
        kernel = self._compiled[general, threads]
        return kernel, [*(leaf for leaf, name in renamed.items() if name in in_memory), *kernel.sizes]

    def _generate(self, work: KernelWork, names: list[Buffer | Symbol], threads: int) -> CompiledKernel:
        sizes = tuple(size for size in of_type(Symbol, descendants(work, inside_leaves=True)) if size not in names)
        k = Kernel()
        operands, registers = (k.pointer(k.parameter(name), torch.int64) for name in ("operands", "registers"))
        first, last, k.scratch_base = map(k.parameter, ("first", "last", "scratch"))
        k.status = k.pointer(k.parameter("status"), torch.int64, changing=True)
        for number, name in enumerate((*names, *sizes)):
            k.bind(name, registers[k.read(operands[2 * number])] + operands[2 * number + 1])
        with k.loop(last, first) as tile:
            tiles = work.emit(k, tile, replace(self._loader.target, threads=threads))
        return CompiledKernel(self._loader.add(k), sizes, tiles, k.scratch_bytes)
