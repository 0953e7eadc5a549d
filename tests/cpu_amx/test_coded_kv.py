"""Attention over the coded KV formats, against float64 over what the spec's codecs decode."""

from contextlib import closing
from itertools import cycle, product
from typing import get_args

import numpy as np
import pytest

from runtime_host.cli.options import KV_FORMATS
from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import CODED_FORMATS, Attend, Graph, Input, KVFormat, KVSpace, LoadError, Store, columns
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from support.emulation import ISAS
from support.running import Sequences

HEADS = 2
SHAPES = [(128, 2, None), (64, 3, None), (96, 7, 40), (256, 1, None)]
"""Head sizes, groups and windows."""


def attention(device, space, group, length, window=None):
    """A function that runs sequences whose rows are keys, values and queries."""
    stored = HEADS * space.head_size
    rows = Input("x", stored * (group + 2))
    store = Store(columns(rows, 0, stored), columns(rows, stored, stored), space, 0)
    graph = Graph({"y": Attend(columns(rows, 2 * stored, group * stored), space, 0, 0.1, store, window=window)})
    program, sequences = compile_graph(graph, device, 256, 1), Sequences(device, [space], 3, length)
    return lambda *arguments: sequences.run(program, *arguments)


def expected(x, space, group, window):
    keys, values, queries = np.split(x.reshape(len(x), -1, space.head_size), [HEADS, 2 * HEADS], axis=1)
    keys, values = (
        codec.decode(codec.encode(part.reshape(-1, codec.run))).reshape(part.shape).repeat(group, 1).swapaxes(0, 1)
        for codec, part in zip(space.codecs, (keys, values), strict=True)
    )
    distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    weights = np.exp(np.float64(queries.swapaxes(0, 1)) @ keys.mT * 0.1)
    weights *= (distance >= 0) & (distance < (window or len(x)))
    return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(len(x), -1)


def check(device, format, size, group, window, length, tolerance):
    space = KVSpace("kv", 1, HEADS, size, format)
    x = np.random.default_rng(size).standard_normal((length, HEADS * size * (group + 2)), np.float32)
    x[3, : HEADS * size], x[5] = 0, 0
    run = attention(device, space, group, length, window)
    (whole,) = run([x])
    np.testing.assert_allclose(whole, expected(x, space, group, window), atol=tolerance)
    for chunk in (1, 17):
        np.testing.assert_array_equal(run([x[::-1][: length // 3], x, x[:20]], chunk)[1], whole)


@pytest.mark.parametrize("format", CODED_FORMATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference(format, shape):
    check(ReferenceDevice(), format, *shape, 35, 1e-5)


def cases():
    """This CPU's best instruction set takes every format in the usual shapes. The others take turns at the rest."""
    yield from product(ISAS[:1], CODED_FORMATS, SHAPES[:2])
    yield from zip(sorted(ISAS * 2, key=ISAS.index), cycle(CODED_FORMATS), cycle(SHAPES[::-1]))


@pytest.mark.parametrize(("isa", "format", "shape"), list(cases()), ids=lambda each: getattr(each, "name", str(each)))
def test_cpu_amx(isa, format, shape):
    """In float32, one code that differed from the reference's would exceed the tolerance."""
    with closing(CpuDevice(3, isa)) as device:
        check(device, format, *shape, 550, 2e-2 if isa.bf16_dot else 1e-5)


@pytest.mark.parametrize("format", CODED_FORMATS)
def test_what_cannot_be_stored_spoils_only_the_rows_that_see_it(format):
    size, group, _ = SHAPES[1]
    x = np.random.default_rng(0).standard_normal((20, HEADS * size * (group + 2)), np.float32)
    with closing(CpuDevice(2)) as device:
        run = attention(device, KVSpace("kv", 1, HEADS, size, format), group, len(x))
        (clean,) = run([x])
        for column, wrong in [(40, np.nan), (40, -np.inf), (40, 1e30), *((HEADS * size, n) for n in (np.nan, 1e7))]:
            spoilt = x.copy()
            spoilt[9, column] = wrong
            (result,) = run([spoilt])
            np.testing.assert_array_equal(result[:9], clean[:9])
            assert np.isnan(result[9:, : size * group]).all()
            np.testing.assert_array_equal(run([x[:9]])[0], clean[:9], "it is stale now")


@pytest.mark.parametrize(
    ("format", "blocks", "packed"),
    [
        ("turboquant_q4", 72 + 72, 72 + 72),
        ("turboquant_q3", 56 + 56, 50 + 56),
        ("turbo3_tcq", 52 + 56, 52 + 56),
        ("polarquant", 82 + 82, 66 + 72),
        ("qjl", 34 + 56, 34 + 56),
    ],
)
def test_pages_have_the_stated_size(format, blocks, packed):
    space = KVSpace("kv", 5, 3, 128, format)
    assert ReferenceDevice().page_bytes(space) == 5 * 3 * 32 * blocks
    with closing(CpuDevice(1)) as device:
        assert device.page_bytes(space) == 5 * 3 * 32 * packed


@pytest.mark.parametrize("format", CODED_FORMATS)
def test_a_head_that_has_no_whole_runs_is_refused(format):
    with pytest.raises(LoadError, match=f"{format} need a head size that 32 divides, not 80"):
        KVSpace("kv", 1, 1, 80, format)


def test_the_command_line_offers_every_format():
    assert set(KV_FORMATS) == set(get_args(KVFormat)) >= set(CODED_FORMATS)
