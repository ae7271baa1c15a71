"""Compile kernels and load them into the process."""

import ctypes
import ctypes.util
import functools
import hashlib
import os
import re
import threading
from collections import Counter
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from ipu_dynamo import debug
from ipu_dynamo.errors import CompileError
from ipu_dynamo.lowering.llvm import cache
from ipu_dynamo.lowering.llvm.emit import ENTRY, emit_module
from ipu_dynamo.lowering.llvm.target import Target
from ipu_dynamo.lowering.loops.builder import Kernel

# One thread compiles at a time. A fork waits for it, or the child would inherit llvmlite's own lock held.
COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)

statistics: Counter[str] = Counter()  # how many kernels were "generated", and how many "read" from the disk cache

_loaded: WeakValueDictionary[str, "Code"] = WeakValueDictionary()
_routines: dict[tuple[Kernel, Target], "Code"] = {}  # few, shared by all kernels, and kept for good
_OUTSIDE_FUNCTION = re.compile(r"^declare \w+ @(\w+)\(", re.MULTILINE)


class Code:
    """Machine code in memory, freed with this object."""

    def __init__(self, key: str, object_file: bytes, target: Target) -> None:
        self.symbol = f"ipu_{key[:32]}"
        # An engine owns its machine, and uses it only to compile modules, of which it gets none.
        machine = llvm.Target.from_triple(target.triple).create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, **_addressing(triple))


def _addressing(triple: str) -> dict[str, str]:
    """On x86 the loader may map code and constants too far apart for an offset. On Arm llvmlite maps them together."""
    if triple.startswith("x86_64"):
        return {"reloc": "static", "codemodel": "large"}
    return {"reloc": "pic", "codemodel": "small"}


@functools.cache
def _pass_builder(machine: llvm.TargetMachine) -> llvm.PassBuilder:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))


def optimized_module(text: str, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    machine = _machine(target.triple, target.cpu, target.features)
    # A context never frees its constants and types, so each module gets its own.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, _pass_builder(machine))
    return module, machine


def object_code(text: str, target: Target) -> bytes:
    module, machine = optimized_module(text, target)
    with module:
        return machine.emit_object(module)


@functools.cache
def _provide(name: str) -> None:
    """Make a C math function known to the loader, for which a missing symbol is fatal."""
    try:
        function = getattr(ctypes.CDLL(None), name)
    except AttributeError:
        raise CompileError(f"A kernel needs the C function {name}, which this system does not have.") from None
    llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def _link(routine: Kernel, target: Target) -> str:
    if (routine, target) not in _routines:
        code = _routines[routine, target] = load(routine, target)
        llvm.add_symbol(code.symbol, code.address)
    return _routines[routine, target].symbol


def load(kernel: Kernel, target: Target) -> Code:
    """The kernel's machine code: from memory, from the disk cache, or newly generated."""
    with COMPILING:
        text = emit_module(kernel, target, lambda routine: _link(routine, target))
        debug.show("loops", lambda: str(kernel))
        debug.show("llvm", lambda: text)
        identity = (
            llvmlite.__version__,
            target.triple,
            target.cpu,
            target.features,
            str(_addressing(target.triple)),
            text,
        )
        key = hashlib.sha256("\n".join(identity).encode()).hexdigest()
        code = _loaded.get(key)
        if code is not None:
            return code
        _machine(target.triple, target.cpu, target.features)
        for name in _OUTSIDE_FUNCTION.findall(text):
            if not name.startswith("ipu_"):
                _provide(name)
        object_file = cache.read(key)
        statistics["generated" if object_file is None else "read"] += 1
        if object_file is None:
            object_file = object_code(text, target)
            cache.write(key, object_file)
        code = _loaded[key] = Code(key, object_file, target)
        return code
