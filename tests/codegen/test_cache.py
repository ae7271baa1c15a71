import ctypes
import dataclasses
import gc
import multiprocessing
import os
import platform
import tempfile

import pytest
import torch

from ipu_dynamo.codegen import cache, code
from ipu_dynamo.codegen.llvm.emit import emit_module
from ipu_dynamo.codegen.llvm.objects import object_code
from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import function
from ipu_dynamo.codegen.target import Cpu, current_target
from ipu_dynamo.device.native.crews import replica_routine
from ipu_dynamo.device.native.leader import walk_routine
from ipu_dynamo.device.runner import entry_kernel, work_kernel
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.right import PanelFormat, edge_routine, splitting_routine
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.tile import multiply_routine
from ipu_dynamo.lowering.kernels.gemm.register_tile import TileShape, _dot_routine, _multiply_routine


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def answer(value=42, **changes):
    """Load and run a kernel. Returns whether its code had to be generated."""
    k = Kernel()
    k.store(k.pointer(k.parameter("out"), torch.int64), 0, value)
    gc.collect(0)
    before, out = code.statistics["generated"], torch.zeros((), dtype=torch.int64)
    loaded = code.load(k, dataclasses.replace(current_target(), **changes))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address)(out.data_ptr())
    assert out == value
    return code.statistics["generated"] > before


def test_a_warm_cache_generates_no_code():
    assert [answer(), answer(), answer(43)] == [True, False, True]


@pytest.mark.parametrize(
    "damage", [lambda e: b"", lambda e: e[:20], lambda e: e[:-1], lambda e: e[:99] + b"?" + e[100:]]
)
def test_a_damaged_entry_costs_one_recompile(damage):
    answer()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [answer(), answer()] == [True, False]


def test_another_kernels_entry_is_not_taken_for_this_one():
    answer(1), answer(2)
    first, second = cache.folder().iterdir()
    first.write_bytes(second.read_bytes())
    assert sorted([answer(1), answer(2)]) == [False, True]


def test_another_cpus_entry_is_left_alone():
    assert [answer(cpu="generic"), answer(), answer(cpu="generic"), answer()] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_processes_share_the_cache_even_when_they_write_at_once():
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=lambda: list(map(answer, range(10)))) for _ in range(2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert not any(map(answer, range(10)))
    assert len(list(cache.folder().iterdir())) == 10


def test_a_cache_whose_folder_cannot_be_made_costs_only_recompiles(tmp_path):
    (tmp_path / "ipu_dynamo").touch()
    assert [answer(), answer()] == [True, True]


def test_writing_keeps_the_cache_within_its_limit(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 10_000)
    for number in range(257):
        cache.write(f"{number % 256:02x}{number}", bytes(1000))
    assert 5_000 < sum(entry.stat().st_size for entry in cache.folder().iterdir()) <= 10_000


@pytest.mark.parametrize("failing", [(tempfile, "mkstemp"), (os, "replace")], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_costs_only_recompiles(monkeypatch, failing):
    def refuse(*args, **kwargs):
        raise OSError

    monkeypatch.setattr(*failing, refuse)
    assert [answer(), answer()] == [True, True]
    assert not list(cache.folder().iterdir())


def test_the_cache_is_private_and_unused_if_others_can_write_to_it():
    answer()
    assert cache.folder().stat().st_mode & 0o077 == 0
    cache.folder().chmod(0o777)
    assert answer()


def test_trimming_keeps_the_most_recently_used():
    for age, value in enumerate((1, 2, 3)):
        known = set(cache.folder().iterdir())
        answer(value)
        (entry,) = set(cache.folder().iterdir()) - known
        os.utime(entry, (age, age))
    answer(1)
    cache.trim(cache.folder(), 2 * entry.stat().st_size)
    assert [answer(1), answer(3), answer(2)] == [False, False, True]


def mixed_types(lanes):
    k = Kernel()
    dtypes = torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.bool
    buffers = [k.pointer(k.parameter(str(number)), dtype) for number, dtype in enumerate(dtypes)]
    for position, _ in k.vector_loop(k.parameter("count"), lanes):
        for target in buffers:
            k.store(
                target, position, function("tanh", sum(x[position].to(target.dtype).to(torch.float32) for x in buffers))
            )
    return k


@pytest.mark.parametrize(
    "target",
    [
        Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "", 128, 32),
        Cpu("x86_64-unknown-linux-gnu", "znver4", "", 512, 32),
    ],
    ids=["neon", "avx512"],
)
def test_kernels_compile_for_other_cpus_and_need_no_runtime_library(target):
    shape = TileShape(4, 4, target.lanes())
    routines = (
        _multiply_routine(shape, torch.float32, torch.float16, True, True, (4, 3, 2, 1)),
        _dot_routine(shape, *[torch.float32] * 2, (4, 1)),
    )
    runner = work_kernel(), entry_kernel(), walk_routine(), replica_routine()
    for kernel in (*routines, mixed_types(target.lanes()), *runner):
        object_file = object_code(emit_module(kernel, target, link=lambda routine: f"routine{id(routine)}"), target)
        assert object_file[18] == (0xB7 if target.triple.startswith("aarch64") else 0x3E)  # ELF's machine field
        assert not any(name in object_file for name in (b"__trunc", b"__extend", b"__aarch64_", b"__gnu_"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the machine's own assembler is loaded")
def test_the_matrix_units_routines_compile_on_any_x86():
    target = Cpu("x86_64-unknown-linux-gnu", "sapphirerapids", "", 512, 32, has_matrix_unit=True)
    form = PanelFormat(torch.float32, 3, is_transposed=True)
    multiply = multiply_routine.__wrapped__(form)  # not the remembered one, which other tests emulate
    for routine in (multiply, splitting_routine(form), edge_routine(form)):
        assert object_code(emit_module(routine, target, link=lambda _: "routine"), target).startswith(b"\x7fELF")
