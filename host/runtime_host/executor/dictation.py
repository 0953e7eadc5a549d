"""The decoding of one window of speech: what to feed Whisper next, and what its logits lead to."""

import numpy as np

from runtime_host.models.whisper import HOP, STRIDE
from runtime_host.models.whisper_tokens import TIMESTAMPS, Controls
from runtime_host.spec import COLDEST, Floats, Heard, Phrase, Window, noise_key, noise_stream

from .sampling import gumbel


class Rules:
    """Which tokens may follow. A transcript is phrases: a timestamp, some text, and a later timestamp."""

    def __init__(self, controls: Controls, vocabulary: int, context: int) -> None:
        self.controls, self.context, self.languages = controls, context, controls.languages
        self.end, self.zero = controls.eos_token_id, controls.first_timestamp
        self._never = np.zeros(vocabulary, np.float32)
        self._never[controls.suppress_tokens] = self._never[self.end + 1 : self.zero] = -np.inf
        self._never[[*self.languages.values()]] = -np.inf
        self.times = range(self.zero, min(self.zero + TIMESTAMPS, vocabulary))
        """The timestamps. Any tokens after them were added by a trainer, and are text."""

    def opening(self, window: Window, language: str) -> tuple[list[int], list[int]]:
        """What comes before the start of the transcript, and the rest of the prompt."""
        controls, task = self.controls, []
        if self.languages:
            task = [self.languages[language], controls.task_to_id["translate" if window.translate else "transcribe"]]
        before = [controls.previous, *window.prompt] if len(window.prompt) else []
        return before, [controls.decoder_start_token_id, *task]

    def allowed(self, logits: Floats, reply: list[int]) -> Floats:
        """The logits, with minus infinity for each token that may not come next."""
        scores, zero, times = logits + self._never, self.zero, self.times
        if not reply:
            latest = min(self.controls.max_initial_timestamp_index, len(times) - 1)
            scores[:zero] = scores[zero + latest + 1 :] = -np.inf
        elif reply[-1] not in times:
            scores[zero : next(token for token in reversed(reply) if token in times) + 1] = -np.inf
        elif len(reply) == 1 or reply[-2] in times:
            scores[zero : times.stop] = -np.inf
        else:
            scores[: self.end] = scores[zero : reply[-1]] = scores[times.stop :] = -np.inf
        return scores

    def choose(self, logits: Floats, reply: list[int], temperature: float, key: int) -> tuple[int, float]:
        """A token and its logprob. Timestamps share their odds among many, so together they may beat the best text."""
        scores = self.allowed(logits, reply)
        scores -= scores.max()
        odds = np.exp(scores)
        zero, added = self.zero, self.times.stop
        timed = odds[zero:added].sum() > odds[added:].max(initial=odds[:zero].max())
        first, last = (zero, added) if timed else (0, len(scores))
        ranks = scores[first:last]
        if temperature >= COLDEST:
            ranks = ranks / temperature + gumbel(key, np.arange(first, last))
        token = first + int(ranks.argmax())
        return token, float(scores[token] - np.log(odds[first:last].sum()))

    def phrases(self, reply: list[int]) -> list[Phrase]:
        marks = [at for at, token in enumerate(reply) if token in self.times]
        times = [(reply[at] - self.zero) * STRIDE * HOP for at in marks]
        return [
            Phrase(start, end, reply[first + 1 : last], reply[first : last + 1])
            for start, end, first, last in zip(
                times[::2], [*times[1::2], None], marks[::2], [*marks[1::2], len(reply)], strict=False
            )
        ]


class Dictation:
    """`feed` is the next tokens to run, from `position`. `read` takes the logits of the last of them.

    The start token ends a feed of its own, since its logits give the language and the chance of no speech.
    """

    def __init__(self, rules: Rules, window: Window) -> None:
        self.window, self._rules = window, rules
        self._language = window.language or ("" if rules.languages else "en")
        self._reply: list[int] = []
        self._logprob, self._no_speech = 0.0, float("nan")
        self._noise = noise_stream(window.sampling_seed, 0)
        self.position, self.feed = 0, [rules.controls.decoder_start_token_id]
        self._task: list[int] | None = None
        """What follows the start token, until that has been read."""
        if self._language:
            before, (start, *self._task) = rules.opening(window, self._language)
            self.feed = [*before, start]

    def read(self, logits: Floats) -> Heard | None:
        rules = self._rules
        self.position += len(self.feed)
        if not self._language:
            self._language = max(rules.languages, key=lambda code: logits[rules.languages[code]])
            before, (start, *self._task) = rules.opening(self.window, self._language)
            if before:
                self.position, self.feed = 0, [*before, start]
                return None
        if self._task is not None:
            odds = np.exp(logits - logits.max())
            self._no_speech = float(odds[rules.controls.no_speech] / odds.sum())
            self.feed, self._task = self._task, None
            if self.feed:
                return None
        key = noise_key(self._noise, len(self._reply))
        token, logprob = rules.choose(logits, self._reply, self.window.temperature, key)
        self._logprob += logprob
        drawn = len(self._reply) + 1
        if token != rules.end:
            self._reply.append(token)
            self.feed = [token]
            if self.position < rules.context:
                return None
        return Heard(self._language, rules.phrases(self._reply), self._logprob / drawn, self._no_speech)
