"""Find out what a chat template does with tools, by rendering samples.

A template may list tools, render past calls and render results, in any combination. SmolLM3's lists tools and renders
no calls, and DeepSeek V3's does the opposite.
"""

import hashlib
import re
from collections.abc import Container
from typing import Any, Protocol

from ..turns import Turn
from . import smollm3
from .catalogue import HERMES, Calls, calls_described_in, calls_of
from .taught import TAUGHT_LIST
from .writing import json_text

LISTINGS = "tools", "xml_tools", "system.tools", "system.functions"
"""Where templates read the tools: the usual variable, that of SmolLM3's first template, and the fields of the system
message that Phi-4-mini and OLMo 3 Think have."""
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"

ASKING = {"role": "user", "content": "Hi"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Shown tool",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}},
    },
}


class Render(Protocol):
    def __call__(self, turns: list[Turn], /, **variables: Any) -> str: ...


def _exchange(*names: str, text: str = "", **fields: str) -> list[Turn]:
    calls = [
        {"id": name.ljust(9, "0"), "type": "function", "function": {"name": name, "arguments": {"key": "Shown value"}}}
        for name in names
    ]
    results = [{"role": "tool", "content": "Shown result", "tool_call_id": call["id"]} for call in calls]
    return [ASKING, {"role": "assistant", "content": text, "tool_calls": calls, **fields}, *results]


class Abilities:
    def __init__(self, render: Render, source: str, added_tokens: Container[str]) -> None:
        self._render = render
        self._wants_strings = self._wants_null = self._wants_short_ids = False
        self._reasoning_key = REASONING_KEYS[0]
        self.listing: str | None = None
        """None if the model must be told of the tools in our own words."""
        self.listing = next((each for each in LISTINGS if self._lists_tools(each)), None)
        rendered = self._rendered_format()
        self.renders_calls = rendered is not None
        # A template that renders calls in a format which we cannot read has no other format to describe.
        described = None if "Shown value" in self._sample(_exchange("probe")) else calls_described_in(source)
        own = rendered or (described if self.listing else None)
        self.listing = self.listing if own else None
        self.calls = own or (HERMES if HERMES.marker in added_tokens else TAUGHT_LIST)
        self._wants_short_ids = bool(self.calls.before_id)
        self.renders_results = bool(own) and "Shown result" in self._sample(_exchange("probe"))
        self.result_tags = "<tool_response>" in added_tokens and "<tool_response>" not in source
        """The model knows tags around a result, which its template leaves to the caller."""
        self.is_smollm3 = bool(self.listing) and not self.renders_calls and smollm3.is_its_template(source)
        self._learn_habits()

    def render(self, render: Render, turns: list[Turn], tools: list[Turn]) -> str:
        """Pass the turns and the tools in the types and places that the template reads."""
        turns = [*map(self._typed, turns)]
        if not (tools and self.listing):
            return render(turns)
        if (field := self.listing.removeprefix("system.")) == self.listing:
            return render(turns, **{self.listing: tools})
        system, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
        listed = [tool["function"] for tool in tools] if field == "tools" else tools
        return render([system | {field: json_text(listed)}, *rest])

    def _sample(self, turns: list[Turn]) -> str:
        try:
            return self.render(self._render, turns, [PROBE_TOOL])
        except Exception:
            return ""

    def _lists_tools(self, listing: str) -> bool:
        self.listing = listing
        return "Shown tool" in self._sample([ASKING])

    def _rendered_format(self) -> Calls | None:
        for self._wants_null in (False, True):
            for self._wants_strings in (False, True):
                if calls := calls_of(self._sample(_exchange("probe")), "probe", "key"):
                    return calls
        self._wants_strings = self._wants_null = False
        return None

    def _learn_habits(self) -> None:
        asking, calling, _ = exchange = _exchange("probe")
        if self.renders_calls and not self._wants_null:
            # DeepSeek R1's template follows a call that has any content, even "", with a second, empty turn.
            with_text = self._sample(exchange)
            self._wants_null = True
            with_null = self._sample(exchange)
            self._wants_null = "Shown value" in with_null and len(with_null) < len(with_text)
        for key in REASONING_KEYS:
            if "Shown thought" in self._sample(_exchange("probe", **{key: "Shown thought"})):
                self._reasoning_key = key
                break
        self.shows_text = (
            "Shown text" in self._sample(_exchange("probe", text="Shown text")).partition("Shown value")[0]
        )
        """The text of a turn that makes calls comes before them."""
        self.takes_text_and_reasoning = bool(self._sample(_exchange("probe", text="Hm", reasoning_content="Hm")))
        self.shows_many_calls = "second" in self._sample(_exchange("probe", "second")[:3])
        system = {"role": "system", "content": "Shown rule"}
        self.keeps_system = "Shown rule" in self._sample([system, *exchange])
        self.needs_user_first = self.renders_calls and not (
            "Shown value" in self._sample([*exchange[1:], asking])
            and ("Shown tool" in self._sample([system]) or not self.listing)
        )
        """Llama 3's template writes the tools into the first turn, and takes that for a user's whatever its role."""
        self.needs_answer = not self._sample([*exchange, asking])
        """It refuses a user's turn straight after a result."""
        self.needs_results = not (self.shows_many_calls and "Shown value" in self._sample([asking, calling, asking]))

    def _typed(self, turn: Turn) -> Turn:
        turn = dict(turn)
        if "reasoning_content" in turn:
            turn[self._reasoning_key] = turn.pop("reasoning_content")
        if "tool_calls" in turn:
            turn["tool_calls"] = [*map(self._typed_call, turn["tool_calls"])]
            turn["content"] = turn["content"] or (None if self._wants_null else "")
        if self._wants_short_ids and turn["role"] == "tool":
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
        return turn

    def _typed_call(self, call: Turn) -> Turn:
        function = call["function"]
        if self._wants_strings:
            call = call | {"function": function | {"arguments": json_text(function["arguments"])}}
        return call | {"id": _short_id(call.get("id", ""))} if self._wants_short_ids else call


def _short_id(given: str) -> str:
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
