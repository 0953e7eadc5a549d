"""The contract holds an encoder-decoder: a tiny random BART, in two Graphs that share a space."""

import numpy as np
import pytest
import torch
from transformers import BartConfig, BartModel

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import Activation, Attend, Embed, Graph, Input, KVSpace, LayerNorm, Linear, Pick, Store
from support.running import MOST_ROWS, Sequences, random_tokens, weight
from support.tiny_models import randomise

WIDTH, HEADS, LAYERS = 72, 3, 2
SCRATCH = KVSpace("scratch", 1, HEADS, WIDTH // HEADS, "f32")
"""Every encoder layer uses the same one: it has read its keys before the next layer has any to write."""
CROSS, OWN = (KVSpace(name, LAYERS, HEADS, WIDTH // HEADS, "f32") for name in ("cross", "own"))


def linear(module, x):
    return Linear(x, weight("matrix", module.weight)) + weight("bias", module.bias)


def norm(module, x):
    return LayerNorm(x, weight("scale", module.weight), weight("bias", module.bias), module.eps)


def store(module, x, space, layer):
    return Store(linear(module.k_proj, x), linear(module.v_proj, x), space, layer)


def attend(module, x, space, layer, **how):
    return linear(module.out_proj, Attend(linear(module.q_proj, x), space, layer, module.scaling, **how))


def embed(stack, x):
    positions = weight("positions", stack.embed_positions.weight[stack.embed_positions.offset :])
    return norm(stack.layernorm_embedding, x + Embed(positions, by="position"))


def self_attention(block, x, space, layer, causal):
    stored = store(block.self_attn, x, space, layer)
    return norm(block.self_attn_layer_norm, x + attend(block.self_attn, x, space, layer, after=stored, causal=causal))


def mlp(block, x):
    return norm(block.final_layer_norm, x + linear(block.fc2, Activation("gelu", linear(block.fc1, x))))


def encoder(bart):
    x = embed(bart.encoder, Input("x", WIDTH))
    for block in bart.encoder.layers:
        x = mlp(block, self_attention(block, x, SCRATCH, 0, causal=False))
    stores = (store(block.encoder_attn, x, CROSS, layer) for layer, block in enumerate(bart.decoder.layers))
    return Graph({"encoded": x}, effects=tuple(stores))


def decoder(bart):
    x = embed(bart.decoder, Embed(weight("tokens", bart.decoder.embed_tokens.weight)))
    for layer, block in enumerate(bart.decoder.layers):
        x = self_attention(block, x, OWN, layer, causal=True)
        x = mlp(
            block, norm(block.encoder_attn_layer_norm, x + attend(block.encoder_attn, x, CROSS, layer, causal=False))
        )
    return Graph({"decoded": Pick(x)})


@pytest.fixture(scope="module")
def bart():
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 100}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return randomise(BartModel(BartConfig(vocab_size=100, d_model=WIDTH, max_position_embeddings=64, **stacks)))


def test_bart_matches_transformers_with_the_same_bits_in_any_batch(device, bart):
    sources = [np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32) for rows in (45, 7)]
    replies = [random_tokens(9), random_tokens(40, seed=1)]
    lengths = [{"cross": len(source)} for source in sources]
    encode, decode = (compile_graph(build(bart), device, MOST_ROWS, MOST_ROWS) for build in (encoder, decoder))
    state = Sequences(device, [SCRATCH, CROSS, OWN], 2)

    encoded = state.run(encode, sources)
    decoded = state.run(decode, replies, chunk=4, lengths=lengths)

    for i, (source, reply) in enumerate(zip(sources, replies, strict=True)):
        with torch.no_grad():
            expected = bart(inputs_embeds=torch.tensor(source)[None], decoder_input_ids=torch.tensor([reply]))
        np.testing.assert_allclose(encoded[i], expected.encoder_last_hidden_state[0], atol=1e-4)
        np.testing.assert_allclose(decoded[i], expected.last_hidden_state[0], atol=1e-4)
        assert state.run(encode, [source])[0].tobytes() == encoded[i].tobytes()
        assert state.run(decode, [reply], lengths=[lengths[i]])[0].tobytes() == decoded[i].tobytes()
