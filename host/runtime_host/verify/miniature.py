"""A small stand-in for a model's Graph: the same kernels at the same widths, in a few layers of random weights."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.executor.lowering import rewrite
from runtime_host.spec import (
    Attend,
    Embed,
    Experts,
    Format,
    Graph,
    Op,
    Reduce,
    Sample,
    StateSpace,
    Store,
    Take,
    Weight,
)

from .signatures import signature, space_of

VOCABULARY = 1031
POSITIONS = 1024
WINDOW = 23
"""Short, so that rows pass its edge, and no multiple of anything."""
PERIOD = 509
"""A matrix repeats after this many rows, so the oracle multiplies by few. No tile's size shares a factor with it."""


class Miniature(NamedTuple):
    """It can be pickled, and is small: matrices are made when they are read."""

    ops: tuple[Op, ...]
    """First, so that pickling does not recurse from the last op to the first."""
    graph: Graph
    kernels: Mapping[str, Op]
    """An op of `graph` for each signature in the model's own Graph."""
    vocabulary: int
    """How many logits the model samples from."""


def miniature(graph: Graph, seed: int) -> Miniature:
    vocabulary = max((op.logits.width for op in graph.ops if isinstance(op, Sample)), default=0)
    graph = _without_repeats(_self_contained(graph))
    tokens, kernels = _token_rows(graph), dict[str, Op]()
    layers: dict[StateSpace, list[int]] = defaultdict(list)
    for op in graph.ops:
        if (space := space_of(op)) and vars(op)["layer"] not in layers[space]:
            layers[space].append(vars(op)["layer"])
    positions = {op.table for op in graph.ops if isinstance(op, Embed) and op.by == "position"}
    seeds = np.random.default_rng(seed)

    @cache
    def stand_in(weight: Weight) -> Weight:
        rows, *rest = weight.shape
        rows = POSITIONS if weight in positions else VOCABULARY if rows == tokens else rows
        if not rest:  # Vectors keep their values, since what follows may count on their signs.
            values = weight.read() if (rows,) == weight.shape else weight.read()[:rows]
            return Weight(weight.name, (rows,), weight.format, partial(np.asarray, values))
        size = 1.0 if weight in positions else rest[0] ** -0.5
        read = partial(random_matrix, (rows, rest[0]), weight.format, size, int(seeds.integers(2**63)))
        return Weight(weight.name, (rows, *rest), weight.format, read)

    def small_operand(value: Any) -> Any:
        match value:
            case Op():
                return new[value]
            case Weight():
                return stand_in(value)
            case Graph():
                return miniature(value, seed).graph
        return tuple(map(small_operand, value)) if isinstance(value, tuple) else value

    new: dict[Op, Op] = {}
    for op in graph.ops:
        operands = {field.name: vars(op)[field.name] for field in fields(op) if field.init}
        pooled = _pooled(op) if isinstance(op, Experts) else 1
        for name in ("gate", "up", "down") if pooled > 1 else ():
            operands[name] = replace(whole := operands[name], shape=(whole.shape[0] // pooled, whole.shape[1]))
        operands = {name: small_operand(value) for name, value in _shortened(operands).items()}
        if pooled > 1:
            operands["shares"] = Reduce("add", operands["shares"], pooled)
        if space := space_of(op):
            operands["space"] = replace(space, **_shortened(vars(space) | {"layers": len(layers[space])}))
            operands["layer"] = layers[space].index(operands["layer"])
        kernels.setdefault(signature(op), new.setdefault(op, type(op)(**operands)))
    small = Graph({name: new[op] for name, op in graph.outputs.items()}, tuple(new[op] for op in graph.effects))
    return Miniature(small.ops, small, kernels, vocabulary)


def random_matrix(shape: tuple[int, int], format: Format, size: float, seed: int) -> NDArray[Any]:
    rows = Weight.random("", (min(shape[0], PERIOD), shape[1]), format, np.random.default_rng(seed), size).read()
    return rows[np.arange(shape[0]) % PERIOD]


def _self_contained(graph: Graph) -> Graph:
    """Stand in for any Graph that shares a space: store what this one only reads, and read what it only stores."""
    stored = {(op.space, op.layer) for op in graph.ops if isinstance(op, Store)}
    read = {(op.space, op.layer) for op in graph.ops if isinstance(op, Attend)}

    def supply(op: Op) -> Op:
        if not isinstance(op, Attend) or (op.space, op.layer) in stored:
            return op
        columns = np.arange(op.space.heads * op.space.head_size, dtype=np.int32)
        keys, values = (Take((op.queries,), np.roll(columns, shift)) for shift in (1, 2))
        return replace(op, after=Store(keys, values, op.space, op.layer))

    graph = rewrite(graph, supply)
    readers = {
        f"<{op.space.name} {op.layer}>": Attend(op.values, op.space, op.layer, op.space.head_size**-0.5, op, False)
        for op in graph.effects
        if isinstance(op, Store) and (op.space, op.layer) not in read
    }
    return Graph({**graph.outputs, **readers}, graph.effects)


def _without_repeats(graph: Graph) -> Graph:
    """Cut out every stretch, such as a layer, that brings no new kernel and ends as it began."""
    bits: dict[object, int] = defaultdict(lambda: 1 << len(bits))
    names: dict[Op, str] = {}
    kernels: dict[Op, int] = {}
    matrices: dict[Op, int] = {}
    ancestors: dict[Op, int] = {}
    alike: dict[object, list[Op]] = defaultdict(list)

    def shortcut(op: Op) -> Op:
        names[op] = signature(op)
        kernels[op], ancestors[op] = bits[names[op], op.picked], bits[op]
        matrices[op] = bits[op] if any(isinstance(x, Weight) and x.shape[1:] for x in vars(op).values()) else 0
        for source in op.sources:
            for closure in (kernels, matrices, ancestors):
                closure[op] |= closure[source]
        earlier = alike[names[op], kernels[op], *(names[source] for source in op.sources)]
        for other in earlier:
            if op.width and ancestors[op] & bits[other] and matrices[op] != matrices[other]:
                return other
        earlier.append(op)
        return op

    return rewrite(graph, shortcut)


def _pooled(op: Experts) -> int:
    """How many experts one stands for, and takes the shares of. There stay more than a row may choose."""
    experts = op.shares.width
    return max((size for size in range(1, experts) if experts % size == 0 and experts // size > op.count), default=1)


def _token_rows(graph: Graph) -> int | None:
    """The size of the vocabulary, if it is large and no other size is the same, so that it can be cut."""
    rows = max((op.table.shape[0] for op in graph.ops if isinstance(op, Embed) and op.by == "token"), default=0)
    return rows if rows > VOCABULARY and all(_follows(op, rows) for op in graph.ops) else None


def _follows(op: Op, rows: int) -> bool:
    """Whether the op still fits once every matrix of `rows` rows is cut."""
    reads = any(source.width == rows for source in op.sources)
    return not reads or (op.picked and op.width in (0, rows) and not isinstance(op, Take))


def _shortened(operands: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {"window": WINDOW, "context": POSITIONS}
    return {name: sizes[name] if name in sizes and value else value for name, value in operands.items()}
