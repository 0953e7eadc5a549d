"""The core ops, which every Device implements. The set is fixed for a spec version.

An op stands for its own result: a float32 matrix with one row for each row of the batch and `width` columns. Rows
meet only in `Attend` and `Scan`, and there only the rows of one sequence.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, TypeVar, dataclass_transform

from .state import KVSpace, RecurrentSpace
from .weights import Ints, Weight

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def op(cls: type[T]) -> type[T]:
    """Declare an op: immutable, and equal only to itself."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@op
class Op:
    width: int = field(init=False)
    picked: bool = field(init=False)
    """Whether this has only the batch's picked rows, because it follows a `Pick`."""

    def __post_init__(self) -> None:
        domains = {source.picked for source in self.sources}
        self.require(len(domains) < 2, "it mixes picked rows with all rows")
        object.__setattr__(self, "picked", isinstance(self, Pick) or True in domains)
        object.__setattr__(self, "width", self.measure())

    @cached_property
    def sources(self) -> tuple["Op", ...]:
        """The ops that this one reads."""
        values = (getattr(self, f.name) for f in fields(self) if f.init)
        flat = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
        return tuple(item for item in flat if isinstance(item, Op))

    def measure(self) -> int:
        """Check the operands' shapes, and return the result's width."""
        return self.sources[0].width

    def lower(self) -> "Op":
        """The same result from simpler ops. Only ops outside the core have one."""
        raise NotImplementedError(f"{type(self).__name__} has no lowering")

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise ValueError(f"bad {type(self).__name__}: {problem}")

    def __add__(self, other: "Operand") -> "Op":
        return Map("add", (self, other))

    def __sub__(self, other: "Operand") -> "Op":
        return Map("sub", (self, other))

    def __mul__(self, other: "Operand") -> "Op":
        return Map("mul", (self, other))

    def __truediv__(self, other: "Operand") -> "Op":
        return Map("div", (self, other))


Operand = Op | Weight | float


@dataclass(frozen=True, eq=False)
class Graph:
    """What one step computes: its named outputs, and ops that are run only for the state that they write."""

    outputs: Mapping[str, Op]
    effects: tuple[Op, ...] = ()

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every op once, after all that it reads."""
        done: dict[Op, None] = {}
        path: list[tuple[Op | None, Iterator[Op]]] = [(None, iter((*self.effects, *self.outputs.values())))]
        while path:
            source = next((source for source in path[-1][1] if source not in done), None)
            if source is not None:
                path.append((source, iter(source.sources)))
            elif (finished := path.pop()[0]) is not None:
                done[finished] = None
        return tuple(done)

    @property
    def weights(self) -> set[Weight]:
        """Adapters are left out."""
        return {x for op in self.ops for x in vars(op).values() if isinstance(x, Weight)}

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size for weight in self.weights)


@op
class Input(Op):
    """The matrix `batch.inputs[name]`."""

    name: str
    columns: int

    def measure(self) -> int:
        return self.columns


@op
class Embed(Op):
    """The row of `table` at each row's token id, or at its position."""

    table: Weight
    by: Literal["token", "position"] = "token"

    def measure(self) -> int:
        return self.table.shape[1]


@op
class Linear(Op):
    """`x @ weight.T`. A Device may round `x` to the weight's float type, or to 8-bit blocks if it is quantised."""

    x: Op
    weight: Weight

    def measure(self) -> int:
        self.require(self.weight.shape[1:] == (self.x.width,), f"{self.weight.name} needs {self.x.width} columns")
        return self.weight.shape[0]


Function = Literal["add", "sub", "mul", "div", "max", "less", "exp", "log", "sqrt"]


@op
class Map(Op):
    """A function of one or two operands, element by element. `less` gives 1 or 0.

    A Weight is a vector that every row shares, and a number stands for itself everywhere.
    """

    function: Function
    operands: tuple[Operand, ...]

    def measure(self) -> int:
        shapes = {(x.width,) for x in self.sources} | {x.shape for x in self.operands if isinstance(x, Weight)}
        self.require(bool(self.sources) and len(shapes) == 1, f"its operands have shapes {sorted(shapes)}")
        return self.sources[0].width


@op
class Reduce(Op):
    """The sum or maximum of each run of `size` columns."""

    function: Literal["add", "max"]
    x: Op
    size: int

    def measure(self) -> int:
        self.require(self.x.width % self.size == 0, f"{self.size} does not divide {self.x.width}")
        return self.x.width // self.size


@op
class Take(Op):
    """The given columns of `parts` laid side by side: a slice, join, repeat or permutation."""

    parts: tuple[Op, ...]
    columns: Ints

    def measure(self) -> int:
        total = sum(part.width for part in self.parts)
        self.require(0 <= self.columns.min() <= self.columns.max() < total, f"a column is outside 0 to {total - 1}")
        return len(self.columns)


@op
class Pick(Op):
    """The rows `batch.picks` of `x`, so that what follows is computed only where it is wanted."""

    x: Op

    def measure(self) -> int:
        self.require(not self.x.picked, "its rows are picked already")
        return self.x.width


@op
class Store(Op):
    """Write each row's keys and values, rounded to the space's format, at its position. It has no columns."""

    keys: Op
    values: Op
    space: KVSpace
    layer: int

    def measure(self) -> int:
        width = self.space.heads * self.space.head_size
        self.require(self.keys.width == self.values.width == width, f"keys and values need {width} columns")
        self.require(not self.picked and 0 <= self.layer < self.space.layers, "it needs all rows and a real layer")
        return 0


@op
class Attend(Op):
    """Softmax attention of each query head over the stored keys and values of its own sequence.

    Consecutive query heads share a stored head. A causal row at position p sees the positions from p - window + 1
    to p; any other row sees the sequence's whole extent in the space. A Device may round queries and attention
    weights to the space's precision; in a coded format, it may round them and the table to 8 bits.
    """

    queries: Op
    space: KVSpace
    layer: int
    scale: float
    after: Store | None = None
    """The write that must come first. None reads what another Graph stored, as cross-attention does."""
    causal: bool = True
    window: int | None = None

    def measure(self) -> int:
        stored = self.space.heads * self.space.head_size
        self.require(self.queries.width % stored == 0, f"the queries' width is no multiple of {stored}")
        self.require(not self.picked and 0 <= self.layer < self.space.layers, "it needs all rows and a real layer")
        self.require(self.causal or self.window is None, "only causal attention has a window")
        self.require(self.space.window in (None, self.window), "its window is not its ring's")
        return self.queries.width


@op
class Scan(Op):
    """A recurrence: run `body` on each sequence's rows, one at a time and in order.

    The body holds only Input, Map, Reduce and Take. Its inputs are "state", and "0", "1", ... for the row of each of
    `rows`. Its outputs are "out", and the next "state". The state is zero at position 0.
    """

    rows: tuple[Op, ...]
    body: Graph
    space: RecurrentSpace
    layer: int

    def measure(self) -> int:
        self.require(self.body.outputs["state"].width == self.space.width, "its state does not fit its space")
        self.require(not self.picked and 0 <= self.layer < self.space.layers, "it needs all rows and a real layer")
        return self.body.outputs["out"].width


CORE: frozenset[type[Op]] = frozenset({Input, Embed, Linear, Map, Reduce, Take, Pick, Store, Attend, Scan})
