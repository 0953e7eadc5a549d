"""Tiny random models, made and saved by transformers, which then serves as the oracle."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_DELTA_NETS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
FAMILIES = {
    "gemma3": _WINDOWS | {"query_pre_attn_scalar": 24},
    "gemma4": _GEMMA4 | {"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 32},
    "gemma4_unified": _GEMMA4,
    "qwen3_5": _DELTA_NETS,
    "qwen3_5_moe": _DELTA_NETS | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}
"""What each architecture needs besides SIZES, to be tiny and still have every kind of layer."""
SHARED_KEYS = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 2,
        "num_position_embeddings": 4,
        "out_hidden_size": 16,
    }
}
TOWERS = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 32, "patch_size": 2}},
    "gemma4": {
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2},
        "audio_config": _TOWER | {"output_proj_dims": 8},
    },
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}
"""These types are published with a `text_config` and towers. With "_text" after it, each is the text model alone."""


def randomise(module, seed=0):
    """Set every parameter so that it matters: attention and logits are peaked, and no norm or bias is neutral."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + name.endswith(("weight", "scale")) - 2 * name.endswith("A_log"))
            if name.endswith("q_norm.weight") and "Gemma4" in type(module).__name__:
                parameter /= 2  # Its scores have no other scale.
        for name, buffer in module.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1, generator=generator)
    return module.eval()


def save_tiny_model(folder, model_type="llama", *, dtype="float32", sharded=False, seed=0, **config):
    """Save a random causal model, with no tokenizer, and return its folder. `config` overrides SIZES and defaults."""
    text = SIZES | FAMILIES.get(model_type.removesuffix("_text"), {}) | config
    if model_type in TOWERS:
        tied = {name: value for name, value in text.items() if name == "tie_word_embeddings"}
        text = {"text_config": text} | TOWERS[model_type] | tied
    model = _loader(model_type).from_config(AutoConfig.for_model(model_type, **copy.deepcopy(text)))
    randomise(model, seed).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    if model_type in ("qwen3_5", "qwen3_5_moe") and not sharded:  # transformers has no module for these.
        file, predictor = folder / "model.safetensors", ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")
        save_file(load_file(file) | {name: torch.ones(4, 8, dtype=model.dtype) for name in predictor}, file)
    return folder


def _loader(model_type):
    return AutoModelForImageTextToText if model_type in TOWERS else AutoModelForCausalLM


def edit_config(folder, *removed, **changed):
    """Rewrite a saved model's config.json."""
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in removed}
    file.write_text(json.dumps(config | changed))


def oracle_logits(folder, tokens, position=0):
    """transformers' float32 logits for one sequence, as an array of (tokens, vocabulary)."""
    return oracle(folder, tokens, position).logits[0].numpy()


def oracle(folder, tokens, position=0, **wanted):
    loader = _loader(json.loads((folder / "config.json").read_text())["model_type"])
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    positions = torch.arange(position, position + len(tokens))
    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), position_ids=positions[None], **wanted)
