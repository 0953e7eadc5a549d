from types import SimpleNamespace

import numpy as np
import pytest

from runtime_host import spec
from runtime_host.executor.lowering import compile_graph, lower
from runtime_host.executor.sampling import draw
from runtime_host.models import load_model
from runtime_host.spec import CORE, Batch, Draw, Embed, Graph, Input, Linear, Sample, Sampling, Weight
from support.running import Sequences, model_logits, random_tokens
from support.tiny_models import save_tiny_model


def having(*ops, formats=()):
    """All that `lower` asks of a Device."""
    return SimpleNamespace(ops=set(ops), formats=set(formats))


def kinds(graph):
    return {type(op) for op in graph.ops}


def matrices(graph):
    return {op.table if isinstance(op, Embed) else op.weight for op in graph.ops if isinstance(op, Embed | Linear)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"tie_word_embeddings": True, "intermediate_size": 100, "head_dim": 32}
    return load_model(save_tiny_model(tmp_path_factory.mktemp("model"), dtype="bfloat16", **config), None)


def test_only_the_ops_that_the_device_lacks_are_lowered(model):
    assert kinds(lower(model.decoder, having())) <= CORE
    assert kinds(lower(model.decoder, having(spec.Rope, spec.Activation))) - CORE == {spec.Rope, spec.Activation}


def test_scan_bodies_are_lowered_to_the_core_on_any_device():
    state = spec.Activation("silu", Input("state", 4) + Input("0", 4))
    scan = spec.Scan((Input("x", 4),), Graph({"out": state, "state": state}), spec.RecurrentSpace("s", 1, 4), 0)
    assert kinds(lower(Graph({"out": scan}), having(spec.Activation)).outputs["out"].body) <= CORE


def test_depth_is_not_bound_by_the_stack():
    x = Input("x", 4)
    for _ in range(1500):
        x = spec.Gated("silu", x, x)
    assert len(lower(Graph({"out": x}), having()).ops) == 1 + 1500 * 5


@pytest.mark.parametrize(
    ("quantize", "formats", "usual", "awkward", "tables"),
    [
        (None, {"bf16"}, "bf16", "bf16", "bf16"),
        (None, set(), "f32", "f32", "f32"),
        ("q8_0", {"bf16", "q8_0"}, "q8_0", "bf16", "q8_0"),
        ("q4_0", {"q4_0"}, "q4_0", "f32", "f32"),
        ("q4_0", {"q4_0", "q8_0"}, "q4_0", "f32", "q8_0"),
    ],
)
def test_matrices_take_formats_that_the_device_has(model, quantize, formats, usual, awkward, tables):
    graph = lower(model.decoder, having(spec.RMSNorm, formats=formats), quantize)
    assert len(matrices(graph)) == len(matrices(model.decoder)) + 1  # Angles lowers to a table.
    special = {"rope": "f32", "down_proj": awkward, "embed_tokens": tables, "lm_head": tables}
    for matrix in matrices(graph):
        assert matrix.format == next((special[part] for part in matrix.name.split(".") if part in special), usual)
    assert {op.weight.format for op in graph.ops if isinstance(op, spec.RMSNorm)} == {"bf16"}


def test_a_device_without_the_format_gets_the_quantised_values():
    values = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    (matrix,) = matrices(
        lower(Graph({"out": spec.Linear(spec.Input("x", 64), Weight.of("matrix", values))}), having(), "q4_0")
    )
    np.testing.assert_array_equal(matrix.read(), spec.decode(spec.encode(values, "q4_0"), "q4_0"), strict=True)
    assert not np.array_equal(matrix.read(), values)


def test_q8_0_stays_near_the_published_weights(device, model):
    tokens = random_tokens(20)
    assert 0 < np.abs(model_logits(device, model, tokens, "q8_0") - model_logits(device, model, tokens)).mean() < 0.1


@pytest.mark.parametrize("outputs", [(), ("logits",)])
def test_any_device_can_sample(device, model, outputs):
    tokens, picks, logits = random_tokens(10), [2, 9], model.decoder.outputs["logits"]
    draws = [Draw(Sampling(top_k=20), key, np.empty(0, np.int32), 0) for key in (1, 2)]
    expected = list(map(draw, model_logits(device, model, tokens)[picks], draws))
    program = compile_graph(Graph(dict.fromkeys(outputs, logits), (Sample(logits),)), device, 10, 2)
    result = program(Batch([Sequences(device, model.spaces).segment(0, 0, 10)], tokens, picks, draws))
    assert (tuple(result.outputs), list(result.drawn)) == (outputs, expected)
