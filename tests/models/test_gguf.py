"""A GGUF file is the model that it was converted from, or is refused in a line that names the cause."""

import math
import os
import struct
import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest

from runtime_host.executor.lowering import lower
from runtime_host.models import ARCHITECTURES, load_model
from runtime_host.models.gguf.conversions import CONVERSIONS
from runtime_host.routing import certify
from runtime_host.spec import Artifact, Linear, LoadError, Strategy
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from support.engines import cpu_engine
from support.gguf_files import Type, add_keys, converted, quantised, vocabulary, write
from support.running import model_logits, random_tokens
from support.servers import command
from support.tiny_models import oracle_logits, save_tiny_model

TOKENS = random_tokens(40)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 5e4, "original_max_position_embeddings": 64}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
SIX = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
SHARING = {
    "num_hidden_layers": 4,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | SHORT}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORT}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 24}),
    "qwen3_moe": ("qwen3_moe", {}),
    "smollm3": ("smollm3", {}),
    "qwen3_5": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "gemma3": ("gemma3_text", SIX | {"query_pre_attn_scalar": 16, "rope_parameters": GEMMA_ROPE}),
    "gemma4": ("gemma4_text", SHARING | {"use_double_wide_mlp": True}),
    "gemma4, experts": ("gemma4_text", KEYS_AS_VALUES | EXPERTS),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
UP = "blk.1.ffn_up.weight"


def logits(path):
    return model_logits(ReferenceDevice(), load_model(path), TOKENS)


def failure(path):
    with pytest.raises(LoadError) as caught:
        load_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return converted(save_tiny_model(tmp_path_factory.mktemp("llama"), **WIDE))


@pytest.mark.parametrize(("model_type", "config"), CASES.values(), ids=CASES)
def test_logits_match_those_of_the_source_in_transformers(tmp_path, model_type, config):
    file = write(tmp_path / "model.gguf", *converted(save_tiny_model(tmp_path, model_type, **config)))
    np.testing.assert_allclose(logits(file), oracle_logits(tmp_path, TOKENS), atol=3e-4)


def test_every_architecture_has_a_conversion():
    """Files name Mistral as Llama, and Gemma 4's unified model as Gemma 4."""
    covered = {conversion.model_type for conversion in CONVERSIONS.values()} | {"mistral", "gemma4_unified"}
    assert set(ARCHITECTURES.values()) == {ARCHITECTURES[name] for name in covered}


def joined(tensors, whole, *parts):
    for layer in range(3):
        if all(f"blk.{layer}.{part}.weight" in tensors for part in parts):
            each = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate([data for data, _ in each]), each[0][1]


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text"])
def test_blocks_are_rearranged_and_taken_apart_with_nothing_lost(tmp_path, model_type):
    nets = {"linear_value_head_dim": 64, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    nets = nets if "qwen" in model_type else {}
    keys, tensors = converted(save_tiny_model(tmp_path, model_type, **WIDE, **nets))
    packed, floats = quantised(tensors, "q4_k")
    joined(packed, "attn_qkv_gate", "attn_qkv", "attn_gate")
    joined(packed, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    joined(packed, "attn_qkv", "attn_q", "attn_k", "attn_v")
    assert len(packed) < len(floats)
    file = write(tmp_path / "packed.gguf", keys, packed)
    assert load_model(file).precision == "q4_k"
    model, plain = load_model(file), load_model(write(tmp_path / "floats.gguf", keys, floats))
    for ours, theirs in zip(model.decoder.ops, plain.decoder.ops, strict=True):
        for name, weight in vars(ours).items():
            if hasattr(weight, "floats"):
                np.testing.assert_array_equal(weight.floats(), getattr(theirs, name).floats())
    products = [op.weight for op in model.decoder.ops if isinstance(op, Linear) and "_proj" in op.weight.name]
    assert {weight.format for weight in products} == {"q4_k"}


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    keys, tensors = converted(save_tiny_model(tmp_path, "qwen3_5_text"))
    plain = logits(write(tmp_path / "plain.gguf", keys, tensors))
    keys |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors |= dict.fromkeys(["blk.3.nextn.eh_proj.weight", "blk.3.ffn_up.weight"], tensors[UP])
    np.testing.assert_array_equal(logits(write(tmp_path / "more.gguf", keys, tensors)), plain)


@pytest.mark.parametrize("kind", [Type.TQ2_0, Type.MXFP4])
def test_other_types_are_expanded_exactly_and_keep_16_bit_keys(tmp_path, llama, kind):
    keys, tensors = llama
    packed = {name: (gguf.quantize(x, kind), kind) if x.ndim > 1 else x for name, x in tensors.items()}
    model = load_model(write(tmp_path / "model.gguf", keys, packed))
    head = model.decoder.outputs["logits"].weight
    np.testing.assert_array_equal(head.read(), gguf.dequantize(*packed["output.weight"]))
    assert [space.format for space in model.spaces] == ["bf16"]


def test_quantising_and_drafting_only_ever_shrink_a_matrix(tmp_path, llama):
    keys, tensors = llama
    file = write(tmp_path / "small.gguf", keys, quantised(tensors, "q4_k", "q4_k", "q6_k")[0])
    formats = {
        op.weight.format for op in lower(load_model(file).decoder, CpuDevice, "q8_0").ops if isinstance(op, Linear)
    }
    assert formats == {"q4_k", "q6_k"}
    with pytest.raises(LoadError, match="already in q4_k, which --quantize q8_0 cannot shrink"):
        cpu_engine(file, quantize="q8_0")
    with closing(cpu_engine(file)) as engine:
        assert engine.describe().arithmetic_id.endswith("/q4_k/kv-bf16")
        assert certify(engine, Strategy("auto")).name == "prompt_lookup"
        assert certify(engine, Strategy("draft_model", Artifact(file, "llama-cpp"))).name == "draft_model"
        with pytest.raises(LoadError, match="larger format"):
            certify(engine, Strategy("self_draft"))


def test_a_draft_too_large_for_memory_is_refused_before_it_is_read(tmp_path, llama, monkeypatch):
    with closing(cpu_engine(file := write(tmp_path / "model.gguf", *llama))) as engine:
        monkeypatch.setattr(CpuDevice, "free_bytes", lambda self: 1000)
        monkeypatch.setattr("runtime_host.models.gguf.tensors.Stored.read", None)
        with pytest.raises(LoadError, match="draft's weights need"):
            engine.strategy_register(Strategy("draft_model", Artifact(file, "llama-cpp")))


def test_split_files_are_one_model_and_must_belong_together(tmp_path, llama):
    keys, tensors = llama
    first = write(tmp_path / "model.gguf", keys, tensors, split_max_tensors=8)
    np.testing.assert_array_equal(logits(first), logits(write(tmp_path / "whole.gguf", keys, tensors)))
    _, second, third = sorted(tmp_path.glob("model-*"))
    assert "name the first" in failure(second)
    content = third.read_bytes()
    third.write_bytes(content[:-100])
    assert f"{third.name} is truncated" in failure(first)
    third.write_bytes(second.read_bytes())
    assert f"{third.name} is not part 3 of the same model" in failure(first)
    third.unlink()
    assert f"{third.name} is missing" in failure(first)
    assert "must end in -00001-of-00003.gguf" in failure(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "unknown GGUF architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 1}, {}, "no use for tensor 'model.layers.1."),
        ({"llama.block_count": 2**30}, {}, "too few tensors"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count cannot be 0"),
        ({"llama.context_length": "long"}, {}, "llama.context_length cannot be 'long'"),
        ({"llama.feed_forward_length": 96}, {}, "but the header of model.gguf implies (96, 256)"),
        ({"llama.attention.key_length": 48}, {}, "but the header of model.gguf implies (192, 256)"),
        ({"llama.attention.causal": False}, {}, "not a causal model"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.rope.dimension_count": 32}, {}, "partial_rotary_factor"),
        (vocabulary(), {}, "tokens in its tokenizer, and embeddings for 131"),
        ({}, {UP: None}, "lacks tensor 'model.layers.1.mlp.up_proj.weight'"),
        ({}, {"token_embd.weight": None}, "lacks tensor 'token_embd.weight'"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "no use for tensor 'blk.0.attn_sinks.weight'"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "no use for tensor 'model.layers.0.mlp.up_proj.scale'"),
        ({}, {"rope_freqs.weight": np.ones(5, np.float32)}, "32 frequencies, and divisors for 5"),
        ({}, {UP: np.ones((256, 256), np.int8)}, f"'{UP}' in model.gguf is of a type that cannot be read"),
    ],
)
def test_a_file_at_odds_with_itself(tmp_path, llama, keys, tensors, cause):
    tensors = {name: tensor for name, tensor in (llama[1] | tensors).items() if tensor is not None}
    assert cause in failure(write(tmp_path / "model.gguf", llama[0] | keys, tensors))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path, llama):
    keys, tensors = llama
    content = write(file := tmp_path / "model.gguf", keys | {"general.tags": ["one", "two"]}, tensors).read_bytes()
    for kept in [*range(0, 2400, 7), len(content) // 2, len(content) - 1]:
        file.write_bytes(content[:kept])
        assert "is truncated" in failure(file)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"version https://git-lfs", "not a GGUF file"),
        (b"GGUF" + struct.pack("<I", 1), "of version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), "truncated or damaged"),
    ],
)
def test_other_files(tmp_path, start, cause):
    (tmp_path / "model.gguf").write_bytes(start + bytes(100))
    assert cause in failure(tmp_path / "model.gguf")


@pytest.mark.parametrize("case", ["llama", "qwen3_5_moe", "gemma4"])
def test_a_damaged_header_loads_or_is_refused_in_a_line(tmp_path, case):
    model_type, config = CASES[case]
    file = write(tmp_path / "model.gguf", *converted(save_tiny_model(tmp_path, model_type, **config)))
    content, rng, refused = np.memmap(file, mode="r+"), np.random.default_rng(0), 0
    for at, byte in zip(rng.integers(1500, size=500), rng.integers(256, size=500), strict=True):
        content[at], old = byte, content[at]
        try:
            load_model(file)
        except LoadError as error:
            refused += 1
            assert "\n" not in str(error)
        content[at] = old
    assert refused > 350


def test_a_model_too_large_for_memory_is_refused_by_its_header(tmp_path, llama):
    """The file is sparse, and reading its 1.5 TiB would outlast the command's patience."""
    keys, tensors = llama
    inner, writer = 2**28, gguf.GGUFWriter(file := tmp_path / "model.gguf", "llama")
    text = vocabulary()
    add_keys(writer, keys | text | {"llama.feed_forward_length": inner})
    for name, tensor in tensors.items():
        shape = (inner, 256) if "ffn_up" in name or "ffn_gate" in name else (256, inner) if "ffn_down" in name else None
        shape = shape or tuple(len(text["tokenizer.ggml.tokens"]) if size == 131 else size for size in tensor.shape)
        writer.add_tensor_info(name, shape, tensor.dtype, 4 * math.prod(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(file, 2**41)
    [line] = command("run", file, "hi").stderr.splitlines()
    file.unlink()
    assert "The model will not fit. It needs 1,572,8" in line


def test_loading_imports_neither_gguf_nor_transformers(tmp_path, llama):
    script = """
import pathlib, sys
from runtime_host.models import load_model
print(load_model(pathlib.Path(sys.argv[1])).decoder.outputs["logits"].weight.read().dtype)
print(sorted({"gguf", "torch", "transformers"} & set(sys.modules)))
"""
    file = write(tmp_path / "model.gguf", llama[0], quantised(llama[1], "q6_k")[0])
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True).split() == ["uint8", "[]"]
