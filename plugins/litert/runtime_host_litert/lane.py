"""One generation. The library decodes on a thread of its own, and a lane collects the text."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import litert_lm

from runtime_host.spec import COLDEST, Admit, Drawn, Emit, Finish, Generation, Unsupported

from .prefixes import Trail
from .spelling import Speller

VERBATIM = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
)
"""The host has rendered the prompt already."""


class Loaded(NamedTuple):
    library: Any
    speller: Speller
    vocabulary: int
    start: int | None
    """The library puts this token before every prompt."""
    ends: Sequence[int]
    """It stops at these, and does not say at which."""
    channels: Mapping[str, tuple[str, str]]
    """The markers around each kind of text, such as a thought, that a conversation sets apart."""


class Lease(NamedTuple):
    tokens: tuple[int, ...]
    namespace: str
    session: Any
    last_tick: int

    def close(self) -> None:
        if self.session:
            self.session.close()


class Lane:
    """A session can read a prompt in pieces, and be cloned. Penalties and constraints need a conversation instead."""

    def __init__(self, model: Loaded, admit: Admit, lease: Lease | None, constraint: Any) -> None:
        self._model, self._generation = model, admit.generation
        self.id, self.tokens = admit.lane, tuple(admit.tokens)
        self.position, self.prefill_end = len(lease.tokens) if lease else 0, len(self.tokens)
        self.finished = False
        self.trail = Trail(self.tokens, admit.generation.namespace)
        self._left = admit.generation.max_tokens - admit.generated
        self._extras = _extras(admit.generation, model.ends, constraint)
        # A clone keeps its session's sampler and that sampler's seed, so only greedy replies can share one.
        self._shares = admit.generation.sampling.temperature < COLDEST and not self._extras
        self._talk: Any = None
        self._read = int(self.tokens[0] == model.start)
        if lease and lease.session and self._shares:
            self._talk, self._read = lease.session, self.position
        elif lease:
            lease.close()
        self._texts: Iterator[Any] | None = None
        self._pending: deque[int] = deque()

    def prefill(self, rows: int, emit: Emit) -> None:
        self.position += rows
        whole = self.position == self.prefill_end
        if not self._left:
            emit.finish = Finish.LENGTH if whole else None
        elif not self._extras:
            self._read_prompt()
            if whole:
                self._texts = (response.texts[0] for response in self._talk.run_decode_async())
        elif whole:
            self._texts = self._converse()
        if self._texts:
            self.decode(1, emit)

    def decode(self, steps: int, emit: Emit) -> None:
        assert self._texts
        while len(emit.tokens) < steps and not emit.finish:
            if not self._pending:
                text = next(self._texts, None)
                if text is None:
                    emit.tokens += [Drawn(end) for end in self._model.ends if end in self._generation.stop_tokens][:1]
                    emit.finish = Finish.STOP
                self._pending += self._model.speller.tokens(text or "")
                continue
            emit.tokens.append(Drawn(token := self._pending.popleft()))
            self._left -= 1
            if token in self._generation.stop_tokens or not self._left:
                emit.finish = Finish.STOP if token in self._generation.stop_tokens else Finish.LENGTH
                self._talk.cancel_process()

    def close(self) -> None:
        if self._texts and self._talk:
            self._talk.cancel_process()
            with suppress(RuntimeError):  # The library's thread must have let go of it first.
                deque(self._texts, 0)
        if self._talk:
            self._talk.close()

    def _read_prompt(self) -> None:
        texts, self._read = self._model.speller.pieces(self.tokens, self._read, self.position)
        if self._talk is None:
            self._talk = self._model.library.create_session(apply_prompt_template=False, sampler_config=self._sampler())
        if texts or self.position == self.prefill_end:
            self._talk.run_prefill(texts or [""])
        if texts and self._shares and self.position < self.prefill_end:
            self.trail.sessions[self._read] = self._talk.clone()

    def _converse(self) -> Iterator[str]:
        texts, _ = self._model.speller.pieces(self.tokens, self._read, self.prefill_end)
        if len(texts) > 1:
            raise Unsupported("With these settings LiteRT-LM takes one text, and none gives the prompt's tokens.")
        guided = litert_lm.ConstrainedDecodingConfig(True, litert_lm.LiteRtLmConstraintProviderType.LL_GUIDANCE)
        self._talk = self._model.library.create_conversation(
            chat_template=VERBATIM,
            sampler_config=self._sampler(),
            automatic_tool_calling=False,
            constrained_decoding_config=guided if "response_format" in self._extras else None,
        )
        prompt = "".join(texts)
        return _as_written(self._talk.send_message_async(prompt, **self._extras), self._model.channels, prompt)

    def _sampler(self) -> Any:
        generation, sampling = self._generation, self._generation.sampling
        if sampling.temperature < COLDEST:
            return litert_lm.SamplerConfig(top_k=1)
        seed = zlib.crc32(f"{generation.sampling_seed} {generation.choice}".encode()) >> 1
        top_k = min(sampling.top_k or self._model.vocabulary, self._model.vocabulary)
        return litert_lm.SamplerConfig(top_k, sampling.top_p, sampling.temperature, seed)


def _as_written(messages: Iterator[Any], channels: Mapping[str, tuple[str, str]], prompt: str) -> Iterator[str]:
    """Put back the markers that a conversation takes out, since the host parses the reply itself."""
    markers = {**channels, "": ("", "")}
    current = next((name for name, (start, end) in channels.items() if prompt.rfind(start) > prompt.rfind(end)), "")
    for message in messages:
        for name, text in (*message.channels.items(), ("", str(message))):
            if text:
                yield text if name == current else markers[current][1] + markers[name][0] + text
                current = name


def _extras(generation: Generation, ends: Sequence[int], constraint: Any) -> dict[str, Any]:
    """The arguments that only a conversation takes."""
    sampling = generation.sampling
    extras = {"response_format": constraint} if constraint else {}
    if sampling.frequency_penalty or sampling.presence_penalty:
        extras["repetition_penalty_config"] = litert_lm.RepetitionPenaltyConfig(
            presence_penalty=sampling.presence_penalty, frequency_penalty=sampling.frequency_penalty
        )
    if not constraint and (unwanted := [end for end in ends if end not in generation.stop_tokens]):
        extras["suppress_tokens_config"] = litert_lm.SuppressTokensConfig(suppress_tokens=unwanted)
    return extras
