"""Each op beyond the core against torch: its lowering on the reference, and its kernel where a Device has one."""

from functools import partial, reduce
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from runtime_host import spec
from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import Graph, Input, KVSpace, RecurrentSpace, Weight, columns
from support.running import MOST_ROWS, Sequences, evaluate, weight


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.reshape(len(actual), -1), rtol=1e-5, atol=2e-6)


def scan(device, op, x):
    program = compile_graph(Graph({"out": op}), device, MOST_ROWS, 1)
    return Sequences(device, [op.space]).run(program, [x.numpy()], chunk=5)[0]


@pytest.mark.parametrize(("width", "size"), [(64, 64), (100, 100), (72, 24)])
def test_rms_norm(device, width, size):
    x, scale = torch.randn(5, width), torch.randn(size)
    actual = evaluate(device, lambda x: spec.RMSNorm(x, weight("scale", scale), 0.01), x)
    assert_close(actual, functional.rms_norm(x.view(5, -1, size), [size], scale, 0.01))


@pytest.mark.parametrize("biased", [False, True])
def test_layer_norm(device, biased):
    x, scale, bias = torch.randn(5, 50) + 3, torch.randn(50), torch.randn(50) if biased else None
    vectors = weight("scale", scale), weight("bias", bias) if biased else None
    actual = evaluate(device, lambda x: spec.LayerNorm(x, *vectors, 0.01), x)
    assert_close(actual, functional.layer_norm(x, [50], scale, bias, 0.01))


def test_hadamard(device):
    x, matrix = torch.randn(5, 3, 32), reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 5)
    assert_close(evaluate(device, spec.Hadamard, x.flatten(1)), x @ matrix / 32**0.5)


def nonlinearity(function):
    return partial(functional.gelu, approximate="tanh") if function == "gelu_tanh" else getattr(functional, function)


@pytest.mark.parametrize("function", get_args(spec.Nonlinearity))
def test_activation(device, function):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, -200, -88.5, 88.5, 200, 1e30])]).view(9, -1)
    assert_close(evaluate(device, lambda x: spec.Activation(function, x), x), nonlinearity(function)(x.double()))


@pytest.mark.parametrize("function", ["silu", "sigmoid", "gelu_tanh"])
def test_gated(device, function):
    gate, up = torch.randn(4, 100) * 40, torch.randn(4, 100)
    assert_close(evaluate(device, lambda *xs: spec.Gated(function, *xs), gate, up), nonlinearity(function)(gate) * up)


@pytest.mark.parametrize("position", [0, 2**18 - 40])
def test_angles(device, position):
    frequencies = torch.tensor([1, 0.77, 0.01, 1e-6, 0])
    graph = Graph({"out": spec.Angles(weight("frequencies", frequencies), 1.25, position + 40)})
    actual = compile_graph(graph, device, 40, 1)(spec.Batch([spec.Segment(position, 40, {})])).outputs["out"]
    angles = torch.arange(position, position + 40).float().outer(frequencies).double()
    np.testing.assert_allclose(actual, torch.hstack([angles.cos(), angles.sin()]) * 1.25, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("size", "pairs"), [(16, 8), (24, 12), (80, 40), (80, 10)])
def test_rope(device, size, pairs):
    x, angles = torch.randn(5, 3, size), torch.randn(5, pairs)
    cos, sin = angles.cos(), angles.sin()
    actual = evaluate(device, lambda *xs: spec.Rope(*xs, size), x.flatten(1), torch.hstack([cos, sin]))
    assert_close(actual, apply_rotary_pos_emb(x, x, cos.tile(2), sin.tile(2))[0])


@pytest.mark.parametrize("taps", [2, 4])
def test_causal_conv(device, taps):
    x, filters = torch.randn(12, 10), torch.randn(10, taps)
    op = spec.CausalConv(Input("x", 10), weight("filters", filters), RecurrentSpace("conv", 2, 10 * (taps - 1)), 1)
    expected = functional.conv1d(functional.pad(x.T, (taps - 1, 0)), filters[:, None], groups=10)
    assert_close(scan(device, op, x), expected.T)


@pytest.mark.parametrize("key_heads", [2, 4])
def test_gated_delta(device, key_heads):
    q, k = functional.normalize(torch.randn(2, 1, 12, key_heads, 6), dim=-1)
    v, log_decay, rate = torch.randn(1, 12, 4, 5), -torch.rand(1, 12, 4), torch.rand(1, 12, 4)
    parts = [part[0].flatten(1) for part in (q / 6**0.5, k, v, log_decay, rate)]
    ends = np.cumsum([part.shape[1] for part in parts]).tolist()
    x = Input("x", ends[-1])
    operands = [columns(x, start, end - start) for start, end in zip([0, *ends], ends, strict=False)]
    op = spec.GatedDelta(*operands, 6, RecurrentSpace("delta", 1, 4 * 5 * 6), 0)
    assert_close(scan(device, op, torch.hstack(parts)), torch_recurrent_gated_delta_rule(q, k, v, log_decay, rate)[0])


X, ODD = Input("x", 8), Input("odd", 3)
VECTOR, MATRIX = Weight.of("vector", np.ones(3)), Weight.of("matrix", np.ones((8, 3)))
MISFITS = {
    "Linear": lambda: spec.Linear(X, MATRIX),
    "Map": lambda: X + spec.Pick(X),
    "Reduce": lambda: spec.Reduce("add", X, 3),
    "Take": lambda: columns(X, 6, 3),
    "Pick": lambda: spec.Pick(spec.Pick(X)),
    "Store": lambda: spec.Store(X, X, KVSpace("kv", 1, 2, 4, "f32"), 1),
    "Attend": lambda: spec.Attend(X, KVSpace("kv", 1, 2, 4, "f32"), 0, 1.0, causal=False, window=2),
    "RMSNorm": lambda: spec.RMSNorm(X, VECTOR, 0.1),
    "LayerNorm": lambda: spec.LayerNorm(X, VECTOR, None, 0.1),
    "Rope": lambda: spec.Rope(X, X, 4),
    "Gated": lambda: spec.Gated("silu", X, ODD),
    "Route": lambda: spec.Route(ODD, 4, True),
    "Experts": lambda: spec.Experts("silu", X, ODD, 1, MATRIX, MATRIX, MATRIX),
    "Sample": lambda: spec.Sample(X),
    "CausalConv": lambda: spec.CausalConv(X, MATRIX, RecurrentSpace("conv", 1, 24), 0),
    "GatedDelta": lambda: spec.GatedDelta(X, X, X, ODD, ODD, 4, RecurrentSpace("delta", 1, 32), 0),
}


@pytest.mark.parametrize("name", MISFITS)
def test_operands_that_do_not_fit_are_refused(name):
    with pytest.raises(ValueError, match=f"bad {name}:"):
        MISFITS[name]()
