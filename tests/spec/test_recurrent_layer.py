"""The contract holds a recurrent layer: Qwen3.5's gated delta net, with random weights."""

import numpy as np
import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import (
    Activation,
    Batch,
    CausalConv,
    Gated,
    GatedDelta,
    Graph,
    Input,
    Linear,
    RecurrentSpace,
    RMSNorm,
    Weight,
    columns,
)
from support.running import MOST_ROWS, Sequences, weight
from support.tiny_models import randomise

WIDTH, TAPS, KEY_SIZE, VALUE_SIZE = 40, 4, 12, 10
KEYS, VALUES = 2 * KEY_SIZE, 4 * VALUE_SIZE
CONV = RecurrentSpace("conv", 1, (2 * KEYS + VALUES) * (TAPS - 1))
DELTA = RecurrentSpace("delta", 1, VALUES * KEY_SIZE)
INPUTS = [np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32) for rows in (37, 2, 20)]


def linear(module, x):
    return Linear(x, weight("matrix", module.weight))


def scaled_to(length, x):
    """Each key head, scaled to this length."""
    return RMSNorm(x, Weight.of("length", np.full(KEY_SIZE, length / KEY_SIZE**0.5)), 1e-6 / KEY_SIZE)


def graph(net):
    x = Input("x", WIDTH)
    filters = weight("filters", net.conv1d.weight[:, 0])
    mixed = Activation("silu", CausalConv(linear(net.in_proj_qkv, x), filters, CONV, 0))
    q, k = scaled_to(KEY_SIZE**-0.5, columns(mixed, 0, KEYS)), scaled_to(1, columns(mixed, KEYS, KEYS))
    step = Activation("softplus", linear(net.in_proj_a, x) + weight("step", net.dt_bias))
    log_decay, rate = step * weight("decay", -net.A_log.exp()), Activation("sigmoid", linear(net.in_proj_b, x))
    recalled = GatedDelta(q, k, columns(mixed, 2 * KEYS, VALUES), log_decay, rate, KEY_SIZE, DELTA, 0)
    normed = RMSNorm(recalled, weight("scale", net.norm.weight), net.layer_norm_epsilon)
    return Graph({"out": linear(net.out_proj, Gated("silu", linear(net.in_proj_z, x), normed))})


@pytest.fixture(scope="module")
def net():
    config = Qwen3_5TextConfig(
        hidden_size=WIDTH,
        linear_conv_kernel_dim=TAPS,
        linear_key_head_dim=KEY_SIZE,
        linear_value_head_dim=VALUE_SIZE,
        linear_num_key_heads=KEYS // KEY_SIZE,
        linear_num_value_heads=VALUES // VALUE_SIZE,
    )
    return randomise(Qwen3_5GatedDeltaNet(config, 0))


@pytest.fixture
def program(device, net):
    return compile_graph(graph(net), device, MOST_ROWS, 1)


@pytest.fixture
def state(device):
    return Sequences(device, [CONV, DELTA], len(INPUTS))


def test_it_matches_transformers(net, program, state):
    for x, actual in zip(INPUTS, state.run(program, INPUTS), strict=True):
        np.testing.assert_allclose(actual, net(torch.tensor(x)[None])[0].detach(), atol=1e-4)


@pytest.mark.parametrize("chunk", [1, 3, 16])
def test_bits_do_not_depend_on_batch_or_chunks(program, state, chunk):
    alone = [state.run(program, [x])[0].tobytes() for x in INPUTS]
    assert [rows.tobytes() for rows in state.run(program, INPUTS, chunk)] == alone


def test_state_resumes_from_another_page(device, program, state):
    x = INPUTS[0]
    (whole,) = state.run(program, [x])
    state.run(program, [x[:30]])
    for space in (CONV, DELTA):
        (source,), (target,), _ = state.pages[space.name]
        device.write_page(space, target, device.read_page(space, source))
    rest = program(Batch([state.segment(1, 30, 7)], inputs={"x": x[30:]})).outputs["out"]
    assert rest.tobytes() == whole[30:].tobytes()
