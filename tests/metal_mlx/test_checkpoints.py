"""Folders that mlx-lm has quantised, against mlx-lm's own logits."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import utils

from runtime_host.executor.lowering import with_spaces
from runtime_host.models import load_model
from runtime_host.routing import resolve
from runtime_host.spec import LoadError
from runtime_host.verify.reference import ReferenceDevice
from support.running import model_logits, random_tokens
from support.tiny_models import edit_config, save_tiny_model

TOKENS = random_tokens(40)
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
DELTA_NETS = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}
OLDER_NAMES = {
    "qwen3": {"rope_theta": 10000.0},
    "qwen3_moe": {"rope_theta": 10000.0, "num_experts": 6},
    "gemma4": {"vocab_size": 131},
}
"""mlx-lm needs these, which transformers no longer writes."""


def quantised(folder, model_type="llama", bits=4, size=32, mode="affine", choose=None, **config):
    """The folder as `mlx_lm convert -q` would leave it, and mlx-lm's model."""
    save_tiny_model(folder / "source", model_type, **WIDE | config)
    edit_config(folder / "source", **OLDER_NAMES.get(model_type, {}))
    model, fields = utils.load_model(folder / "source")
    model, fields = utils.quantize_model(model, fields, size, bits, mode, quant_predicate=choose)
    utils.save_model(folder / "mlx", model)
    utils.save_config(fields, folder / "mlx" / "config.json")
    return folder / "mlx", model


def mixed(name, module):
    return {"bits": 6, "group_size": 128} if "down_proj" in name else "q_proj" not in name


CASES = {
    "llama": ("llama", {"size": 64, "tie_word_embeddings": True}),
    "llama, mixed": ("llama", {"bits": 3, "choose": mixed}),
    "qwen3": ("qwen3", {"bits": 8}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5": ("qwen3_5", DELTA_NETS),
    "gemma3": ("gemma3_text", {"sliding_window_pattern": 2, "hidden_size": 64}),
    "gemma4": ("gemma4", EXPERTS | {"hidden_size_per_layer_input": 64, "global_head_dim": 512}),
}


@pytest.mark.parametrize(("model_type", "settings"), CASES.values(), ids=CASES)
def test_logits_match_mlx_lm(device, tmp_path, model_type, settings):
    folder, theirs = quantised(tmp_path, model_type, **settings)
    model = load_model(folder)

    assert resolve(str(folder)).runtime_class == "mlx" and model.precision.startswith("mlx")
    ours = model_logits(device, with_spaces(model, format="f32"), TOKENS)
    np.testing.assert_allclose(ours, theirs(mx.array([TOKENS]))[0], atol=2e-3)


def test_other_modes_are_refused(tmp_path):
    with pytest.raises(LoadError, match=r"affine.*mxfp4"):
        load_model(quantised(tmp_path, mode="mxfp4")[0])


def test_a_config_that_misstates_the_bits_is_refused(tmp_path):
    folder, _ = quantised(tmp_path)
    edit_config(folder, quantization={"bits": 8, "group_size": 32})
    with pytest.raises(LoadError, match="not 8-bit codes in groups of 32"):
        load_model(folder)


TOWERS = {
    "qwen3_5": ["vision_tower.blocks.0.attn.qkv", "vision_tower.merger.linear_fc1"],
    "gemma4": [
        "vision_tower.encoder.layers.0.mlp.up_proj.linear",
        "audio_tower.layers.0.lconv1d.linear_end.linear",
        "embed_vision.embedding_projection",
        "embed_audio.embedding_projection",
    ],
}
"""As mlx-vlm names them."""


@pytest.mark.parametrize("quantise", [True, False], ids=["quantised", "unquantised"])
@pytest.mark.parametrize("model_type", TOWERS)
def test_a_folder_with_mlx_vlms_towers_gives_mlx_lms_logits(tmp_path, model_type, quantise):
    folder, _ = quantised(tmp_path, model_type, **CASES[model_type][1])
    if not quantise:
        model, fields = utils.load_model(tmp_path / "source")
        utils.save_model(folder, model)
        utils.save_config(fields, folder / "config.json")
    towers = {f"{name}.weight": mx.ones((8, 64)) for name in TOWERS[model_type]}
    if quantise:
        parts = (f"{TOWERS[model_type][-1]}.{part}" for part in ("weight", "scales", "biases"))
        towers |= dict(zip(parts, mx.quantize(mx.ones((8, 64)), 32, 4), strict=True))
    mx.eval(tensors := mx.load(str(folder / "model.safetensors")) | towers)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})

    ours = model_logits(ReferenceDevice(), with_spaces(load_model(folder), format="f32"), TOKENS)
    np.testing.assert_allclose(ours, utils.load_model(folder)[0](mx.array([TOKENS]))[0], atol=2e-3)
