"""The paths that only large shapes and batches reach, which the host's checks leave out."""

import numpy as np
import pytest

from runtime_host import spec
from runtime_host.executor.lowering import compile_graph
from runtime_host.executor.sampling import draw
from runtime_host.spec import Batch, Draw, Graph, Input, KVSpace, Linear, Pick, Sampling, Segment, Weight, columns
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cuda import attending, draws
from support.running import Sequences, evaluate

NO_HISTORY = np.zeros(0, np.int32)


@pytest.mark.parametrize("format", ["bf16", "q4_0"])
def test_splits_give_the_same_bits_side_by_side_and_in_turn(device, format):
    rng = np.random.default_rng(0)
    weight, x = Weight.random("w", (40, 1632), format, rng), rng.integers(-99, 99, (257, 1632)).astype(np.float32)
    program = compile_graph(Graph({"out": Linear(Input("x", 1632), weight)}), device, 257, 1)
    many, few = (program(Batch([Segment(0, n, {})], inputs={"x": x[:n]})).outputs["out"] for n in (257, 3))

    np.testing.assert_allclose(many, x.astype(np.float64) @ weight.floats().T, atol=0.02)
    assert few.tobytes() == many[:3].tobytes()


@pytest.mark.parametrize("window", [None, 300])
def test_spans_give_the_same_bits_whoever_folds_them(device, monkeypatch, window):
    x, space = Input("x", 48), KVSpace("kv", 1, 1, 16, "f16")
    stored = spec.Store(columns(x, 0, 16), columns(x, 16, 16), space, 0)
    graph = Graph({"out": spec.Attend(columns(x, 32, 16), space, 0, 0.5, stored, window=window)})
    rows = np.random.default_rng(0).standard_normal((600, 48), np.float32)

    def run(device):
        return Sequences(device, [space], longest=600).run(compile_graph(graph, device, 256, 1), [rows])[0]

    merged = run(device)
    monkeypatch.setattr(attending, "PARTS", 1)
    assert run(device).tobytes() == merged.tobytes()
    np.testing.assert_allclose(merged, run(ReferenceDevice()), atol=4e-3)


def test_a_recurrence_with_no_kernel_runs_as_a_scan(device):
    rng, space = np.random.default_rng(0), spec.RecurrentSpace("conv", 2, 10)
    graph = Graph({"out": spec.CausalConv(Input("x", 5), Weight.of("taps", rng.normal(size=(5, 3))), space, 1).lower()})
    sequences = [rng.standard_normal((length, 5), np.float32) for length in (7, 2)]
    ours, theirs = (
        np.vstack(Sequences(each, [space], 2).run(compile_graph(graph, each, 8, 1), sequences, chunk=3))
        for each in (device, ReferenceDevice())
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_norms_of_different_runs_and_joined_columns_fuse_rightly(device):
    rng = np.random.default_rng(0)
    scales = {size: Weight.of("scale", rng.normal(size=size)) for size in (8, 24, 1200)}

    def build(x, angles):
        turned = spec.Rope(spec.RMSNorm(x + 1.0, scales[8], 0.1), angles, 24)
        normed = spec.RMSNorm(spec.RMSNorm(turned, scales[24], 0.1) + x, scales[1200], 0.1)
        joined = spec.Take(
            (normed, turned * x, spec.Reduce("add", normed, 1200)), np.arange(2401, dtype=np.int32)[::-1]
        )
        return joined * 2.0

    x, angles = rng.normal(size=(3, 1200)), rng.normal(size=(3, 20))
    expected = evaluate(ReferenceDevice(), build, x, angles)
    np.testing.assert_allclose(evaluate(device, build, x, angles), expected, rtol=1e-4, atol=1e-4)


def test_a_row_of_nan_stays_its_own_among_experts(device):
    rng = np.random.default_rng(0)
    gate, up, down = (Weight.random("w", (4 * 32, 32), "f32", rng) for _ in range(3))

    def build(x, logits):
        return spec.Experts("silu", x, spec.Route(logits, 2, True), 2, gate, up, down)

    x, logits = rng.normal(size=(3, 32)), np.array([[1, 1, 1, 1], [0, np.nan, 3, 2], [0, 5, -np.inf, 4]])
    ours = evaluate(device, build, x, logits)
    assert np.isnan(ours[1]).all()
    np.testing.assert_allclose(ours, evaluate(ReferenceDevice(), build, x, logits), rtol=1e-4, atol=1e-3)


@pytest.fixture
def sample(device, monkeypatch):
    monkeypatch.setattr(draws, "_CHUNK", 256)

    def run(logits, requests):
        rows, width = logits.shape
        program = compile_graph(Graph({}, (spec.Sample(Pick(Input("x", width))),)), device, rows, rows)
        return program(Batch([Segment(0, rows, {})], (), range(rows), requests, {"x": logits})).drawn

    return run


@pytest.mark.parametrize("vocabulary", [7, 600])
def test_draws_over_several_chunks_are_the_hosts(sample, vocabulary):
    rng = np.random.default_rng(vocabulary)
    edited = Sampling(((0, 5.0), (vocabulary - 1, 4.0)), 1.4, 0.7, -1.0, 0.8)
    settings = [Sampling(temperature=0), edited, Sampling(min_p=0.2), Sampling(temperature=9, top_k=3)]
    settings += [Sampling(top_p=0.0), Sampling(temperature=9, top_k=5, top_p=0.5)]
    mask = np.packbits(rng.random(608) < 0.5, bitorder="little").view(np.int32)
    requests = [
        Draw(
            sampling,
            int(rng.integers(2**64, dtype=np.uint64)),
            history,
            300,
            20 * masked,
            None,
            mask if masked else None,
        )
        for sampling in settings
        for masked in (False, True)
        for history in [rng.integers(vocabulary, size=400 * sampling.penalised, dtype=np.int32)]
    ]
    logits = rng.normal(0, 3, (len(requests), vocabulary)).astype(np.float32).round()

    for row, request, ours in zip(logits, requests, sample(logits, requests), strict=True):
        theirs = draw(row, request)
        assert (ours.token, ours.logprob) == (theirs.token, pytest.approx(theirs.logprob, abs=1e-5)), request
        assert [token for token, _ in ours.alternatives] == [token for token, _ in theirs.alternatives]


def test_bad_rows_give_no_token_and_extreme_settings_give_one(sample):
    logits = np.random.default_rng(0).standard_normal((5, 300), np.float32)
    logits[0, 0], logits[1, 299], logits[2, 77] = np.nan, np.inf, -np.inf
    extremes = [Sampling(((1, far), (2, -far)), far, far, -far, 1 / far) for far in (1e-300, 1e300)]
    requests = [Draw(Sampling(), 0, NO_HISTORY, 0, 1)] * 3
    requests += [Draw(sampling, 1, np.arange(40, dtype=np.int32), 10) for sampling in extremes]
    tokens = [drawn.token for drawn in sample(logits, requests)]
    assert tokens[:3] == [-1] * 3 and all(0 <= token < 300 for token in tokens[3:])
