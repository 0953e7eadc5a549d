"""A reply as a Message and its events."""

import secrets
from contextlib import suppress

from pydantic_core import from_json

from runtime_host.chat import CallPiece, Choice, Usage

from .http import Json, messages_error_body
from .messages_requests import SEALED, MessagesBody
from .narrator import Events, Narrator, Part

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
"""For each type of block, the type of its deltas and their field."""


class MessageNarrator(Narrator):
    def __init__(self, model: str, fields: MessagesBody) -> None:
        self._blocks: list[Json] = []
        self._pieces: list[str] = []
        self._seals = fields.thinking is not None and fields.thinking.display == "omitted"
        self.reply = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }
        if fields.context_management is not None:
            self.reply["context_management"] = {"applied_edits": []}

    def start(self, usage: Usage) -> Events:
        yield {"type": "message_start", "message": self.reply | {"usage": _usage_json(usage)}}

    def open(self, part: Part) -> Events:
        block: Json
        if isinstance(part, CallPiece):
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
        elif part == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self._blocks.append(block)
        self._pieces = []
        yield self._event("start", content_block=block)

    def fill(self, text: str) -> Events:
        self._pieces.append(text)
        kind, field = DELTAS[self._blocks[-1]["type"]]
        if field != "thinking" or not self._seals:
            yield self._event("delta", delta={"type": kind, field: text})

    def close(self, cut_off: bool) -> Events:
        block, text = self._blocks[-1], "".join(self._pieces)
        if block["type"] == "tool_use":
            block["input"] = _complete_part(text)
        elif block["type"] == "thinking":
            block["thinking"], block["signature"] = ("", SEALED + text) if self._seals else (text, "unsigned")
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        else:
            block["text"] = text
        yield self._event("stop")

    def finish(self, last: Choice, usage: Usage) -> Events:
        reason = STOP_REASONS[last.finish_reason or "stop"] if last.stop_sequence is None else "stop_sequence"
        ending = {"stop_reason": reason, "stop_sequence": last.stop_sequence}
        self.reply |= ending | {"usage": _usage_json(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": self.reply["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: Exception) -> Events:
        yield messages_error_body(error)

    def heartbeat(self) -> Events:
        yield {"type": "ping"}

    def _event(self, step: str, **fields: object) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}


def _complete_part(arguments: str) -> Json:
    """An input must be an object, even when its call was cut off."""
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_partial=True, allow_inf_nan=False), dict):
            return value
    return {}


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
