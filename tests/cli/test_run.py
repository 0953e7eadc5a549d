"""`run`, in a pipe and on a terminal."""

import json
import os
import signal
import socket
import subprocess

import jsonschema
import pytest

from runtime_host.chat.vocabulary import load_tokenizer
from runtime_host.cli.run import _schema, _text
from support.chat_models import chat_model
from support.formats import OWN
from support.scripted import journal
from support.servers import COMMAND, PATIENCE, command, environment, eventually
from support.terminals import terminal
from support.text_models import save_text_model, spell

JOINED = "{{ messages | map(attribute='content') | join('/') }}"
REPLY = "Hello 🦩\x1b[2J"
READY = "\x1b[?2004h"
"""The prompt switches bracketed paste on once it is reading keys."""


def saying(folder, reply, **settings):
    return save_text_model(folder, reply=spell(save_text_model(folder, **settings), reply), **settings)


@pytest.fixture
def folder(tmp_path):
    return saying(tmp_path / "model", REPLY, template=JOINED)


def prompts(folder):
    tokenizer = load_tokenizer(folder).backend_tokenizer
    return [tokenizer.decode(entry["tokens"]).replace(REPLY, "R") for entry in journal(folder, "admit")]


@pytest.mark.parametrize(
    ("words", "stdin", "prompt"),
    [
        ([], "\ufeffa\r\ncat\r\n", "a\ncat"),
        (["Read", "it:"], "a cat\n", "Read it:\n\na cat"),
        (["Read:", "-", "Well?"], "a cat\n", "Read:\n\na cat\n\nWell?"),
    ],
)
def test_a_pipe_gets_only_the_reply_and_gets_it_exactly(folder, words, stdin, prompt):
    result = command("run", folder, *words, "--system", "the hat", stdin=stdin)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{REPLY}\n", "A plugin may print.\n")
    assert prompts(folder) == [f"the hat/{prompt}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_however_it_was_saved(encoding):
    assert _text("Größe\r\n🦩".encode(encoding), "It") == "Größe\n🦩"


@pytest.mark.parametrize(("data", "cause"), [(b"Gr\xf6\xdfe", "at byte 2"), (b"a\0b\0", "NUL"), (b" \n", "empty")])
def test_input_that_is_no_text_is_refused_before_the_model_loads(folder, data, cause):
    result = subprocess.run([COMMAND, "run", folder], input=data, capture_output=True)
    [line] = result.stderr.decode().splitlines()
    assert result.returncode and cause in line and not journal(folder, "open")


@pytest.mark.parametrize("kind", ["pipe", "non-blocking pipe", "socket"])
def test_slow_input_is_waited_for_with_a_hint(folder, kind):
    reading, writing = (end.detach() for end in socket.socketpair()) if kind == "socket" else os.pipe()
    os.set_blocking(reading, kind != "non-blocking pipe")
    pipes = {"stdin": reading, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with environment() as env, subprocess.Popen([COMMAND, "run", folder, "Read:"], env=env, **pipes) as process:
        os.close(reading)
        with os.fdopen(writing, "wb") as writer:
            assert any(b"--no-stdin" in line for line in process.stderr) and not prompts(folder)
            writer.write(b"a cat")
        assert process.wait(PATIENCE) == 0
    assert prompts(folder) == ["Read:\n\na cat"]


def test_no_stdin_leaves_an_idle_pipe_alone_and_a_closed_output_ends_it_quietly(folder):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    line = [COMMAND, "run", folder, "hi", "--no-stdin"]
    with environment() as env, subprocess.Popen(line, env=env, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b"A plugin may print.\n"
    assert prompts(folder) == ["hi"]
    eventually(lambda: journal(folder, "close"))
    assert "needs a prompt" in command("run", folder, "--no-stdin").stderr


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ({}, [], (0.8, 40, 0.95, 0.05)),
        ({}, ["--temperature", 1, "--top-k", 0, "--min-p", 0], (1, 0, 0.95, 0)),
        ({"generation": {"temperature": 1.0}}, [], (1, 40, 0.95, 0.05)),
        ({"generation": {"temperature": 0.6, "top_p": 0.9}}, [], (0.6, 0, 0.9, 0)),
        ({"generation": {"top_p": 1.0}}, [], (1, 0, 1, 0)),
        ({"generation": {"do_sample": False}}, [], (0, 0, 1, 0)),
        ({"capabilities": {"min_p": "It has none."}}, [], (0.8, 40, 0.95, 0)),
    ],
)
def test_the_tail_is_cut_unless_the_model_or_the_user_says_how(tmp_path, model, flags, expected):
    assert command("run", saying(tmp_path, "ok", **model), "hi", *flags).returncode == 0
    [entry] = journal(tmp_path, "admit")
    assert tuple(map(entry["sampling"].get, ["temperature", "top_k", "top_p", "min_p"])) == expected


def test_a_seed_of_minus_one_is_fresh_each_time(tmp_path):
    folder = chat_model(tmp_path, "llama", dtype="float32")
    flags = "--backend", "reference", "--max-tokens", 16, "--temperature", 2, "--seed", -1
    (folder / "chat_template.jinja").write_text(JOINED)
    first, second = (command("run", folder, "hi", *flags) for _ in range(2))
    assert first.returncode == second.returncode == 0 and first.stdout != second.stdout


UNIQUE = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 3, "maxItems": 3, "uniqueItems": True}
NEGATED = {"type": "string", "maxLength": 2, "not": {"pattern": "^[^7]*$"}}


@pytest.mark.parametrize("schema", [UNIQUE, NEGATED], ids=["uniqueItems", "not"])
def test_a_schema_gives_a_reply_that_fits_or_an_error(tmp_path, schema):
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    model = chat_model(tmp_path / "model", "llama", dtype="float32")
    flags = "--backend", "reference", "--temperature", 0, "--max-tokens", 60
    (model / "chat_template.jinja").write_text(JOINED)
    result = command("run", model, "hi", "--schema", file, *flags)
    if result.returncode:
        assert "schema" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    else:
        jsonschema.validate(json.loads(result.stdout), schema)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: schema,
        lambda schema: {"name": "reply", "strict": True, "schema": schema},
        lambda schema: {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
        lambda schema: {"type": "function", "function": {"name": "reply", "parameters": schema}},
    ],
)
def test_a_schema_may_keep_the_wrapper_that_a_request_gives_it(tmp_path, wrap):
    schema = {"properties": {"schema": {"type": "integer"}}}
    (file := tmp_path / "schema.json").write_text(json.dumps(wrap(schema)))
    assert _schema(file) == schema


def test_reasoning_figures_and_a_cut_are_told_beside_the_answer(tmp_path):
    thought = "<think>\nHm.\n</think>\n\n"
    folder = saying(tmp_path, thought + '{"a": 1}', template=OWN["hermes"], added=["<think>", "</think>"])
    (schema := tmp_path / "schema.json").write_text('\ufeff{"type": "object", "required": ["zebra"]}')
    limit = len(spell(folder, thought + '{"a"'))
    result = command("run", folder, "hi", "--max-tokens", limit, "--stats")
    _, reasoning, _, cut, figures = result.stderr.splitlines()
    assert (result.returncode, result.stdout, reasoning) == (0, '{"a"\n', "Hm.")
    assert f"its limit of {limit} tokens" in cut and f"{limit} out" in figures
    result = command("run", folder, "hi", "--max-tokens", limit, "--schema", schema)
    assert result.returncode == 1 and f"{cut} It is incomplete" in result.stderr.splitlines()[-1]
    assert "zebra" in journal(folder, "compile")[0]["source"]


def test_a_chat_has_history_editing_and_commands(folder, tmp_path):
    home, saved = {"RUNTIME_HOST_HOME": str(tmp_path / "home")}, tmp_path / "my chat.json"

    def enter(keys, shown="Hello 🦩"):
        chat.expect(READY)
        chat.type(keys + "\r")
        return chat.expect(shown)

    with terminal("run", folder, **home) as chat:
        enter("/retry", "no message yet")
        enter("ne\x01o")  # Ctrl-A goes to the start of the line.
        enter("two\x1b\rlines")
        enter("x" * 600, "make room with /undo or /clear")
        enter(f"/save {saved}", "Wrote")
        enter(f"/save {saved}", "File exists")
        enter("/undo", "forgotten")
        enter("/set temperature 9", "not in the range")
        enter("/set top-k=3", "top_k 3")
        enter("/retry")
        enter("/clear", "forgotten")
        enter("/system the hat", "is set")
        enter("\x1b[200~pasted\rtext\x1b[201~")
        enter("/nonsense", "/help lists")
        assert "/set [NAME [VALUE]]" in enter("/help", "Ctrl-D")
        enter(f"/load {saved}", "Loaded 4")
        enter("/etc/hosts")
        chat.expect(READY)
        chat.type("dropped\x03")
        chat.expect(READY)
        chat.type("\x04")
        assert chat.process.wait(PATIENCE) == 0
        assert b"\x1b[2J" not in chat.raw and rb"\x1b[2J" in chat.raw
    with terminal("run", folder, **home) as chat:
        enter("\x12lines\r")  # Ctrl-R searches the last chat's lines.
    assert prompts(folder) == [
        "one",
        "one/R/two\nlines",
        "one",
        "the hat/pasted\ntext",
        "one/R/two\nlines/R//etc/hosts",
        "two\nlines",
    ]
    assert [entry["sampling"]["top_k"] for entry in journal(folder, "admit")] == [40, 40, 3, 3, 3, 40]
    assert json.loads(saved.read_text())["messages"][1] == {"role": "assistant", "content": REPLY}
    assert (tmp_path / "home/data/history/v1.txt").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_drops_a_reply_and_no_history_leaves_no_trace(tmp_path):
    folder = saying(tmp_path / "model", "salt " * 100_000, template=JOINED)
    with terminal("run", folder, "--no-history", "--context", 10**6, RUNTIME_HOST_HOME=str(tmp_path)) as chat:
        for line in ("one", "two"):
            chat.expect(READY)
            chat.type(f"{line}\r")
            chat.expect("salt")
            chat.process.send_signal(signal.SIGINT)
            chat.expect("is dropped")
    assert prompts(folder) == ["one", "two"] and not (tmp_path / "data").exists()
