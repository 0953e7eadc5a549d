"""A Messages body, as the internal request."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import Field

from runtime_host.chat import Checked, JsonSchema, NamedTool, Request
from runtime_host.chat.images import AS_DATA, Image

from .field_aliases import Options, disagreement, refuse
from .http import Json
from .messages_documents import document, search_result
from .messages_tools import Offer
from .translating import (
    Conversation,
    Text,
    Translated,
    Typed,
    as_image,
    listed,
    passed_on,
    renamed,
    texts_of,
    unsupported,
    within,
)

OWN_NAMES = {"reasoning_effort": "output_config.effort"}
UNSUPPORTED: Options = {
    "mcp_servers": ([],),
    "container": (),
    "compaction": (),
    "thread": (),
    "resumption": ({"type": "disabled"},),
    "output_config.task_budget": (),
}
SEALED = "sealed:"
"""Starts a signature that carries the text of its thinking block, for a client that asked not to be shown it."""


class Format(Checked):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Checked):
    effort: str | None = None
    format: Format | None = None


class Turn(Checked):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig | None = None


class Thought(Checked):
    thinking: str
    signature: str = ""


class ToolUse(Checked):
    id: str
    name: str
    input: Json


class ToolResult(Checked):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False
    status: str = "completed"


class ToolChoice(Checked):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Checked):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=1)
    display: str | None = None


class MessagesBody(Checked):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Any = ""
    max_tokens: int | None = Field(None, ge=0)
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    context_management: Json | None = None
    stream: bool = False


def messages_request(body: Json, fields: MessagesBody) -> Translated:
    refuse(body, UNSUPPORTED)
    # This protocol's own switch becomes an effort, which `_effort` works out.
    budget = {"budget_tokens": fields.thinking.budget_tokens} if fields.thinking else None
    shared, sent = passed_on(body | {"thinking": budget})
    offer, single = Offer(fields.tools), fields.tool_choice.disable_parallel_tool_use
    own = {
        "messages": _messages(fields, offer),
        "tools": offer.functions(),
        "tool_choice": _tool_choice(fields.tool_choice),
        "parallel_tool_calls": None if single is None else not single,
        "constraint": _constraint(fields),
        "reasoning_effort": _effort(fields, shared.get("reasoning_effort"), sent),
    }
    with renamed(names := OWN_NAMES | sent | offer.paths()):
        return Request.parse(shared | {name: value for name, value in own.items() if value is not None}), names


def _messages(fields: MessagesBody, offer: Offer) -> list[Json]:
    conversation = Conversation()
    if fields.system:
        conversation.say("system", texts_of(fields.system, "system"))
    last_user = max((index for index, turn in enumerate(fields.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(fields.messages):
        cleared = turn.clear_at == "next_user_message" and index < last_user
        if turn.role != "system" or (turn.content and not cleared):
            with within(f"messages[{index}]"):
                _add_turn(conversation, turn, offer)
    return conversation.messages


def _add_turn(conversation: Conversation, turn: Turn, offer: Offer) -> None:
    """Results come before their turn's text, since templates want them straight after the calls."""
    texts, answers = list[str | Image](), False
    for index, block in enumerate(listed(turn.content, "content")):
        with within(f"content[{index}]"):
            match turn.role, Typed.parse(block).type:
                case _, "text":
                    texts.append(Text.parse(block).text)
                case "user", "image":
                    texts.append(_image(block))
                case "user", "document":
                    texts += document(block, _image)
                case "user", "search_result":
                    texts += search_result(block)
                case "assistant", "thinking":
                    thought = Thought.parse(block)
                    sealed = thought.signature.startswith(SEALED)
                    conversation.think(thought.signature.removeprefix(SEALED) if sealed else thought.thinking)
                case "assistant", "redacted_thinking":
                    pass  # Only the service that made it can read it.
                case "assistant", "tool_use":
                    use = ToolUse.parse(block)
                    conversation.call(use.id, use.name, use.input)
                case "user", "tool_result":
                    result, answers = ToolResult.parse(block), True
                    mark = ["Error:"] if result.is_error or result.status == "failed" else []
                    readers: dict[str, Callable[[Json], Any]] = {
                        "tool_reference": offer.load,
                        "image": _image,
                        "document": partial(document, image=_image),
                        "search_result": search_result,
                    }
                    output = texts_of(result.content, "content", **readers)
                    conversation.result(result.tool_use_id, [*mark, *output])
                case "system", "tool_addition" | "tool_removal":
                    texts.append(offer.change(block))
                case role, kind:
                    raise unsupported(f"{role} content", kind)
    if texts or not answers:
        conversation.say(turn.role, texts)


def _image(block: Json) -> Image:
    refuse(block, {"transformations.oversized_image": ("downsize",)})
    with as_image("source"):
        match block.get("source"):
            case {"type": "base64", "data": str(data)}:
                return Image(data)
        raise ValueError(f'{AS_DATA}, as {{"type": "base64", "data": "..."}}')


def _tool_choice(choice: ToolChoice) -> str | NamedTool:
    if choice.type == "tool":
        with within("tool_choice"):
            return NamedTool.parse({"name": choice.name})
    return "required" if choice.type == "any" else choice.type


def _constraint(fields: MessagesBody) -> JsonSchema | None:
    for param, given in (
        ("output_config.format", fields.output_config.format),
        ("output_format", fields.output_format),
    ):
        if given:
            return JsonSchema(json_schema=given.json_schema, strict=True, param=param)
    return None


def _effort(fields: MessagesBody, as_in_chat: str | None, sent: dict[str, str]) -> str | None:
    """The latest effort that the conversation sets, or else the one that suits the thinking budget."""
    configs = [fields.output_config, *(turn.output_config for turn in fields.messages)]
    effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
    thinking = fields.thinking
    if thinking and thinking.type == "disabled":
        effort = "none"
    if as_in_chat is not None:
        if effort not in (None, as_in_chat) or (thinking and not effort and as_in_chat == "none"):
            raise disagreement("thinking or output_config.effort", sent.get("reasoning_effort", "reasoning_effort"))
        return as_in_chat
    if effort or thinking is None:
        return effort
    budget = thinking.budget_tokens
    return "medium" if budget is None else "low" if budget < 4096 else "medium" if budget < 16384 else "high"
