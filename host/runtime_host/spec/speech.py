"""What the `transcribe` hook takes and gives. The host cuts a recording into windows, and joins what is heard."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import HostError

SAMPLE_RATE = 16_000
Samples = NDArray[np.int16]
"""One channel, at SAMPLE_RATE."""


class Hearing(NamedTuple):
    """The limits of an Engine that transcribes."""

    window: int
    """The most samples in a Window."""
    prompt: int
    """The most tokens in its prompt."""
    languages: tuple[str, ...]
    """Their codes, such as "en"."""
    translates: bool
    default_language: str | None = None
    """The code or name of the one to assume when a request names none. With None, it is detected."""


class Window(NamedTuple):
    samples: Samples
    language: str | None = None
    """None has it detected."""
    translate: bool = False
    """Write English, whatever is spoken."""
    prompt: Sequence[int] = ()
    """What came before: the tokens of some text, or those of earlier Phrases."""
    temperature: float = 0.0
    sampling_seed: int = 0


class Phrase(NamedTuple):
    """Times are samples from the start of the Window. They are estimates, and may lie past its end."""

    start: int
    end: int | None
    """None if the phrase was cut off, as only the last can be."""
    words: Sequence[int]
    """The tokens of its text."""
    tokens: Sequence[int]
    """The same with its timestamps, as a prompt should have them."""


class Heard(NamedTuple):
    language: str
    phrases: Sequence[Phrase]
    avg_logprob: float
    """Over the tokens drawn, each among those that were allowed in its place."""
    no_speech_prob: float


def check_window(window: Window, hearing: Hearing, vocabulary: int) -> None:
    """Raise HostError for one that `transcribe` must refuse."""
    samples, prompt = window.samples, window.prompt
    for fits, need in (
        (samples.dtype == np.int16 and samples.ndim == 1, "one channel of 16-bit samples"),
        (samples.size <= hearing.window, f"at most {hearing.window} samples"),
        (window.language in (None, *hearing.languages), "a language that the model knows"),
        (hearing.translates or not window.translate, "a model that translates"),
        (len(prompt) <= hearing.prompt, f"a prompt of at most {hearing.prompt} tokens"),
        (all(0 <= token < vocabulary for token in prompt), f"token ids below {vocabulary}"),
        (0 <= window.temperature < np.inf, "a finite temperature of 0 or more"),
    ):
        if not fits:
            raise HostError(f"The window needs {need}.")
