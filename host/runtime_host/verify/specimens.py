"""Small Graphs with awkward shapes, which between them hold every op and every format that a Device takes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args, get_type_hints

import numpy as np

from runtime_host import spec
from runtime_host.executor.lowering import lower
from runtime_host.spec import BLOCKS, Device, Embed, Format, Graph, KVSpace, Linear, LoadError, Map, Op, Pick, Weight

TOKENS = 131


def specimens(device: Device) -> list[Graph]:
    """In the Device's own ops."""
    products = [_products(format) for format in get_args(Format) if format == "f32" or format in device.formats]
    graphs = [_rows(), _adapters(), _recurrences(), _windows(), *products, *map(_attention, _spaces(device))]
    if spec.Sample in device.ops:
        graphs.append(_sampler())
    return [lower(graph, device) for graph in graphs]


def _rows() -> Graph:
    x = _tokens(72)
    x = spec.RMSNorm(spec.LayerNorm(x, _vector(72), _vector(72), 1e-5), _vector(24), 1e-6)
    angles = spec.Angles(Weight.of("frequencies", 0.3 ** np.arange(10)), 1.1, 1024)
    y = spec.Rope(x, angles, 24)
    outputs: dict[str, Op] = {"largest": spec.Reduce("max", y, 9), "less": Map("less", (x, y)) * (x - y)}
    outputs["spread"] = spec.Hadamard(spec.columns(x, 3, 64))
    for function in get_args(get_type_hints(spec.Activation)["function"]):
        outputs[function] = spec.Activation(function, x * 3.0) + spec.Gated(function, y * 3.0, x)
    return Graph(outputs)


def _adapters() -> Graph:
    x, outputs = _tokens(70), dict[str, Op]()
    for format in ("f32", "bf16"):
        downs, ups = zip(*((_matrix(rank, 70, format), _matrix(45, rank, format)) for rank in (19, 4)), strict=True)
        outputs[format] = spec.Adapt(_linear(x, 45), x, spec.Input("choice", 1), downs, ups, (2.0, 0.7))
    return Graph(outputs)


def _recurrences() -> Graph:
    x: Op = spec.RMSNorm(_tokens(40), _vector(40), 1e-6)
    x = spec.CausalConv(x, _matrix(40, 4), spec.RecurrentSpace("convolution", 2, 120), 1)
    queries, keys = (spec.RMSNorm(_linear(x, 48), Weight.of("unit", [24**-0.5] * 24), 1e-6) for _ in range(2))
    decay, rate = spec.Activation("softplus", _linear(x, 4)) * -0.2, spec.Activation("sigmoid", _linear(x, 4))
    space = spec.RecurrentSpace("delta", 1, 80 * 24)
    return Graph({"out": spec.GatedDelta(queries, keys, _linear(x, 80), decay, rate, 24, space, 0)})


def _windows() -> Graph:
    ring, flat = KVSpace("ring", 1, 1, 40, "f32", 50), KVSpace("flat", 1, 3, 16, "f32")
    return Graph({"ring": _attend(ring, 5), "window": _attend(flat, 1, 50)})


def _products(format: Format) -> Graph:
    block = BLOCKS[format].values
    width, inner = (147, 40) if block == 1 else (max(160 // block, 1) * block, block)
    x = Embed(_matrix(TOKENS, width, format)) * width**0.5
    shares = spec.Route(_linear(x, 5), 2, normalise=format == "f32")
    gate, up, down = (_matrix(5 * rows, columns, format) for rows, columns in [(inner, width)] * 2 + [(width, inner)])
    x = x + spec.Experts("silu", x, shares, 2, gate, up, down)
    return Graph({"out": Linear(Pick(x), _matrix(75, width, format))})


def _sampler() -> Graph:
    """What it draws is fed back to it, so it embeds every token that it can draw."""
    tokens = 1500
    return Graph({}, (spec.Sample(_linear(Pick(_tokens(40, tokens)), tokens)),))


def _attention(space: KVSpace) -> Graph:
    return Graph({"out": _attend(space, 3)})


def _spaces(device: Device) -> Iterator[KVSpace]:
    """One for each format that `--kv-cache` can name and the Device can store."""
    for format in get_args(get_args(get_type_hints(spec.Options)["kv_cache"])[0]):
        with suppress(LoadError):
            device.page_bytes(space := KVSpace(format, 1, 2, 40 if format in spec.FLOAT_TYPES else 128, format))
            yield space


def _attend(space: KVSpace, group: int, window: int | None = None) -> Op:
    x, width = _tokens(40), space.heads * space.head_size
    stored = spec.Store(_linear(x, width), _linear(x, width), space, 0)
    queries = _linear(x, group * width)
    return spec.Attend(queries, space, 0, space.head_size**-0.5, stored, window=window or space.window)


def _tokens(width: int, count: int = TOKENS) -> Op:
    return Embed(_matrix(count, width)) * math.sqrt(width)


def _linear(x: Op, width: int) -> Op:
    return Linear(x, _matrix(width, x.width))


def _matrix(rows: int, columns: int, format: Format = "f32") -> Weight:
    """Only its shape and format count, since the checks draw their own matrices."""
    return Weight.random("matrix", (rows, columns), format, np.random.default_rng(0))


def _vector(size: int) -> Weight:
    return Weight.of("vector", np.linspace(0.5, 1.5, size))
