"""PyTorch's own samples for each operator and module, as programs over plain tensors."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_unflatten

OPERATORS = {op.full_name: op for op in common_methods_invocations.op_db}
MODULES = {module.name: module for module in module_db}
DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "bool")
MODES = ("values", "strided", "gradients", "dynamic", "dynamic_gradients", "extremes", "extreme_gradients", "errors")
EXTREMES = (0.0, 1e-30, 0.5, 1.0, 2.0, 3.0, 100.0, 1e30, torch.inf, torch.nan)

# Some entries have thousands of samples, and making one takes a tenth as long as checking it.
CANDIDATES_PER_SAMPLE = 12

# Random operators come wrapped in a reseeding that Dynamo cannot trace.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclass(frozen=True)
class Case:
    """One entry of `op_db` or `module_db`, in one dtype, checked in one way."""

    name: str
    dtype: str = "float32"
    mode: str = "values"

    def __str__(self):
        return f"{self.name}-{self.dtype}-{self.mode}"

    @property
    def has_gradients(self):
        return self.mode.endswith("gradients")

    @property
    def is_dynamic(self):
        return self.mode.startswith("dynamic")

    @property
    def is_extreme(self):
        return self.mode.startswith("extreme")

    @property
    def applies(self):
        dtype = getattr(torch, self.dtype)
        if self.name in MODULES:
            return dtype in MODULES[self.name].dtypes and not self.is_extreme and self.mode != "errors"
        op = OPERATORS[self.name]
        if self.mode == "errors":
            return op.error_inputs_func is not None and dtype == torch.float32
        if self.is_extreme and not (isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) and dtype == torch.float32):
            return False
        if self.has_gradients:
            return op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
        return dtype in op.supported_dtypes("cpu")

    @property
    def is_uninitialized(self):
        return self.name in OPERATORS and OPERATORS[self.name].has_nondeterministic_output

    @property
    def needs_dynamo(self):
        """An operator's plain case goes through `torch.compile`. Most of its others need not repeat that."""
        return self.name in MODULES or self.is_dynamic or self == Case(self.name)

    def samples(self, count=0):
        """A seeded choice of `count` samples, or all of them."""
        torch.manual_seed(0)
        calls = self._module_calls() if self.name in MODULES else self._operator_calls()
        calls = list(islice(calls, count * CANDIDATES_PER_SAMPLE if count else None))
        if count and count < len(calls):
            calls = random.Random(str(self)).sample(calls, count)
        return [Sample(make(), args, kwargs, strided=self.mode == "strided") for make, args, kwargs in calls]

    def _operator_calls(self):
        # `op.sample_inputs` would first read the source of every frame on the stack, in search of a test's name.
        op = OPERATORS[self.name]
        if self.mode == "errors":
            samples = (error.sample_input for error in op.error_inputs_func(op, "cpu"))
        elif self.is_extreme:
            samples = [_extreme_sample(op)]
        else:
            samples = op.sample_inputs_func(op, "cpu", getattr(torch, self.dtype), self.has_gradients)
        return ((op.get_op, (sample.input, *sample.args), sample.kwargs) for sample in samples)

    def _module_calls(self):
        info, dtype, training = MODULES[self.name], getattr(torch, self.dtype), self.has_gradients

        def build(arguments):
            return info.module_cls(*arguments.args, **arguments.kwargs).to(dtype).train(training)

        for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=training, training=training):
            if call := sample.forward_input:
                yield functools.partial(build, sample.constructor_input), call.args, call.kwargs


class Sample(nn.Module):
    """One call. Its tensor arguments are `tensors`, and the rest are fixed."""

    def __init__(self, function: Callable, args, kwargs, strided):
        super().__init__()
        self.function = function
        leaves, self.structure = tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))
        self.positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.fixed = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.tensors = [_leaf(leaves[position], strided) for position in self.positions]
        if not isinstance(function, nn.Module) and "out" not in kwargs:  # which the backend must see, as a user's
            # Dynamo would spend longer on the Python around an operator than AOTAutograd does tracing through it.
            self._call = torch.compiler.allow_in_graph(lambda tensors: Sample._call(self, tensors))

    def forward(self, tensors):
        return self._call(tensors)

    def _call(self, tensors):
        leaves = list(self.fixed)
        for position, tensor in zip(self.positions, tensors):
            leaves[position] = tensor
        args, kwargs = tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


class Together(nn.ModuleList):
    """Several samples in one graph, which costs much less than a graph each."""

    def forward(self, *tensors):
        return [sample(own) for sample, own in zip(self, tensors)]


def _extreme_sample(op):
    """An elementwise operator on every one of `EXTREMES`, or on every pair."""
    values = torch.tensor([*EXTREMES, *(-value for value in EXTREMES)])
    if isinstance(op, BinaryUfuncInfo):
        return SampleInput(*(grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij")))
    usual = next(iter(op.sample_inputs_func(op, "cpu", torch.float32, False)))
    return SampleInput(values, args=usual.args, kwargs=usual.kwargs)


def _leaf(tensor, strided):
    data = tensor.detach()
    if strided and data.layout == torch.strided:
        data = noncontiguous_like(data)
    return data.requires_grad_(tensor.requires_grad)


def all_cases(names=None, dtypes=DTYPES, modes=MODES):
    cases = (Case(name, dtype, mode) for dtype in dtypes for mode in modes for name in names or [*OPERATORS, *MODULES])
    return [case for case in cases if case.applies]
