"""`run`, in a pipe and on a terminal."""

import json
import signal
import subprocess

import pytest

from runtime_host.chat.vocabulary import load_tokenizer
from runtime_host.cli.run import _text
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


def test_a_silent_pipe_is_not_waited_for_and_a_closed_one_ends_it_quietly(folder):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with environment() as env, subprocess.Popen([COMMAND, "run", folder, "hi"], env=env, **pipes) as process:
        process.stdout.close()
        _, remark = process.stderr.read().decode().splitlines()
    assert "Standard input is silent" in remark and prompts(folder) == ["hi"]
    eventually(lambda: journal(folder, "close"))


def test_reasoning_figures_and_a_cut_are_told_beside_the_answer(tmp_path):
    thought = "<think>\nHm.\n</think>\n\n"
    folder = saying(tmp_path, thought + '{"a": 1}', template=OWN["hermes"], added=["<think>", "</think>"])
    (schema := tmp_path / "schema.json").write_text('\ufeff{"type": "object", "required": ["zebra"]}')
    limit = len(spell(folder, thought + '{"a"'))
    result = command("run", folder, "hi", "--max-tokens", limit, "--stats", "--schema", schema)
    _, reasoning, _, cut, figures = result.stderr.splitlines()
    assert (result.stdout, reasoning) == ('{"a"\n', "Hm.")
    assert f"its limit of {limit} tokens" in cut and f"{limit} out" in figures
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
    assert [entry["sampling"]["top_k"] for entry in journal(folder, "admit")] == [0, 0, 3, 3, 3, 0]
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
