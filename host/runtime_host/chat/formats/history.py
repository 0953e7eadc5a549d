"""Show a template the tools, and past calls and results, in a form that it renders in full."""

import re
import secrets
from collections import defaultdict
from itertools import chain, groupby

from ..controls import Controls
from ..request import Request
from ..turns import Turn, TurnOrder, joined, with_user_first
from . import smollm3, taught
from .abilities import ASKING, Abilities, Render
from .catalogue import SPACE, loosely
from .writing import write_calls

GENERIC_TAGS = "<tool_call></tool_call><tool_response></tool_response>"
NO_RESULT = "(no result)"


class History:
    """It leaves to the template whatever that can do, and writes the rest as the text of ordinary turns."""

    def __init__(self, abilities: Abilities, order: TurnOrder, controls: Controls) -> None:
        self._can, self._order, self._defuse = abilities, order, controls.defuse
        self.calls = abilities.calls

    def instructions(self, tools: list[Turn]) -> list[str]:
        """What the system message must add."""
        if tools and not self._can.listing:
            return [taught.instructions(tools, self.calls)]
        return [smollm3.TOOLS_ARE_OPTIONAL] if tools and self._can.is_smollm3 else []

    def render(self, request: Request, turns: list[Turn], tools: list[Turn], render: Render) -> str:
        reminder = (smollm3 if self._can.is_smollm3 else taught).after_results(request)
        turns = self._reshaped(turns, self._defuse(reminder))
        if tools and self._can.needs_user_first:
            turns = with_user_first(turns)
        if tools and self._can.renders_results and (answer_format := taught.answer_format(request)):
            # A system message of our own would displace the template's default one, which may teach the tools.
            turns = turns if turns[0]["role"] == "system" else with_user_first(turns)
            turns[0]["content"] = joined(turns[0]["content"], self._defuse(answer_format))
        if self._can.is_smollm3 and not render([*turns[:1], ASKING]).rstrip().endswith("</think>"):  # Thinking is on.
            turns = [*map(smollm3.with_thought, turns)]
        if not self._can.renders_calls:
            return self._can.render(render, [*map(self._calls_as_text, turns)], tools)
        for turn in () if self._can.takes_text_and_reasoning else turns:
            if "tool_calls" in turn and turn["content"]:
                turn["content"] = joined(turn.pop("reasoning_content", None), turn["content"])
        if self._can.shows_text:
            return self._can.render(render, turns, tools)
        return self._with_text_before_calls(render, turns, tools)

    def _with_text_before_calls(self, render: Render, turns: list[Turn], tools: list[Turn]) -> str:
        """The template drops or misplaces the text before a call. Tag the call's name, and put the text back there."""
        tag = secrets.token_hex()
        texts: list[str] = []
        for turn in turns:
            if turn["content"] and "tool_calls" in turn:
                turn["tool_calls"][0]["function"]["name"] += f"{tag}{len(texts)}_"
                texts.append(turn["content"] + "\n" * self.calls.bare)
                turn["content"] = ""
        head = loosely(self.calls.opening + self.calls.before_name).removeprefix(SPACE)
        text = self._can.render(render, turns, tools)
        text = re.sub(rf'{head}[^\s"]{{1,256}}?{tag}(\d+)_', lambda call: texts[int(call[1])] + call[0], text)
        return re.sub(rf"{tag}\d+_", "", text)

    def _calls_as_text(self, turn: Turn) -> Turn:
        written = write_calls(self.calls, [call["function"] for call in turn.pop("tool_calls", ())])
        line_break = "\n" if written and turn["content"][-1:] not in ("", "\n") else ""
        return turn | {"content": turn["content"] + line_break + written}

    def _reshaped(self, turns: list[Turn], reminder: str) -> list[Turn]:
        can, shaped = self._can, list[Turn]()
        for is_result, group in groupby(self._with_results(turns), lambda turn: turn["role"] == "tool"):
            run, last = list(group), shaped[-1] if shaped else {}
            if not is_result:
                if can.needs_answer and last.get("role") == "tool" and run[0]["role"] == "user":
                    shaped.append(self._order.empty_answer())
                shaped += run
            elif can.renders_results and "tool_calls" in last:
                shaped += self._answered(shaped.pop(), run)
                if can.is_smollm3:
                    shaped[-1]["content"] = joined(shaped[-1]["content"], reminder)
            else:  # Some templates that do render results drop one that follows no call.
                names = {call.get("id"): call["function"]["name"] for call in last.get("tool_calls", ())}
                texts = [taught.result_text(names.get(each.get("tool_call_id")), each["content"]) for each in run]
                shaped.append({"role": "user", "content": joined(*texts), "is_result": True})
        shaped = _joined_to_users(shaped, reminder)
        asked = [turn for turn in shaped if turn["role"] == "user"]
        drops_system = can.renders_results and not can.keeps_system
        if drops_system and asked and shaped[0]["role"] == "system" and shaped[-1] is not asked[-1]:
            asked[-1]["content"] = joined(shaped.pop(0)["content"], asked[-1]["content"])
        return shaped

    def _with_results(self, turns: list[Turn]) -> list[Turn]:
        """A client may go on without a call's result. Templates that make roles alternate need one."""
        needed = ("assistant", "user") if self._can.renders_calls and self._can.needs_results else ("assistant",)
        completed: list[Turn] = []
        for turn in turns:
            if completed and turn["role"] in needed:
                calls = completed[-1].get("tool_calls", ())
                completed += [{"role": "tool", "tool_call_id": call.get("id"), "content": NO_RESULT} for call in calls]
            completed.append(turn)
        return completed

    def _answered(self, calling: Turn, results: list[Turn]) -> list[Turn]:
        """A turn's calls and their results; each in a turn of its own if the template takes only one."""
        ids = {call.get("id") for call in calling["tool_calls"]}
        for result in results:
            if self._can.result_tags:
                result["content"] = f"<tool_response>\n{result['content']}\n</tool_response>"
            if result.get("tool_call_id") not in ids:  # Gemma 4's template fails where it cannot look up the name.
                result.setdefault("name", calling["tool_calls"][0]["function"]["name"])
        if self._can.shows_many_calls or not self._can.renders_calls:
            return [calling, *results]
        by_id = defaultdict(list)
        for result in results:
            by_id[result.get("tool_call_id")].append(result)
        turns = []
        for call in calling["tool_calls"]:
            turns += [calling | {"tool_calls": [call]}, *by_id.pop(call.get("id"), ())]
            calling = {"role": "assistant", "content": ""}
        return [*turns, *chain(*by_id.values())]


def _joined_to_users(turns: list[Turn], reminder: str) -> list[Turn]:
    """Results that have become a user's text make one turn with the user's own turns beside them."""
    shaped = []
    for is_user, group in groupby(turns, lambda turn: turn["role"] == "user"):
        run = list(group)
        if is_user and any("is_result" in turn for turn in run):
            # Where the user has the last word, that says what to do next.
            texts = [*(turn["content"] for turn in run), reminder if "is_result" in run[-1] else None]
            run = [{"role": "user", "content": joined(*texts)}]
        shaped += run
    return shaped
