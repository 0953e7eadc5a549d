"""`serve --config`, as far as the flags that it gives."""

import click
import pytest

from runtime_host.cli.serve import serve
from runtime_host.cli.serve_limits import limits
from runtime_host.serving import Limits

SETTINGS = """
version = 1
models = ["org/ä", "b"]  # a comment
port = 9000
queue_timeout = 1.5
memory = "2GiB"
named-only = true
api-key = "one"

[lora]
"b:mine" = 'C:\\adapters'
"""
FLAGS = "org/ä b --port 9000 --queue-timeout 1.5 --memory 2GiB --named-only --api-key one --lora b:mine=C:\\adapters"


def flags(*arguments):
    return serve.make_context("serve", [*map(str, arguments)]).params


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_says_what_flags_would(tmp_path, encoding, newline):
    (file := tmp_path / "serve.toml").write_text(SETTINGS, encoding, newline=newline)
    assert flags("--config", file) == flags(*FLAGS.split())


def test_the_command_line_and_the_environment_override_it(tmp_path, monkeypatch):
    (file := tmp_path / "serve.toml").write_text(SETTINGS, "utf-8")
    monkeypatch.setenv("RUNTIME_HOST_API_KEY", "two")
    given = flags("c", "--port", 1, "--config", file)
    assert given.items() >= {"models": ("c",), "port": 1, "api_key": ("two",), "memory": 2 << 30}.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot = 1", "Did you mean port"),
        ("[serve]\nport = 1", '"serve" is not a known key'),
        ("port = 70000", "port: 70000 is not in the range"),
        ("port = 80.5", "port: '80.5' is not a valid"),
        ("port = [1]", "not a list"),
        ("idle-timeout = nan", "not a number of seconds"),
        ("memory = 12", "with a unit"),
        ('named-only = "no"', "true or false"),
        ("max-queue = 1\nmax_queue = 2", "twice"),
        ("version = 2", "reads version = 1, not 2"),
        ("\nport = ", "line 2|end of document"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, text, cause):
    (file := tmp_path / "serve.toml").write_text(text)
    with pytest.raises(click.ClickException, match=f"serve.toml.*({cause})"):
        flags("--config", file, "--port", 1)


def test_the_limits_have_their_defaults_and_zero_lifts_one():
    def given(*arguments):
        return limits(type("Flags", (), flags(*arguments)))

    assert given() == Limits(1024, 600, float("inf"), 120)
    assert given("--max-queue", 0, "--queue-timeout", 0, "--request-timeout", 2) == Limits(0, float("inf"), 2, 120)
