"""What the newer architectures add: spaces, published spellings and layouts, refusals, and exactness."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

from runtime_host.executor.lowering import compile_graph, lower
from runtime_host.models import gemma3, gemma4, load_model, qwen3_5, qwen3_5_moe, qwen3_moe, smollm3
from runtime_host.models.decoder import products
from runtime_host.spec import Batch, Graph, KVSpace, LoadError, RecurrentSpace
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from support.running import MOST_ROWS, Sequences, model_logits, random_tokens
from support.tiny_models import GEMMA_EXPERTS, SHARED_KEYS, edit_config, oracle, oracle_logits, save_tiny_model

TOKENS = random_tokens(70)


def assert_matches(folder, expected):
    np.testing.assert_allclose(model_logits(ReferenceDevice(), load_model(folder), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config", "quantize"),
    [("qwen3_5_moe_text", {}, None), ("gemma4_text", SHARED_KEYS | GEMMA_EXPERTS, "q4_0")],
    ids=["qwen3_5_moe", "gemma4"],
)
def test_bits_do_not_depend_on_batch_or_chunks(device, tmp_path, model_type, config, quantize):
    model = load_model(save_tiny_model(tmp_path, model_type, dtype="bfloat16", **config))
    program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS, quantize)
    prompts = [random_tokens(length, seed=length) for length in (67, 1, 33)]
    state = Sequences(device, model.spaces, len(prompts))
    alone = [state.run(program, [prompt])[0] for prompt in prompts]
    assert np.isfinite(np.concatenate(alone)).all()
    for chunk in (1, 7, 100):
        assert list(map(bytes, state.run(program, prompts, chunk))) == list(map(bytes, alone))


@pytest.mark.parametrize(
    ("model_type", "context", "spaces"),
    [
        ("gemma3_text", 25, [KVSpace("kv", 1, 2, 16, "f32"), KVSpace("ring", 1, 2, 16, "f32", 24)]),
        ("gemma3_text", 24, [KVSpace("kv", 2, 2, 16, "f32")]),
        ("gemma4_text", 24, [KVSpace("kv", 1, 2, 16, "f32"), KVSpace("kv2", 1, 2, 32, "f32")]),
        (
            "qwen3_5_text",
            None,
            [KVSpace("kv", 1, 2, 16, "f32"), RecurrentSpace("conv", 2, 96 * 3), RecurrentSpace("delta", 2, 32 * 16)],
        ),
    ],
)
def test_layers_of_a_kind_share_a_space(tmp_path, model_type, context, spaces):
    assert list(load_model(save_tiny_model(tmp_path, model_type), context).spaces) == spaces


def test_layers_that_share_keys_give_any_picked_rows(device, tmp_path):
    model = load_model(save_tiny_model(tmp_path, "gemma4_text", **SHARED_KEYS))
    program, state = compile_graph(model.decoder, device, 140, 140), Sequences(device, model.spaces, 2)
    every = np.concatenate(state.run(program, [TOKENS, TOKENS[::-1]]))
    segments = [state.segment(index, 0, 70) for index in range(2)]
    for picks in ([], [139], [0, 1, 5, 68, 69, 70, 71], [90, 3, 3, 4], [*range(20, 130)]):
        assert bytes(program(Batch(segments, TOKENS + TOKENS[::-1], picks)).outputs["logits"]) == bytes(every[picks])


@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen3_5_moe_text"])
def test_hidden_is_what_enters_each_layer(tmp_path, model_type):
    model, device = load_model(save_tiny_model(tmp_path, model_type)), ReferenceDevice()
    expected = oracle(tmp_path, TOKENS, output_hidden_states=True).hidden_states[:-1]
    for op, theirs in zip(model.hidden[:-1], expected, strict=True):
        program = compile_graph(Graph({"x": op}), device, MOST_ROWS, MOST_ROWS)
        np.testing.assert_allclose(
            Sequences(device, model.spaces).run(program, [TOKENS])[0], theirs[0], atol=1e-4 * theirs.std().item()
        )


def test_gemma3_as_google_spells_it(tmp_path):
    save_tiny_model(tmp_path, "gemma3_text", num_hidden_layers=3, layer_types=None)
    older = {"rope_theta": 5e5, "rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(
        tmp_path, "layer_types", "rope_parameters", "_sliding_window_pattern", sliding_window_pattern=2, **older
    )
    assert [space.layers for space in load_model(tmp_path).spaces] == [1, 2]
    assert_matches(tmp_path, oracle_logits(tmp_path, TOKENS))


def test_gemma4_as_google_spells_it(tmp_path):
    """Its global heads are two fields, and the layers that share keys still have tensors for their own."""
    heads = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    expected = oracle_logits(save_tiny_model(tmp_path, "gemma4_text", **SHARED_KEYS, **heads), TOKENS)
    edit_config(tmp_path, "per_layer_config", **heads)
    unused = {
        f"model.layers.3.self_attn.{name}.weight": np.ones(3, np.float32) for name in ("k_proj", "k_norm", "v_proj")
    }
    save_file(load_file(tmp_path / "model.safetensors") | unused, tmp_path / "model.safetensors")
    assert_matches(tmp_path, expected)


def test_qwen3_5_with_all_experts_in_two_tensors(tmp_path):
    expected = oracle_logits(save_tiny_model(tmp_path, "qwen3_5_moe"), TOKENS)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in (f"model.language_model.layers.{layer}.mlp.experts" for layer in range(3)):
        gate, up, down = (
            np.stack([tensors.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{name}.down_proj": down}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, expected)


def test_quantising_spares_routers_and_a_capped_head(tmp_path):
    model, device = load_model(save_tiny_model(tmp_path, "gemma4_text", **GEMMA_EXPERTS)), CpuDevice(1)
    used = {weight.name: (weight.format, share) for _, weight, share in products(lower(model.sampler, device, "q4_0"))}
    device.close()
    assert used["model.embed_tokens.weight"] == ("q8_0", 1)
    assert used["model.layers.0.router.proj.weight"] == ("f32", 1)
    assert used["model.layers.0.experts.down_proj"] == ("q4_0", 2 / 5)


@pytest.mark.parametrize(
    ("model_type", "changed", "cause"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "one object for each"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "no layer of its kind"),
        ("gemma4_text", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "less than vocab_size"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config.1.sliding_window"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 3}}}, "3 key heads"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "does not divide"),
        ("qwen3_5_text", {"layer_types": ["full_attention"]}, "1 entries for 3 layers"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "only 6"),
        ("smollm3", {"no_rope_layers": [1]}, "1 entries for 2 layers"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, model_type, changed, cause):
    edit_config(save_tiny_model(tmp_path, model_type), **changed)
    with pytest.raises(LoadError, match=cause):
        load_model(tmp_path)


CONFIGS = {
    "gemma3_text": gemma3.Config,
    "gemma4_text": gemma4.Config,
    "gemma4_unified_text": gemma4.UnifiedConfig,
    "qwen3_5_text": qwen3_5.Config,
    "qwen3_5_moe_text": qwen3_5_moe.Config,
    "qwen3_moe": qwen3_moe.Config,
    "smollm3": smollm3.Config,
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_defaults_are_those_of_transformers(model_type):
    """Published configs leave out what is default, so one that says nothing must describe the same model."""
    ours, spelt = (CONFIGS[model_type](**fields) for fields in ({}, AutoConfig.for_model(model_type).to_dict()))
    by_layer = {"layer_types", "no_rope_layers", "per_layer_config", "sliding_window"}
    harmless = {"mlp_only_layers", "use_bidirectional_attention"}
    assert ours.model_dump(exclude=by_layer | harmless) == spelt.model_dump(exclude=by_layer | harmless)
    for question in ("stores", "heads", "window", "rope"):
        assert list(map(getattr(ours, question), ours.layers)) == list(map(getattr(spelt, question), ours.layers))
