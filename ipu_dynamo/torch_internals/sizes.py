"""Symbolic sizes: their expressions, hints and guards."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
)

from ipu_dynamo.locks import fork_safe_lock

require = torch._check  # raises if a condition on sizes is false, now or when the data tell


@functools.lru_cache(1024, typed=True)
def python_text(expression: Any) -> str:
    """A symbolic size as Python source."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def size_formula(size: Any) -> str:
    """The same, of a `SymInt`, `SymFloat` or `SymBool`."""
    return python_text(size.node.expr)


def with_exact_quotients(expression: Any) -> Any:
    """PyTorch leaves `s**2 // s` as it is, which a reshape gives where two dimensions share a symbol."""
    from torch.utils._sympy.functions import FloorDiv

    return expression.replace(FloorDiv, lambda a, b: a / b if (a / b).is_integer else FloorDiv(a, b))


def is_surely(condition: Any) -> bool:
    """Whether a condition on sizes holds for all their values. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def data_dependent_sizes(value: Any) -> set[Any]:
    """The symbols in a traced tensor or size whose values only the data will tell."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if isinstance(value, FakeTensor) and not value._has_symbolic_sizes_strides:
        return set()
    return set(free_unbacked_symbols(value))


def asks_about_data(error: Exception) -> bool:
    """Whether traced code raised it by testing such a size."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def traced_size(size: Any) -> int | None:
    """A symbolic size's value when its graph was traced, unless it depends on data. It adds no guard."""
    return size.node.hint


def size_hint(size: Any) -> int:
    """A size's value when its graph was traced, or a guess. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import optimization_hint

    return optimization_hint(size)


def size_key(size: Any) -> Any:
    """Equal for sizes that are written alike. Comparing them adds no guard."""
    return size if type(size) is int else (type(size), size.node._expr)


def is_ragged_size(value: Any) -> bool:
    """Whether it stands for the lengths of a jagged tensor's rows, and is no number."""
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


def shape_environment(values: Iterable[Any]) -> Any:
    """What PyTorch knows of the symbolic sizes among these values and in their shapes, if there are any."""
    shapes = (value.shape if isinstance(value, torch.Tensor) else (value,) for value in values)
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt | torch.SymFloat))
    return next((size.node.shape_env for size in sizes), None)


def size_values(symbols: Sequence[torch.SymInt], values: Sequence[int]) -> Callable[[Any], Any]:
    """A function that gives any symbolic number's value when the symbols have these. It passes all else through."""
    known = {symbol.node._expr: value for symbol, value in zip(symbols, values, strict=True)}
    evaluated = functools.cache(lambda expression: expression.subs(known))

    def value_of(number: Any) -> Any:
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
        return number.node.pytype(evaluated(number.node.expr)) if is_symbolic else number

    return value_of


def symbolic_sizes(examples: Sequence[int]) -> tuple[Any, ...]:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    # An op whose shape or Python value depends on data raises, as it does with fixed sizes.
    environment = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    symbols = []
    for number, example in enumerate(examples):
        source = ConstantSource(f"size{number}")
        symbol = environment.create_symbol(example, source, DimDynamic.DYNAMIC)
        symbols.append(environment.create_symintnode(symbol, hint=example, source=source))
    return tuple(symbols)


def own_symbol(size: torch.SymInt) -> Any:
    """The SymPy symbol that it was made as, even if it has since been found equal to something else."""
    return size.node._expr


def assumptions_about(sizes: Sequence[torch.SymInt]) -> list[Any]:
    """SymPy conditions that tracing has relied on."""
    import sympy

    environment, symbols = sizes[0].node.shape_env, list(map(own_symbol, sizes))
    facts = [guard.expr for guard in environment.guards]
    facts += [each.expr for asserted in environment.deferred_runtime_asserts.values() for each in asserted]
    for symbol in symbols:
        bounds, same = environment.var_to_range[symbol], environment.replace(symbol)
        facts += [symbol >= bounds.lower, sympy.Eq(symbol, same, evaluate=False) if same != symbol else sympy.true]
        facts += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
    return [fact for fact in facts if fact.free_symbols and fact.free_symbols <= set(symbols)]


class _RememberedSizes:
    """While any thread traces with run-time sizes, SymPy's answers are kept. Other traces pass straight through.

    Torch works every stride out afresh for every op, and records each step as a node: four fifths of a trace's time.
    """

    ARITHMETIC = ("add", "sub", "mul", "floordiv", "int_floordiv", "mod", "sym_max", "sym_min", "sym_and", "sym_or")
    COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
    DECISIONS = ("guard_bool", "guard_or_false", "guard_or_true", "statically_known_true", "expect_true")

    def __init__(self) -> None:
        self._answers: dict[Any, dict] = {}  # for each shape environment
        self._originals: dict[str, Callable] = {}
        self._lock = fork_safe_lock()

    @contextmanager
    def of(self, environment: Any) -> Iterator[None]:
        from torch.fx.experimental.sym_node import SymNode

        with self._lock:
            if not self._answers:
                self._originals = {
                    name: getattr(SymNode, name) for name in self.ARITHMETIC + self.COMPARISONS + self.DECISIONS
                }
                for name, method in self._originals.items():
                    setattr(SymNode, name, self._remembering(name, method))
            self._answers[id(environment)] = {}
        try:
            yield
        finally:
            with self._lock:
                self._answers.pop(id(environment), None)
                for name, method in () if self._answers else self._originals.items():
                    setattr(SymNode, name, method)

    def _remembering(self, name: str, method: Callable) -> Callable:
        def remembered(node: Any, *args: Any) -> Any:
            answers = self._answers.get(id(node.shape_env))
            if answers is None or node.pytype is float or not node.has_hint():
                return method(node, *args)
            if name in self.DECISIONS:
                key: tuple = name, node._expr, node.shape_env._suppress_guards_tls()
            else:  # A result is known to the graph only if it was made while ops were being recorded.
                key = name, node._expr, args[0]._expr, args[0].pytype, torch._C._get_dispatch_mode(_RECORDING)
            if key not in answers:
                answers[key] = method(node, *args)
            return answers[key]

        return remembered


_RECORDING = torch._C._TorchDispatchModeKey.PROXY
remembering_sizes = _RememberedSizes().of


def tracing_shape_environment() -> Any:
    """Of the graph that Dynamo is compiling. Under DDP's optimizer there is none to rely on."""
    context = TracingContext.try_get()
    return (
        None if context is None or context.fakify_first_call or not context.fake_mode else context.fake_mode.shape_env
    )


def size_facts(environment: Any) -> object:
    """All that is known of the symbolic sizes, and their values in the call that is being compiled."""
    if environment is None:
        return None
    asserted = [each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts]
    guards = [guard.expr for guard in environment.guards]
    return repr((environment.backed_var_to_val, environment.var_to_range, environment.replacements, guards, asserted))


class SizeGuards:
    """The guards on symbolic sizes that are added from now on."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._first = environment, len(environment.guards)
        self._symbols = list(environment.backed_var_to_val)

    def added(self) -> tuple[list, list] | None:
        """With what they imply. None if they speak of sizes that another process would not have."""
        guards = [guard.expr for guard in self._environment.guards[self._first :]]
        return (guards, self._implied()) if all(each.free_symbols <= set(self._symbols) for each in guards) else None

    def replay(self, added: tuple[list, list]) -> bool:
        """Add them, and say whether the sizes are now as narrowly known as they were then."""
        return all(map(self._environment.evaluate_expr, added[0])) and self._implied() == added[1]

    def _implied(self) -> list:
        return [(self._environment.var_to_range[each], self._environment.replace(each)) for each in self._symbols]


def describe_size(size: Any) -> tuple | None:
    """What `restore_size` needs. None if its value depends on data."""
    node = size.node
    if node.hint is None or node.is_nested_int():
        return None
    values, ranges = node.shape_env.backed_var_to_val, node.shape_env.var_to_range
    symbols = sorted(node.expr.free_symbols, key=lambda symbol: symbol.name)
    return type(size), node.expr, node.pytype, node.hint, [(each, values[each], ranges[each]) for each in symbols]


def restore_size(description: tuple, mode: FakeTensorMode) -> Any:
    from torch.fx.experimental.sym_node import SymNode

    kind, expression, python_type, hint, symbols = description
    environment: Any = mode.shape_env
    for symbol, value, bounds in symbols:
        environment.backed_var_to_val.setdefault(symbol, value)
        environment.var_to_range.setdefault(symbol, bounds)
    return kind(SymNode(expression, environment, python_type, hint))
