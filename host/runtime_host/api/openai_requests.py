"""OpenAI's chat and completion bodies, as the internal request."""

from typing import Literal

from pydantic import Field

from runtime_host.chat import Alternatives, Checked, NamedTool, Request, RequestError, Tool

from .http import Json
from .openai_constraints import constraint_of
from .translating import UNSUPPORTED, refuse, tiered

TRANSLATED = {"messages", "chat_template_kwargs", "prompt", "echo", "logprobs", "tools", "tool_choice", "constraint"}
SHARED = Request.model_fields.keys() - TRANSLATED - {"occasion", "candidates", "tenant"}
"""The fields that both routes pass on unchanged."""


class StreamOptions(Checked):
    include_usage: bool = False


class Delivery(Checked):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChatFields(Checked):
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)


class FunctionTool(Checked):
    type: Literal["function"] = "function"
    function: Tool


class ToolFields(Checked):
    tools: list[FunctionTool] = Field([], fail_fast=True)


def chat_request(body: Json) -> Request:
    chat = ChatFields.parse(body)
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    refuse(body, {"echo": (False,)})
    return _request(
        body,
        "messages",
        chat_template_kwargs=body.get("chat_template_kwargs"),
        logprobs=chat.top_logprobs if chat.logprobs else None,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
    )


def completion_request(body: Json) -> Request:
    refuse(body, {"add_special_tokens": (True,), "top_logprobs": (0,), "max_completion_tokens": ()})
    logprobs = body.get("logprobs")
    return _request(body, "prompt", echo=body.get("echo"), logprobs=None if logprobs is False else logprobs)


def _request(body: Json, source: str, **own: object) -> Request:
    refuse(body, UNSUPPORTED)
    if body.get(source) is None:
        raise RequestError(f"The {source} field is required.", source)
    own |= {
        "tools": [tool.function for tool in ToolFields.parse(body).tools],
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "constraint": constraint_of(body),
    }
    return Request.parse({name: body[name] for name in (source, *SHARED) if name in body} | tiered(body) | own)


def _tool_choice(choice: object) -> object:
    match choice:
        case None | "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return NamedTool(name=name)
    raise RequestError("tool_choice should be auto, none, required or a named function.", "tool_choice")
