"""`runtime-host run`."""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

import runtime_host

from .options import model_flags, stay_light

if TYPE_CHECKING:
    from runtime_host.chat.local import LocalModel

Messages = list[dict[str, str]]


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The most tokens in a reply.")
@click.option("--temperature", type=float, help="0 always takes the likeliest token. By default, the model's own.")
@click.option("--seed", type=int, help="Make sampled replies repeatable.")
@click.option("--lora", metavar="PATH", help="Use this PEFT adapter: a folder or a hub id.")
@click.option("--steering", metavar="FILE", help="Use this steering profile.")
@model_flags
def run(
    model: str, prompt: str | None, system: str | None, lora: str | None, steering: str | None, **options: Any
) -> None:
    """Answer PROMPT, or standard input; on a terminal, chat. A PROMPT of - also reads standard input."""
    settings = {name: options.pop(name) for name in ("max_tokens", "temperature", "seed")}
    for option, field, source in (("lora", "model", lora), ("steering", "steering", steering)):
        if source:
            options[option], settings[field] = {"given": source}, "given"
    messages = [{"role": "system", "content": system}] if system else []
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if prompt is not None and not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    stay_light()
    with runtime_host.load(model, **options) as loaded:
        if prompt is None:
            _converse(loaded, messages, settings)
        else:
            _answer(loaded, [*messages, {"role": "user", "content": prompt}], settings)


def _answer(model: "LocalModel", messages: Messages, settings: dict[str, Any]) -> str:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    text, thinking = "", False
    with closing(model.stream_chat(messages, **settings)) as pieces:
        for piece in pieces:
            if piece.reasoning or (thinking and piece.text):
                click.secho(piece.reasoning + "\n\n" * bool(piece.text), nl=False, err=True, dim=True)
                thinking = not piece.text
            click.echo(piece.text, nl=False, color=True)  # Else click would strip escape codes in a pipe.
            text += piece.text
    click.echo()
    return text


def _converse(model: "LocalModel", opening: Messages, settings: dict[str, Any]) -> None:
    import readline  # noqa: F401  (gives `input` line editing)

    from runtime_host.chat import RequestError

    click.echo("Ctrl-C drops a reply, /clear forgets the conversation, and Ctrl-D leaves.", err=True)
    history = opening
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> ").strip()
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, {"role": "assistant", "content": _answer(model, asked, settings)}]
                except KeyboardInterrupt:
                    click.echo()
                except RequestError as error:
                    click.echo(f"Error: {error}", err=True)
    click.echo()
