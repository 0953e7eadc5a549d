"""A transcript, and the formats that it is written in."""

import html
from collections.abc import Sequence
from os import PathLike
from typing import Any, BinaryIO, Literal, NamedTuple

from runtime_host.spec import Floats, Samples

from .languages import language_name

Audio = str | PathLike[str] | bytes | BinaryIO | Samples | Floats
Style = Literal["json", "verbose_json", "text", "srt", "vtt"]


class Segment(NamedTuple):
    """The last four figures are those of its whole window."""

    id: int
    seek: int
    """Where its window began, in hundredths of a second."""
    start: float
    end: float
    text: str
    """With the space that parts it from the last, in a language that has spaces."""
    tokens: Sequence[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def piece(self, style: Style) -> str:
        """What it adds to the subtitles, or else to the text."""
        if style not in ("srt", "vtt"):
            return self.text if self.id else self.text.lstrip()
        line = " ".join(self.text.split())  # A blank line would end the cue.
        if style == "vtt":
            return f"{_clock(self.start, '.')} --> {_clock(self.end, '.')}\n{html.escape(line, quote=False)}\n\n"
        return f"{self.id + 1}\n{_clock(self.start, ',')} --> {_clock(self.end, ',')}\n{line.replace('-->', '->')}\n\n"


class Transcript(NamedTuple):
    segments: Sequence[Segment]
    language: str | None
    """The code of the one spoken. None if it was not given, and there was no speech."""
    duration: float
    translated: bool

    @property
    def text(self) -> str:
        return self.written("text")

    def written(self, style: Style) -> str:
        return heading(style) + "".join(segment.piece(style) for segment in self.segments)

    def fields(self, verbose: bool) -> dict[str, Any]:
        """As OpenAI has them. Its `language` is that of the text."""
        if not verbose:
            return {"text": self.text}
        return {
            "task": "translate" if self.translated else "transcribe",
            "language": language_name("en" if self.translated else self.language or ""),
            "duration": self.duration,
            "text": self.text,
            "segments": [segment._asdict() for segment in self.segments],
        }


def heading(style: Style) -> str:
    return "WEBVTT\n\n" if style == "vtt" else ""


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
