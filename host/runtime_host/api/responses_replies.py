"""A reply as a Response and its events."""

import secrets
import time
from dataclasses import dataclass, field, replace
from itertools import count

from runtime_host.chat import CallPiece, Choice, Request, Usage

from .http import Json
from .narrator import Events, Narrator, Part
from .responses_requests import ResponsesBody
from .responses_tools import Target, Toolbox, custom_input


@dataclass(frozen=True)
class Kind:
    """How one kind of output item is spelt."""

    id_prefix: str
    blank: Json
    events: str
    """Its text comes in `response.{events}.delta` and `.done`."""
    key: str = "text"
    extra: Json = field(default_factory=dict)
    """What else those events carry."""
    holder: str = ""
    """The item's list that holds the text as a part, unless the item holds it itself."""
    part: Json = field(default_factory=dict)
    part_events: str = ""


TEXT = Kind(
    "msg",
    {"type": "message", "role": "assistant", "content": []},
    "output_text",
    extra={"logprobs": []},
    holder="content",
    part={"type": "output_text", "annotations": [], "logprobs": []},
    part_events="content_part",
)
REASONING = Kind(
    "rs",
    {"type": "reasoning", "summary": [], "content": []},
    "reasoning_text",
    holder="content",
    part={"type": "reasoning_text"},
    part_events="content_part",
)
SUMMARY = replace(
    REASONING,
    events="reasoning_summary_text",
    holder="summary",
    part={"type": "summary_text"},
    part_events="reasoning_summary_part",
)
FUNCTION = Kind("fc", {"type": "function_call", "arguments": ""}, "function_call_arguments", "arguments")
CUSTOM = Kind("ctc", {"type": "custom_tool_call", "input": ""}, "custom_tool_call_input", "input")


class ResponseNarrator(Narrator):
    def __init__(self, model: str, fields: ResponsesBody, request: Request, toolbox: Toolbox) -> None:
        self._targets = toolbox.targets
        self._reasoning = SUMMARY if fields.reasoning.summary else REASONING
        self._numbers = count()
        self._output: list[Json] = []
        text_format = fields.text.format
        shown = None if text_format.type == "json_schema" else {"type"}
        self.reply = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            # An agent's instructions and tools run to 100 kB, which every heartbeat would repeat on one line.
            "instructions": None,
            "tools": [],
            "tool_choice": toolbox.choice_json,
            "parallel_tool_calls": request.parallel_tool_calls,
            "max_output_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "reasoning": fields.reasoning.model_dump(),
            "text": {"format": text_format.model_dump(by_alias=True, include=shown)},
            "metadata": fields.metadata,
        }

    def start(self, usage: Usage) -> Events:
        yield self._event("created", response=self.reply)
        yield from self.heartbeat()

    def open(self, part: Part) -> Events:
        call: Json = {}
        if isinstance(part, CallPiece):
            target = self._targets.get(part.name or "") or Target(type="function", name=part.name or "")
            kind = CUSTOM if target.type == "custom" else FUNCTION
            call = {"call_id": part.id, **target.model_dump(exclude={"type"}, exclude_none=True)}
        else:
            kind = TEXT if part == "text" else self._reasoning
        item = {"id": f"{kind.id_prefix}_{secrets.token_hex(12)}", "status": "in_progress", **kind.blank, **call}
        self._kind, self._item, self._arguments, self._text = kind, item, "", ""
        self._place: Json = {"item_id": item["id"], "output_index": len(self._output)}
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if kind.holder:
            self._place[f"{kind.holder}_index"] = 0
            yield self._event(f"{kind.part_events}.added", **self._place, part=kind.part | {"text": ""})

    def fill(self, text: str) -> Events:
        kind = self._kind
        if kind is CUSTOM:
            self._arguments += text
            text = custom_input(self._arguments)[len(self._text) :]
        if text:
            self._text += text
            yield self._event(f"{kind.events}.delta", **self._place, delta=text, **kind.extra)

    def close(self, cut_off: bool) -> Events:
        kind, item, content = self._kind, self._item, {self._kind.key: self._text}
        name = {"name": item["name"]} if kind is FUNCTION else {}
        yield self._event(f"{kind.events}.done", **self._place, **content, **name, **kind.extra)
        if kind.holder:
            yield self._event(f"{kind.part_events}.done", **self._place, part=kind.part | content)
        item |= {kind.holder: [kind.part | content]} if kind.holder else content
        item["status"] = "incomplete" if cut_off else "completed"
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def finish(self, last: Choice, usage: Usage) -> Events:
        if last.finish_reason == "length":
            yield self._end("incomplete", usage=_usage_json(usage), incomplete_details={"reason": "max_output_tokens"})
        else:
            yield self._end("completed", usage=_usage_json(usage), completed_at=int(time.time()))

    def fail(self, error: Exception) -> Events:
        """The SDK raises only on an event with a top-level `error`, and Codex reads only `response.failed`."""
        details = {"code": "server_error", "message": str(error)}
        yield self._end("failed", error=details) | {"error": details}

    def heartbeat(self) -> Events:
        yield self._event("in_progress", response=self.reply)

    def _end(self, status: str, **fields: object) -> Json:
        self.reply |= {"status": status, "output": self._output, **fields}
        return self._event(status, response=self.reply)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
