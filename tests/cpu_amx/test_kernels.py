"""Each kernel against NumPy in float64, in every instruction set, real or emulated."""

from functools import cache

import numpy as np
import pytest

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import (
    Activation,
    Attend,
    Batch,
    Embed,
    Graph,
    Input,
    KVSpace,
    LayerNorm,
    Linear,
    Map,
    Segment,
    Store,
    Weight,
    columns,
    decode,
    encode,
)
from runtime_host_cpu_amx.device import CpuDevice
from support.emulation import ISAS
from support.running import Sequences, evaluate

FORMATS = ["f32", "f16", "bf16", "q8_0", "q4_0"]


@pytest.fixture(scope="module", params=ISAS, ids=lambda isa: isa.name)
def cpu(request):
    opened = CpuDevice(3, request.param)
    yield opened
    opened.close()


def rounded(values, format):
    return decode(encode(np.asarray(values, np.float32), format), format)


def exact_inputs(rng, rows, width):
    """Rows that no format rounds: small integers, with 127 in every block."""
    x = rng.integers(-127, 128, (rows, width)).astype(np.float32)
    x[:, ::32] = 127
    return x


@pytest.mark.parametrize("format", FORMATS)
def test_products_are_right_and_the_same_for_every_number_of_rows(cpu, format):
    rng = np.random.default_rng(0)
    width = 160 if format.startswith("q") else 147
    weight = Weight.of("w", rng.normal(size=(75, width))).converted(format)
    x = exact_inputs(rng, 50, width)
    program = compile_graph(Graph({"y": Linear(Input("x", width), weight)}), cpu, 50, 1)

    def product(rows):
        return program(Batch([Segment(0, len(rows), {})], inputs={"x": rows})).outputs["y"]

    whole = product(x)
    np.testing.assert_allclose(whole, x.astype(np.float64) @ weight.floats().T, atol=2e-3)
    for rows in range(1, 50):
        np.testing.assert_array_equal(product(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("format", FORMATS)
def test_lookup_gives_the_stored_weights(cpu, format):
    table = Weight.of("w", np.random.default_rng(0).normal(size=(70, 96))).converted(format)
    tokens = [69, 0, 31, 32, 5]
    program = compile_graph(Graph({"y": Embed(table)}), cpu, 8, 1)
    np.testing.assert_array_equal(program(Batch([Segment(0, 5, {})], tokens)).outputs["y"], table.floats()[tokens])


@pytest.mark.parametrize("strays", [0, 0.003, 0.015, 0.5, 1])
def test_bf16_weights_keep_every_bit_however_their_sizes_vary(cpu, strays):
    """Rows differ in scale, and some weights are zero or of any size at all."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(130, 200)) * 2.0 ** rng.integers(-100, 100, (130, 1))
    wild = (
        rng.normal(size=values.shape) * 2.0 ** rng.integers(-110, -20, values.shape) * rng.integers(0, 2, values.shape)
    )
    values = np.where(rng.random(values.shape) < strays, wild, values)
    values[64:96], values[100] = rng.normal(size=(32, 200)), 0
    table = Weight.of("w", np.where(abs(values) < 1e-37, 0, values)).converted("bf16")

    program = compile_graph(Graph({"y": Embed(table)}), cpu, 130, 1)
    np.testing.assert_array_equal(program(Batch([Segment(0, 130, {})], range(130))).outputs["y"], table.floats())
    for rows in (slice(None), slice(196, None)):
        product = evaluate(cpu, lambda x: Linear(x, table), np.eye(200)[rows])
        np.testing.assert_array_equal(product, table.floats().T[rows])


@pytest.mark.parametrize(("first", "second"), [("f32", "q8_0"), ("bf16", "bf16"), ("q8_0", "f32")])
def test_a_fused_perceptron_has_the_bits_of_its_separate_kernels(cpu, first, second):
    rng, inner = np.random.default_rng(0), 96 if second == "q8_0" else 75
    up, down = Weight.random("up", (inner, 64), first, rng, 0.3), Weight.random("down", (64, inner), second, rng, 0.3)
    x, bias = rng.normal(size=(45, 64)), Weight.of("bias", rng.normal(size=inner))

    def widen(rows):
        return Activation("gelu", Linear(rows, up) + bias)

    apart = evaluate(cpu, lambda rows: Linear(rows, down), evaluate(cpu, widen, x))
    for rows in (1, 7, 45):
        np.testing.assert_array_equal(evaluate(cpu, lambda rows: Linear(widen(rows), down), x[:rows]), apart[:rows])
    twice = evaluate(cpu, lambda rows: Linear(widen(Activation("tanh", Linear(widen(rows), down))), down), x)
    again = evaluate(cpu, lambda rows: Linear(widen(Activation("tanh", rows)), down), apart)
    np.testing.assert_array_equal(twice, again)


def test_layer_norm_is_accurate_under_a_large_mean(cpu):
    x = np.float32(np.random.default_rng(0).normal(1000, 1, (3, 75)))
    normed = evaluate(cpu, lambda rows: LayerNorm(rows, Weight.of("w", [2] * 75), None, 0), x)
    centred = x - x.mean(1, np.float64, keepdims=True)
    np.testing.assert_allclose(normed, 2 * centred / centred.std(1, keepdims=True), atol=5e-4)


def test_the_extremes_of_q8_0_do_not_overflow(cpu):
    stored = np.zeros((32, 34), np.uint8)
    stored[:, :2], stored[:16, 2:], stored[16:, 2:] = np.float16([1]).view(np.uint8), 128, 127
    weight = Weight("w", (32, 32), "q8_0", lambda: stored)
    x = np.float32([[127] * 32, [-127] * 32])
    np.testing.assert_allclose(evaluate(cpu, lambda rows: Linear(rows, weight), x), x @ weight.floats().T, rtol=1e-6)


def test_exp_and_log_are_accurate_over_their_range(cpu):
    x = np.linspace(-86, 88, 4000, dtype=np.float32).reshape(4, -1)
    np.testing.assert_allclose(evaluate(cpu, lambda a: Map("exp", (a,)), x), np.exp(x.astype(np.float64)), rtol=1e-5)
    y = np.concatenate([np.exp(x), 1 + x / 1e5])
    np.testing.assert_allclose(evaluate(cpu, lambda a: Map("log", (a,)), y), np.log(y.astype(np.float64)), rtol=1e-6)
    edges = np.float32([[-np.inf, -200, 0, 200, np.inf, np.nan]])
    np.testing.assert_array_equal(evaluate(cpu, lambda a: Map("exp", (a,)), edges), [[0, 0, 1, np.inf, np.inf, np.nan]])
    edges = np.float32([[-1, 0, 1, np.inf, np.nan]])
    np.testing.assert_array_equal(
        evaluate(cpu, lambda a: Map("log", (a,)), edges), [[np.nan, -np.inf, 0, np.inf, np.nan]]
    )


@cache
def attended(length, format, size, group, window):
    """Rows of keys, values and queries, and what attention makes of them."""
    stored = 2 * size
    x = rounded(np.random.default_rng(0).normal(size=(length, stored * (group + 2))), format)
    keys, values = (x[:, at : at + stored].reshape(length, 2, size).repeat(group, 1) for at in (0, stored))
    scores = np.einsum("qhd,khd->hqk", x[:, 2 * stored :].reshape(keys.shape), keys, dtype=np.float64, optimize=True)
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    weights = np.exp(scores * 0.2) * ((distance >= 0) & (distance < (window or length)))
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values, optimize=True)
    return x, mixed.reshape(length, -1)


@pytest.mark.parametrize(
    ("format", "size", "group", "window", "tolerance"),
    [
        ("f32", 40, 3, None, 1e-5),
        ("f16", 64, 1, 300, 1e-5),
        ("bf16", 96, 7, None, 2e-2),
        ("bf16", 64, 2, 5, 2e-2),
        ("q8_0", 64, 3, None, 1e-4),
    ],
)
def test_attention_is_right_and_the_same_in_prefill_and_decode(cpu, format, size, group, window, tolerance):
    length, stored, space = 1100, 2 * size, KVSpace(f"{format}-{size}-{group}", 1, 2, size, format)
    x, expected = attended(length, format, size, group, window)
    rows = Input("x", x.shape[1])
    store = Store(columns(rows, 0, stored), columns(rows, stored, stored), space, 0)
    graph = Graph({"y": Attend(columns(rows, 2 * stored, group * stored), space, 0, 0.2, store, window=window)})
    program, sequences = compile_graph(graph, cpu, 256, 1), Sequences(cpu, [space], 3, length)

    (whole,) = sequences.run(program, [x])
    np.testing.assert_allclose(whole, expected, atol=tolerance)
    for chunk in (1, 16, 17, 85):
        np.testing.assert_array_equal(sequences.run(program, [x[::-1][:333], x, x[:50]], chunk)[1], whole)
