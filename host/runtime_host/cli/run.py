"""`runtime-host run`."""

import codecs
import os
import stat
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import runtime_host

from .conversation import SETTINGS, Conversation, image_part
from .group import Sectioned
from .options import SMALL_MODEL, examples, model_flags, stay_light
from .output import note

STDIN = "-"
HINT_SECONDS = 2
"""A script may leave its own standard input open and never write to it, so a longer wait is explained."""


@click.command(
    cls=Sectioned,
    params=[click.Option([f"--{name.replace('_', '-')}"], **each) for name, each in SETTINGS.items()],
    epilog=examples(
        f"run {SMALL_MODEL}",
        f'run {SMALL_MODEL} "Name three rivers."',
        'git diff | runtime-host run ./model "Summarise this change."',
        'run ./model "Describe Oslo." --schema city.schema.json > oslo.json',
        'run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image cat.jpg',
    ),
)
@click.argument("model")
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--image", "images", metavar="FILE", type=Path, multiple=True, help="Show the model an image. Repeatable."
)
@click.option("--schema", type=click.Path(dir_okay=False, path_type=Path), help="Reply in JSON that fits it, or fail.")
@click.option("--stats", is_flag=True, help="After each reply, show its tokens and its speed.")
@click.option("--no-stdin", is_flag=True, help="Do not read standard input, nor wait for it to end.")
@click.option("--no-history", is_flag=True, help="In a chat, neither read nor save the lines that are typed.")
@click.option("--lora", metavar="PATH", help="Use this PEFT adapter: a folder or a hub id.")
@click.option("--steering", metavar="FILE", help="Use this steering profile.")
@model_flags
def run(
    model: str,
    words: Sequence[str],
    system: str | None,
    images: Sequence[Path],
    schema: Path | None,
    stats: bool,
    no_stdin: bool,
    no_history: bool,
    lora: str | None,
    steering: str | None,
    **options: Any,
) -> None:
    """Chat with a model, or answer one prompt.

    Text that is piped in follows PROMPT, or stands where PROMPT has a lone -. Only the reply goes to standard output.
    """
    settings = {name: options.pop(name) for name in SETTINGS}
    for option, field, source in (("lora", "model", lora), ("steering", "steering", steering)):
        if source:
            options[option], settings[field] = {"given": source}, "given"
    system = system and _text(os.fsencode(system), "--system")
    if no_stdin and (not words or STDIN in words):
        raise click.UsageError("--no-stdin needs a prompt after MODEL, with no lone - in it.")
    if not words and not os.isatty(0):
        words = [STDIN]
    prompt = _prompt(words) if words else None
    stay_light()
    if schema:
        settings["constraint"] = {
            "type": "json_schema",
            "json_schema": _schema(schema),
            "strict": True,
            "param": "--schema",
        }
    shown = [*map(image_part, images)]
    with runtime_host.load(model, **options) as loaded:
        conversation = Conversation(loaded, settings, system, stats, shown)
        if prompt is None:
            from .prompting import converse

            converse(conversation, model, remember=not no_history)
            return
        if STDIN not in words and not no_stdin and _is_piped():
            prompt = f"{prompt}\n\n{_read_stdin(hint=True)}".rstrip()
        conversation.ask(conversation.illustrated(prompt))


def _prompt(words: Sequence[str]) -> str:
    typed = [_text(os.fsencode(word), "The prompt") for word in words]
    place = typed.index(STDIN) if STDIN in typed else len(typed)
    parts = " ".join(typed[:place]), _read_stdin() if STDIN in typed else "", " ".join(typed[place + 1 :])
    if not (prompt := "\n\n".join(filter(None, parts))).strip():
        raise click.UsageError("The prompt is empty. Give one after MODEL, or pipe it in.")
    return prompt


def _schema(file: Path) -> dict[str, Any]:
    """A schema that is copied from a request or a tool keeps its wrapper, which as a schema would admit anything."""
    from runtime_host.documents.reader import read_json

    schema = read_json(file)
    for wrapper in ("response_format", "json_schema", "schema", "function", "parameters", "input_schema"):
        if isinstance(schema.get(wrapper), dict) and schema.get("type") in (None, "json_schema", "function"):
            schema = schema if schema.keys() & {"$schema", "properties"} else schema[wrapper]
    return schema


def _is_piped() -> bool:
    """Node.js and some shells connect a child's standard input with a socket."""
    return sys.stdin is not None and stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)


def _read_stdin(hint: bool = False) -> str:
    """All of it, however long its writer takes."""
    if sys.stdin is None:
        return ""
    os.set_blocking(0, True)  # Otherwise, on a pipe that was left non-blocking, a pause would look like the end.
    timer = threading.Timer(
        HINT_SECONDS, note, ["Waiting for standard input to end. If none is coming, use --no-stdin."]
    )
    try:
        if hint:
            timer.start()
        return _text(sys.stdin.buffer.read(), "Standard input").rstrip("\n")
    finally:
        timer.cancel()


def _text(data: bytes, what: str) -> str:
    """However it was saved."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{what} is not UTF-8 text, at byte {error.start}. Convert it first.") from error
    if "\0" in text:
        raise click.ClickException(f"{what} has NUL bytes, so it is not UTF-8 text. Convert it first.")
    return text.replace("\r\n", "\n")
