"""Transcribes a recording of any length: a window at a time, each from where the last one's words ended."""

import asyncio
import secrets
import zlib
from collections.abc import Sequence
from typing import Annotated, BinaryIO, NamedTuple

from pydantic import ConfigDict, Field

from runtime_host.spec import SAMPLE_RATE, Heard, Hearing, Phrase, Samples, Window, noise_stream

from .audio import Recording
from .checked import Checked, RequestError
from .languages import language_code
from .loudness import CLICK, WORD, Loudness
from .model import Model
from .request import Priority
from .transcripts import Segment, Transcript
from .vocabulary import Detokenizer

DEAF = "This model does not transcribe speech. Use one that does, such as openai/whisper-base."
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
REPETITIVE, UNSURE, NO_SPEECH = 2.4, -1.0, 0.6
"""The compression ratio, avg_logprob and no_speech_prob past which Whisper's authors distrust a window."""
WILD = 0.5
"""What is drawn above this temperature is no guide to the next window."""
DRIFT = SAMPLE_RATE
"""How far out a timestamp may be. Whisper also takes any window's speech to begin within this."""


class Speech(Checked):
    """How to transcribe."""

    model_config = ConfigDict(extra="forbid")

    language: str = ""
    translate: bool = False
    prompt: Annotated[str, Field(max_length=65536)] = ""
    temperature: Annotated[float, Field(ge=0, le=1)] = 0.0
    fallback: bool = True
    condition_on_previous_text: bool = False
    """With it, a small model may copy an earlier sentence in place of the one that it hears."""
    seed: int = 0
    """With -1, a fresh one is drawn."""
    track: Annotated[int, Field(ge=0)] | None = None
    """Which of a file's audio tracks to read, from 0."""
    priority: Priority = 0


class _Attempt(NamedTuple):
    heard: Heard
    temperature: float
    compression_ratio: float


class Transcription:
    """Make one with `start`. `done` and `seconds` show its progress."""

    def __init__(self, model: Model, file: BinaryIO, speech: Speech) -> None:
        if (reason := model.info.capabilities.get("transcription", DEAF)) is not True:
            raise RequestError(reason, "model", "unsupported_parameter")
        assert model.info.hearing
        self._model, self._speech, self._hearing = model, speech, model.info.hearing
        language = speech.language or self._hearing.default_language
        self.language = language_code(language, self._hearing.languages) if language else None
        self._seed = secrets.randbits(63) if speech.seed == -1 else speech.seed
        if speech.translate and not self._hearing.translates:
            raise RequestError("This model knows only English, and cannot translate.", "model")
        self._prompt, self._history = _prompt(model, speech.prompt.strip(), self._hearing), list[int]()
        self._segments: list[Segment] = []
        self._seek = 0
        self._recording = Recording(file, speech.track)
        self._recording.decode_to(self._hearing.window)

    @classmethod
    async def start(cls, model: Model, file: BinaryIO, speech: Speech) -> "Transcription":
        """Raises RequestError before anything has run, unless the file is damaged only further on."""
        model.worker.check_room(speech.priority)
        return await asyncio.to_thread(cls, model, file, speech)

    @property
    def done(self) -> float:
        return self._seek / SAMPLE_RATE

    @property
    def seconds(self) -> float | None:
        return self._recording.decoded / SAMPLE_RATE if self._recording.ended else self._recording.stated_seconds

    @property
    def transcript(self) -> Transcript:
        """So far."""
        return Transcript(tuple(self._segments), self.language, self.done, self._speech.translate)

    async def step(self) -> Sequence[Segment] | None:
        """The next window's segments, or None at the end. Cancelling the wait cancels the work."""
        recording, size, before = self._recording, self._hearing.window, len(self._segments)
        if not len(samples := await asyncio.to_thread(recording.take, self._seek, size)):
            return None
        listening = asyncio.create_task(self._listen(samples, whole=self._seek + size >= recording.decoded))
        try:
            decoding = asyncio.to_thread(recording.decode_to, self._seek + 2 * size)
            self._seek += (await asyncio.gather(listening, decoding))[0]
        finally:
            listening.cancel()
        return self._segments[before:]

    async def whole(self) -> Transcript:
        while await self.step() is not None:
            pass
        return self.transcript

    async def _listen(self, samples: Samples, whole: bool) -> int:
        """Transcribe a window, and return how many of its samples that settles. If `whole`, its end cuts no word."""
        loudness = Loudness(samples)
        if len(loudness.sounds) and loudness.sounds[0] > DRIFT:
            return int(loudness.sounds[0]) - WORD
        if len(loudness.sounds) <= CLICK:
            return len(samples)
        if not whole and (pause := loudness.pause(2 / 3) or loudness.pause(1 / 3)):
            samples, whole = samples[:pause], True
        if not (attempt := await self._best(samples, loudness.steady)):
            return len(samples)
        self.language, phrases = attempt.heard.language, attempt.heard.phrases
        closed = [phrase for phrase in phrases if phrase.end is not None]
        settled = min(max(closed[-1].end or 0, WORD), len(samples)) if closed else len(samples)
        if whole and not loudness.speech_within(settled, len(samples)):  # Whisper may end too early.
            settled = len(samples)
        # What was cut off is heard again, whole, in the next window.
        for phrase in phrases if not closed or (whole and settled == len(samples)) else closed:
            self._add(phrase, attempt, loudness, len(samples))
        if attempt.temperature > WILD or not self._speech.condition_on_previous_text:
            self._history.clear()
        return settled

    async def _best(self, samples: Samples, steady: bool) -> _Attempt | None:
        """Raise the temperature until the result can be trusted. None if there is no speech."""
        speech, attempts = self._speech, list[_Attempt]()
        del self._history[: max(0, len(self._prompt) + len(self._history) - self._hearing.prompt)]
        window = Window(samples, self.language, speech.translate, self._prompt + self._history)
        for temperature in TEMPERATURES if speech.fallback and not speech.temperature else [speech.temperature]:
            seed = noise_stream(self._seed, self._seek + len(attempts))
            asked = window._replace(temperature=temperature, sampling_seed=seed)
            heard: Heard = await self._model.worker.run("transcribe", asked, speech.priority, first=False)
            if heard.no_speech_prob > NO_SPEECH and (steady or heard.avg_logprob < UNSURE):
                return None
            text = "".join(map(self._text, heard.phrases)).strip().encode()
            attempts.append(_Attempt(heard, temperature, len(text) / len(zlib.compress(text))))
            if attempts[-1].compression_ratio <= REPETITIVE and heard.avg_logprob >= UNSURE:
                break
        return max(attempts, key=lambda each: (each.compression_ratio <= REPETITIVE, each.heard.avg_logprob))

    def _add(self, phrase: Phrase, attempt: _Attempt, loudness: Loudness, length: int) -> None:
        start, end = min(phrase.start, length), min(phrase.end or length, length)
        if not (text := self._text(phrase)).strip() or not loudness.span(start - DRIFT, min(end + DRIFT, length)):
            return
        start, end = loudness.span(start, end) or (start, end)
        seek, heard = self._seek, attempt.heard
        times = (round((seek + at) / SAMPLE_RATE, 3) for at in (start, end))
        figures = attempt.temperature, heard.avg_logprob, attempt.compression_ratio, heard.no_speech_prob
        fields = len(self._segments), seek * 100 // SAMPLE_RATE, *times, text, tuple(phrase.tokens), *figures
        self._segments.append(Segment._make(fields))
        self._history += phrase.tokens

    def _text(self, phrase: Phrase) -> str:
        return Detokenizer(self._model.vocabulary).whole(phrase.words)


def _prompt(model: Model, text: str, hearing: Hearing) -> list[int]:
    """A prompt stands for the speech that came just before, so its end is what is kept, as in Whisper's own code."""
    tokens = model.vocabulary.encode(f" {text}") if text else []
    del tokens[: max(0, len(tokens) - hearing.prompt)]
    if tag := next((tag for tag, token in model.vocabulary.tags.items() if token in tokens), None):
        raise RequestError(f"The prompt may not hold the control token {tag}.", "prompt")
    return tokens
