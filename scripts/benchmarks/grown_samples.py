"""PyTorch's samples of an operator have a few dozen elements. This grows one to the size that models use.

Equal extents grow alike, which keeps the arguments consistent, and eager PyTorch says whether they still are.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

ELEMENTS = 800_000  # in the largest argument or result
FACTORS = [1, *(step << power for power in range(20) for step in (2, 3))]
CANDIDATES = 60  # some operators have thousands of samples
SMALL = 3  # extents up to this are usually windows, coordinates or colours, and grow only if nothing else can
SLOW_SECONDS = 0.05  # a sample that takes eager this long is large enough
MOST_CHOICES = 12  # of which extents to grow


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.function, *tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def only_views(self, result: Any) -> bool:
        """Whether every tensor of the result is in an argument's memory, and no argument is ever written to."""
        memory = {x.untyped_storage().data_ptr() for x in self.tensors}
        shared = [x.untyped_storage().data_ptr() in memory for x in tensors_in(result)]
        versions = [x._version for x in self.tensors]
        return bool(shared) and all(shared) and (self(), versions)[1] == [x._version for x in self.tensors]

    def __str__(self) -> str:
        shown = self.map_tensors(lambda x: "x".join(map(str, x.shape)) or "scalar")
        arguments = [*map(str, shown.args), *(f"{name}={value}" for name, value in shown.kwargs.items())]
        return ", ".join(arguments).replace("'", "")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def samples_of(op: Any) -> list[Call]:
    """An `OpInfo`'s dense float32 samples: first those that compute something, and of those the largest."""
    torch.manual_seed(0)
    ranked = []
    for sample in itertools.islice(op.sample_inputs_func(op, "cpu", torch.float32, False), CANDIDATES):
        call = Call(op.get_op(), (sample.input, *sample.args), sample.kwargs)
        try:
            result = call()
        except Exception:  # a few are for other devices
            continue
        sizes = [x.numel() for x in call.tensors + tensors_in(result)]
        if 0 not in sizes and all(x.layout == torch.strided for x in call.tensors + tensors_in(result)):
            ranked.append(((call.only_views(result), -sum(x.numel() for x in call.tensors), -sum(sizes)), call))
    return [call for _, call in sorted(ranked, key=lambda pair: pair[0])]


def grown(sample: Call) -> Call | None:
    """The sample at a realistic size, by the first way of growing it that eager accepts."""
    if sample.kwargs.get("unsafe"):  # eager would trust the grown indices, and crash
        return None
    results = tensors_in(sample())
    for growth in _growths(sample, [x.shape for x in sample.tensors + results]):
        if call := _large_enough(sample, growth):
            return call
    return None


@dataclass(frozen=True)
class _Growth:
    """Which extents of tensors are multiplied, and which numbers in the arguments that are sizes."""

    extents: Collection[int]
    numbers: Collection[int]
    shapes: Collection[torch.Size]  # of the sample's tensors and results
    factor: int = 1

    def __call__(self, sample: Call) -> Call:
        kwargs = {name: self._argument(value) for name, value in sample.kwargs.items()}
        return Call(sample.function, tuple(map(self._argument, sample.args)), kwargs)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple) and tensors_in(value):
            return type(value)(map(self._argument, value))
        if isinstance(value, list | tuple) and any(_ends_with(shape, value) for shape in self.shapes):
            return type(value)([n * self.factor if n in self.numbers else n for n in value])
        is_size = type(value) is int and value > SMALL and any(value in shape for shape in self.shapes)
        return value * self.factor if is_size and value in self.numbers else value

    def _tensor(self, x: Tensor) -> Tensor:
        shape = [n * self.factor if n in self.extents else n for n in x.shape]
        if shape == list(x.shape):
            return x.clone()
        count, values = torch.Size(shape).numel(), x.flatten()
        finite = values[values.isfinite()]
        if x.is_floating_point() and (finite.frac().any() or len(finite.unique()) > SMALL):
            # No two are equal, since ties leave the results of sorts open.
            spread = torch.linspace(float(finite.min()), float(finite.max()), count, dtype=x.dtype)
            return spread[torch.randperm(count)].view(shape)
        if x.dtype == torch.int64 and values.min() >= 0 and (above := [n for n in self.extents if n > values.max()]):
            limit = min(above) * self.factor  # of the dimension that these seem to index
            return (torch.randperm(max(count, limit)) % limit)[:count].view(shape)
        return values[torch.randint(len(values), shape)]  # masks, labels and the like


def _ends_with(shape: torch.Size, sizes: Any) -> bool:
    return 0 < len(sizes) <= len(shape) and all(n is None or n == m for n, m in zip(sizes[::-1], shape[::-1]))


def _growths(sample: Call, shapes: list[torch.Size]) -> Iterator[_Growth]:
    every = sorted({n for shape in shapes for n in shape if n > 1}, reverse=True)
    own = [n for n in every if any(n in x.shape for x in sample.tensors)]
    choices = [chosen for count in range(len(own), 0, -1) for chosen in itertools.combinations(own, count)]
    choices.sort(key=lambda chosen: min(chosen) <= SMALL)
    for extents in [*choices[:MOST_CHOICES], ()]:
        for numbers in dict.fromkeys([tuple(every), extents, ()]):
            yield _Growth(extents, numbers, shapes)


def _large_enough(sample: Call, growth: _Growth) -> Call | None:
    elements = 0
    for factor in FACTORS:
        torch.manual_seed(0)
        try:
            call, start = replace(growth, factor=factor)(sample), time.thread_time()
            result = call()
        except Exception:
            return None
        seconds = time.thread_time() - start
        before, elements = elements, max((x.numel() for x in call.tensors + tensors_in(result)), default=0)
        if elements <= before:
            return None
        if elements >= ELEMENTS or seconds >= SLOW_SECONDS:
            return call
    return None
