"""The body of a generated function: memory, control flow and intrinsics. Addresses are plain integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from llvmlite import ir

from runtime_host.spec import BLOCK

from .isa import Isa
from .values import F32, I1, I8, I32, I64, Builder, Number, Type, Value, Variable, allocate, bits, shaped

WORD, LINE = 8, 64
Word = Any
"""A field of a record: an int where Python fills it in, and a Value where a kernel reads it."""


class Record(Protocol):
    """A NamedTuple of Words, laid out as 64-bit integers."""

    @property
    def _fields(self) -> tuple[str, ...]: ...


R = TypeVar("R", bound=Record)


class Code:
    """A Python `for` over one of its loops runs its body once, to emit a loop; one over a plain `range` unrolls."""

    def __init__(self, function: Any, isa: Isa) -> None:
        self.isa = isa
        self._builder = Builder(function.append_basic_block())
        self.arguments = [self._value(argument) for argument in function.args]

    def finish(self) -> None:
        self._builder.ret_void()

    def number(self, number: Number, lanes: int | None = None, element: Type = None) -> Value:
        """A Python int becomes an i64, and a float an f32."""
        if not isinstance(number, Value):
            number = self._value((element or (F32 if isinstance(number, float) else I64))(number))
        return number.splat(lanes)

    def variable(self, first: Number, lanes: int | None = None) -> Variable:
        return Variable(self.number(first, lanes))

    def counting(self, lanes: int, element: Type = I32) -> Value:
        return self._value(shaped(element, lanes)(list(range(lanes))))

    def join(self, scalars: Sequence[Value]) -> Value:
        raw = shaped(scalars[0].element, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            raw = self._builder.insert_element(raw, scalar.raw, I32(lane))
        return self._value(raw)

    def stack(self, size: int) -> Value:
        """The address of some bytes that last until the function returns."""
        slot = allocate(self._builder, ir.ArrayType(I8, size))
        slot.align = LINE
        return self._value(self._builder.ptrtoint(slot, I64))

    def pointer(self, address: Value) -> Value:
        """An address as an intrinsic takes it."""
        return self._value(self._pointer(address, I8))

    def load(self, element: Type, address: Value, lanes: int | None = None) -> Value:
        return self._value(self._builder.load(self._pointer(address, shaped(element, lanes)), align=1))

    def store(self, value: Value, address: Value) -> None:
        raw = value.raw
        self._builder.store(raw, self._pointer(address, raw.type), align=1)

    def store_alternate(self, value: Value, address: Value) -> None:
        """Store each lane with a lane's gap after it, which another thread may be writing."""
        assert value.lanes
        spread = value.shuffle(lane // 2 for lane in range(2 * value.lanes))
        kept = (self.counting(2 * value.lanes) & 1).equals(0)
        name = f"llvm.masked.store.v{spread.lanes}i{bits(value.element)}.p0"
        self.intrinsic(name, ir.VoidType(), spread, self.pointer(address), kept)

    def prefetch(self, address: Value, level: int = 1) -> None:
        options = (self.number(n, element=I32) for n in (0, 4 - level, 1))  # For reading, at this level, as data.
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.pointer(address), *options)

    def record(self, kind: type[R], address: Value, index: Number = 0) -> R:
        count = len(kind._fields)  # type: ignore[arg-type]
        start = address + index * (count * WORD)
        return kind(*(self.load(I64, start + field * WORD) for field in range(count)))

    def write(self, record: Sequence[Number], address: Value | None = None) -> Value:
        """Store a record, on the stack unless an address is given, and return where."""
        address = self.stack(len(record) * WORD) if address is None else address
        for field, word in enumerate(record):
            self.store(self.number(word), address + field * WORD)
        return address

    def atomic_load(self, address: Value) -> Value:
        return self._value(self._builder.load_atomic(self._pointer(address, I64), "seq_cst", WORD, typ=I64))

    def atomic_add(self, address: Value, amount: Number) -> None:
        self._builder.atomic_rmw("add", self._pointer(address, I64), self.number(amount).raw, "seq_cst")

    def atomic_replace(self, address: Value, old: Value, new: Value) -> Value:
        """Whether the word still held `old`, and so now holds `new`."""
        pair = self._builder.cmpxchg(self._pointer(address, I64), old.raw, new.raw, "seq_cst")
        return self._value(self._builder.extract_value(pair, 1))

    def call(self, address: Value, *arguments: Number) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        self._builder.call(self._pointer(address, signature), [self.number(argument).raw for argument in arguments])

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        raws, module = [argument.raw for argument in arguments], self._builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [raw.type for raw in raws]), name)
        return self._value(self._builder.call(module.globals[name], raws))

    def overloaded(self, name: str, *arguments: Value) -> Value:
        """One of LLVM's own intrinsics, whose result has the type of its first argument."""
        element, lanes = arguments[0].element, arguments[0].lanes
        suffix = f"v{lanes}{element.intrinsic_name}" if lanes else element.intrinsic_name
        return self.intrinsic(f"llvm.{name}.{suffix}", shaped(element, lanes), *arguments)

    def fma(self, a: Value, b: Number, c: Number) -> Value:
        """`a * b + c`, rounded once where the instruction set can."""
        return self.overloaded("fma", *map(self._value, a.beside(b, c))) if self.isa.fma else a * b + c

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.raw):
            yield

    def cases(self, number: Value, choices: Sequence[int]) -> Iterator[int]:
        """Emit the body once for each of the rising choices. The first that is at least `number` runs."""
        end = self._builder.append_basic_block()
        switch = self._builder.switch(number.raw, end)
        for previous, choice in pairwise((0, *choices)):
            block = self._builder.append_basic_block()
            for covered in range(previous + 1, choice + 1):
                switch.add_case(I64(covered), block)
            self._builder.position_at_end(block)
            yield choice
            self._builder.branch(end)
        self._builder.position_at_end(end)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().raw, body, end)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(end)

    def range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.repeat(lambda: index < stop):
            yield index.get()
            index.set(index + step)

    def lanes_of(self, truths: Value) -> Iterator[Value]:
        """The number of each lane that is true, in order."""
        left = self.variable(truths.mask())
        with self.repeat(lambda: left.differs(0)):
            yield self.overloaded("cttz", left, self.number(1, element=I1))
            left.set(left & (left - 1))

    def blocks(self, width: int) -> Iterator[tuple[Value, int]]:
        """(first column, lanes) for each whole block of a row, then for what is left."""
        whole = width // BLOCK * BLOCK
        if whole:
            for column in self.range(0, whole, BLOCK):
                yield column, BLOCK
        if width > whole:
            yield self.number(whole), width - whole

    def _value(self, raw: Any) -> Value:
        return Value(self._builder, raw)

    def _pointer(self, address: Value, kind: Type) -> Any:
        return self._builder.inttoptr(address.raw, kind.as_pointer())
