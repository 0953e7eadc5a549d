"""Device: the short way to write a backend. The host verifies one, and makes an Engine of it."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from .core import Graph, Op
from .engine import Capability
from .sampling import Draw, Drawn
from .state import StateSpace
from .weights import Floats, Format


class Extent(NamedTuple):
    """A sequence's part of one state space."""

    pages: Sequence[int]
    """In order of position. In a ring, those that lie wholly behind the first row's window are any pages at all.

    A RecurrentSpace has one more than the segment has rows: row `i` reads page `i` (or zeros, at position 0), and
    writes page `i + 1`. A page that is named again at once is updated in place; the others are left for rolling back.
    """
    length: int
    """How many positions hold state once this step has run. What lies past them is stale, and must not count."""


class Segment(NamedTuple):
    """Consecutive rows of the batch, which continue one sequence."""

    position: int
    rows: int
    extents: Mapping[str, Extent]
    """By the name of the space."""


@dataclass(slots=True)
class Batch:
    """One step's rows: the segments' rows, end to end. No two segments write to one page."""

    segments: Sequence[Segment]
    tokens: Sequence[int] = ()
    picks: Sequence[int] = ()
    """The rows that `Pick` keeps."""
    draws: Sequence[Draw] = ()
    """One for each pick, if the Graph has a `Sample`."""
    inputs: Mapping[str, Floats] = field(default_factory=dict)


class Result(NamedTuple):
    outputs: Mapping[str, Floats]
    """The Graph's outputs, which the caller may keep."""
    drawn: Sequence[Drawn] = ()


class Program(Protocol):
    def __call__(self, batch: Batch, /) -> Result:
        """Run one step. It writes the state pages that the Graph's Store and Scan ops name."""


@runtime_checkable
class Overlapping(Program, Protocol):
    """A Program with a `Sample` may have this too, and the host then prepares a step while the last one runs."""

    def start(self, batch: Batch, /) -> Callable[[], Result]:
        """Queue a step behind those that have been started, and return the function that waits for its Result.

        A token `~i` stands for what draw `i` of the last step gave, or for any token if that was -1. The batch's page
        tables may change once this has returned.
        """


class Habits(NamedTuple):
    """What suits a Device, which may state its own as the attribute `habits`. These suit a CPU."""

    lanes: int = 32
    tick_rows: int = 256
    """Enough to keep the products at full speed, and few enough that a new request waits little."""
    pool_share: float = 0.4
    """Of `free_bytes` once the weights are loaded. A draft model may need as much again."""
    expanded: Format = "f32"
    """The float format for quantised matrices in a format that it lacks."""


def habits_of(device: "Device") -> Habits:
    return getattr(device, "habits", Habits())


class Device(Protocol):
    """A Device whose library gives a product, or attention, in the 16-bit type of its operands, and not in float32,
    says so with `rounds_results = True`. Verification then allows for that rounding too.
    """

    @property
    def arithmetic_id(self) -> str:
        """Changes whenever any result could: with the device kind, the kernels' source or their compiler."""

    @property
    def exact(self) -> Capability:
        """Whether each row's result is the same, bit for bit, whatever else is in the batch and however it is cut."""

    @property
    def ops(self) -> Set[type[Op]]:
        """The ops beyond the core that it implements. All others are lowered before `compile`."""

    @property
    def formats(self) -> Set[Format]:
        """The matrix formats that it reads, besides f32. All others are expanded before `compile`."""

    def free_bytes(self) -> int:
        """The memory that state pages could take now."""

    def page_bytes(self, space: StateSpace) -> int:
        """The memory that one page takes. Raises LoadError for a space whose format it cannot store."""

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        """Load the Graph's weights, and prepare for batches up to the given size. Spaces may be allocated later."""

    def allocate(self, space: StateSpace, pages: int) -> None:
        """Make pages 0 to `pages - 1` of a space, which all of this Device's programs share."""

    def read_page(self, space: StateSpace, page: int) -> bytes:
        """A page's content, in a layout that holds under one arithmetic id."""

    def write_page(self, space: StateSpace, page: int, content: bytes) -> None:
        """Put back what `read_page` gave, in any page."""

    def close(self) -> None:
        """Stop its threads and free its memory."""
