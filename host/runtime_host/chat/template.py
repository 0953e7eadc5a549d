"""A conversation as the prompt that its model was trained on."""

import inspect
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from runtime_host.routing import explain
from runtime_host.spec import LoadError

from .checked import RequestError
from .controls import Controls
from .effort import Effort
from .formats import smollm3
from .formats.abilities import Abilities, Render
from .formats.catalogue import CHANNELS, Calls, thinking_of
from .formats.history import GENERIC_TAGS, History
from .images import MARK
from .request import Message, Request, Tool
from .turns import PROBE, Turn, TurnOrder

SYSTEM_ROLES = ("system", "developer")
UNTRUSTED_ROLES = ("user", "tool")
ASKING = [{"role": "user", "content": PROBE}]
DATE_CODE = re.compile(r"%%|(%[-_0^#:]*[EO]?[A-Za-z])")
DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set so_far = namespace(text=format) %}"
    "{% for code, text in strftime_steps %}{% set so_far.text = so_far.text | replace(code, text) %}{% endfor %}"
    "{{ so_far.text }}{% endmacro %}\n"
)
"""Takes the place of transformers' function, which reads the clock. No function can be passed to a template."""


def read_template(file: Path) -> str:
    try:
        source = file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"Cannot read the chat template {file} as UTF-8 text: {explain(error)}") from error
    if "messages" not in source or "\0" in source:
        raise LoadError(f"{file} is not a chat template in UTF-8: it never reads `messages`.")
    return source


def _in_parts(turn: Turn) -> Turn:
    """Each image is a part, and its mark begins the text after it."""
    first, *rest = MARK.split(turn["content"] or "")
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for mark, text in zip(rest[::2], rest[1::2], strict=True):
        parts += {"type": "image"}, {"type": "text", "text": mark + text}
    return turn | {"content": parts}


class Template:
    """Renders through transformers, so that its dialect of Jinja and its sandbox apply."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.prints_date = "strftime_now" in source
        self._tokenizer, self._source = tokenizer, DATE_MACRO * self.prints_date + source
        self._date_codes = set(DATE_CODE.findall(source))
        self._pinned: datetime | None = None
        self.controls = Controls(tokenizer.backend_tokenizer, source + GENERIC_TAGS)
        self.thinking = smollm3.THINKING if smollm3.is_its_template(source) else thinking_of(source)
        self._reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._only_parts = False
        if PROBE not in self._sample(ASKING):  # A vision model's template may take a string for an empty list of parts.
            self._only_parts = True
            self._only_parts = PROBE in self._sample(ASKING)
        self._order = TurnOrder(self._sample)

    @cached_property
    def history(self) -> History:
        abilities = Abilities(self._apply, self._source, self._tokenizer.get_added_vocab())
        return History(abilities, self._order, self.controls)

    @cached_property
    def _effort(self) -> Effort:
        return Effort(partial(self._sample, ASKING), harmony=self.thinking == CHANNELS)

    @property
    def calls(self) -> Calls:
        return self.history.calls

    @cached_property
    def _takes_parts(self) -> bool:
        """Else it may print Python's spelling of the list."""
        with suppress(Exception):
            text = self._applied([*map(_in_parts, ASKING)])
            return PROBE in text and "'type'" not in text
        return False

    def pin_date(self, date: datetime) -> None:
        self._pinned = date

    def render(self, request: Request, generation_prompt: bool = True) -> str:
        """The prompt's text, for `controls.encode`."""
        if clash := self._reserved.intersection(request.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(clash)}.", "chat_template_kwargs")
        variables = self._effort.variables(request.reasoning_effort, request.chat_template_kwargs)
        if self.prints_date:
            variables["strftime_steps"] = self._date_steps(request)
        try:
            if request.continues and generation_prompt:
                return self._continued(request, variables)
            return self._rendered(request, request.messages, variables, generation_prompt)
        except Exception as error:
            reason = self.controls.mend(explain(error))
            raise RequestError(f"The chat template refused these messages: {reason}", "messages") from error

    def _rendered(
        self, request: Request, messages: Sequence[Message], variables: dict[str, Any], generation_prompt: bool
    ) -> str:
        apply: Render = partial(self._apply, **variables, add_generation_prompt=generation_prompt)
        tools = [self._described(tool) for tool in request.tools if request.tool_choice != "none"]
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            turns = self._order.fit(self._turns(messages, self.history.instructions(tools)), generation_prompt)
            text = self.history.render(request, turns, tools, apply)
        else:
            text = apply(self._order.fit(self._turns(messages), generation_prompt))
        if self.thinking and variables.get("enable_thinking") is False and self.thinking.left_open(text):
            return text + self.thinking.close + self.thinking.gap  # This template has no switch.
        return text

    def _continued(self, request: Request, variables: dict[str, Any]) -> str:
        """The prompt up to the end of the last message's text, which is kept exactly, white space and all."""
        *before, last = request.messages
        thinking = self.thinking
        opens_thought = thinking is not None and last.content.lstrip().startswith(thinking.open)
        if last.content and not opens_thought:
            # The template writes all that comes before an answer, such as an empty thought or the name of a channel.
            tag = secrets.token_hex()
            text = self._rendered(request, [*before, last.model_copy(update={"content": tag})], variables, False)
            if tag in text:
                return text[: text.index(tag)] + last.content
        text = self._rendered(request, before, variables, True)
        if thinking and opens_thought:
            return (text[: text.rindex(thinking.open)] if thinking.left_open(text) else text) + last.content.lstrip()
        if thinking and last.reasoning_content and not last.content:
            return text + ("" if thinking.left_open(text) else thinking.opening) + last.reasoning_content
        return text + last.content

    def boundaries(self, request: Request, text: str, tokens: Sequence[int]) -> list[int]:
        """Where the first message ends, the last one begins, and the generation prompt begins.

        A template may write a reply differently once it is history, so the next turn is sure to share only this much.
        """
        history = self.render(request, generation_prompt=False)
        shared = sum(takewhile(bool, map(eq, text, history)))
        last = len(tokens) - max(len(self.controls.encode(text[shared:])), 1)
        openers = [at for at in range(last) if tokens[at] == tokens[last]] if shared < len(text) else []
        return [*openers[1:2], *openers[-1:], last]

    def _date_steps(self, request: Request) -> list[tuple[str, str]]:
        """The replacements that do what `strftime` would, for any format in the template or its variables."""
        date = self._pinned or request.occasion.time.replace(tzinfo=None)
        codes = filter(None, self._date_codes.union(DATE_CODE.findall(str(request.chat_template_kwargs))))
        return [("%%", "\0"), *((code, date.strftime(code)) for code in sorted(codes, reverse=True)), ("\0", "%")]

    def _described(self, tool: Tool) -> Turn:
        """Templates expect every field."""
        parameters = tool.parameters or {"type": "object", "properties": {}}
        function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        return {"type": "function", "function": self.controls.defuse_all(function)}

    def _turns(self, messages: Sequence[Message], instructions: Sequence[str] = ()) -> list[Turn]:
        """Merge the leading system messages, and keep users and tools from spelling control tokens."""
        leading = [message.content for message in takewhile(lambda each: each.role in SYSTEM_ROLES, messages)]
        system = [*leading, *instructions]
        turns: list[Turn] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        for message in messages[len(leading) :]:
            turn = message.model_dump(exclude_none=True)
            if message.role in UNTRUSTED_ROLES:
                turn |= {key: self.controls.defuse(text) for key, text in turn.items() if isinstance(text, str)}
            if message.tool_calls:
                turn["tool_calls"] = self.controls.defuse_all(turn["tool_calls"])
            turns.append(turn | {"role": "system" if message.role in SYSTEM_ROLES else message.role})
        return turns

    def _apply(self, turns: list[Turn], /, **variables: Any) -> str:
        has_images = any(MARK.search(turn["content"] or "") for turn in turns)
        parted = self._only_parts or (has_images and self._takes_parts)
        return self._applied([*map(_in_parts, turns)] if parted else turns, **variables)

    def _applied(self, turns: list[Turn], /, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, chat_template=self._source, tokenize=False, **{"add_generation_prompt": True, **variables}
        )
        return text

    def _sample(self, turns: list[Turn], variables: dict[str, Any] | None = None) -> str:
        """The prompt for these turns, or "" if the template refuses them."""
        try:
            return self._apply(turns, **variables or {})
        except TemplateSyntaxError as error:
            line = error.lineno - self.prints_date
            raise LoadError(f"Line {line} of the chat template is invalid: {error.message}") from error
        except Exception:
            return ""
