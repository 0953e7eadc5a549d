"""Choices and usage in OpenAI's shapes."""

from collections.abc import Callable
from typing import NamedTuple

from runtime_host.chat import CallPiece, Choice, Logprob, Usage

from .http import Json

LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Shape(NamedTuple):
    """How one route spells its replies."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[Choice], Json]
    chunk: Callable[[Choice], Json]
    opening: Callable[[int], Json] | None = None


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _spelling(entry: Logprob) -> str:
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)


def _value(entry: Logprob) -> float | None:
    return None if entry.logprob is None else max(entry.logprob, LEAST_LOGPROB)


def token_json(entry: Logprob) -> Json:
    return {"token": _spelling(entry), "logprob": _value(entry), "bytes": list(entry.piece)}


def _chat_choice(choice: Choice, key: str, message: Json) -> Json:
    logprobs = None
    if choice.logprobs:
        content = [token_json(at) | {"top_logprobs": [*map(token_json, at.alternatives)]} for at in choice.logprobs]
        logprobs = {"content": content, "refusal": None}
    return {"index": choice.index, key: message, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _call(call: CallPiece) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message |= {"content": choice.text or None, "tool_calls": [*map(_call, choice.calls)]}
    return message


def _delta(choice: Choice) -> Json:
    delta: Json = {"reasoning_content": choice.reasoning} if choice.reasoning else {}
    if choice.text:
        delta["content"] = choice.text
    if choice.calls:
        delta["tool_calls"] = [{"index": call.index} | _call(call) for call in choice.calls]
    return delta


def _likeliest(entry: Logprob) -> Json | None:
    """The alternatives, and the token itself. Of tokens that are spelt alike, the likeliest is shown."""
    if entry.logprob is None:
        return None
    table: Json = {}
    for each in (*entry.alternatives, entry):
        table.setdefault(_spelling(each), _value(each))
    return table


def _text_choice(choice: Choice) -> Json:
    logprobs = None
    if entries := choice.logprobs:
        logprobs = {
            "tokens": [*map(_spelling, entries)],
            "token_logprobs": [*map(_value, entries)],
            "top_logprobs": [*map(_likeliest, entries)],
            "text_offset": [entry.offset for entry in entries],
        }
    return {"index": choice.index, "text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _as_function_call(choice: Json, key: str) -> Json:
    """A reply to `functions` has its one call in `function_call`."""
    if pieces := [call["function"] for call in choice[key].pop("tool_calls", ())]:
        choice[key]["function_call"] = pieces[0] | {"arguments": "".join(piece["arguments"] for piece in pieces)}
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice


CHAT = Shape(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    whole=lambda choice: _chat_choice(choice, "message", _message(choice)),
    chunk=lambda choice: _chat_choice(choice, "delta", _delta(choice)),
    opening=lambda index: _chat_choice(Choice(index), "delta", {"role": "assistant", "content": ""}),
)
FUNCTIONS_CHAT = CHAT._replace(
    whole=lambda choice: _as_function_call(CHAT.whole(choice), "message"),
    chunk=lambda choice: _as_function_call(CHAT.chunk(choice), "delta"),
)
COMPLETION = Shape("cmpl", "text_completion", "text_completion", whole=_text_choice, chunk=_text_choice)
