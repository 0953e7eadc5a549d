"""Turns a tiny model into a GGUF file, by the gguf package's own table of names and llama.cpp's conventions."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file
from transformers import AutoConfig

from runtime_host.spec import Weight

from .text_models import END, EOS, SPECIAL, TEMPLATE, byte_level

ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"(layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}


def vocabulary(build=byte_level):
    """The keys for one of the small tokenizers of `text_models`."""
    model = json.loads(build().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(pair) for pair in model["merges"]]}
    if build is not byte_level:
        keys = {"model": "llama", "scores": [-float(rank) for rank in range(len(tokens))]}
    kinds = [3 if token in SPECIAL else 6 if token.startswith("<0x") else 1 for token in tokens]
    keys |= {"tokens": tokens, "token_type": kinds, "bos_token_id": 0, "eos_token_id": EOS, "eot_token_id": END}
    keys["add_bos_token"] = True
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


def converted(folder):
    """The keys and tensors that the converter makes of a folder."""
    config = AutoConfig.from_pretrained(folder).to_dict()
    name = config["model_type"].removesuffix("_text").replace("_", "").replace("mistral", "llama")
    keys, tensors = _settings(name, config)
    table, source = gguf.get_tensor_name_map(ARCHITECTURES[name], 8), load_file(folder / "model.safetensors")
    for first in [key for key in source if ".experts.0." in key]:
        each = [source.pop(first.replace(".experts.0.", f".experts.{n}.")) for n in range(keys["expert_count"])]
        source[first.replace(".experts.0.", ".experts.")] = np.stack(each)
    for key, tensor in source.items():
        tensor = _transformed(name, config, key := key.replace("language_model.", ""), tensor)
        for pattern, replacement in RENAMED.items():
            key = re.sub(pattern, replacement, key)
        tensors[key if key.startswith("blk.") else table.get_name(key, (".weight", ".bias"))] = tensor
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}, tensors


def _settings(name, config):
    ropes, layers, kinds = config["rope_parameters"], range(config["num_hidden_layers"]), config.get("layer_types")
    rope, size, tensors = ropes.get("full_attention", ropes), config["head_dim"], {}
    keys = {
        "block_count": len(layers),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok") or config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        )
        speeds = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
        tensors["rope_freqs.weight"] = np.float32(1 / speeds)
    if name == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    if name.startswith("qwen35"):
        keys["rope.dimension_count"] = int(size * rope["partial_rotary_factor"])
        keys |= {"ssm.conv_kernel": config["linear_conv_kernel_dim"], "ssm.state_size": config["linear_key_head_dim"]}
        keys |= {
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
        }
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if name.startswith("gemma"):
        keys |= {
            "attention.sliding_window": config["sliding_window"],
            "final_logit_softcapping": config["final_logit_softcapping"],
        }
        keys["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
    if name == "gemma4":
        own = {int(layer): fields for layer, fields in config["per_layer_config"].items()}
        wide, shared = own[layers[-1]]["head_dim"], config["num_kv_shared_layers"]
        doubled = [config["use_double_wide_mlp"] and n >= len(layers) - shared for n in layers]
        keys |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
            "attention.key_length": wide,
            "attention.key_length_swa": size,
            "attention.head_count_kv": [(config | own.get(n, {}))["num_key_value_heads"] for n in layers],
            "attention.shared_kv_layers": shared,
            "feed_forward_length": [config["intermediate_size"] * (1 + double) for double in doubled],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        }
        turning = np.arange(wide // 2) < wide // 2 * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.float32(np.where(turning, 1, 1e30))
    return keys, tensors


def _transformed(name, config, key, tensor):
    if name in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", key):
        return tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    if key.endswith("norm.weight"):
        return tensor + (name.startswith(("gemma3", "qwen35")) and "linear_attn" not in key)
    if "linear_attn" not in key:
        return tensor.squeeze(0) if "shared_expert_gate" in key else tensor
    heads, axis = config["linear_num_key_heads"], int("out_proj" in key)
    start = 2 * heads * config["linear_key_head_dim"] * ("qkv" in key or "conv1d" in key)
    values = np.arange(start, tensor.shape[axis]).reshape(heads, config["linear_num_value_heads"] // heads, -1)
    tensor = tensor.take([*range(start), *values.swapaxes(0, 1).ravel()], axis).squeeze()
    return -np.exp(tensor) if key.endswith("A_log") else tensor


def quantised(tensors, *formats):
    """The matrices that can be, as random blocks in each of `formats` in turn; and the same values as floats."""
    packed, floats, rng = dict(tensors), dict(tensors), np.random.default_rng(0)
    for number, (name, tensor) in enumerate(tensors.items()):
        if tensor.ndim > 1 and tensor.shape[-1] % 256 == 0 and "ffn_gate_inp" not in name:
            format = formats[number % len(formats)]
            blocks = Weight.random(name, (tensor.size // tensor.shape[-1], tensor.shape[-1]), format, rng).read()
            packed[name] = blocks.reshape(*tensor.shape[:-1], -1), Type[format.upper()]
            floats[name] = gguf.dequantize(*packed[name])
    return packed, floats


def add_keys(writer, keys):
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write(path, keys, tensors, **splitting):
    """A tensor is an array, or its blocks and their type. Returns the first file."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **splitting)
    add_keys(writer, keys)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-*")) if splitting else path
