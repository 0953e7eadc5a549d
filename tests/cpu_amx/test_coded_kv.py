"""Attention over the coded KV formats, against float64 over what the spec's codecs decode."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import get_args

import numpy as np
import pytest

from runtime_host.cli.options import KV_FORMATS
from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import (
    CODED_FORMATS,
    FLOAT_TYPES,
    Attend,
    Codec,
    Graph,
    Input,
    KVFormat,
    KVSpace,
    LoadError,
    Store,
    columns,
)
from runtime_host.spec.kv_codecs import codec, codecs_for
from runtime_host.verify.checks import Checker
from runtime_host.verify.miniature import miniature
from runtime_host.verify.reference import ReferenceDevice
from runtime_host.verify.signatures import check_names
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.jit.compiler import Compiler
from runtime_host_cpu_amx.jit.isa import TUNED
from runtime_host_cpu_amx.jit.values import F32, I32
from runtime_host_cpu_amx.kernels.attention import Attention
from runtime_host_cpu_amx.kernels.codes import quantise, scale_bits
from runtime_host_cpu_amx.kernels.heads import CodedHeads
from support.emulation import ISAS
from support.running import Sequences

HEADS = 2
NAMES = sorted({name for pair in CODED_FORMATS.values() for name in pair})
SHAPES = [(128, 2, None), (64, 3, None), (96, 7, 40), (256, 1, None)]
"""Head sizes, groups and windows."""


def attention(device, space, group, length, window=None):
    """A function that runs sequences whose rows are keys, values and queries."""
    stored = HEADS * space.head_size
    rows = Input("x", stored * (group + 2))
    store = Store(columns(rows, 0, stored), columns(rows, stored, stored), space, 0)
    graph = Graph(
        {"y": Attend(columns(rows, 2 * stored, group * stored), space, 0, space.head_size**-0.5, store, window=window)}
    )
    program, sequences = compile_graph(graph, device, 256, 1), Sequences(device, [space], 3, length)
    return lambda *arguments: sequences.run(program, *arguments)


def expected(x, space, group, window):
    keys, values, queries = np.split(x.reshape(len(x), -1, space.head_size), [HEADS, 2 * HEADS], axis=1)
    keys, values = (
        each.decode(each.encode(part.reshape(-1, each.run))).reshape(part.shape).repeat(group, 1).swapaxes(0, 1)
        for each, part in zip(space.codecs, (keys, values), strict=True)
    )
    distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    weights = np.exp(np.float64(queries.swapaxes(0, 1)) @ keys.mT * space.head_size**-0.5)
    weights *= (distance >= 0) & (distance < (window or len(x)))
    return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(len(x), -1)


def check(device, format, size, group, window, length, tolerance):
    space = KVSpace("kv", 1, HEADS, size, format)
    x = np.random.default_rng(size).standard_normal((length, HEADS * size * (group + 2)), np.float32)
    x[3, : HEADS * size], x[5] = 0, 0
    run = attention(device, space, group, length, window)
    (whole,) = run([x])
    right = expected(x, space, group, window)
    assert (np.linalg.norm(whole - right, axis=1) / np.linalg.norm(right, axis=1)).max() < tolerance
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
    """Queries are rounded to 8 bits for keys of 4 bits or 1. The formats' own errors are ten times the tolerance."""
    rounds = isa.bf16_dot or format in ("turboquant_q4", "polarquant", "qjl")
    with closing(CpuDevice(3, isa)) as device:
        check(device, format, *shape, 550, 1.5e-2 if rounds else 1e-5)


@dataclass(frozen=True)
class Quantise:
    """A task is one row, which its codes and then the bits of its scale replace."""

    codec: Codec

    def emit(self, k, rows, row, _):
        at = rows + row * (self.codec.width + 1) * 4
        codes, scale = quantise(k, self.codec, k.load(F32, at, self.codec.run))
        k.store(codes, at)
        k.store(scale_bits(self.codec, scale).to(I32), at + self.codec.width * 4)


@pytest.mark.parametrize(
    ("isa", "name", "run"),
    [
        *product(ISAS[:1], NAMES, [128]),
        *zip(cycle(ISAS[1:] or ISAS), NAMES, cycle([64, 32])),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_the_encoder_agrees_with_the_spec_in_every_bit(isa, name, run):
    coder, rng, compiler = codec(name, run), np.random.default_rng(0), Compiler(isa)
    x = np.float32(rng.standard_t(3, (500, coder.run)) * 10 ** rng.uniform(-7, 2, (500, 1)))
    x[:100] = rng.integers(-1, 2, (100, coder.run))  # These fall on the edges between codes.
    rows = np.pad(x, ((0, 0), (0, coder.width + 1 - coder.run))).view(np.int32)
    for row in range(len(rows)):
        compiler.function(Quantise(coder))(rows.ctypes.data, row, 0)
    scales = np.float32(rows[:, -1:].astype(np.int16).view(FLOAT_TYPES[coder.scale_format]))
    np.testing.assert_array_equal(np.float32(coder.table)[rows[:, :-1]] * scales, coder.unpack(coder.encode(x)))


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


@pytest.mark.parametrize("isa", TUNED, ids=lambda isa: isa.name)
def test_turboquant_q4_looks_up_its_keys_in_registers(isa):
    kernel = Attention(CodedHeads(codecs_for("turboquant_q4", 32), 1, 32), 1, 1.0, True)
    assembly = Compiler(isa).assembly(kernel)
    assert ("tbl" if "neon" in isa.features else "vpshufb") in assembly
    assert "\tbl\t" not in assembly and "movabsq\t$__" not in assembly, "it calls a library"


def test_the_command_line_offers_every_format():
    assert set(KV_FORMATS) == set(get_args(KVFormat)) >= set(CODED_FORMATS)


@pytest.mark.parametrize("format", CODED_FORMATS)
def test_verification_passes_it_and_fails_a_softmax_scale_that_is_out_by_a_twentieth(format):
    class Skewed(ReferenceDevice):
        def _attend(self, op, *rest):
            return super()._attend(replace(op, scale=op.scale * 1.05), *rest)

    space, rows = KVSpace("kv", 1, HEADS, 64, format), [Input(name, HEADS * 64) for name in ("keys", "values")]
    graph = Graph({"y": Attend(Input("queries", HEADS * 64 * 3), space, 0, 64**-0.5, Store(*rows, space, 0))})
    (name,) = (name for name in check_names(graph) if name.startswith("Attend"))
    for device, status in (CpuDevice(2), "pass"), (Skewed(), "fail"):
        with closing(device):
            assert Checker(device, miniature(graph, 0), 0).check(name).status == status
