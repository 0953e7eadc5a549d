"""A checkpoint that cannot be run as it was trained fails the load, in one line that names the cause."""

import codecs
import json
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from runtime_host.models import ARCHITECTURES, load_model
from runtime_host.spec import Linear, LoadError
from support.tiny_models import edit_config, save_tiny_model

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def single(tmp_path):
    return save_tiny_model(tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return save_tiny_model(tmp_path / "model", sharded=True)


def edit_tensors(folder, changed):
    file = folder / "model.safetensors"
    save_file({name: tensor for name, tensor in (load_file(file) | changed).items() if tensor is not None}, file)


def failure(folder, context=None):
    with pytest.raises(LoadError) as caught:
        load_model(folder, context)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ({"model_type": None}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act: Input should be 'silu', not 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config ('awq')"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}}, "exceed"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "for all layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3)"),
        ({"head_dim": 15}, "even head_dim"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"num_hidden_layers": 1}, "no use for tensor 'model.layers.1.input_layernorm.weight'"),
        ({"num_hidden_layers": 10**12}, "lacks tensor 'model.layers.2."),
        ({"attention_bias": True}, "lacks tensor 'model.layers.0.self_attn.q_proj.bias'"),
    ],
)
def test_bad_config(single, changed, cause):
    edit_config(single, **changed)
    assert cause in failure(single)


@pytest.mark.parametrize(("content", "cause"), [(b"{", "not valid JSON"), (b"\xff", "not valid JSON"), (b"[]", "dict")])
def test_unreadable_config(single, content, cause):
    (single / "config.json").write_bytes(content)
    assert failure(single).startswith("config.json")
    assert cause in failure(single)


def test_missing_config(tmp_path):
    assert "config.json: No such file" in failure(tmp_path)


def test_config_may_have_a_byte_order_mark(single):
    (single / "config.json").write_bytes(codecs.BOM_UTF8 + (single / "config.json").read_bytes())
    assert load_model(single, None).context == 512


@pytest.mark.parametrize("context", [0, 513])
def test_context_outside_the_models_range(single, context):
    assert f"{context} tokens is outside this model's range, 1 to 512" in failure(single, context)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({UP: None}, f"lacks tensor '{UP}'"),
        ({"lm_head.weight": None}, "lacks tensor 'lm_head.weight'"),
        ({UP: np.zeros((64, 96), np.float32)}, f"'{UP}' has shape (64, 96), but config.json implies (96, 64)"),
        ({UP: np.zeros((96, 64), np.int8)}, f"'{UP}' has dtype I8"),
        ({"score.weight": np.zeros(2, np.float32)}, "no use for tensor 'score.weight'"),
    ],
)
def test_bad_tensor(single, changed, cause):
    edit_tensors(single, changed)
    assert cause in failure(single)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_stored_rope_frequencies_are_skipped(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type)
    edit_tensors(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    assert load_model(tmp_path, None).vocabulary == 131


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_truncated_shard(sharded, kept):
    shard = max(sharded.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard.name} is truncated" in failure(sharded)


def test_missing_shard(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert f"{shard.name} is missing" in failure(sharded)


def test_tensor_in_two_shards(sharded):
    shutil.copy(*sorted(sharded.glob("*.safetensors"))[:2])
    assert "is in both" in failure(sharded)


@pytest.mark.parametrize("absolute", [False, True])
def test_shard_outside_the_folder(single, absolute):
    outside = (single / "model.safetensors").rename(single.parent / "outside.safetensors")
    name = str(outside) if absolute else "../outside.safetensors"
    (single / INDEX).write_text(json.dumps({"weight_map": {UP: name}}))
    assert f"outside the model's folder: '{name}'" in failure(single)


def test_index_without_a_map(sharded):
    (sharded / INDEX).write_text("{}")
    assert f"{INDEX}: weight_map" in failure(sharded)


def test_no_safetensors(single):
    (single / "model.safetensors").unlink()
    assert "has neither model.safetensors" in failure(single)
    (single / "pytorch_model.bin").touch()
    assert "only pickled weights (pytorch_model.bin)" in failure(single)


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's mappings")
def test_reading_leaves_nothing_mapped(single):
    tensors = [op.weight.read() for op in load_model(single, None).decoder.ops if isinstance(op, Linear)]
    assert len(tensors) == 15
    assert not [mapping for mapping in psutil.Process().memory_maps() if str(single) in mapping.path]


def test_loading_imports_neither_torch_nor_transformers(tmp_path):
    script = """
import pathlib, sys
from runtime_host.models import load_model
print(load_model(pathlib.Path(sys.argv[1]), None).decoder.outputs["logits"].weight.read().dtype)
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, save_tiny_model(tmp_path, dtype="bfloat16")]
    assert subprocess.check_output(command, text=True).split() == ["bfloat16", "[]"]
