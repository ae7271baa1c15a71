"""A compiled graph as a function: it reads the caller's tensors where they are, and returns fresh ones."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipu_dynamo.device.counters import Traffic
from ipu_dynamo.device.limits import out_of_memory, require_memory
from ipu_dynamo.device.loaded import LoadedProgram
from ipu_dynamo.device.memory import WORTH_HUGE_PAGES, prefer_huge_pages
from ipu_dynamo.device.plain import as_plain, is_plain, span
from ipu_dynamo.device.weights import Weight
from ipu_dynamo.ir.formulas import REMEMBERED_SHAPES, as_tuple, evaluator
from ipu_dynamo.ir.program import Alias, Allocation, Formula, Interface, Program
from ipu_dynamo.torch_internals import assert_size_stride, empty_strided, reinterpret

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Sized(NamedTuple):
    """Everything about a call that follows from its run-time sizes."""

    sizes: tuple[int, ...]
    inputs: tuple[Layout, ...]
    allocations: tuple[Layout, ...]
    outputs: tuple[Any, ...]  # for an Alias, None or its (shape, strides, dtype, offset)
    large: tuple[tuple[int, int], ...]  # the position and bytes of each allocation that is worth huge pages
    traffic: Callable[[Any], list[Traffic]]


def _layout(allocation: Allocation, *more: object) -> str:
    return as_tuple((as_tuple(allocation.shape), as_tuple(allocation.strides), allocation.dtype, *more))


def _output(output: object) -> str:
    if isinstance(output, Alias):
        return "None" if output.view is None else _layout(output.view, output.offset)
    return output.text if isinstance(output, Formula) else "None"


def _results(interface: Interface) -> str:
    """The source of the list that a call returns."""
    sharers = Counter(output.base for output in interface.outputs if isinstance(output, Alias) and not output.of_input)

    def result(number: int, output: object) -> str:
        if not isinstance(output, Alias):
            return f"{'outputs' if isinstance(output, Formula) else 'constants'}[{number}]"
        base = f"args[{output.base}]" if output.of_input else f"out{output.base}"
        if output.view is None:
            return base
        if output.of_input or sharers[output.base] > 1 or output.view.dtype != interface.allocations[output.base].dtype:
            return f"view({base}, *outputs[{number}])"
        # Autograd need not know of a base that nobody else can see, and would detach such a view to save it.
        return f"reinterpret({base}, outputs[{number}][0], outputs[{number}][1], outputs[{number}][3])"

    return f"[{', '.join(starmap(result, enumerate(interface.outputs)))}]"


# Written out for each graph. A kernel leaves Python's own code out of the caches, so every frame and loop is dear.
_CALL = """
def call(*args):
    sizes, inputs, layouts, outputs, large, traffic = {sized}
    try:
        {allocated} = {allocations}
    except RuntimeError as error:
        raise refusal(layouts) from error
    for number, size in large:
        prefer_huge_pages({allocated}[number].data_ptr(), size)
    if {is_unguarded}:
        args = conformed(args, inputs)
    addresses = {addresses}
    if 0 in addresses:  # Dynamo lets in tensors that have no memory, such as the all-zero gradient of `sgn`.
        args = conformed(args, inputs)
        addresses = {addresses}
    run(addresses, sizes, {seed}, traffic)
    return {results}
"""


def _caller(loaded: LoadedProgram, interface: Interface, is_unguarded: bool) -> Callable[..., list[Any]]:
    program = loaded.program
    layouts = (as_tuple(map(_layout, each)) for each in (interface.inputs.values(), interface.allocations))
    evaluate = evaluator(program, *layouts, as_tuple(map(_output, interface.outputs)))
    sized = functools.lru_cache(REMEMBERED_SHAPES)(lambda *values: _sized(interface, *evaluate(*values)))
    allocated = [f"out{number}" for number in range(len(interface.allocations))]
    tensors = [*(f"args[{number}]" for number in interface.inputs), *allocated]
    source = _CALL.format(
        sized=f"sized({', '.join(interface.symbols)})" if program.symbols else "sized",
        allocated=as_tuple(allocated),
        allocations=as_tuple(f"empty_strided(*layouts[{number}])" for number in range(len(allocated))),
        is_unguarded=is_unguarded,
        addresses=as_tuple(f"{tensor}.data_ptr()" for tensor in tensors),
        seed="new_seed()" if program.is_random else 0,
        results=_results(interface),
    )
    names: dict[str, Any] = {
        "conformed": functools.partial(_conformed, tuple(interface.inputs)),
        "constants": interface.outputs,
        "empty_strided": empty_strided,
        "new_seed": _new_seed,
        "prefer_huge_pages": prefer_huge_pages,
        "refusal": _refusal,
        "reinterpret": reinterpret,
        "run": loaded.call,
        "sized": sized if program.symbols else tuple(sized()),
        "view": _view,
    }
    exec(source, names)
    return names.pop("call")  # which leaves no cycle to keep the program alive


class DeviceFunction:
    """Called with a list of arguments that it empties, as AOT autograd's boxed convention has it, or by `call`."""

    def __init__(
        self,
        program: Program,
        interface: Interface,
        source: Callable[[], object],
        is_unguarded: bool = False,
        weights: Mapping[str, Weight] = {},
    ) -> None:
        self.program, self.interface, self._is_unguarded = program, interface, is_unguarded
        self._boxed_call = True  # on the instance, from where PyTorch's wrappers copy it
        self._loaded = LoadedProgram(program, source, weights)
        self.call = _caller(self._loaded, interface, is_unguarded)

    def __reduce__(self) -> tuple:
        """For a function without weights. A `FrozenFunction` has one for each set of them, and pickles none."""
        return type(self), (self.program, self.interface, self._loaded.source, self._is_unguarded)

    def __call__(self, args: list[Any]) -> list[Any]:
        results = self.call(*args)
        args.clear()
        return results


def _conformed(passed: Sequence[int], given: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    """The arguments as the kernels expect them. Autograd and hooks hand a backward graph tensors of any kind."""
    args = list(given)
    for number, (shape, strides, dtype) in zip(passed, layouts):
        if not (is_plain(args[number]) and args[number].data_ptr()):
            args[number] = as_plain(args[number])
        try:
            assert_size_stride(args[number], shape, strides)
            if args[number].dtype is dtype:
                continue
        except AssertionError:
            pass
        whole = tuple(slice(None) if stride else slice(1) for stride in strides)
        original, args[number] = args[number], torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        args[number][whole].copy_(original.expand(shape)[whole])
    return args


def _new_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _refusal(allocations: Sequence[Layout]) -> Exception:
    return out_of_memory(sum(map(_bytes, allocations)), "the system refused it")


def _traffic(
    interface: Interface, layouts: Sequence[Layout], allocations: Sequence[Layout], _: object
) -> list[Traffic]:
    inputs = dict(zip(interface.inputs, layouts))
    moves = [(f"input {number}", True, layout) for number, layout in inputs.items()]
    moves += [(f"output {number}", False, layout) for number, layout in enumerate(allocations)]
    moves += [(f"input {number}", False, inputs[number]) for number in interface.written if number in inputs]
    return [Traffic(name, to_device, 1, _bytes(layout)) for name, to_device, layout in moves]


def _bytes(layout: Layout) -> int:
    return math.prod(layout[0]) * layout[2].itemsize


def _sized(interface: Interface, sizes: tuple, inputs: tuple, allocations: tuple, outputs: tuple) -> _Sized:
    allocated = [span(shape, strides) * dtype.itemsize for shape, strides, dtype in allocations]
    require_memory(sizes[0] + sum(allocated))
    large = tuple((number, size) for number, size in enumerate(allocated) if size >= WORTH_HUGE_PAGES)
    return _Sized(
        sizes, inputs, allocations, outputs, large, functools.partial(_traffic, interface, inputs, allocations)
    )


def _view(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, offset: int) -> Tensor:
    if dtype is base.dtype:
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    start = base.storage_offset() * base.itemsize // dtype.itemsize + offset
    return torch.empty(0, dtype=dtype, device="cpu").set_(base.untyped_storage(), start, shape, strides)
