"""Show a template the tools, and past calls and results, in a form that it renders in full."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Container
from itertools import groupby
from typing import Any

from .catalogue import HERMES, SPACE, TAUGHT, Calls, calls_of, loosely

Turn = dict[str, Any]
Render = Callable[[list[Turn], list[Turn] | None], str]

INSTRUCTIONS = """You are an assistant that calls tools. The tools are:

<tools>
{tools}
</tools>

When a tool can help, your reply must begin with <tool_call> and hold only the call, in this format:

<tool_call>
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
</tool_call>

Never guess what a tool would return. Once you have its result, or if no tool fits, answer in plain text."""
GENERIC_TAGS = "<tool_call></tool_call><tool_response></tool_response>"

ASKING = {"role": "user", "content": "Hi"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Shown tool",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}},
    },
}


def _exchange(*names: str, text: str = "") -> list[Turn]:
    calls = [
        {"id": name.ljust(9, "0"), "type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
        for name in names
    ]
    results = [{"role": "tool", "content": "Shown result", "tool_call_id": call["id"]} for call in calls]
    return [ASKING, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


class History:
    """It learns a template's format and habits by rendering samples."""

    def __init__(self, render: Render, added_tokens: Container[str]) -> None:
        self._render = render
        self.calls, self._native = HERMES if HERMES.marker in added_tokens else TAUGHT, False
        for self._wants_strings in (False, True):
            text = self._sample(_exchange("probe"))
            if "Shown tool" in text and "Shown result" in text and (calls := calls_of(text, "probe", "key")):
                self.calls, self._native = calls, True
                self._learn_habits()
                return

    def _learn_habits(self) -> None:
        spoken = self._sample(_exchange("probe", text="Shown text"))
        system = {"role": "system", "content": "Shown rule"}
        self._shows_text = "Shown text" in spoken.partition("Shown result")[0]
        self._shows_many_calls = "second" in self._sample(_exchange("probe", "second"))
        self._keeps_system = "Shown rule" in self._sample([system, *_exchange("probe")])
        self._needs_answer = not self._sample([*_exchange("probe"), ASKING])

    def _sample(self, turns: list[Turn]) -> str:
        try:
            return self._render(self._typed(turns), [PROBE_TOOL])
        except Exception:
            return ""

    def instructions(self, tools: list[Turn]) -> list[str]:
        """What the system message must add."""
        return [INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))] if tools and not self._native else []

    def render(self, turns: list[Turn], tools: list[Turn], render: Render) -> str:
        if not self._native:
            return render(_join_results([_calls_as_text(turn, self.calls) for turn in turns]), None)
        turns = self._reshaped(turns)
        if self._shows_text:
            return render(self._typed(turns), tools or None)
        # The template drops or misplaces the text before a call. Tag the call's name, and put the text back there.
        tag = secrets.token_hex()
        texts: list[str] = []
        for turn in turns:
            if turn["content"] and "tool_calls" in turn:
                turn["tool_calls"][0]["function"]["name"] += f"{tag}{len(texts)}_"
                texts.append(turn["content"] + "\n" * self.calls.bare)
                turn["content"] = ""
        head = loosely(self.calls.opening + self.calls.before_name).removeprefix(SPACE)
        text = render(self._typed(turns), tools or None)
        text = re.sub(rf'{head}[^\s"]{{1,256}}?{tag}(\d+)_', lambda call: texts[int(call[1])] + call[0], text)
        return re.sub(rf"{tag}\d+_", "", text)

    def _reshaped(self, turns: list[Turn]) -> list[Turn]:
        shaped: list[Turn] = []
        for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
            run = list(group)
            if not is_result:
                if self._needs_answer and shaped and shaped[-1]["role"] == "tool" and run[0]["role"] == "user":
                    shaped.append({"role": "assistant", "content": ""})
                shaped += run
            elif shaped and "tool_calls" in shaped[-1]:
                shaped += self._answered(shaped.pop(), run)
            else:  # Some templates drop a result that follows no call.
                shaped[-1:] = _join_results([*shaped[-1:], *run])
        asked = [turn for turn in shaped if turn["role"] == "user"]
        if not self._keeps_system and asked and shaped[0]["role"] == "system" and shaped[-1] is not asked[-1]:
            asked[-1]["content"] = f"{shaped.pop(0)['content']}\n\n{asked[-1]['content']}"
        return shaped

    def _answered(self, calling: Turn, results: list[Turn]) -> list[Turn]:
        """A turn's calls and their results; each in a turn of its own if the template takes only one."""
        if self._shows_many_calls:
            return [calling, *results]
        turns = []
        for call in calling["tool_calls"]:
            turns.append(calling | {"tool_calls": [call]})
            turns += [result for result in results if result.get("tool_call_id") == call.get("id")]
            results = [result for result in results if result.get("tool_call_id") != call.get("id")]
            calling = {"role": "assistant", "content": ""}
        return turns + results

    def _typed(self, turns: list[Turn]) -> list[Turn]:
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                if self._wants_strings:
                    call["function"]["arguments"] = _json(call["function"]["arguments"])
                if self.calls.before_id:
                    call["id"] = _short_id(call.get("id", ""))
            if self.calls.before_id and turn["role"] == "tool":
                turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
        return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short_id(given: str) -> str:
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _calls_as_text(turn: Turn, calls: Calls) -> Turn:
    functions = [call["function"] for call in turn.pop("tool_calls", ())]
    written = calls.between.join(
        calls.head(each["name"]) + _json(each["arguments"]) + calls.close for each in functions
    )
    return turn | {"content": "\n".join(filter(None, [turn["content"], written and calls.opening + written]))}


def _join_results(turns: list[Turn]) -> list[Turn]:
    """Make each result a user's text, in one turn with the results and the user's text beside it."""
    joined: list[Turn] = []
    after_result = False
    for turn in turns:
        if is_result := turn["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if (is_result or after_result) and joined and joined[-1]["role"] == turn["role"] == "user":
            joined[-1]["content"] += "\n" + turn["content"]
        else:
            joined.append(turn)
        after_result = is_result
    return joined
