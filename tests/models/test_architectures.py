"""Each architecture against transformers, on every Device."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

from runtime_host import models
from runtime_host.executor.lowering import compile_graph, with_spaces
from runtime_host.models import load_model
from runtime_host.spec import Batch, Embed, KVSpace, Linear, LoadError
from support.running import MOST_ROWS, Sequences, model_logits, random_tokens
from support.tiny_models import GEMMA_EXPERTS, SHARED_KEYS, edit_config, oracle_logits, save_tiny_model

TOKENS = random_tokens(70)
AWKWARD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 24}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}

CASES = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", AWKWARD | {"attention_bias": True, "mlp_bias": True}),
    "llama, tied and sharded": ("llama", {"tie_word_embeddings": True, "sharded": True, "num_key_value_heads": 4}),
    "llama, one layer": ("llama", {"num_hidden_layers": 1, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    "mistral, window": ("mistral", {"sliding_window": 33, "head_dim": 80}),
    "mistral, no window": ("mistral", AWKWARD | {"sliding_window": None}),
    "mistral, layer types": ("ministral", ALTERNATING | {"sliding_window": 5}),
    "qwen2": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2, later layers slide": ("qwen2", AWKWARD | QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 80, "tie_word_embeddings": True}),
    "qwen3, biases and layer types": ("qwen3", AWKWARD | QWEN_WINDOW | ALTERNATING | {"attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", {"sharded": True}),
    "qwen3_moe, some dense": (
        "qwen3_moe",
        AWKWARD
        | QWEN_WINDOW
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"moe_intermediate_size": 20, "norm_topk_prob": False},
    ),
    "smollm3": ("smollm3", {}),
    "smollm3, window": ("smollm3", QWEN_WINDOW | {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    "qwen3_5": ("qwen3_5", {"tie_word_embeddings": True, "rope_parameters": MROPE}),
    "qwen3_5, text": (
        "qwen3_5_text",
        AWKWARD
        | {"rms_norm_eps": 1e-3}  # Less would let a delta net's norm magnify the rounding of a result near 0.
        | {"layer_types": None, "num_hidden_layers": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 40},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "gemma3": ("gemma3", {"rope_parameters": GEMMA_ROPE}),
    "gemma3, text": ("gemma3_text", AWKWARD | {"final_logit_softcapping": 4.0, "attention_bias": True}),
    "gemma4, layer embeddings and shared keys": ("gemma4", SHARED_KEYS),
    "gemma4, experts and keys as values": ("gemma4", GEMMA_EXPERTS | KEYS_AS_VALUES),
    "gemma4, text": ("gemma4_text", AWKWARD | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 12}),
    "gemma4_unified": ("gemma4_unified", KEYS_AS_VALUES),
}


@pytest.mark.parametrize(("model_type", "config"), CASES.values(), ids=CASES)
def test_logits_match_transformers(device, tmp_path, model_type, config):
    save_tiny_model(tmp_path, model_type, **config)
    if model_type == "ministral":
        edit_config(tmp_path, model_type="mistral")
    expected = oracle_logits(tmp_path, TOKENS)
    assert expected.std() > 1
    np.testing.assert_allclose(model_logits(device, load_model(tmp_path, None), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "format", "error"), [("bfloat16", "bf16", 0.03), ("float16", "f16", 0.004)])
def test_half_precision_is_kept_as_published(device, tmp_path, dtype, format, error):
    model = load_model(save_tiny_model(tmp_path, "qwen2", dtype=dtype, **AWKWARD), 128)
    assert (model.precision, model.context, model.vocabulary) == (format, 128, 131)
    assert model.spaces == (KVSpace("kv", 2, 2, 24, format),)
    assert np.abs(model_logits(device, model, TOKENS) - oracle_logits(tmp_path, TOKENS)).mean() < error


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("bfloat16", None), ("float16", "q8_0")])
def test_bits_do_not_depend_on_batch_or_chunks(device, tmp_path, dtype, quantize):
    config = QWEN_WINDOW | ALTERNATING | AWKWARD | {"hidden_size": 64}
    model = load_model(save_tiny_model(tmp_path, "qwen3", dtype=dtype, **config), None)
    program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS, quantize)
    prompts = [random_tokens(length, seed=length) for length in (67, 1, 33)]
    state = Sequences(device, model.spaces, len(prompts))
    alone = [state.run(program, [prompt])[0] for prompt in prompts]
    assert np.isfinite(np.concatenate(alone)).all()
    for chunk in (1, 7, 32, 100):
        together = state.run(program, prompts, chunk)
        assert [rows.tobytes() for rows in together] == [rows.tobytes() for rows in alone]


def test_only_picked_rows_reach_the_last_mlp_and_the_head(device, tmp_path):
    model = load_model(save_tiny_model(tmp_path), None)
    picked = [op.weight.name.split(".")[-2] for op in model.decoder.ops if isinstance(op, Linear) and op.picked]
    assert sorted(picked) == ["down_proj", "gate_proj", "lm_head", "o_proj", "up_proj"]
    program, state = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS), Sequences(device, model.spaces)
    (every,) = state.run(program, [TOKENS])
    for picks in ([], [69], [3, 40]):
        logits = program(Batch([state.segment(0, 0, len(TOKENS))], TOKENS, picks)).outputs["logits"]
        np.testing.assert_array_equal(logits, every[picks], strict=True)


@pytest.mark.parametrize(
    ("stored", "shared"), [("embeddings", True), ("head", True), ("both alike", True), ("both differing", False)]
)
def test_tied_checkpoints_load_as_in_transformers(device, tmp_path, stored, shared):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    if stored != "embeddings":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if shared else -1)
    if stored == "head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    model = load_model(tmp_path, None)
    (embed,) = (op for op in model.decoder.ops if isinstance(op, Embed) and op.by == "token")
    assert (embed.table is model.decoder.outputs["logits"].weight) == shared
    np.testing.assert_allclose(model_logits(device, model, TOKENS), oracle_logits(tmp_path, TOKENS), atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("given", [{}, QWEN_WINDOW, {"num_attention_heads": 64, "hidden_size": 2048}])
def test_defaults_are_those_of_transformers(model_type, given):
    ours, theirs = getattr(models, model_type).Config(**given), AutoConfig.for_model(model_type, **given)
    derived = {"rope_parameters", "num_key_value_heads", "head_dim", "sliding_window", "layer_types"}
    for name, value in ours.model_dump(exclude=derived).items():
        assert value == getattr(theirs, name), name
    gguf_only = {"amplitude_scale": 1}
    assert ours.rope_parameters.model_dump(exclude={"partial_rotary_factor"}) == theirs.rope_parameters | gguf_only
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.head_size == getattr(theirs, "head_dim", theirs.hidden_size // theirs.num_attention_heads)
    every_layer = "sliding_attention" if model_type == "mistral" else "full_attention"
    kinds = getattr(theirs, "layer_types", [every_layer] * 32)
    windows = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert [ours.window(layer) for layer in range(32)] == windows


def test_hub_cache_links_are_followed(device, tmp_path):
    blobs, snapshot = save_tiny_model(tmp_path / "blobs", sharded=True), tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    assert len(list(snapshot.glob("*.safetensors"))) > 1
    logits = model_logits(device, load_model(snapshot, None), TOKENS)
    np.testing.assert_allclose(logits, oracle_logits(blobs, TOKENS), atol=1e-4)


def test_keys_and_values_can_be_kept_in_q8_0_if_the_head_size_allows(device, tmp_path):
    folder, tokens = save_tiny_model(tmp_path / "fits", head_dim=32), random_tokens(70)
    logits = model_logits(device, with_spaces(load_model(folder), format="q8_0"), tokens)
    assert 1e-3 < np.abs(logits - oracle_logits(folder, tokens)).mean() < 0.05
    with pytest.raises(LoadError, match="head size that 32 divides, not 16"):
        with_spaces(load_model(save_tiny_model(tmp_path / "odd")), format="q8_0")
