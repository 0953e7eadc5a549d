"""Scalars and vectors of generated code, with Python's operators. Using one emits an instruction.

Float arithmetic is strict: LLVM may not reorder or fuse it, so a kernel's source fixes every bit of its result.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from llvmlite import ir

Type = Any
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


class _BFloat(ir.Type):  # type: ignore[misc]
    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()


def bits(element: Type) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else {"float": 32, "double": 64}.get(str(element), 16)


@cache
def shaped(element: Type, lanes: int | None) -> Type:
    return element if lanes is None else ir.VectorType(element, lanes)


@cache
def _filled(element: Type, spelling: str, lanes: int) -> Any:
    """Vector constants are made once, since spelling out their lanes is much of the time that compiling takes."""
    return shaped(element, lanes)([ir.FormattedConstant(element, spelling)] * lanes)


@cache
def _order(*indexes: int) -> Any:
    return shaped(I32, len(indexes))(list(indexes))


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """It holds what a block writes to Variables until the block ends, which saves a third of the instructions."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.written: dict[Any, Any] = {}
        """By stack slot."""

    def branch(self, *operands: Any) -> Any:
        return self._leave(super().branch, operands)

    def cbranch(self, *operands: Any) -> Any:
        return self._leave(super().cbranch, operands)

    def switch(self, *operands: Any) -> Any:
        return self._leave(super().switch, operands)

    def _leave(self, jump: Callable[..., Any], operands: Iterable[Any]) -> Any:
        for slot, raw in self.written.items():
            self.store(raw, slot)
        self.written.clear()
        return jump(*operands)


def allocate(builder: Any, kind: Type) -> Any:
    """A stack slot. It is made at the function's start, where LLVM can turn it into a register."""
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    slot = builder.alloca(kind)
    builder.position_at_end(block)
    return slot


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[["Value", "Number"], "Value"]:
    def operate(self: "Value", other: "Number") -> "Value":
        a, b = self.beside(other)
        return Value(self.builder, getattr(self.builder, real if self.real else integer)(*((b, a) if swap else (a, b))))

    return operate


def _comparison(symbol: str) -> Callable[["Value", "Number"], "Value"]:
    def compare(self: "Value", other: "Number") -> "Value":
        instruction = self.builder.fcmp_ordered if self.real else self.builder.icmp_signed
        return Value(self.builder, instruction(symbol, *self.beside(other)))

    return compare


class Value:
    """Integers are signed, and division rounds toward zero. A scalar beside a vector fills its lanes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self._raw = builder, raw
        self.lanes: int | None = getattr(raw.type, "count", None)
        self.element: Type = getattr(raw.type, "element", raw.type)
        self.real = not isinstance(self.element, ir.IntType)

    @property
    def raw(self) -> Any:
        return self._raw

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, unsigned_shift = _arithmetic("shl"), _arithmetic("ashr"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while it is being generated: use `Code.when`")

    def like(self, number: "Number") -> "Value":
        """`number`, with this element type if it is a constant."""
        return number if isinstance(number, Value) else Value(self.builder, ir.Constant(self.element, number))

    def beside(self, *others: "Number") -> list[Any]:
        values = [self, *map(self.like, others)]
        lanes = next((value.lanes for value in values if value.lanes), None)
        return [value.splat(lanes).raw for value in values]

    def splat(self, lanes: int | None) -> "Value":
        if lanes is None or self.lanes:
            return self
        if isinstance(self._raw, ir.Constant) and type(self) is Value:
            return Value(self.builder, _filled(self.element, self._raw.get_reference(), lanes))
        one = self.builder.insert_element(shaped(self.element, 1)(ir.Undefined), self.raw, I32(0))
        return Value(self.builder, one).shuffle([0] * lanes)

    def shuffle(self, indexes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Lanes by index; those of `other` follow this vector's own."""
        raw = self.raw
        second = raw if other is None else other.raw
        return Value(self.builder, self.builder.shuffle_vector(raw, second, _order(*indexes)))

    def pad(self, lanes: int, fill: float = 0.0) -> "Value":
        assert self.lanes
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], self.like(fill).splat(self.lanes))

    def __getitem__(self, lane: int) -> "Value":
        return Value(self.builder, self.builder.extract_element(self.raw, I32(lane)))

    def where(self, yes: "Value", no: "Number") -> "Value":
        return Value(self.builder, self.builder.select(self.raw, *yes.splat(self.lanes).beside(no)))

    def at_least(self, floor: "Number") -> "Value":
        """The larger. If this is a NaN, it stays one."""
        return (self < floor).where(self.like(floor), self)

    def at_most(self, ceiling: "Number") -> "Value":
        return (self > ceiling).where(self.like(ceiling), self)

    def to(self, element: Type, signed: bool = True) -> "Value":
        """The same numbers in another type."""
        builder, wider = self.builder, bits(element) > bits(self.element)
        if element == self.element:
            return self
        if not isinstance(element, ir.IntType):
            cast = builder.sitofp if not self.real else builder.fpext if wider else builder.fptrunc
        else:
            cast = builder.trunc if not wider else builder.sext if signed else builder.zext
        return Value(builder, cast(self.raw, shaped(element, self.lanes)))

    def view(self, element: Type) -> "Value":
        """The same bits in another type."""
        lanes = self.lanes and self.lanes * bits(self.element) // bits(element)
        return Value(self.builder, self.builder.bitcast(self.raw, shaped(element, lanes)))

    def mask(self) -> "Value":
        """A vector of truths as one integer, with the first lane lowest."""
        return Value(self.builder, self.builder.bitcast(self.raw, ir.IntType(self.lanes))).to(I64, signed=False)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined by halves, so the order is the same on every processor."""
        value = self
        while value.lanes and (half := value.lanes // 2):
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value[0]

    def sum(self) -> "Value":
        return self.fold(lambda a, b: a + b)

    def max(self) -> "Value":
        return self.fold(Value.at_least)


class Variable(Value):
    """A value that loops and branches can change. Each use reads it anew; `get` keeps what it is now."""

    def __init__(self, first: Value) -> None:
        super().__init__(first.builder, raw := first.raw)
        self._slot = allocate(self.builder, raw.type)
        self.builder.written[self._slot] = raw

    @property
    def raw(self) -> Any:
        return self.builder.written.get(self._slot) or self.builder.load(self._slot)

    def get(self) -> Value:
        return Value(self.builder, self.raw)

    def set(self, number: "Number") -> None:
        self.builder.written[self._slot] = self.like(number).splat(self.lanes).raw


Number = Value | int | float
