"""Rewrites a Graph into the ops and weight formats that one Device has."""

from collections.abc import Callable, Mapping, Set
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

import numpy as np

from runtime_host.models import Model
from runtime_host.spec import (
    BLOCK,
    BLOCKS,
    CORE,
    FLOAT_TYPES,
    Batch,
    Device,
    Embed,
    Experts,
    Floats,
    Format,
    Graph,
    Hadamard,
    KVSpace,
    LayerNorm,
    Linear,
    LoadError,
    Op,
    Program,
    Result,
    RMSNorm,
    Route,
    Sample,
    Scan,
    StateSpace,
    Weight,
    habits_of,
)

from .sampling import draw

HOST_LOGITS = "<logits for the host>"


def compile_graph(
    graph: Graph, device: Device, most_rows: int, most_picks: int, quantize: Format | None = None
) -> Program:
    """Lower and compile. Where the Device has no `Sample`, the program fetches the logits and draws on the host."""
    graph = lower(graph, device, quantize)
    sample = next((effect for effect in graph.effects if isinstance(effect, Sample)), None)
    if sample is None or Sample in device.ops:
        return device.compile(graph, most_rows, most_picks)
    effects = tuple(effect for effect in graph.effects if effect is not sample)
    program = device.compile(Graph({**graph.outputs, HOST_LOGITS: sample.logits}, effects), most_rows, most_picks)

    def run(batch: Batch) -> Result:
        outputs = dict(program(replace(batch, draws=())).outputs)
        logits = outputs.pop(HOST_LOGITS)
        return Result(outputs, [draw(row, request) for row, request in zip(logits, batch.draws, strict=True)])

    return run


def lower(graph: Graph, device: Device, quantize: Format | None = None) -> Graph:
    """The same Graph in the Device's ops, but for `Sample`, and with its matrices in the Device's formats."""

    @cache
    def convert(weight: Weight, format: Format | None) -> Weight:
        if len(weight.shape) < 2:
            return weight
        if format and shrinks(weight.format, format) and weight.shape[1] % BLOCK == 0:
            weight = weight.converted(format)
        if weight.format in device.formats:
            return weight
        return weight.converted("f32" if weight.format in FLOAT_TYPES else habits_of(device).expanded)

    # Four bits in the tables of tokens would add half as much error again as all the other matrices make.
    ends = map(_last_product, (*graph.outputs.values(), *graph.effects))
    heads = {op.weight for op in ends if isinstance(op, Linear) and op.picked}
    # A router is small, and its errors choose other experts.
    routers = {op.logits.weight for op in graph.ops if isinstance(op, Route) and isinstance(op.logits, Linear)}

    def convert_weights(op: Op) -> Op:
        table = (isinstance(op, Embed) and op.by == "token") or (isinstance(op, Linear) and op.weight in heads)
        product = isinstance(op, Experts) or (isinstance(op, Linear) and op.weight not in routers)
        format: Format | None = "q8_0" if quantize and table else quantize if product else None
        return substitute(op, Weight, partial(convert, format=format))

    return rewrite(_lower_ops(graph, CORE | {Sample, *device.ops}), convert_weights)


def shrinks(format: Format, to: Format) -> bool:
    """Rounding to a format that is no smaller would only add error."""
    return BLOCKS[to].bytes / BLOCKS[to].values < BLOCKS[format].bytes / BLOCKS[format].values


def run_precision(published: Format, quantize: Format | None) -> Format:
    if quantize and quantize != published and not shrinks(published, quantize):
        raise LoadError(f"The model is already in {published}, which --quantize {quantize} cannot shrink.")
    return quantize or published


def spread_outliers(graph: Graph) -> Graph:
    """The same Graph, with less to lose by quantising.

    A few columns of a norm's result can be 50 times the rest, and then take all of an 8-bit block's range. So its
    products have both operands rotated, which leaves their results as they were.
    """
    spread = cache(Hadamard)

    def change(op: Op) -> Op:
        if not (isinstance(op, Linear) and isinstance(op.x, LayerNorm | RMSNorm)):
            return op
        suits = op.weight.format in FLOAT_TYPES and op.x.width % BLOCK == 0
        return Linear(spread(op.x), _rotated(op.weight)) if suits else op

    return rewrite(graph, change)


def _rotated(weight: Weight) -> Weight:
    """`Hadamard` of each row. BLAS is left out, since its sums differ between machines."""

    def read() -> Floats:
        values = weight.floats()
        for apart in (1 << n for n in range(BLOCK.bit_length() - 1)):
            low, high = values.reshape(-1, 2, apart).swapaxes(0, 1)
            values = np.stack([low + high, low - high], 1)
        return values.reshape(weight.shape) * np.float32(BLOCK**-0.5)

    source = weight.identity
    return replace(weight, format="f32", read=read, identity=(lambda: f"{source()} rotated") if source else None)


def with_spaces(model: Model, prefix: str = "", **changes: Any) -> Model:
    """The same model, with some fields of its KV spaces changed, and a prefix to their names."""

    def change(space: StateSpace) -> StateSpace:
        return replace(space, name=prefix + space.name, **changes) if isinstance(space, KVSpace) else space

    whole = rewrite(Graph(model.decoder.outputs, model.hidden), lambda op: substitute(op, KVSpace, change))
    return replace(model, decoder=Graph(whole.outputs), spaces=tuple(map(change, model.spaces)), hidden=whole.effects)


def _last_product(op: Op) -> Op:
    """What `op` is a function of, past any sampling, scaling or capping."""
    while len(op.sources) == 1 and not isinstance(op, Linear):
        (op,) = op.sources
    return op


def _lower_ops(graph: Graph, known: Set[type[Op]]) -> Graph:
    # A lowering may itself use ops beyond the core.
    while any(type(op) not in known for op in graph.ops):
        graph = rewrite(graph, lambda op: op if type(op) in known else op.lower())
    return rewrite(graph, lambda op: replace(op, body=_lower_ops(op.body, CORE)) if isinstance(op, Scan) else op)


def rewrite(graph: Graph, change: Callable[[Op], Op], given: Mapping[Op, Op] | None = None) -> Graph:
    """Pass each op that is not `given` through `change`, once it reads the changed ops in place of its old sources."""
    new = dict(given or {})
    for op in graph.ops:
        if op not in new:
            new[op] = change(substitute(op, Op, new.__getitem__))
    return Graph({name: new[op] for name, op in graph.outputs.items()}, tuple(new[op] for op in graph.effects))


def substitute(op: Op, kind: type, change: Callable[[Any], object]) -> Op:
    """A copy of `op` in which every operand of one kind has passed through `change`."""

    def visit(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        return change(value) if isinstance(value, kind) else value

    operands: Mapping[str, Any] = {field.name: visit(getattr(op, field.name)) for field in fields(op) if field.init}
    return replace(op, **operands)
