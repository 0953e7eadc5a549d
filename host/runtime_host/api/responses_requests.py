"""A Responses body, as the internal request."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from runtime_host.chat import Checked, Constraint, JsonObject, JsonSchema, Request, RequestError
from runtime_host.chat.images import Image

from .field_aliases import Options, refuse
from .http import Json
from .responses_tools import CUSTOM_FIELD, Target, Toolbox
from .translating import Conversation, Translated, as_image, listed, passed_on, renamed, texts_of, unsupported, within

STATEFUL: Options = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
}
UNSUPPORTED: Options = {
    "truncation": ("disabled",),
    "context_management": ([],),
}
STATELESS = "It stores nothing, so send the whole conversation as input."


class Item(Checked):
    type: str = "message"


class Turn(Checked):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class Refusal(Checked):
    refusal: str


class FunctionCall(Target):
    call_id: str
    arguments: str


class CustomCall(Target):
    call_id: str
    input: str


class CallOutput(Checked):
    call_id: str
    output: Any


class Reasoning(Checked):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )
    context: Literal["auto", "current_turn", "all_turns"] = Field(default="auto", exclude=True)


class Format(Checked):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Checked):
    format: Format = Field(default_factory=Format)
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(Checked):
    input: Any
    instructions: str = ""
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextOptions = Field(default_factory=TextOptions)
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, max_length=16)
    stream: bool = False


def responses_request(body: Json, fields: ResponsesBody, toolbox: Toolbox) -> Translated:
    refuse(body, STATEFUL, STATELESS)
    refuse(body, UNSUPPORTED)
    if "message.output_text.logprobs" in fields.include:
        message = "This route cannot include logprobs. Ask /v1/chat/completions for them."
        raise RequestError(message, "include", "unsupported_value")
    shared, sent = passed_on(body)
    own = {
        "messages": _messages(fields),
        "tools": toolbox.functions,
        "tool_choice": toolbox.choice,
        "constraint": _constraint(fields.text.format),
    }
    with renamed(names := {"messages": "input"} | sent | toolbox.paths):
        return Request.parse(shared | own), names


def _messages(fields: ResponsesBody) -> list[Json]:
    conversation = Conversation()
    if fields.instructions:
        conversation.say("system", [fields.instructions])
    if isinstance(fields.input, str):
        conversation.say("user", [fields.input])
    else:
        for index, item in enumerate(listed(fields.input, "input")):
            with within(f"input[{index}]"):
                _add_item(conversation, item)
    if fields.reasoning.context == "current_turn":
        conversation.forget_earlier_reasoning()
    return conversation.messages


def _add_item(conversation: Conversation, item: Json) -> None:
    match Item.parse(item).type:
        case "message":
            turn = Turn.parse(item)
            if turn.role == "user":
                conversation.say("user", texts_of(turn.content, "content", input_image=_image))
            else:
                conversation.say(turn.role, texts_of(turn.content, "content", refusal=_refusal))
        case "reasoning":
            param = "content" if item.get("content") else "summary"
            conversation.think("\n".join(texts_of(item.get(param) or [], param)))
        case "function_call":
            call = FunctionCall.parse(item)
            conversation.call(call.call_id, call.flat_name, call.arguments)
        case "custom_tool_call":
            custom = CustomCall.parse(item)
            conversation.call(custom.call_id, custom.flat_name, {CUSTOM_FIELD: custom.input})
        case "function_call_output" | "custom_tool_call_output":
            result = CallOutput.parse(item)
            conversation.result(result.call_id, texts_of(result.output, "output", input_image=_image))
        case "item_reference":
            raise RequestError(f"This server cannot look up an item_reference. {STATELESS}", code="unsupported_value")
        case kind:
            raise unsupported("an item", kind)


def _refusal(part: Json) -> str:
    return Refusal.parse(part).refusal


def _image(part: Json) -> Image:
    with as_image("image_url"):
        return Image.of(part.get("image_url"), part.get("detail"))


def _constraint(given: Format) -> Constraint | None:
    if given.type != "json_schema":
        return JsonObject(param="text.format") if given.type == "json_object" else None
    if given.json_schema is None:
        raise RequestError("A json_schema format needs text.format.schema.", "text.format.schema")
    return JsonSchema(json_schema=given.json_schema, strict=given.strict, param="text.format")
