"""The manual's pages as data, and a reader who types in what a page says."""

import re
import shlex
import socket
import subprocess
import tomllib
import wave
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import click
from markdown_it import MarkdownIt

from runtime_host.cli import main

from .servers import eventually

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 900
"""Seconds. A first start downloads the model and compiles the kernels."""


def tokens(page):
    """Those of its blocks, and those within them."""
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def examples(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def commands(script):
    """Each command of a shell example, with no comment. A quotation may run over several lines."""
    command = ""
    for quoted, end, plain in re.findall(r"""('[^']*'|"(?:\\.|[^"\\])*")|(\n|&&|(?<!\S)#.*)|(\\\n|.)""", script + "\n"):
        command += quoted + plain.replace("\\\n", "")
        if end and command.strip():
            yield command.strip().removesuffix(" &")
            command = ""


def subcommand(words):
    """The subcommand of `runtime-host` that `words` begin with, and the words that are left."""
    command = main
    while (
        isinstance(command, click.Group) and words and (inner := command.get_command(click.Context(command), words[0]))
    ):
        command, words = inner, words[1:]
    return command, words


class Reader:
    """Runs examples in `folder`. A server runs on a free port in place of 8000, until the next one is started."""

    def __init__(self, folder, environment):
        self.environment = environment
        self._place = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "text": True}
        self._folder, self._server = folder, ExitStack()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def follow(self, page):
        """What each example printed."""
        with self._server:
            for language, code in examples(page):
                code = re.sub(r"\bMODEL\b", MODEL, code).replace(":8000", f":{self.port}")
                if language == "python":
                    yield self.run("python", "-c", code)
                elif language == "sh":
                    yield "".join(map(self._type, commands(code)))

    def run(self, *line):
        result = subprocess.run(line, capture_output=True, timeout=PATIENCE, **self._place)
        assert result.returncode == 0, f"{line[-1]}\n{result.stdout}{result.stderr}"
        return result.stdout

    @contextmanager
    def serving(self, *arguments):
        line, log = ["runtime-host", "serve", *arguments, "--port", str(self.port)], self._folder / "serve.log"
        with log.open("w") as out, subprocess.Popen(line, stdout=out, stderr=out, **self._place) as process:
            try:
                eventually(lambda: process.poll() is not None or self._healthy(), PATIENCE)
                assert process.poll() is None, log.read_text()
                yield
            finally:
                process.terminate()

    def _type(self, command):
        for name in re.findall(r"[\w-]+\.wav\b", command):
            with wave.open(str(self._folder / name), "wb") as silence:
                silence.setparams((1, 2, 16000, 0, "NONE", ""))
                silence.writeframes(bytes(32000))
        match shlex.split(command):
            case ["pip", "install", *_] | ["python" | "python3", "-m", "venv", _] | ["." | "source", _]:
                return ""  # The environment is given. tests/install makes it in these ways.
            case ["make", *arguments]:
                last = self.run(
                    "make", "--dry-run", "--no-print-directory", "-C", ROOT, "ARGS=", *arguments
                ).splitlines()[-1]
                return self._type(last.removeprefix(".venv/bin/")) if arguments[0] == "serve" else ""
            case ["runtime-host", "serve", *arguments]:
                self._server.close()
                self._server.enter_context(self.serving(*arguments))
                return ""
            case ["runtime-host", *words] if any("--port" in each.opts for each in subcommand(words)[0].params):
                command += f" --port {self.port}"
        return self.run("sh", "-ec", command.replace("curl ", "curl --fail-with-body --noproxy '*' "))

    def _healthy(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False
        finally:
            connection.close()
