"""Adapters as trainers save them are applied as PEFT applies them, or refused with the cause."""

import asyncio
import json
import shutil
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from runtime_host.chat.variants import load_adapters
from runtime_host.executor import open_engine
from runtime_host.models import load_model
from runtime_host.models.lora import read_lora
from runtime_host.routing.resolve import resolve, resolve_adapter
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Generation, LoadError, Options, Probe
from runtime_host.verify.reference import ReferenceDevice
from support.adapters import peft_logits, save_adapter, torch_model
from support.engines import Driver
from support.gguf_files import Type, converted, write
from support.running import random_tokens
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = random_tokens(12)
WEIGHTS = "adapter_model.safetensors"
EMBEDDINGS, HEAD = "base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"
TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def base(tmp_path_factory, request):
    return save_tiny_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=request.param)


def adapted(model, **config):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.15)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def logits(base, adapter):
    with closing(Driver(open_engine(ReferenceDevice(), Artifact(base), Options()))) as engine:
        wanted = Generation(1, probe=Probe("logits", tuple(range(131))), adapter=engine.lora_load([adapter])[0].handle)
        emit = engine.alone(Job(0, TOKENS, wanted, score_prompt=True))
    return np.array([[logit for _, logit in drawn.alternatives] for drawn in emit.scores + emit.tokens])


def digest(base, adapter):
    return read_lora(adapter, load_model(base).decoder).digest


def edit(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"save_embedding_layers": True}),
        ({"modules_to_save": TABLES}, {}),
        ({"target_modules": ["lm_head", "q_proj"], "use_rslora": True, "rank_pattern": {"^lm_head": 2}}, {}),
    ],
    ids=["save_embedding_layers", "modules_to_save", "an adapted head"],
)
def test_unchanged_copies_of_the_embeddings_and_the_head_load(base, tmp_path, config, options):
    adapter = saved(adapted(torch_model(base), **config), tmp_path, **options)
    assert any("lora_" not in name for name in load_file(adapter / WEIGHTS))
    np.testing.assert_allclose(logits(base, adapter), peft_logits(base, adapter, TOKENS), atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_copies_may_be_in_the_trainers_precision_and_lack_the_padding_rows(base, tmp_path, dtype):
    model = adapted(torch_model(base))
    clean = saved(model.to(dtype), tmp_path / "clean")
    model.resize_token_embeddings(128)
    assert len(load_file(saved(model, tmp_path / "resized") / WEIGHTS)[EMBEDDINGS]) == 128
    assert digest(base, tmp_path / "resized") == digest(base, clean)


@pytest.mark.parametrize("name", [EMBEDDINGS, HEAD])
def test_a_copy_with_one_changed_value_is_refused_by_name(base, tmp_path, name):
    tensors = load_file(saved(adapted(torch_model(base)), tmp_path, save_embedding_layers=True) / WEIGHTS)
    tensors[name][130, 3] += 1e-4
    with pytest.raises(LoadError, match=rf"{name.split('.')[-2]}\.weight' was changed.*merge_and_unload"):
        digest(base, edit(tmp_path, lambda _: tensors))


def test_new_tokens_are_named_as_the_cause(base, tmp_path):
    (model := torch_model(base)).resize_token_embeddings(133, mean_resizing=False)
    with pytest.raises(LoadError, match="grows the vocabulary from 131 to 133"):
        digest(base, saved(adapted(model), tmp_path))


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0])
def test_copies_are_compared_with_a_quantised_base_within_its_rounding(base, tmp_path, kind, caplog):
    keys, tensors = converted(base)
    packed = {name: (gguf.quantize(x, kind), kind) if x.ndim > 1 else x for name, x in tensors.items()}
    file, model = write(tmp_path / "model.gguf", keys, packed), adapted(torch_model(base))
    adapter = saved(model, tmp_path / "copies", save_embedding_layers=True)
    assert digest(file, adapter) == digest(file, saved(model, tmp_path / "clean"))
    assert "embed_tokens.weight equals the model's within" in caplog.text
    (tensors := load_file(adapter / WEIGHTS))[EMBEDDINGS][7] *= 0.3
    with pytest.raises(LoadError, match="was changed"):
        digest(file, edit(adapter, lambda _: tensors))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.", "module.base_model."),
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("model.layers.", "model.language_model.layers."),
        (".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."),
        (".weight", ".default.weight"),
    ],
)
def test_wrappers_in_the_keys_change_nothing(base, tmp_path, old, new):
    clean = digest(base, save_adapter(tmp_path, base, rank_pattern={"v_proj": 2}, alpha_pattern={r"1\.mlp\..*": 3}))
    edit(tmp_path, lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})
    assert digest(base, tmp_path) == clean


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_lora_on_a_tower_that_text_never_passes_through_is_left_out(tmp_path, model_type):
    def model():
        return AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")

    base = save_tiny_model(tmp_path / "base", model_type)
    adapter = saved(adapted(model(), target_modules="all-linear"), tmp_path / "lora")
    assert any(".vis" in name for name in load_file(adapter / WEIGHTS))
    expected = PeftModel.from_pretrained(model(), adapter)(input_ids=torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(logits(base, adapter), expected, atol=5e-3)


def test_a_pair_with_no_place_in_the_model_is_left_out_only_if_it_was_never_trained(base, tmp_path):
    clean, stem = digest(base, save_adapter(tmp_path, base)), "base_model.model.model.connector.proj"
    pair = {f"{stem}.lora_A.weight": torch.ones(4, 8), f"{stem}.lora_B.weight": torch.zeros(8, 4)}
    assert digest(base, edit(tmp_path, lambda tensors: tensors | pair)) == clean
    pair[f"{stem}.lora_B.weight"][0, 0] = 1
    with pytest.raises(LoadError, match=r"connector\.proj\.lora_A"):
        digest(base, edit(tmp_path, lambda tensors: tensors | pair))


@pytest.mark.parametrize(
    ("config", "named"),
    [({"trainable_token_indices": [3]}, "trainable_tokens_delta"), ({"modules_to_save": ["norm"]}, r"norm\.weight")],
)
def test_other_trained_tensors_are_refused_by_name(base, tmp_path, config, named):
    with pytest.raises(LoadError, match=rf"{named}.*merge_and_unload"):
        digest(base, saved(adapted(torch_model(base), **config), tmp_path))


def test_an_adapter_that_was_saved_without_its_weights_says_so(base, tmp_path):
    edit(save_adapter(tmp_path, base), lambda tensors: {name: torch.zeros(0) for name in tensors})
    with pytest.raises(LoadError, match="holds no weights, as when ZeRO-3"):
        digest(base, tmp_path)


def test_a_trainers_output_folder_points_to_its_last_checkpoint(base, tmp_path):
    last = save_adapter(tmp_path / "checkpoint-1000", base)
    shutil.copytree(last, tmp_path / "checkpoint-900")
    (last / "optimizer.pt").touch()
    with pytest.raises(LoadError, match=f"such as {last}$"):
        digest(base, tmp_path)
    for folder in (tmp_path, last):
        with pytest.raises(LoadError, match=f"name its base as MODEL, and add --lora {last}"):
            resolve(str(folder))
    assert digest(base, resolve_adapter(str(last / WEIGHTS))) == digest(base, tmp_path / "checkpoint-900")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("adapter_model.bin", "pickled"),
        ("adapters.safetensors", "mlx_lm.fuse"),
        ("lora.gguf", "GGUF"),
        ("config.json", "a whole model"),
    ],
)
def test_other_formats_are_named(base, tmp_path, file, cause):
    (tmp_path / file).touch()
    with pytest.raises(LoadError, match=cause):
        digest(base, tmp_path)


@pytest.mark.parametrize(("template", "warned"), [("{{ messages }}\n", False), ("{{ messages[0] }}", True)])
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_that_was_saved_with_another_template_gets_a_warning(tmp_path, caplog, file, template, warned):
    (tmp_path / file).write_text(template if file.endswith("jinja") else json.dumps({"chat_template": template}))
    worker = SimpleNamespace(call=AsyncMock(return_value=[None]))
    model = SimpleNamespace(locked=False, template_source="{{ messages }}", worker=worker)
    asyncio.run(load_adapters(model, {"tuned": str(tmp_path)}))
    assert ("--chat-template" in caplog.text) == warned
