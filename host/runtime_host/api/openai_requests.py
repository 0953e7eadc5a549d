"""OpenAI's chat and completion bodies, as the internal request."""

from typing import Literal

from pydantic import Field

from runtime_host.chat import Alternatives, Checked, NamedTool, Request, RequestError, Tool

from .dialects import in_our_names
from .field_aliases import disagreement, refuse
from .http import Json
from .openai_constraints import constraint_of
from .translating import Translated, renamed, within

TRANSLATED = {"messages", "chat_template_kwargs", "prompt", "echo", "logprobs", "tools", "tool_choice", "constraint"}
SHARED = Request.model_fields.keys() - TRANSLATED - {"occasion", "candidates", "tenant", "suffix"}
"""The fields that both routes pass on unchanged."""


class StreamOptions(Checked):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Delivery(Checked):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChatFields(Checked):
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    max_tokens: int | None = Field(None, ge=1)


class FunctionTool(Checked):
    type: Literal["function"] = "function"
    function: Tool


class ToolFields(Checked):
    tools: list[FunctionTool] = Field([], fail_fast=True)
    functions: list[Tool] = Field([], fail_fast=True)
    """The older form of `tools`, whose reply has one `function_call`."""


class ChosenFunction(Checked):
    type: Literal["function"] = "function"
    function: NamedTool


class AllowedTools(Checked):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenFunction] = Field(fail_fast=True)


def chat_request(body: Json) -> Translated:
    fields, names = in_our_names(body)
    refuse(fields, {"echo": (False,), "suffix": ("",)})
    if "top_logprobs" in names and fields.get("logprobs") is None:  # llama.cpp's n_probs needs no switch.
        fields["logprobs"] = True
    with renamed(names):
        chat = ChatFields.parse(fields)
        if chat.top_logprobs and not chat.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = chat.top_logprobs if chat.logprobs else None
    own = {"chat_template_kwargs": fields.get("chat_template_kwargs"), "logprobs": logprobs}
    return _request(fields, names, "messages", own)


def completion_request(body: Json, suffix: str | None = None) -> Translated:
    """An empty `suffix` in the body asks for nothing, so a route that always fills in a middle gives its own."""
    fields, names = in_our_names(body)
    if body.get("reasoning_effort") is None and "reasoning_effort" not in names:
        fields.pop("reasoning_effort", None)  # A switch for thinking acts on the chat template, and here there is none.
    logprobs, top = fields.get("logprobs"), fields.get("top_logprobs")
    if top is not None:
        spelling = names.pop("top_logprobs", "top_logprobs")
        if logprobs is not None and logprobs is not True and logprobs != top:
            raise disagreement("logprobs", spelling)
        logprobs, names["logprobs"] = top, spelling
    if suffix is None and fields.get("suffix") != "":
        suffix = fields.get("suffix")
    own = {"echo": fields.get("echo"), "logprobs": None if logprobs is False else logprobs, "suffix": suffix}
    return _request(fields, names, "prompt", own)


def _request(fields: Json, names: dict[str, str], source: str, own: Json) -> Translated:
    if fields.get(source) is None:
        raise RequestError(f"The {source} field is required.", source)
    own |= {"constraint": constraint_of(fields)} | _tools(fields)
    if fields.get("functions"):
        names |= {"tools": "functions", "tool_choice": "function_call"}
    with renamed(names):
        return Request.parse({name: fields[name] for name in (source, *SHARED) if name in fields} | own), names


def _tools(fields: Json) -> Json:
    offered, choice = ToolFields.parse(fields), fields.get("tool_choice")
    if offered.functions:
        if offered.tools or choice is not None:
            raise RequestError("Give either functions and function_call, or tools and tool_choice.", "functions")
        choice = _function_call(fields.get("function_call"))
        return {"tools": offered.functions, "tool_choice": choice, "parallel_tool_calls": False}
    refuse(fields, {"function_call": ("auto",) if offered.tools else ("auto", "none")}, "It needs functions.")
    tools = [tool.function for tool in offered.tools]
    match choice:
        case None | "auto" | "none" | "required":
            return {"tools": tools, "tool_choice": choice}
        case {"type": "function", "function": {"name": str(name)}}:
            return {"tools": tools, "tool_choice": NamedTool(name=name)}
        case {"type": "allowed_tools", "allowed_tools": dict(given)}:
            with within("tool_choice.allowed_tools"):
                allowed = AllowedTools.parse(given)
            names = {chosen.function.name for chosen in allowed.tools}
            if unknown := names - {tool.name for tool in tools}:
                message = f"tool_choice names {min(unknown)[:200]!r}, which is not among the tools."
                raise RequestError(message, "tool_choice")
            return {"tools": [tool for tool in tools if tool.name in names], "tool_choice": allowed.mode}
    raise RequestError("tool_choice should be auto, none, required, a named function or allowed_tools.", "tool_choice")


def _function_call(choice: object) -> object:
    match choice:
        case None | "auto" | "none":
            return choice
        case {"name": str(name)}:
            return NamedTool(name=name)
    raise RequestError("function_call should be auto, none or an object with a name.", "function_call")
