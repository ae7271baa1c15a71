"""Grow a random program a statement at a time, running each eagerly to learn what may follow it.

A disagreement must mean a fault, never a difference in rounding. So the generator tracks which values are exact, and
only those are compared, rounded to integers or written in place.
"""

import random
import warnings

import torch

from tests.programs.program import GLOBALS, Program, names_in
from tests.programs.templates import ROUNDED, SHARP, SMOOTH, VIEWS, WRITES

FLOATS = [torch.float32] * 5 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int64, torch.int32, torch.uint8, torch.bool]
# Around each vector width, and with empty dimensions.
SIZES = [0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 7, 8, 9, 15, 16, 17, 33, 70]
MOST_ELEMENTS = 50_000


def generate(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Generator(seed).program()


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = {}
        self.rounded = set()

    def program(self):
        inputs, body, chance = {}, {}, self.random.random
        shape = self.random.choices(SIZES, k=self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))
        while torch.Size(shape).numel() > MOST_ELEMENTS:
            shape.pop()
        dtype = self.random.choice(DTYPES)
        for _ in range(self.random.randint(1, 3)):
            self._add_input(inputs, shape, dtype if chance() < 0.7 else self.random.choice(DTYPES))
        if chance() < 0.15:
            self._try(inputs, VIEWS)

        length = self.random.randint(2, 9)
        while len(body) < length:
            self._try(body, self.random.choices([VIEWS, SMOOTH, SHARP, ROUNDED, WRITES], [4, 6, 3, 1, 4])[0])
        read = {name for expression in body.values() for name in names_in(expression)}
        return Program(inputs, body, tuple(name for name in body if name not in read or chance() < 0.2))

    def _add_input(self, inputs, shape, dtype):
        chance = self.random.random
        if inputs and chance() < 0.4:
            shape = [1 if chance() < 0.3 else size for size in shape[self.random.randint(0, len(shape)) :]]
        layout = ""
        if len(shape) > 1 and chance() < 0.2:
            shape, layout = [*shape[:-2], shape[-1], shape[-2]], ".mT"
        elif shape and chance() < 0.2:
            shape, layout = [*shape[:-1], 2 * shape[-1] + 1], "[..., 1::2]"
        expression = f"data({self.random.randrange(1000)}, {shape}, {dtype}, special={chance() < 0.15}){layout}"
        self._define(inputs, expression, eval(expression, GLOBALS))

    def _try(self, statements, family):
        """Add a statement of this family, unless eager refuses it or its result would not be well defined."""
        # Arithmetic on rounded halves depends on whether intermediates are rounded too, which is the compiler's choice.
        usable = [
            name
            for name, value in self.values.items()
            if name not in self.rounded or (family in (VIEWS, SMOOTH) and value.dtype == torch.float32)
        ]
        a, b, c = self.random.choices(usable, weights=range(1, len(usable) + 1), k=3)
        if family is WRITES:
            if _overlaps_itself(self.values[a]):
                return
            b, c = (f"{name}.clone()" if self._share_memory(a, name) else name for name in (b, c))
        expression = self.random.choice(family).format(a=a, b=b, c=c, **self._fields(self.values[a]))
        operands = {name: self.values[name] for name in names_in(expression)}
        try:
            result = eval(expression, GLOBALS, {name: value.clone() for name, value in operands.items()})
            exact = family is not ROUNDED and not self.rounded & operands.keys()
            exact = exact and _is_exact(result, expression, operands)
            if result.numel() > MOST_ELEMENTS or (family is WRITES and not exact):
                return
            if self.rounded & operands.keys() and result.dtype != torch.float32:
                return
            name = self._define(statements, expression, eval(expression, GLOBALS, operands))
        except (RuntimeError, IndexError, TypeError, ValueError):
            return
        if not exact:
            self.rounded.add(name)

    def _define(self, statements, expression, value):
        name = f"v{len(self.values)}"
        statements[name], self.values[name] = expression, value
        return name

    def _share_memory(self, first, second):
        return self.values[first].untyped_storage().data_ptr() == self.values[second].untyped_storage().data_ptr()

    def _fields(self, tensor):
        pick, between, rank = self.random.choice, self.random.randint, tensor.dim()
        d, e = (self.random.randrange(max(rank, 1)) for _ in range(2))
        last = max(tensor.shape[d] - 1, 0) if rank else 0
        slices = [
            pick([":", "1:", ":-1", "::2", "1::3", "-2:", "1:3", "0", "None"]) for _ in range(between(1, rank + 1))
        ]
        return {
            "d": d - pick([0, rank]),
            "e": e,
            "permutation": self.random.sample(range(rank), rank),
            "reshaped": pick([[-1], [pick([2, 3, 4]), -1], [-1, pick([2, 3, 5])], list(reversed(tensor.shape))]),
            "slices": pick(["", "..., "]) + ", ".join(slices),
            "position": between(-last - 1, last),
            "indices": f"torch.tensor({[between(0, last) for _ in range(between(1, 4))]})",
            "small": between(1, 3),
            "step": between(2, 3),
            "shift": between(-2, 2),
            "number": pick([0, 1, 2, -1, 0.5, -1.5, 2.0]),
            "flag": pick([True, False]),
            "dtype": pick(DTYPES),
            "float_dtype": pick(FLOATS),
        }


def _is_exact(result, expression, operands):
    """Whether float64 gives the same, and the values are coarse enough for sums of them to be exact in any order."""
    if not result.is_floating_point():
        return True
    widened = {
        name: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for name, x in operands.items()
    }
    if not torch.allclose(result.double(), eval(expression, GLOBALS, widened).double(), 0, 0, equal_nan=True):
        return False
    finite = result.double().nan_to_num(0, 0, 0)
    return bool((finite.abs() < 256).all() and (finite * 16 % 1 == 0).all())


def _overlaps_itself(tensor):
    cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return cells.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()
