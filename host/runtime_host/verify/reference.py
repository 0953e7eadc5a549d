"""The reference Device: the core ops in plain NumPy, which every other Device is checked against.

It is exact because every sum runs within one row, over contiguous float32, in NumPy's own loops. BLAS is never
called, since its order of summation follows the number of rows and threads.
"""

import math
import platform
from collections.abc import Callable, Iterator, Mapping, Set
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from runtime_host import spec
from runtime_host.spec import PAGE_TOKENS, Batch, Floats, Format, Graph, Op, Result, Segment, StateSpace, Weight

Reader = Callable[[Weight], Floats]

FUNCTIONS: Mapping[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "less": np.less,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}


class ReferenceDevice:
    exact: spec.Capability = True
    ops: Set[type[Op]] = frozenset()
    formats: Set[Format] = frozenset()

    def __init__(self) -> None:
        self._pages: dict[StateSpace, NDArray[Any]] = {}

    @property
    def arithmetic_id(self) -> str:
        loops = np.lib.introspect.opt_func_info()  # NumPy picks them by CPU.
        digest = spec.source_digest(Path(__file__).parent, besides=loops)
        return f"reference/{platform.machine()}/numpy-{np.__version__}/{digest}"

    def free_bytes(self) -> int:
        return spec.available_bytes()

    def page_bytes(self, space: StateSpace) -> int:
        shape, dtype = _page_layout(space)
        return math.prod(shape) * dtype.itemsize

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> spec.Program:
        floats = cache(Weight.floats)
        for op in graph.ops:
            if isinstance(op, spec.Embed | spec.Linear):
                floats(op.table if isinstance(op, spec.Embed) else op.weight)
        return partial(self._run, graph, floats)

    def allocate(self, space: StateSpace, pages: int) -> None:
        shape, dtype = _page_layout(space)
        self._pages[space] = np.zeros((pages, *shape), dtype)

    def read_page(self, space: StateSpace, page: int) -> bytes:
        return bytes(self._pages[space][page].tobytes())

    def write_page(self, space: StateSpace, page: int, content: bytes) -> None:
        shape, dtype = _page_layout(space)
        self._pages[space][page] = np.frombuffer(content, dtype).reshape(shape)

    def close(self) -> None:
        self._pages.clear()

    @np.errstate(all="ignore")
    def _run(self, graph: Graph, floats: Reader, batch: Batch) -> Result:
        last_reader = {source: op for op in graph.ops for source in op.sources}
        values: dict[Op, Floats] = {}
        for op in graph.ops:
            rows = self._evaluate(op, values, floats, batch)
            values[op] = np.ascontiguousarray(rows, np.float32).reshape(len(rows), op.width)
            for source in set(op.sources).difference(graph.outputs.values()):
                if last_reader[source] is op:
                    del values[source]
        return Result({name: values[op] for name, op in graph.outputs.items()})

    def _evaluate(self, op: Op, values: Mapping[Op, Floats], floats: Reader, batch: Batch) -> Any:
        """The op's result, as an array or a list of rows."""

        def operand(x: spec.Operand) -> Floats | float:
            return values[x] if isinstance(x, Op) else floats(x) if isinstance(x, Weight) else float(x)

        match op:
            case spec.Input():
                return np.array(batch.inputs[op.name])
            case spec.Embed(by="token"):
                return floats(op.table).take(batch.tokens, axis=0)
            case spec.Embed():
                return floats(op.table)[[position for _, position in _rows(batch)]]
            case spec.Linear():
                return [np.einsum("oi,i->o", floats(op.weight), row) for row in values[op.x]]
            case spec.Map():
                return FUNCTIONS[op.function](*map(operand, op.operands))
            case spec.Reduce():
                return FUNCTIONS[op.function].reduce(values[op.x].reshape(-1, op.width, op.size), axis=2)
            case spec.Take():
                return np.hstack([values[part] for part in op.parts]).take(op.columns, axis=1)
            case spec.Pick():
                return values[op.x][list(batch.picks)]
            case spec.Store():
                self._store(op, values[op.keys], values[op.values], batch)
                return values[op.keys][:, :0]
            case spec.Attend():
                return list(self._attend(op, values[op.queries], batch))
            case spec.Scan():
                inputs = zip(_rows(batch), *(values[x] for x in op.rows), strict=True)
                return [self._scan(op, floats, segment, position, rows) for (segment, position), *rows in inputs]
        raise spec.Unsupported(f"{type(op).__name__} is not a core op")

    def _store(self, op: spec.Store, keys: Floats, values: Floats, batch: Batch) -> None:
        for (segment, position), stored in zip(_rows(batch), _stored(op.space, keys, values), strict=True):
            page = segment.extents[op.space.name].pages[position // PAGE_TOKENS]
            self._pages[op.space][page, op.layer, position % PAGE_TOKENS] = stored

    def _attend(self, op: spec.Attend, queries: Floats, batch: Batch) -> Iterator[Floats]:
        heads, size, rows = op.space.heads, op.space.head_size, iter(queries)
        for position, count, extents in batch.segments:
            extent, window = extents[op.space.name], op.window or math.inf
            first = int(max(0, position + 1 - window))
            page, slot = np.divmod(np.arange(first, extent.length), PAGE_TOKENS)
            seen = self._pages[op.space][np.take(extent.pages, page), op.layer, slot]
            seen = op.space.codecs.decode(seen, heads * size) if op.space.codecs else seen.astype(np.float32)
            for at in range(position, position + count):
                end = (at + 1 if op.causal else extent.length) - first
                keys, values = seen[int(max(0, end - window)) : end].reshape(-1, 2, heads, size).swapaxes(0, 1)
                yield self._mix(next(rows).reshape(heads, -1, size), keys, values, op.scale).ravel()

    def _mix(self, query: Floats, keys: Floats, values: Floats, scale: float) -> Floats:
        scores = np.einsum("hgd,nhd->hgn", query, keys, order="C") * scale
        odds = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed: Floats = np.einsum("hgn,nhd->hgd", odds / odds.sum(axis=2, keepdims=True), values)
        return mixed

    def _scan(self, op: spec.Scan, floats: Reader, segment: Segment, position: int, rows: list[Floats]) -> Floats:
        pages, row = segment.extents[op.space.name].pages, position - segment.position
        before, after = (self._pages[op.space][page, op.layer] for page in pages[row : row + 2])
        state = before if position else np.zeros_like(before)
        inputs = {"state": state[None]} | {str(index): row[None] for index, row in enumerate(rows)}
        outputs = self._run(op.body, floats, Batch((), inputs=inputs)).outputs
        after[:] = outputs["state"][0]
        return outputs["out"].ravel()


def _rows(batch: Batch) -> Iterator[tuple[Segment, int]]:
    """Each row's segment and position."""
    return ((segment, segment.position + row) for segment in batch.segments for row in range(segment.rows))


def _stored(space: spec.KVSpace, keys: Floats, values: Floats) -> NDArray[Any]:
    if space.codecs:
        return space.codecs.encode(keys, values)
    format = cast(Format, space.format)
    return spec.decode(spec.encode(np.stack([keys, values], axis=1), format), format)


def _page_layout(space: StateSpace) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """A KV page is [layer, position, key or value, column]. q8_0 is kept as float32, and a coded token as its bytes."""
    if isinstance(space, spec.RecurrentSpace):
        return (space.layers, space.width), np.dtype(np.float32)
    if space.codecs:
        return (space.layers, PAGE_TOKENS, space.codecs.token_bytes(space.heads * space.head_size)), np.dtype(np.uint8)
    dtype = spec.FLOAT_TYPES.get(space.format, np.dtype(np.float32))
    return (space.layers, PAGE_TOKENS, 2, space.heads * space.head_size), dtype
