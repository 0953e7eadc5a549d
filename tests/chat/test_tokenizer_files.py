"""A folder's tokenizer and template, as editors and older versions of transformers saved them."""

import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from runtime_host.chat.defaults import read_model_text
from runtime_host.chat.gguf_text import SPLITTINGS
from runtime_host.spec import Artifact, LoadError, Sampling
from support.text_models import TEMPLATE, save_text_model, user
from support.tiny_models import edit_config

TEXT = "'The' fooBar 1234"
OLD_MISTRAL = {"model_type": "mistral", "transformers_version": "4.50.0.dev0"}


def large_folder(folder, special=("<unk>", "<s>", "</s>"), sentencepiece=False, **config):
    """As transformers 4 converted a vocabulary in tiktoken's format, which gave it Llama 3's rule."""
    merges = [("'", "T"), ("T", "h"), ("o", "B"), ("1", "2")]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "▁", *map("".join, merges)]
    tokens += [f"w{number}" for number in range(100_000)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(SPLITTINGS["llama3"].patterns[0]), "isolated")
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if sentencepiece else steps
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "config.json").write_text(json.dumps(OLD_MISTRAL | config))
    return tokenizer.encode(TEXT).ids


def ids(folder):
    return read_model_text(Artifact(folder)).tokenizer.backend_tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("version", ["4.50.0.dev0", None])
def test_an_old_mistral_folder_splits_text_as_transformers_fix_does(tmp_path, version):
    as_saved = large_folder(tmp_path, transformers_version=version)
    assert ids(tmp_path) == AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True).encode(TEXT) != as_saved


@pytest.mark.parametrize(
    "other",
    [
        {"transformers_version": "5.0.0"},
        {"model_type": "llama"},
        {"sentencepiece": True},
        {"special": ["<|begin_of_text|>"]},
    ],
    ids=str,
)
def test_other_folders_keep_their_own_rule(tmp_path, other):
    as_saved = large_folder(tmp_path, **other)
    assert ids(tmp_path) == as_saved


def test_a_small_mistral_vocabulary_keeps_its_own_rule(tmp_path):
    as_saved = ids(save_text_model(tmp_path))
    edit_config(tmp_path, **OLD_MISTRAL)
    assert ids(tmp_path) == as_saved


def prompt(folder, **options):
    return read_model_text(Artifact(folder)).tokenizer.apply_chat_template(user("é"), tokenize=False, **options)


def test_each_text_file_may_have_a_byte_order_mark_and_crlf(tmp_path):
    clean = save_text_model(tmp_path / "clean", template=None, generation={"top_k": 5, "eos_token_id": 3})
    (clean / "chat_template.jinja").write_text(TEMPLATE)
    for file in clean.iterdir():
        folder = shutil.copytree(clean, tmp_path / file.name)
        (folder / file.name).write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
        assert (prompt(folder), ids(folder)) == (prompt(clean), ids(clean))
        assert read_model_text(Artifact(folder))[1:] == read_model_text(Artifact(clean))[1:]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_file_in_another_encoding_is_named(tmp_path, name):
    (save_text_model(tmp_path) / name).write_text("{}", "utf-16")
    with pytest.raises(LoadError, match=f"{tmp_path / name} as UTF-8 text"):
        read_model_text(Artifact(tmp_path))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_file_is_named_with_the_place(tmp_path, name):
    (save_text_model(tmp_path) / name).write_text('{"a": 1,\n}', "utf-8-sig")
    with pytest.raises(LoadError, match=f"{tmp_path / name}: .* line 2 column 1"):
        read_model_text(Artifact(tmp_path))


def test_a_generation_config_may_spell_its_numbers_loosely(tmp_path):
    save_text_model(tmp_path, generation={"top_k": 20.0, "temperature": "0.6", "suppress_tokens": [-1, 9]})
    assert read_model_text(Artifact(tmp_path)).sampling == Sampling(((9, -100),), temperature=0.6, top_k=20)


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f"}}]])
def test_a_tool_use_template_is_chosen_as_transformers_chooses_it(tmp_path, tools):
    macro = "{% macro show(tool) %}{{ tool.function.name }}{% endmacro %}"
    named = {"default": f"\n{TEMPLATE}\n  ", "tool_use": f"  {macro}{{{{ show(tools[0]) }}}}\n{TEMPLATE} \n\n"}
    save_text_model(tmp_path, template=[{"name": name, "template": text} for name, text in named.items()])
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(user("é"), tools=tools, tokenize=False)
    assert isinstance(read_model_text(Artifact(tmp_path)).tokenizer.chat_template, str)
    assert prompt(tmp_path, tools=tools) == expected


def test_an_adapter_beside_the_weights_is_not_left_out_in_silence(tmp_path, caplog):
    (save_text_model(tmp_path) / "adapter_config.json").touch()
    read_model_text(Artifact(tmp_path))
    assert "applied only if --lora" in caplog.text
