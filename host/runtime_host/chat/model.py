"""A loaded model, as requests see it."""

import asyncio
import hashlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_host.serving import Worker
from runtime_host.spec import GRAPH_CLASSES, Adapter, Generation, Probe, Steering

from . import opaque, token_rules
from .checked import RequestError
from .defaults import read_model_text, sampling_fields
from .formats.grammar import answer_grammar, reply_grammar
from .formats.layout import Layout
from .gallery import Gallery, Picture, Pictures, expanded, too_long, with_stand_ins
from .grammars import Grammars
from .infill import Infill
from .planning import grammar_need, plan_reply
from .request import Request
from .stream import Stream
from .template import Template, read_template
from .vocabulary import Detokenizer, Vocabulary, encode
from .writer import Output, Prompt, Writer

if TYPE_CHECKING:
    from .steering import Steerer

SMALLEST_TOP_P = 1e-9
"""A top_p of 0 keeps the likeliest token."""


class Model:
    locked = False

    def __init__(self, worker: Worker, chat_template: Path | None = None) -> None:
        """Read the model's text files while its worker loads the weights, then wait for it."""
        embedded = {} if worker.artifact.runtime_class in GRAPH_CLASSES else worker.wait().text_files
        source = chat_template and read_template(chat_template)
        tokenizer, self._sampling, self._end_tokens = read_model_text(worker.artifact, embedded)
        source = source or (tokenizer.chat_template and tokenizer.get_chat_template())
        self.worker, self.template_source = worker, source
        self.tokenizer_info = {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        self._template = Template(tokenizer, source) if source else None
        self._grammars = Grammars(worker, tokenizer.backend_tokenizer, self._end_tokens)
        self.backend, self.info, self.strategy, *_ = worker.wait()
        self._gallery = Gallery(worker)
        self.adapter: Adapter | None = None
        self.adapter_source: str | None = None
        self.steerers: dict[str, Steerer] = {}

    @property
    def prints_date(self) -> bool:
        return bool(self._template and self._template.prints_date)

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self.vocabulary)

    def settled(self, request: Request) -> Request:
        """The request as it will be run. A lock fills in its settings, and refuses others."""
        return request

    def check_settings(self, request: Request) -> None:
        self._check_capabilities(request, self._generation(request))

    async def start(self, request: Request) -> Stream:
        """Submit a request, or raise RequestError before anything has run."""
        return Stream(self.worker, await self._writers(request), request.priority)

    def steerer(self, request: Request) -> "Steerer | None":
        """The profile that a request runs with."""
        choice = request.steering
        if choice in ("off", "inherit"):
            return None if choice == "off" or self.adapter else self.steerers.get("default")
        name = choice if isinstance(choice, str) else choice.id
        if self.adapter:
            raise RequestError("A steering profile is made for the base model, and not for an adapter.", "steering")
        if name not in self.steerers:
            known = ", ".join(self.steerers) or "none"
            raise RequestError(f"There is no steering profile {name[:200]!r}. This model has: {known}.", "steering")
        if not isinstance(choice, str) and choice.content_hash != self.steerers[name].profile.contentHash:
            raise RequestError(f"The steering profile {name} has another contentHash.", "steering")
        return self.steerers[name]

    async def _writers(self, request: Request) -> list[Writer]:
        steerer = self.steerer(request)
        pictures = await self._gallery.pictures(request, cut=True)
        prompts, generation, layout, grammar = await asyncio.to_thread(self._prepare, request, pictures)
        if grammar:
            param = request.constraint.param if request.constraint else "tools"
            generation = replace(generation, grammar=await self._grammars.handle(grammar, param))
        writers: list[Writer] = []
        output = Output._make(getattr(request, name) for name in Output._fields)
        plain = self.namespace(generation.namespace, request.tenant)
        for prompt in prompts:
            steering = await steerer.steering(self.worker, prompt, plain) if steerer else None
            shared = replace(
                generation,
                max_tokens=min(generation.max_tokens, self.info.context - len(prompt.tokens)),
                namespace=self.namespace(generation.namespace, request.tenant, steering),
                adapter=self.adapter.handle if self.adapter else None,
                steering=steering,
                probe=prompt.probe,
            )
            for choice in range(request.n):
                own = replace(shared, choice=choice)
                writers.append(Writer(len(writers), prompt, own, request.stop, self.vocabulary, layout, output))
        return writers

    def namespace(self, salt: str, tenant: str = "", steering: Steering | None = None) -> str:
        """Names all that shapes the state, beyond the model and the tokens. No salt can spell the first line."""
        variant = ascii((self.adapter and self.adapter.digest, tenant, steering))
        return f"{hashlib.sha256(variant.encode()).hexdigest()}\n{salt}"

    def tokenize_chat(self, request: Request) -> list[int]:
        """For a request that has no images."""
        return self._chat(request, {})[1]

    async def chat_tokens(self, request: Request) -> list[int]:
        """With the model's own token for each row of an image, however long that makes it."""
        pictures = await self._gallery.pictures(request := self.settled(request), cut=False)
        return (await asyncio.to_thread(self._chat, request, pictures))[1]

    def prompt_tokens(self, request: Request) -> list[int]:
        """Those of its first prompt, which is known to leave room for a reply."""
        return self._prepare(request, {})[0][0].tokens

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.info.vocabulary:
            raise RequestError(f"Token ids in {param} must be from 0 to {self.info.vocabulary - 1}.", param)

    def _prepare(
        self, request: Request, pictures: Pictures
    ) -> tuple[list[Prompt], Generation, Layout | None, str | None]:
        """The prompts, how to generate, what the reply may hold, and its grammar."""
        generation = self._generation(request)
        self._check_capabilities(request, generation)
        param = "messages" if request.messages else "prompt"
        text, tokens, shown = self._chat(request, pictures) if request.messages else ("", [], [])
        template = self._template if request.messages else None
        boundaries = template.boundaries(request, text, tokens) if template and tokens and self.info.boundaries else ()
        continued = request.continues and bool(request.messages[-1].content or request.messages[-1].reasoning_content)
        prompts = [Prompt(tokens, continued, boundaries=boundaries)] if request.messages else []
        prompts += [self._continuation(given, request) for given in request.prompt]
        if not prompts or not all(prompt.tokens for prompt in prompts):
            raise RequestError("The prompt is empty.", param)
        for prompt in prompts:
            self.check_tokens(prompt.tokens, param)
            if len(prompt.tokens) + min(generation.max_tokens, 1) > self.info.context:
                raise too_long(str(len(prompt.tokens)), self.info.context, param)
            opaque.check_prompt(self.info, request, generation.sampling, self.vocabulary, prompt.tokens)
        if shown:
            tokens, tiles = with_stand_ins(tokens, shown)
            prompts[0] = prompts[0]._replace(tokens=tokens, tiles=tiles)
        if request.candidates:
            prompts = self._probed(prompts, request)
        layout = plan_reply(request, template, text, self.vocabulary)
        budget = token_rules.thinking_budget(request, layout, self.vocabulary)
        if budget and budget.tokens < min(generation.max_tokens, self.info.context - len(prompts[0].tokens)):
            self._require("thinking_budget", "thinking_token_budget")
            generation = replace(generation, thinking_budget=budget)
        if layout and request.constraint and opaque.schema_suffices(self.info, request):
            opaque.check_layout(self.info, request, layout)
            return prompts, generation, layout, answer_grammar(request.constraint)
        held = (request.tools or request.constraint) and self.info.capability("grammars") is True
        return prompts, generation, layout, reply_grammar(layout) if layout and held else None

    def _chat(self, request: Request, pictures: Pictures) -> tuple[str, list[int], list[Picture]]:
        if self._template is None:
            message = "This model has no chat template. Give one with --chat-template, or ask for a completion."
            raise RequestError(message, "messages")
        if request.images and not pictures:
            raise RequestError("These messages may hold only text.", "messages")
        generation_prompt = request.continues or request.add_generation_prompt is not False
        text, controls = self._template.render(request, generation_prompt), self._template.controls
        whole, shown = expanded(text, pictures, self.vocabulary.tokenizer, controls) if pictures else (text, [])
        self._check_size(controls.mend(text), "messages")
        start = self.vocabulary.start_tokens if request.add_special_tokens else []
        return text, start + controls.encode(whole), shown

    def _continuation(self, given: str | list[int], request: Request) -> Prompt:
        echo, add_special_tokens = request.echo, request.add_special_tokens is not False
        if isinstance(given, str) and request.suffix is not None:
            files = (file.filename + file.text for file in request.input_extra)
            self._check_size("".join([given, request.suffix, *files]), "prompt")
            start = self.vocabulary.start_tokens if add_special_tokens else []
            return Prompt(start + self._infill.encode(given, request.suffix, request.input_extra), True)
        if isinstance(given, str):
            self._check_size(given, "prompt")
            encoding = encode(self.vocabulary.tokenizer, given, add_special_tokens, offsets=echo)
            if not echo:
                return Prompt(encoding.ids, True)
            return Prompt(encoding.ids, True, given, [0, *accumulate((end for _, end in encoding.offsets), max)])
        if not echo or len(given) > self.info.context:
            return Prompt(given, True)
        self.check_tokens(given, "prompt")
        texts = list(map(Detokenizer(self.vocabulary, show_special=True).add, given))
        return Prompt(given, True, "".join(texts), [0, *accumulate(map(len, texts))])

    def _probed(self, prompts: list[Prompt], request: Request) -> list[Prompt]:
        if request.max_tokens != 1 or len(request.candidates) != len(prompts) or not all(request.candidates):
            raise RequestError("candidates needs some tokens for each prompt, and a max_tokens of 1.", "candidates")
        self.check_tokens([*chain(*request.candidates)], "candidates")
        columns = zip(*(prompt.tokens[:-1] for prompt in prompts), strict=False)
        shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
        return [
            prompt._replace(boundaries=[shared] if shared else [], probe=Probe("logits", tuple(tokens)))
            for prompt, tokens in zip(prompts, request.candidates, strict=True)
        ]

    def _generation(self, request: Request) -> Generation:
        biases = token_rules.biases(request, self.vocabulary)
        # The model's own biases are its suppress_tokens, which may name rows that a trimmed head lacks.
        biases = {token: bias for token, bias in self._sampling.logit_bias if token < self.info.vocabulary} | biases
        banned = token_rules.banned_tokens(request, self.vocabulary)
        self.check_tokens([*biases, *banned], "logit_bias")
        self.check_tokens(request.stop_token_ids, "stop_token_ids")
        self.check_tokens(request.allowed_token_ids or (), "allowed_token_ids")
        banned_words = token_rules.banned_words(request, self.vocabulary)
        self.check_tokens([*chain(*banned_words)], "bad_words")
        sampling = replace(self._sampling, **sampling_fields(request))
        sampling = replace(
            sampling,
            logit_bias=tuple(sorted(biases.items())),
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            top_k=sampling.top_k if 0 < sampling.top_k < self.info.vocabulary else 0,
            top_p=max(sampling.top_p, SMALLEST_TOP_P),
        )
        if request.repeat_last_n == 0:
            sampling = replace(sampling, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0)
        ends = self._end_tokens if request.suffix is None else self._end_tokens | self._infill.end_tokens
        # Special tokens leave no text for a stop string to match.
        stops = {token for token, spelling in self.vocabulary.special.items() if spelling in request.stop}
        return Generation(
            max_tokens=self.info.context if request.max_tokens is None else request.max_tokens,
            sampling=sampling,
            sampling_seed=request.occasion.seed if request.seed is None else request.seed % 2**64,
            stop_tokens=frozenset(stops.union(request.stop_token_ids, () if request.ignore_eos else ends)),
            alternatives=request.logprobs,
            namespace=opaque.namespace(self.info, request, sampling),
            cache_precision=request.cache_precision,
            min_tokens=request.min_tokens,
            allowed_tokens=tuple(sorted(set(request.allowed_token_ids or ()))) or None,
            banned_sequences=tuple(sorted({*((token,) for token in banned), *banned_words})),
            penalty_window=request.repeat_last_n if sampling.penalised else None,
        )

    def _check_capabilities(self, request: Request, generation: Generation) -> None:
        sampling = generation.sampling
        for param, capability, used in (
            ("model", "replies", True),
            ("logprobs", "logprobs", request.logprobs is not None),
            ("echo", "prompt_logprobs", request.logprobs is not None and request.echo),
            ("candidates", "variants", request.candidates),
            ("logit_bias", "logit_bias", sampling.logit_bias),
            ("repetition_penalty", "penalties", sampling.repetition_penalty != 1),
            ("repetition_penalty", "repetition_penalty", sampling.repetition_penalty != 1),
            ("min_p", "min_p", sampling.min_p),
            ("frequency_penalty", "penalties", sampling.frequency_penalty),
            ("presence_penalty", "penalties", sampling.presence_penalty),
            ("repeat_last_n", "penalty_window", generation.penalty_window),
            ("min_tokens", "min_tokens", generation.min_tokens),
            ("allowed_token_ids", "token_filters", generation.allowed_tokens),
            ("bad_words" if request.bad_words else "logit_bias", "token_filters", generation.banned_sequences),
            (held := grammar_need(request), "grammars", held and not opaque.schema_suffices(self.info, request)),
        ):
            if used:
                self._require(capability, param)

    def _require(self, capability: str, param: str | None) -> None:
        if (reason := self.info.capability(capability)) is not True:
            if capability not in self.info.capabilities and capability != param:
                reason += f" It is needed for {param}."
            raise RequestError(reason, param, "unsupported_parameter")

    def _check_size(self, text: str, param: str) -> None:
        """Refuse a text that cannot fit, without spending seconds and gigabytes on tokenising it."""
        context = self.info.context
        if len(text) > 16 * context and (least := len(text) // self.vocabulary.longest_token) > context:
            raise too_long(f"at least {least}", context, param)
