"""Folders as trainers and converters save them give the logits of clean ones, or a message that names the cause."""

import json
import shutil

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_model

from runtime_host.models import load_model
from runtime_host.routing import resolve
from runtime_host.spec import LoadError
from runtime_host.verify.reference import ReferenceDevice
from support.adapters import torch_model
from support.running import model_logits, random_tokens
from support.tiny_models import edit_config, oracle_logits, save_tiny_model

TOKENS = random_tokens(12)
INDEX = "model.safetensors.index.json"


def logits(folder):
    return model_logits(ReferenceDevice(), load_model(folder), TOKENS)


def edit(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("model_type", "rename"),
    [
        ("llama", "_orig_mod.{}".format),
        ("llama", "module.{}".format),
        ("llama", "module._orig_mod.{}".format),
        ("llama", "pretrained_model.{}".format),
        ("llama", "base_model.model.{}".format),
        ("llama", lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp.")),
        ("qwen3_5", lambda name: name.replace("language_model.", 3 * "language_model.")),
        ("qwen3_5", lambda name: name.replace("model.visual.", "model.language_model.visual.")),
    ],
)
def test_wrappers_in_the_names_change_nothing(tmp_path, model_type, rename):
    expected = oracle_logits(save_tiny_model(tmp_path, model_type), TOKENS)
    edit(tmp_path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    np.testing.assert_allclose(logits(tmp_path), expected, atol=3e-4)


def test_tensors_that_no_logit_depends_on_are_left_out(tmp_path):
    clean = logits(save_tiny_model(tmp_path, tie_word_embeddings=True))
    names = ["v_head.summary.weight", "v_head.summary.bias", "value_head.weight", "model.norm._extra_state"]
    names += [f"model.rotary_emb.{name}" for name in ("inv_freq", "original_inv_freq", "cos_cached", "sin_cached")]
    extra = {name: np.ones(3, np.float32) for name in names}
    edit(tmp_path, lambda tensors: tensors | extra | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()})
    np.testing.assert_array_equal(logits(tmp_path), clean)


def test_two_tensors_for_one_name_are_refused(tmp_path):
    edit(save_tiny_model(tmp_path), lambda tensors: tensors | {"module.model.norm.weight": np.ones(64, np.float32)})
    with pytest.raises(LoadError, match=r"two tensors that stand for 'model\.norm\.weight'"):
        load_model(tmp_path)


def test_an_adapter_that_was_never_merged_is_named(tmp_path):
    model = get_peft_model(torch_model(save_tiny_model(tmp_path / "base")), LoraConfig(target_modules=["q_proj"]))
    shutil.copy(tmp_path / "base" / "config.json", tmp_path)
    save_model(model, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match="an adapter that was not merged"):
        load_model(tmp_path)


def test_a_resized_vocabulary_loads_and_a_stale_size_is_named(tmp_path):
    (model := torch_model(save_tiny_model(tmp_path / "base"))).resize_token_embeddings(135, mean_resizing=False)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(logits(tmp_path), oracle_logits(tmp_path, TOKENS), atol=3e-4)
    edit_config(tmp_path, vocab_size=131)
    with pytest.raises(LoadError, match=r"135 rows, but vocab_size is 131\. If training resized"):
        load_model(tmp_path)


def test_a_whole_set_of_shards_loads_with_a_stale_index_or_none(tmp_path):
    clean = logits(save_tiny_model(tmp_path, sharded=True))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "model-00001-of-00099.safetensors"}}))
    np.testing.assert_array_equal(logits(tmp_path), clean)
    (tmp_path / INDEX).unlink()
    np.testing.assert_array_equal(logits(tmp_path), clean)
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(LoadError, match="has neither"):
        load_model(tmp_path)


def test_a_trainers_output_folder_points_to_its_last_checkpoint(tmp_path):
    for step in (90, 100):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "config.json").touch()
    with pytest.raises(LoadError, match=f"such as {tmp_path / 'checkpoint-100'}"):
        resolve(str(tmp_path))
