"""`runtime-host transcribe`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

import runtime_host

from .checking import JSON_FLAG
from .group import Sectioned
from .options import MODEL_FLAGS, examples, stay_light
from .output import harmless

if TYPE_CHECKING:
    from runtime_host.chat.local import LocalModel
    from runtime_host.chat.transcripts import Segment

STYLES = "text", "srt", "vtt", "json", "verbose_json"
SUFFIXES = {".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}
SETTINGS = "language", "translate", "prompt", "temperature", "seed", "track"


@click.command(
    cls=Sectioned,
    epilog=examples(
        "transcribe openai/whisper-base interview.m4a",
        "transcribe openai/whisper-small film.mkv --quantize q8_0 --translate -o film.srt",
    ),
)
@click.argument("model")
@click.argument("file", type=click.File("rb"))
@click.option("--language", metavar="CODE", help="The one spoken, such as en, or auto to detect it.")
@click.option("--translate", is_flag=True, help="Write English, whatever is spoken.")
@click.option("--prompt", metavar="TEXT", help="Names and spellings to expect, or the style to write in.")
@click.option("--temperature", type=click.FloatRange(0, 1), help="By default 0, and more for a window that goes wrong.")
@click.option("--history", is_flag=True, help="Show the model what it wrote for earlier windows.")
@click.option("--seed", type=int, help="Draw other tokens at temperatures above 0.")
@click.option("--track", type=click.IntRange(0), help="Which audio track to read, from 0. By default, one with sound.")
@click.option("--format", "style", type=click.Choice(STYLES), help="By default text, or what -o's suffix names.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="A file for it.")
@JSON_FLAG
@click.option("--backend", **MODEL_FLAGS["--backend"])
@click.option("--quantize", **MODEL_FLAGS["--quantize"])
@click.option("--kv-cache", **MODEL_FLAGS["--kv-cache"])
@click.option("--threads", **MODEL_FLAGS["--threads"])
def transcribe(model: str, file: BinaryIO, style: Any, output: Path | None, as_json: bool, **options: Any) -> None:
    """Write down the speech in an audio or video FILE. A FILE of - reads standard input."""
    if as_json and style not in (None, "verbose_json"):
        raise click.UsageError("--json is short for --format verbose_json, so give only one.")
    if output and not output.exists() and not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise click.UsageError(f"{output.parent} is not a folder that you can write in.")
    if output and output.exists() and Path(file.name).exists() and output.samefile(file.name):
        raise click.UsageError("The output would replace the recording.")
    style = "verbose_json" if as_json else style or SUFFIXES.get(output.suffix.lower() if output else "", "text")
    settings = {name: options.pop(name) for name in SETTINGS}
    settings["condition_on_previous_text"] = options.pop("history")
    stay_light()
    with runtime_host.load(model, max_lanes=1, **options) as loaded:
        text = _listen(loaded, file, settings, style, shown=not output and "json" not in style)
    if output:
        output.write_text(text, "utf-8")
    elif "json" in style:
        click.echo(text, nl=False)


def _listen(model: "LocalModel", file: BinaryIO, settings: dict[str, Any], style: Any, shown: bool) -> str:
    """Text has a line for each segment. If `shown`, each is printed as soon as it is ready."""
    from rich.console import Console
    from rich.progress import Progress

    from runtime_host.chat.transcripts import heading

    def piece(segment: "Segment") -> str:
        return f"{segment.text.strip()}\n" if style == "text" else segment.piece(style)

    def show(text: str) -> None:
        if shown:  # Through sys.stdout as it is now, which keeps the bar below the text.
            print(harmless(text) if terminal else text, end="", flush=True)

    terminal, console = sys.stdout.isatty(), Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=terminal, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Transcribing", total=None)
        show(heading(style))
        transcript = model.transcribe(
            file,
            on_segment=lambda segment: show(piece(segment)),
            on_progress=lambda done, seconds: bar.update(task, completed=done, total=seconds),
            **settings,
        )
    if "json" in style:
        return json.dumps(transcript.fields(verbose=style == "verbose_json"), indent=2, ensure_ascii=False) + "\n"
    return heading(style) + "".join(map(piece, transcript.segments))
