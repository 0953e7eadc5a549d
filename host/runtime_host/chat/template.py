"""A conversation as the prompt that its model was trained on."""

import inspect
import re
from collections.abc import Mapping, Sequence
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
from .formats.catalogue import Calls, thinking_of
from .formats.history import GENERIC_TAGS, History, Turn
from .images import MARK
from .request import Message, Request, Tool

SYSTEM_ROLES = ("system", "developer")
UNTRUSTED_ROLES = ("user", "tool")
PROBE = "Mind the gap"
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


def _effort_variables(effort: str | None) -> dict[str, Any]:
    if effort == "none":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort} if effort else {}


def _in_parts(turn: Turn) -> Turn:
    """Each image is a part, and its mark begins the text after it."""
    first, *rest = MARK.split(turn["content"])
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
        self.thinking = thinking_of(source)
        self._reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._only_parts = False
        if not self._shows("user"):  # A vision model's template may take a string for an empty list of parts.
            self._only_parts = True
            self._only_parts = self._shows("user")
        self._leading_system = self._shows("system", "user")
        self._later_system = self._shows("user", "assistant", "system", "user")
        self._repeated_user = self._shows("user", "user")

    @cached_property
    def history(self) -> History:
        return History(partial(self._apply, {}), self._tokenizer.get_added_vocab())

    @property
    def calls(self) -> Calls:
        return self.history.calls

    @cached_property
    def _takes_parts(self) -> bool:
        """Else it may print Python's spelling of the list."""
        with suppress(Exception):
            text = self._applied({}, [_in_parts({"role": "user", "content": PROBE})])
            return PROBE in text and "'type'" not in text
        return False

    def pin_date(self, date: datetime) -> None:
        self._pinned = date

    def render(self, request: Request, generation_prompt: bool = True) -> str:
        """The prompt's text, for `controls.encode`."""
        if clash := self._reserved.intersection(request.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(clash)}.", "chat_template_kwargs")
        variables = _effort_variables(request.reasoning_effort) | request.chat_template_kwargs
        if self.prints_date:
            variables["strftime_steps"] = self._date_steps(request)
        apply = partial(self._apply, variables | {"add_generation_prompt": generation_prompt})
        try:
            tools = [self._described(tool) for tool in request.tools if request.tool_choice != "none"]
            if tools or any(message.tool_calls or message.role == "tool" for message in request.messages):
                turns = self._turns(request.messages, self.history.instructions(tools))
                text = self.history.render(turns, tools, apply)
            else:
                text = apply(self._turns(request.messages))
        except Exception as error:
            reason = self.controls.mend(explain(error))
            raise RequestError(f"The chat template refused these messages: {reason}", "messages") from error
        if self.thinking and variables.get("enable_thinking") is False and self.thinking.left_open(text):
            return text + self.thinking.close + self.thinking.gap  # This template has no switch.
        return text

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
        """Merge the leading system messages. Later ones become a user's text, and users' turns join, where needed."""
        leading = [message.content for message in takewhile(lambda each: each.role in SYSTEM_ROLES, messages)]
        system = [*leading, *instructions]
        merged = [Message(role="system", content="\n\n".join(system))] if system else []
        turns: list[Turn] = []
        after_recast = False
        for message in [*merged, *messages[len(leading) :]]:
            turn, recast = message.model_dump(exclude_none=True), False
            if message.role in SYSTEM_ROLES:
                recast = not (self._later_system if turns else self._leading_system)
                turn["role"] = "user" if recast else "system"
            elif message.role in UNTRUSTED_ROLES:
                turn |= {key: self.controls.defuse(text) for key, text in turn.items() if isinstance(text, str)}
                turn["role"] = message.role
            if message.tool_calls:
                turn["tool_calls"] = self.controls.defuse_all(turn["tool_calls"])
            joins = recast or after_recast or not self._repeated_user
            if joins and turns and turns[-1]["role"] == turn["role"] == "user":
                turns[-1]["content"] += "\n\n" + turn["content"]
            else:
                turns.append(turn)
            after_recast = recast
        return turns

    def _apply(self, variables: Mapping[str, Any], turns: list[Turn], tools: list[Turn] | None = None) -> str:
        parted = self._only_parts or (any(MARK.search(turn["content"]) for turn in turns) and self._takes_parts)
        return self._applied(variables, [*map(_in_parts, turns)] if parted else turns, tools)

    def _applied(self, variables: Mapping[str, Any], turns: list[Turn], tools: list[Turn] | None = None) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, tools, chat_template=self._source, tokenize=False, **{"add_generation_prompt": True, **variables}
        )
        return text

    def _shows(self, *roles: str) -> bool:
        """Whether the template takes the last two of these turns. Some refuse such an order, and some drop a turn."""
        turns = [{"role": role, "content": f"{PROBE} {index}"} for index, role in enumerate(roles)]
        try:
            text = self._apply({}, turns)
            return all(turn["content"] in text for turn in turns[-2:])
        except TemplateSyntaxError as error:
            line = error.lineno - self.prints_date
            raise LoadError(f"Line {line} of the chat template is invalid: {error.message}") from error
        except Exception:
            return False
