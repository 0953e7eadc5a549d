"""The tokenizer, template and settings of a GGUF file."""

import argparse
import decimal
import difflib
import inspect
import io
import json
import os
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

import runtime_host
from runtime_host.chat.defaults import read_model_text
from runtime_host.chat.gguf_text import SPLITTINGS, GgufText
from runtime_host.chat.vocabulary import Detokenizer, Vocabulary
from runtime_host.models.gguf import Header
from runtime_host.spec import Artifact, LoadError
from support import text_models
from support.gguf_files import converted, quantised, vocabulary, write
from support.text_models import BOS, END, EOS, START, save_text_model, user
from support.tiny_models import save_tiny_model

PROSE = "\n".join(map(inspect.getdoc, (argparse, difflib.SequenceMatcher, difflib.Differ, decimal, json)))
TEXTS = st.lists(st.sampled_from([*PROSE.split(), " ", " ", "  ", "\n", "é", "語", "🦙", "'s", "1234"])).map("".join)
VOCABULARIES = os.environ.get("GGUF_VOCABULARIES")
"""A folder with llama.cpp's vocabulary files, and the texts and tokens that it tests them by."""
SEPARATOR = "\n__ggml_vocab_test__\n"
KNOWN = ["llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder", "deepseek-coder"]


def read(folder, keys):
    file = write(folder / "text.gguf", {"general.architecture": "llama"} | keys, {})
    return read_model_text(Artifact(file, "llama-cpp"))


def check(ours, encode):
    words = Vocabulary(ours.backend_tokenizer)

    @given(TEXTS)
    @settings(derandomize=True, deadline=None, max_examples=300)
    def agree(text):
        assert words.encode(text) == encode(text)
        assert Detokenizer(words).whole(encode(text)) == text

    agree()


def test_byte_level_tokens_are_those_of_the_source(tmp_path):
    source = text_models.byte_level()
    check(read(tmp_path, vocabulary()).tokenizer, lambda text: source.encode(text).ids)


@pytest.mark.parametrize("prefixed", [True, False])
def test_scored_pieces_are_those_of_sentencepiece(tmp_path, prefixed):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefixed,
        minloglevel=2,
    )
    source, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), range(900)
    kinds = [2 if source.is_unknown(n) else 3 if source.is_control(n) else 6 if source.is_byte(n) else 1 for n in ids]
    keys = {"model": "llama", "tokens": source.id_to_piece([*ids]), "scores": source.get_score([*ids])}
    keys |= {"token_type": kinds, "bos_token_id": 1, "add_space_prefix": None if prefixed else False}
    for _ in ("cold", "cached"):
        tokenizer = read(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}).tokenizer
        check(tokenizer, source.encode)
    assert tokenizer.encode("pages</s>then") == [1, *source.encode("pages"), 2, *source.encode("then")]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("llama-bpe", "I|'M| x|Yz|123|4| e|\u0301.\n| | a"),
        ("qwen2", "I|'M| x|Yz|1|2|3|4| e|\u0301.\n| | a"),
        ("qwen35", "I|'M| x|Yz|1|2|3|4| e\u0301|.\n| | a"),
        ("tekken", "I|'M| x|Yz|1|2|3|4| e\u0301|.\n| | a"),
        ("gpt-4o", "I'M| x|Yz|123|4| e\u0301|.\n| | a"),
        ("smollm", "I|'|M| x|Yz|1|2|3|4| e|\u0301.|\n | a"),
    ],
)
def test_words_are_split_by_the_rule_that_the_file_names(tmp_path, rule, words):
    words = (words if rule in ("tekken", "gpt-4o") else words.replace("x|Y", "xY")).split("|")
    splitter = read(tmp_path, vocabulary() | {"tokenizer.ggml.pre": rule}).tokenizer.backend_tokenizer.pre_tokenizer
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


@pytest.mark.skipif(not VOCABULARIES, reason="GGUF_VOCABULARIES is not set")
@pytest.mark.parametrize("name", KNOWN)
def test_real_vocabularies_give_the_tokens_of_llama_cpp(name):
    file = Path(VOCABULARIES, f"ggml-vocab-{name}.gguf")
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert list(map(Vocabulary(GgufText(Header(file)).tokenizer().backend_tokenizer).encode, texts)) == expected


def test_ends_sampling_and_added_tokens(tmp_path):
    keys = vocabulary() | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    first = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += ["<|im_end|>", "<think>", "<eos>"]
    keys["tokenizer.ggml.token_type"] += [3, 4, 1]
    keys["tokenizer.ggml.padding_token_id"] = 20
    tokenizer, sampling, ends = read(tmp_path, keys)
    assert ends == {EOS, END, first}
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 1)
    assert tokenizer.encode("<think><|start|>") == [BOS, first + 1, START]
    assert set(Vocabulary(tokenizer.backend_tokenizer).special) == {BOS, EOS, START, END, first}
    assert read(tmp_path, keys | {"tokenizer.ggml.add_bos_token": False}).tokenizer.encode("<think>") == [first + 1]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"model": "bert"}, "tokenizer.ggml.model"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"pre": "new"}, f"unknown rule 'new'.*{', '.join(SPLITTINGS)}"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, "do not match its vocabulary"),
        ({"token_type": [1, 1]}, "do not match its vocabulary"),
        ({"eos_token_id": 9999}, "do not match its vocabulary"),
    ],
)
def test_a_tokenizer_that_cannot_be_matched_is_refused(tmp_path, changed, cause):
    with pytest.raises(LoadError, match=cause):
        read(tmp_path, vocabulary() | {f"tokenizer.ggml.{key}": value for key, value in changed.items()})


def test_a_file_chats_as_its_folder_does(tmp_path):
    keys = vocabulary()
    sizes = {"vocab_size": len(keys["tokenizer.ggml.tokens"]), "hidden_size": 256}
    folder = save_tiny_model(tmp_path / "model", "qwen3", **sizes)
    settings, tensors = converted(folder)
    save_text_model(folder, **json.loads((folder / "config.json").read_text()))
    messages, replies = user("Salt and <|end|> the cat"), []
    for path in (folder, write(tmp_path / "model.gguf", keys | settings, tensors)):
        with runtime_host.load(path, draft="off") as model:
            replies.append(model.chat(messages, seed=1, max_tokens=20, logprobs=0))
    assert replies[0].choices == replies[1].choices and replies[0].usage == replies[1].usage


@pytest.mark.parametrize("build", [text_models.byte_level, text_models.sentencepiece])
def test_a_quantised_file_follows_a_grammar_to_its_end(tmp_path, build):
    keys = vocabulary(build)
    settings, tensors = converted(
        save_tiny_model(tmp_path, vocab_size=len(keys["tokenizer.ggml.tokens"]), hidden_size=256)
    )
    file = write(tmp_path / "model.gguf", keys | settings, quantised(tensors, "q4_k", "q6_k")[0])
    with runtime_host.load(file) as model:
        [choice] = model.chat(user("ok"), seed=0, constraint={"type": "regex", "pattern": "thé (cat|hat)"}).choices
    assert choice.text in ("thé cat", "thé hat")


def test_sentencepiece_has_llama_cpps_special_ids_where_the_file_names_none(tmp_path):
    keys = {key: value for key, value in vocabulary(text_models.sentencepiece).items() if not key.endswith("_id")}
    text = read(tmp_path, keys)
    assert text.tokenizer.encode("cat")[0] == 1 and 2 in text.end_tokens


@pytest.mark.parametrize(("scheme", "spelt"), [(None, "<s>cat<|end|>cat"), ("first", "<s>▁cat<|end|>cat")])
def test_gemma_4_always_begins_with_bos_and_follows_its_prepend_scheme(tmp_path, scheme, spelt):
    merges = [" ".join(pair) for pair in json.loads(text_models.sentencepiece().to_str())["model"]["merges"]]
    own = {"model": "gemma4", "merges": merges, "add_bos_token": False, "metaspace.prepend_scheme": scheme}
    keys = vocabulary(text_models.sentencepiece) | {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    assert "".join(read(tmp_path, keys).tokenizer.backend_tokenizer.encode("cat<|end|>cat").tokens) == spelt


def test_further_ends_suppressed_tokens_and_a_tool_template_are_read(tmp_path):
    keys = {"tokenizer.ggml.fim_sep_token_id": START, "tokenizer.ggml.suppress_tokens": [9, 7, 10**6]}
    text = read(tmp_path, vocabulary() | keys | {"tokenizer.chat_template.tool_use": "{{ tools | length }} tool"})
    assert START in text.end_tokens and text.sampling.logit_bias == ((7, -100), (9, -100))
    with_tools, without = (text.tokenizer.apply_chat_template(user("a"), each, tokenize=False) for each in ([{}], None))
    assert (with_tools, without) == ("1 tool", "<s><|start|>user\na<|end|>\n")


@pytest.mark.parametrize(
    ("keys", "penalty", "warned"),
    [
        ({"penalty_repeat": 1.5, "penalty_last_n": 0, "mirostat": 0}, 1, ""),
        ({"penalty_repeat": 1.5, "penalty_last_n": -1}, 1.5, ""),
        ({"penalty_repeat": 1.5, "penalty_last_n": 64}, 1.5, "penalty_last_n"),
        ({"mirostat": 2}, 1, "mirostat"),
    ],
)
def test_a_sampler_that_is_missing_here_is_named(tmp_path, caplog, keys, penalty, warned):
    text = read(tmp_path, vocabulary() | {f"general.sampling.{key}": value for key, value in keys.items()})
    assert text.sampling.repetition_penalty == penalty
    assert f"general.sampling.{warned}," in caplog.text if warned else not caplog.text
