"""Expressions, indices and memory accesses as LLVM instructions."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ipu_dynamo.codegen.llvm.arithmetic import emit_operation
from ipu_dynamo.codegen.llvm.function import (
    Function,
    Value,
    constant_value,
    element_type,
    integer,
    integers,
    mangled,
    vector_type,
)
from ipu_dynamo.codegen.llvm.patterns import Pattern, pattern_of
from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.elementary import expansion_of
from ipu_dynamo.codegen.loops.expressions import Apply, Buffer, Checked, Constant, Expr, IndexValue, Load, Local
from ipu_dynamo.codegen.loops.indices import (
    Atom,
    Computed,
    Index,
    Lane,
    Literal,
    Quotient,
    is_nonnegative,
    stride_along,
    terms_of,
)
from ipu_dynamo.codegen.loops.nodes import Node, descendants, leaves_of, of_type, substitute
from ipu_dynamo.codegen.target import Cpu

_ZEROS = "@zeros = private constant [1024 x i8] zeroinitializer, align 64"  # what a masked-off load reads


def memory_type(dtype: torch.dtype) -> str:
    return "i8" if dtype == torch.bool else element_type(dtype)


@dataclass
class Access:
    """Where the lanes of a load or store are: at one pointer per lane, or at an even stride from a single one."""

    pointer: Value
    width: int
    stride: Index


class ValueEmitter:
    def __init__(self, kernel: Kernel, target: Cpu) -> None:
        self.kernel = kernel
        self.f = Function(target)
        self.named: dict[Node, Value] = {}
        self.variables: dict[Local, str] = {}

    def value(self, node: Expr) -> Value:
        if node in self.named:
            return self.named[node]
        return self.f.recall(node) or self.f.remember(node, self._value(node))

    def _value(self, node: Expr) -> Value:
        match node:
            case Constant():
                return constant_value(node)
            case IndexValue():
                return self.index(node.index)
            case Local():
                element, width = element_type(node.dtype), self.kernel.widths[node]
                text = f"load {vector_type(element, width)}, ptr {self.variables[node]}"
                return self.f.compute(text, element, width, changing=True)
            case Load():
                return self._load(node)
            case Checked():
                return self._checked(node)
        assert isinstance(node, Apply)
        if node.op == "address":
            pointer = self._offset(self.named[node.detail], node.detail.dtype, self.value(node.operands[0]))
            return self.f.convert("ptrtoint", pointer, "i64")
        if node.op == "rarely":
            return self._rarely(*node.operands)
        expansion = expansion_of(node)
        if expansion is not None:
            return self.value(expansion)
        return emit_operation(self.f, node, [self.value(operand) for operand in node.operands])

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Lane):
            return integers(range(atom.extent))
        if isinstance(atom, Computed):
            return self.value(atom.value)  # type: ignore[arg-type]
        if isinstance(atom, Literal):
            return integer(atom.value)
        if not isinstance(atom, Quotient):
            return self.named[atom]
        f, numerator, denominator = self.f, self.index(atom.numerator), self.index(atom.denominator)
        if not isinstance(atom.denominator, int):
            denominator = f.intrinsic("smax", denominator, integer(1))
        if is_nonnegative(atom.numerator):
            return f.binary("udiv", numerator, denominator)
        sign = f.binary("ashr", numerator, integer(63))
        return f.binary("xor", f.binary("udiv", f.binary("xor", numerator, sign), denominator), sign)

    def _terms(self, index: Index) -> list[Value]:
        """The terms from the outermost loop's to the innermost's, so that partial sums can be hoisted."""
        terms = []
        for atoms, factor in terms_of(index):
            factors = sorted(map(self._atom, atoms), key=_innerness)
            term = integer(factor) if factor != 1 or not atoms else factors.pop(0)
            for value in factors:
                term = self.f.binary("mul", term, value)
            terms.append(term)
        # A constant comes last, where it folds into the addressing mode.
        return sorted(terms, key=lambda term: (not term.text.startswith("%"), *_innerness(term)))

    def index(self, index: Index) -> Value:
        result, *others = self._terms(index)
        for term in others:
            result = self.f.binary("add", result, term)
        return result

    def _offset(self, pointer: Value, dtype: torch.dtype, offset: Value) -> Value:
        if offset.text == "0":
            return pointer
        text = f"getelementptr {memory_type(dtype)}, {pointer}, {offset}"
        return self.f.compute(text, "ptr", max(pointer.width, offset.width), pointer, offset)

    def _access(self, buffer: Buffer, index: Index, dtype: torch.dtype) -> Access:
        width, stride = 1, None
        for lane in of_type(Lane, leaves_of(index)):
            width, stride = lane.extent, stride_along(index, lane)
            index -= (stride or 0) * lane.index
        pointer = self.named[buffer]
        for term in self._terms(index):
            pointer = self._offset(pointer, dtype, term)
        if pointer.width > 1 and stride:
            pointer = self._offset(pointer, dtype, self.index(stride * Lane("lane", width).index))
        return Access(pointer, pointer.width, 0) if pointer.width > 1 or not stride else Access(pointer, width, stride)

    def _lane_pointer(self, access: Access, dtype: torch.dtype, lane: int) -> Value:
        return self._offset(self.f.extract(access.pointer, lane), dtype, self.index(access.stride * lane))

    def _read(self, node: Load, text: str, width: int, *operands: Value) -> Value:
        changing = node.buffer in self.kernel.changing
        element = memory_type(node.dtype)
        return self.f.compute(text, element, width, *operands, floor=self.f.conditional_depth, changing=changing)

    def _read_adjacent(self, node: Load, pointer: Value, width: int, mask: Value | None) -> Value:
        kind = vector_type(memory_type(node.dtype), width)
        if mask is not None and mask.width > 1:
            nothing = Value("zeroinitializer", memory_type(node.dtype), width)
            call = self.f.declare(f"llvm.masked.load.{mangled(nothing)}.p0", kind, "ptr", "i32", mask.type, kind)
            return self._read(node, f"{call}({pointer}, i32 1, {mask}, {nothing})", width, pointer, mask)
        if mask is not None:
            self.f.declarations[_ZEROS] = None
            pointer = self.f.select(mask, pointer, Value("@zeros", "ptr"))
        return self._read(node, f"load {kind}, {pointer}, align 1", width, pointer)

    def _read_pattern(self, node: Load, pattern: Pattern) -> Value:
        f, start = self.f, self._access(node.buffer, pattern.start, node.dtype).pointer
        mask = None if node.mask is None else self.value(node.mask)
        if start.width > 1 or (mask and mask.width > 1):  # the lanes differ in more than the pattern
            return self._read_lanes(node)
        pointers = (self._offset(start, node.dtype, integer(offset)) for offset in pattern.parts)
        parts = [self._read_adjacent(node, pointer, pattern.part_width, mask) for pointer in pointers]
        while len(parts) > 2:
            parts = [f.shuffle(a, b, range(2 * a.width)) for a, b in zip(parts[::2], [*parts[1::2], parts[-1]])]
        return f.shuffle(parts[0], parts[-1], pattern.picks)

    def _load(self, node: Load) -> Value:
        pattern = pattern_of(node.index)
        value = self._read_pattern(node, pattern) if pattern else self._read_lanes(node)
        return self.f.binary("icmp ne", value, Value("0", "i8"), "i1") if node.dtype == torch.bool else value

    def _read_lanes(self, node: Load) -> Value:
        mask = None if node.mask is None else self.value(node.mask)
        if indices := _looked_up_lanes(node.index):
            pointers = [self._access(node.buffer, index, node.dtype).pointer for index in indices]
            return self._gather(node, pointers, mask)
        access = self._access(node.buffer, node.index, node.dtype)
        width = max(access.width, mask.width if mask else 1)
        if width == 1 or access.stride == 1:
            return self._read_adjacent(node, access.pointer, width, mask)
        return self._gather(node, [self._lane_pointer(access, node.dtype, lane) for lane in range(width)], mask)

    def _gather(self, node: Load, pointers: list[Value], mask: Value | None) -> Value:
        masks = [mask and self.f.extract(mask, lane) for lane in range(len(pointers))]
        return self.f.assemble([self._read_adjacent(node, p, 1, m) for p, m in zip(pointers, masks)])

    def store(self, buffer: Buffer, index: Index, node: Expr) -> None:
        access = self._access(buffer, index, buffer.dtype)
        value = self.f.convert("zext", self.value(node), memory_type(buffer.dtype))
        if access.width == 1 or access.stride == 1:
            writes = [(self.f.splat(value, access.width), access.pointer)]
        else:
            lanes = range(access.width)
            writes = [(self.f.extract(value, lane), self._lane_pointer(access, buffer.dtype, lane)) for lane in lanes]
        self.f.effect(*(f"store {value}, {pointer}, align 1" for value, pointer in writes))

    def _checked(self, node: Checked) -> Value:
        f, value = self.f, self.value(node.value)
        wrong = self.value(~node.valid if node.mask is None else ~node.valid & node.mask)
        failed, code = f.any_lane(wrong), self.index(node.code)
        result = f.select(self.value(node.valid), value, self.value(node.safe))
        assert self.kernel.status is not None
        status = self.named[self.kernel.status]
        report, done = f.name("report"), f.name("checked")
        with f.scope(conditional=True):
            f.effect(f"br {failed}, label %{report}, label %{done}", f"{report}:")
            culprit = self.value(node.value.to(torch.int64))._replace(depth=f.depth)
            culprit = f.select(wrong, culprit, integer(-(2**63)))
            if culprit.width > 1:
                culprit = f.intrinsic("vector.reduce.smax", culprit, scalar=True)
            second = self._offset(status, torch.int64, integer(1))
            f.effect(f"store {code}, {status}", f"store {culprit}, {second}", f"br label %{done}", f"{done}:")
        return result._replace(depth=f.depth)

    def _rarely(self, condition: Expr, slow: Expr, usual: Expr) -> Value:
        f, chosen = self.f, self.value(condition)
        result = self.value(usual)
        result = f.splat(result, max(result.width, chosen.width))
        slot, needed = f.slot(result.type), f.any_lane(chosen)
        rare, done = f.name("rare"), f.name("usual")
        with f.scope(conditional=True):
            f.effect(f"store {result}, ptr {slot}", f"br {needed}, label %{rare}, label %{done}", f"{rare}:")
            f.pinned_depth, outer = f.depth, f.pinned_depth
            mixed = f.select(chosen, self.value(slow), result)
            f.pinned_depth = outer
            f.effect(f"store {mixed}, ptr {slot}", f"br label %{done}", f"{done}:")
        return f.result(f"load {result.type}, ptr {slot}", result.element, result.width)._replace(changing=True)


def _looked_up_lanes(index: Index) -> list[Index]:
    """Each lane's index, if it only combines entries of tables.

    Loading those one at a time is several times faster than taking a vector of addresses apart.
    """
    lanes = of_type(Lane, leaves_of(index))
    if len(lanes) != 1 or stride_along(index, lanes[0]) is not None:
        return []
    for node in descendants(index):
        is_arithmetic = isinstance(node, Expr | Quotient) and not isinstance(node, Load) and lanes[0] in node.leaves
        if isinstance(node, Local) or (is_arithmetic and getattr(node, "op", None) != "cast"):
            return []
    return [substitute(index, {lanes[0]: position}) for position in range(lanes[0].extent)]


def _innerness(value: Value) -> tuple[int, int]:
    return value.width, value.depth
