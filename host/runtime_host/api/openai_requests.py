"""OpenAI's chat and completion bodies, as the internal request."""

from pydantic import Field

from runtime_host.chat import Alternatives, Checked, Request, RequestError

from .http import Json

SHARED = Request.model_fields.keys() - {"messages", "chat_template_kwargs", "prompt", "echo", "logprobs"}
"""The fields that both routes pass on unchanged."""

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
    "priority": (0,),
    "steering": ([], {}),
    # Other servers' extensions.
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "truncate_prompt_tokens": (),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}
"""Options that would change the reply and cannot be honoured, each with its values that ask for nothing."""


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


def chat_request(body: Json) -> Request:
    chat = ChatFields.parse(body)
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    _refuse(body, {"echo": (False,)})
    return _request(
        body,
        "messages",
        chat_template_kwargs=body.get("chat_template_kwargs"),
        logprobs=chat.top_logprobs if chat.logprobs else None,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
    )


def completion_request(body: Json) -> Request:
    logprobs = body.get("logprobs")
    return _request(body, "prompt", echo=body.get("echo"), logprobs=None if logprobs is False else logprobs)


def _request(body: Json, source: str, **own: object) -> Request:
    _refuse(body, UNSUPPORTED)
    if body.get(source) is None:
        raise RequestError(f"The {source} field is required.", source)
    return Request.parse({name: body[name] for name in (source, *SHARED) if name in body} | own)


def _refuse(body: Json, options: dict[str, tuple[object, ...]]) -> None:
    for name, harmless in options.items():
        if body.get(name) not in (None, *harmless):
            raise RequestError(f"This server does not support {name}. Leave it out.", name, "unsupported_parameter")
