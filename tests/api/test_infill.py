"""Fill-in-the-middle, llama.cpp's own routes, and the tokenizer's routes."""

import json

import pytest

from runtime_host.chat.vocabulary import Vocabulary
from support.receipts import answered, replayed
from support.scripted import journal, script
from support.servers import serving
from support.text_models import BOS, END, TEMPLATE, save_text_model, sentencepiece, spell

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|endoftext|>"]
LLAMA_VIM = {
    "model": "",
    "id_slot": 0,
    "input_prefix": "def add(a, b):\n",
    "input_suffix": "\nadd(1, 2)\n",
    "input_extra": [{"filename": "b.py", "text": "x = 1\n", "time": [1, 2]}],
    "prompt": "    ",
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"],
}
"""The fields that the editor plugin sends."""
CURSOR = {"input_prefix": "a", "input_suffix": "b"}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("coder"), special=FIM[2:], added=FIM[:2])


@pytest.fixture(scope="module")
def editor(coder):
    with serving(coder) as running:
        yield running


@pytest.fixture
def ask(editor, coder):
    """The reply, and what the Engine was given."""

    def send(path, body, text="ok"):
        salt = script(spell(coder, text))
        status, reply = editor.call(path, body | {"cache_salt": salt})
        assert status == 200, reply
        return reply, journal(coder, "admit", salt)[0]

    return send


@pytest.mark.parametrize("end", ["<|file_sep|>", "<|endoftext|>", "<|fim_prefix|>"])
def test_a_suffix_makes_a_fill_in_the_middle_prompt(ask, coder, end):
    reply, given = ask("/v1/completions", {"prompt": "the cat ", "suffix": " the hat"}, f"and{end}more")
    assert given["tokens"] == [BOS, *spell(coder, "<|fim_prefix|>the cat <|fim_suffix|> the hat<|fim_middle|>")]
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("and", "stop")


def test_an_empty_suffix_is_a_plain_completion_except_at_infill(ask, coder):
    assert ask("/v1/completions", {"prompt": "a", "suffix": ""})[1]["tokens"] == [BOS, *spell(coder, "a")]
    assert ask("/infill", CURSOR | {"input_suffix": ""})[1]["tokens"][-2:] == spell(coder, "".join(FIM[1:3]))


def test_code_that_spells_a_marker_stays_text(ask, coder):
    text = "".join(FIM) + "<|end|>"
    body = {"input_prefix": text, "input_suffix": text, "input_extra": [{"filename": text, "text": text}]}
    tokens, markers = ask("/infill", body)[1]["tokens"], spell(coder, text)
    assert [token for token in tokens if token in markers] == [markers[at] for at in (3, 4, 4, 0, 1, 2)]


def test_llama_vims_request(ask, coder):
    reply, given = ask("/infill", LLAMA_VIM, "c = a\n\t\t\t\treturn c\n  print(c)")
    prompt = (
        "<|repo_name|>project\n<|file_sep|>b.py\nx = 1\n<|file_sep|>current\n"
        "<|fim_prefix|>def add(a, b):\n    <|fim_suffix|>\nadd(1, 2)\n<|fim_middle|>"
    )
    assert given["tokens"] == [BOS, *spell(coder, prompt)]
    assert [*reply] == LLAMA_VIM["response_fields"]
    assert (reply["content"], reply["timings/prompt_n"]) == ("c = a\n\t\t\t\treturn c\n  ", len(given["tokens"]))
    assert given["sampling"].items() >= {"top_k": 40, "top_p": 0.9, "min_p": 0.5, "temperature": 1}.items()


def test_llama_vims_request_to_warm_the_cache(ask):
    fields = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": [], "response_fields": [""]}
    reply, given = ask("/infill", LLAMA_VIM | fields)
    assert (reply, given["max_tokens"]) == ({}, 0)


@pytest.mark.parametrize(("path", "body"), [("/infill", CURSOR), ("/completion", {"prompt": "a"})])
def test_a_stream_ends_with_one_event_that_has_no_text(editor, coder, path, body):
    body = body | {"stop": ["hat"], "cache_salt": script(spell(coder, "the cat and the hat."))}
    *pieces, last = map(json.loads, editor.events(path, body))
    assert "".join(piece["content"] for piece in pieces) == editor.call(path, body)[1]["content"] == "the cat and the "
    assert not any(piece["stop"] for piece in pieces)
    assert last.items() >= {"stop": True, "content": "", "stop_type": "word", "stopping_word": "hat"}.items()


def test_the_time_limit_ends_a_reply_at_a_line_break_and_its_receipt_replays(editor, coder, tmp_path):
    body = CURSOR | {"t_max_predict_ms": 30, "cache_salt": script(spell(coder, "abc\n"), "repeat", pause=0.005)}
    reply = editor.call("/infill", body)[1]
    assert reply["stop_type"] == "limit" and reply["tokens_predicted"] < 100
    assert reply["content"] == "abc\n" * (reply["tokens_predicted"] // 4)
    done = replayed(tmp_path, answered(editor, "/infill", body), body)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [("/infill", CURSOR, "input_suffix"), ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix")],
)
def test_a_model_with_no_such_tokens_says_so(server, path, body, param):
    status, reply = server.call(path, body | {"model": "m"})
    assert (status, reply["error"]["param"]) == (400, param)
    assert "fill-in-the-middle tokens" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", CURSOR | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ("/infill", CURSOR | {"input_extra": [{"text": "x" * 10**6}]}, "at least"),
        ("/v1/completions", {"prompt": [5], "suffix": "b"}, "prompt is text"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "not echoed"),
    ],
)
def test_a_bad_request_to_fill_in_is_refused(editor, path, body, words):
    status, reply = editor.call(path, body)
    assert (status, words in reply["error"]["message"]) == (400, True)


def test_tokenizer_info_has_what_lm_eval_reads(server, editor):
    status, info = editor.call("/tokenizer_info")
    assert (status, info["eos_token"], info["bos_token"], info["chat_template"]) == (200, "</s>", "<s>", TEMPLATE)
    assert server.call("/tokenizer_info?model=bare")[1]["chat_template"] is None
    assert server.call("/tokenizer_info")[1]["error"]["param"] == "model"


def test_tokenize_takes_llama_cpps_and_vllms_options(editor, coder):
    def tokens(**body):
        return editor.call("/tokenize", body)[1]["tokens"]

    assert tokens(content="cat<|end|>") == [*spell(coder, "cat"), END]
    assert tokens(content="cat", add_special=True) == tokens(prompt="cat") == [BOS, *spell(coder, "cat")]
    quoted = tokens(content="<|end|>", parse_special=False)
    assert END not in quoted and editor.call("/detokenize", {"tokens": quoted})[1]["content"] == "<|end|>"
    assert [entry["piece"] for entry in tokens(content=" caté", with_pieces=True)] == [" cat", [0xC3], [0xA9]]
    assert editor.call("/tokenize", {"prompt": " cat", "return_token_strs": True})[1]["token_strs"] == ["<s>", "Ġcat"]


def test_a_fragment_gets_no_leading_space_from_sentencepiece():
    vocabulary = Vocabulary(sentencepiece())
    for text in ("cat", " cat", "\n\n", "</think>"):
        assert b"".join(map(vocabulary.piece, vocabulary.encode_fragment(text))) == text.encode()
