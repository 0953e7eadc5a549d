"""Other kinds of file, against the library called directly; and files and options that must be refused."""

import json
import re
from contextlib import closing

import litert_lm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import runtime_host
from runtime_host.chat import RequestError
from runtime_host.chat.controls import Controls
from runtime_host.spec import Artifact, LoadError, Options
from runtime_host_litert import LiteRtBackend
from runtime_host_litert.container import Container
from runtime_host_litert.spelling import Speller
from support.litert_files import TINY, like_gemma, with_channel, with_tokenizer
from support.text_models import user


def library(path):
    return litert_lm.Engine(str(path), litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")


@pytest.fixture(scope="module")
def gemma_file(tmp_path_factory):
    return like_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def gemma(gemma_file):
    with runtime_host.load(str(gemma_file), threads=1) as model:
        yield model


def test_a_file_with_sentencepiece_and_affixes_replies_as_the_library_does(gemma, gemma_file):
    question = "the lazy é fox, " * 40
    with library(gemma_file) as direct, direct.create_session(max_output_tokens=12) as session:
        session.run_prefill([question])
        [expected] = session.run_decode().texts
        prompt = direct.tokenize(f"<turn>user\n{question}<end>\n<turn>model\n")
    reply = gemma.chat(user(question), temperature=0, max_tokens=12)
    assert (reply.text, reply.usage.prompt_tokens) == (expected, 1 + len(prompt))


def test_a_schema_a_pattern_or_a_choice_holds_the_reply(gemma):
    def held(**constraint):
        return gemma.chat(user("Hi"), constraint=constraint, seed=1, max_tokens=200).text

    schema = {"properties": {"a/b é": {"enum": ["x y", 7]}}, "required": ["a/b é"], "additionalProperties": False}
    answer = held(type="json_schema", json_schema=schema | {"type": "object"}, strict=True)
    assert json.loads(answer) in ({"a/b é": "x y"}, {"a/b é": 7})
    assert re.fullmatch(r"\d{3}/é x", held(type="regex", pattern=r"\d{3}/é x"))
    assert held(type="choice", choices=["a.b", "Hi, you"]) in ("a.b", "Hi, you")
    with pytest.raises(RequestError, match="no other grammar"):
        gemma.chat(user("Hi"), constraint={"type": "json_object"}, tools=[{"name": "look"}])


def test_a_thought_is_not_lost_when_a_penalty_needs_a_conversation(tmp_path):
    with runtime_host.load(str(with_channel(tmp_path, "two", "five")), threads=1) as model:
        plain, penalised = (model.chat(user("Count"), temperature=0, presence_penalty=each).text for each in (0, 0.01))
    assert plain == penalised == "one, two, three, four, five, six, seven, eight, nine, ten."


@pytest.fixture(scope="module")
def reader():
    with library(TINY) as opened:
        yield opened, Controls(Tokenizer.from_buffer(Container(TINY).tokenizer()[1]), "")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["<|end|>", "<s>", "the", "en", " ", "\n", "😀", "é", "<"]), max_size=30),
    st.integers(1, 9),
)
def test_the_library_reads_the_very_tokens_however_the_prompt_is_cut(reader, words, rows):
    """The user's text spells control tokens, which must stay text."""
    opened, controls = reader
    tokens = controls.encode(f"<|start|>{controls.defuse(''.join(words))}<|end|>")
    speller, texts, start = Speller(opened), [], 0
    for end in [*range(rows, len(tokens), rows), len(tokens)]:
        more, start = speller.pieces(tokens, start, end)
        texts += more
    assert [token for text in texts for token in opened.tokenize(text)] == tokens


def test_a_reply_gains_no_space_from_a_tokenizer_that_adds_one(tmp_path):
    with library(like_gemma(tmp_path, dummy_prefix=True)) as opened:
        tokens = [token for text in ("the", "n", " fox", ",") for token in Speller(opened).tokens(text)]
        assert opened.detokenize(tokens) == "then fox,"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "truncated or damaged"),
        (lambda data: b"version https://git-lfs", "is not a .litertlm file"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:-5000], "truncated"),
        (lambda data: data[:8] + b"\x02" + data[9:], "version 2"),
        (lambda data: data.replace(b"TFL3", b"????"), "cannot load"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    (file := tmp_path / "model.litertlm").write_bytes(damage(TINY.read_bytes()))
    with pytest.raises(LoadError, match=cause):
        LiteRtBackend().open(Artifact(file, "litert-lm"), Options())


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_damaged_tokenizer_is_refused(tmp_path, name):
    with pytest.raises(LoadError, match=r"The tokenizer in .* is damaged"):
        LiteRtBackend().open(Artifact(with_tokenizer(tmp_path, name, b'{"a": 1}'), "litert-lm"), Options())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (Options(quantize="q8_0"), "--quantize"),
        (Options(kv_cache="f16"), "--kv-cache"),
        (Options(kv_tokens=64), "--kv-tokens"),
        (Options(max_lanes=2), "--max-lanes"),
        (Options(context=1024), "1 to 1020"),
        (Options(delegate="npu"), "not built for the npu"),
        (Options(delegate="gpu", threads=1), "--threads"),
        (Options(cuda_graph=True), "cuda_graph"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(LoadError, match=cause):
        LiteRtBackend().open(Artifact(TINY, "litert-lm"), options)


def test_nothing_is_written_beside_the_model(gemma_file):
    before = sorted(gemma_file.parent.iterdir())
    with closing(LiteRtBackend().open(Artifact(gemma_file, "litert-lm"), Options(context=100))) as engine:
        assert engine.describe().context == 100
    assert sorted(gemma_file.parent.iterdir()) == before
