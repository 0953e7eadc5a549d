"""The request that every protocol becomes, with the checks that need no model."""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from runtime_host.scheduler.priority import LEVELS, MOST_PRIORITY
from runtime_host.spec import MOST_ALTERNATIVES, Encoding

from .checked import Checked, RequestError, parse_json
from .constraints import Constraint, StructuralTags
from .images import MOST_IMAGES, Image

MOST_CHOICES = 128
MOST_MESSAGES = 10_000
MOST_STOPS = 32
MOST_TOOLS = 1024
LONGEST_STOP = 256
MAX_BAD_WORDS = 1024
MAX_BIASED_TEXTS = 1024
RANDOM_SEEDS = (-1, 2**32 - 1)
"""vLLM and llama.cpp take these as a request for a fresh seed."""
BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with such a part. It changes every turn, and would defeat the prefix cache."""

Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def _bias(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Pydantic's own error would name a member of the union as if it were a field."""
    try:
        return validate(given)
    except ValidationError:
        raise ValueError("it should be a number from -100 to 100, or false") from None


Bias = Annotated[Annotated[float, Field(ge=-100, le=100)] | Literal[False], WrapValidator(_bias)]
"""False bans the token."""


def _level(priority: object) -> object:
    if isinstance(priority, str) and priority not in LEVELS:
        raise ValueError(f"it should be an integer, or one of {', '.join(LEVELS)}")
    return LEVELS[priority] if isinstance(priority, str) else priority


Priority = Annotated[
    int,
    Field(ge=-MOST_PRIORITY, le=MOST_PRIORITY),
    BeforeValidator(_level, json_schema_input_type=int | Literal["background", "normal", "interactive"]),
]
"""The higher goes first."""


class Tool(Checked):
    name: str = Field(pattern=r"^[\w.:/-]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    """A JSON schema of the arguments. None is a function that takes none."""
    strict: bool = False
    """Refuse a schema that cannot be enforced in full, rather than enforce what can be."""


class NamedTool(Checked):
    name: str


class Function(Checked):
    name: str
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_templates_expect(cls, arguments: Any) -> Any:
        """Always a mapping. Arguments that are cut off, or are no object, are kept as one value."""
        with suppress(TypeError, ValueError):
            arguments = parse_json(arguments.strip().encode() or b"{}") if isinstance(arguments, str) else arguments
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class ToolCall(Checked):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    images: SkipJsonSchema[list[InstanceOf[Image]]] = Field(default=[], exclude=True)
    """Those among the parts of its content, which has their marks."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        role, content = fields.get("role"), fields.get("content")
        parts = [*map(_part, content)] if isinstance(content, list) else []
        if (images := [part for part in parts if isinstance(part, Image)]) and role not in ("user", "tool"):
            raise ValueError("only a user's message or a tool's result may have images")
        if isinstance(content, list):
            content = _joined([part for part in parts if role != "system" or not str(part).startswith(BILLING_HEADER)])
        if content is None and role == "assistant":
            content = fields.get("refusal") or ""
        if fields.get("audio"):
            raise ValueError("audio is not supported")
        if call := fields.get("function_call"):
            if fields.get("tool_calls"):
                raise ValueError("give either function_call or tool_calls, not both")
            fields = {**fields, "tool_calls": [{"function": call}]}
        if role == "function":
            fields, content = {**fields, "role": "tool"}, "" if content is None else content
        if fields.get("tool_calls") and role != "assistant":
            raise ValueError("only an assistant's message may have tool_calls")
        if isinstance(reasoning := fields.get("reasoning"), str) and not fields.get("reasoning_content"):
            fields = {**fields, "reasoning_content": reasoning}
        return {**fields, "content": content, "images": images, "tool_calls": fields.get("tool_calls") or None}


def _joined(parts: list[str | Image]) -> str:
    """Each text starts a line, unless it follows an image."""
    runs = groupby(parts, lambda part: part.mark if isinstance(part, Image) else "")
    return "".join(mark or "\n".join(map(str, run)) for mark, run in runs)


def _part(part: object) -> str | Image:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image", "image": Image() as image}:
            return image
        case {"type": "image_url", "image_url": {"url": given, **rest}}:
            return Image.of(given, rest.get("detail"))
        case {"type": "image_url" | "image" as kind, **rest}:
            return Image.of(rest.get(kind), rest.get("detail"))
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"content may be text or images, and not of type {kind[:40]!r}")
    raise ValueError('each part of the content should be {"type": "text", "text": "..."}')


def _bias_table(given: Any) -> Any:
    """From OpenAI's object, whose keys spell ids, or from llama.cpp's pairs. Any other string is a text."""
    if isinstance(given, dict):
        return {int(key) if re.fullmatch(r"-?[0-9]{1,20}", str(key)) else key: bias for key, bias in given.items()}
    if not isinstance(given, list):
        return given
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in given):
        raise ValueError("each item should be a pair of a token id or a text, and its bias")
    if any(bias != table[key] for table in [dict(given)] for key, bias in given):
        raise ValueError("it gives one token two different biases")
    return dict(given)


class ContextFile(Checked):
    filename: str = "file"
    text: str


@dataclass(frozen=True)
class Occasion:
    """What chance and the clock add to a request. Its receipt records both."""

    seed: int
    """For a request that has none of its own."""
    time: datetime
    """For a template that prints the date."""

    @classmethod
    def now(cls) -> Self:
        return cls(secrets.randbits(63), datetime.now().astimezone())


class ProfileReference(Checked):
    id: str
    revision: int = 1
    content_hash: str = Field(alias="contentHash")


class Request(Checked):
    """A conversation, or prompts to continue. A sampling field left as None takes the model's default."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field([], min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool | None = None
    """Whether the reply goes on from a final assistant message. None leaves that to `continues`."""
    add_generation_prompt: bool | None = None
    """Whether the prompt ends by opening the assistant's turn. None opens one unless the reply `continues`."""
    prompt: list[str | TokenIds] = Field([], max_length=MOST_CHOICES)
    suffix: str | None = None
    """If not None, the reply fills in the middle between each prompt and this."""
    input_extra: list[ContextFile] = Field([], fail_fast=True)
    """Other files, which a prompt with a `suffix` shows first."""
    add_special_tokens: bool | None = None
    """Whether the tokenizer adds its BOS to a text. By default it does for a prompt, and not for a chat."""
    echo: bool = False
    candidates: list[TokenIds] = Field([])
    """For each prompt, tokens whose logits its Writer gets as the alternatives of its one token. See `decisions`."""

    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    constraint: Constraint | None = None
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z_]{1,32}$")
    """The level "none" switches thinking off. Any other switches it on, and reaches the template."""
    thinking_token_budget: int | None = Field(None, ge=0)
    """The most tokens between a thought's markers. Once they are spent, the thought is closed."""
    reasoning_budget_message: str = Field("", max_length=1024)
    """Ends a thought whose budget is spent."""
    include_reasoning: bool = True

    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    stop: list[Annotated[str, Field(max_length=LONGEST_STOP)]] = Field([], max_length=MOST_STOPS, fail_fast=True)
    stop_token_ids: TokenIds = Field([])
    min_tokens: int = Field(0, ge=0)
    """No end token, stop token or stop string ends a reply within so many tokens."""
    ignore_eos: bool = False
    n_indent: int = Field(0, ge=0)
    """The reply ends at a new line that is indented by less."""
    t_max_predict_ms: int = Field(0, ge=0, le=10**12)
    """Unless 0, the reply ends at the first line break that comes so long after its first token."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Alternatives | None = None
    """If not None, report each token's logprob and this many of the likeliest tokens."""
    cache_salt: str = Field("", max_length=1024)
    tenant: str = ""
    """Whose request it is. Tenants share no cached state, whatever their salts. No body can set it."""
    prompt_cache_key: str = Field("", max_length=1024)
    """A hint, which under a lock stands in for a missing `cache_salt`."""
    cache_precision: Encoding = "lossless"
    steering: str | ProfileReference = "inherit"
    """A profile's name, or "inherit" for the model's default. None means "off"."""
    priority: Priority = 0
    occasion: Occasion = Field(default_factory=Occasion.now)

    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1)
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repeat_last_n: int | None = Field(None, ge=0)
    """The penalties count only so many of the latest tokens."""
    logit_bias: Annotated[
        dict[int | str, Bias],
        Field(fail_fast=True),
        BeforeValidator(_bias_table, json_schema_input_type=dict[str, Bias] | list[tuple[int | str, Bias]]),
    ] = Field({})
    """By token id, or by a text for each of its tokens."""
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=LONGEST_STOP)]] = Field(
        [], max_length=MAX_BAD_WORDS, fail_fast=True
    )
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_random_seed(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and type(fields.get("seed")) is int and fields["seed"] in RANDOM_SEEDS:
            return {name: value for name, value in fields.items() if name != "seed"}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _drop_usual_special_tokens(cls, fields: Any) -> Any:
        """Its default depends on the kind of request, and a lock must see that a client only repeats it."""
        if isinstance(fields, dict) and fields.get("add_special_tokens") is (fields.get("prompt") is not None):
            return {name: value for name, value in fields.items() if name != "add_special_tokens"}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _null_is_off(cls, fields: Any) -> Any:
        return (
            {**fields, "steering": "off"} if isinstance(fields, dict) and fields.get("steering", "") is None else fields
        )

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        def is_one(value: object) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))

        if is_one(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_one, prompt)):
            return prompt
        raise ValueError("it should be a string, a list of token ids, or a list of either")

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    @property
    def continues(self) -> bool:
        """Whether the reply goes on from the last message, in place of starting a turn.

        A request for a call or a constrained answer starts a turn by default. Agent frameworks send one after the
        assistant's finished answer, to get that answer again as JSON.
        """
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "assistant" or last.tool_calls or self.continue_final_message is False:
            return False
        if self.add_generation_prompt is not None and not self.continue_final_message:
            return False  # As in vLLM, either value alone closes the last message.
        return self.constraint is None and self.tool_choice in ("auto", "none")

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(message, "add_generation_prompt")
        if self.continue_final_message and not self.continues:
            message = (
                "continue_final_message needs a last message from the assistant that has no tool calls, "
                "and cannot be combined with a response format or a forced tool call."
            )
            raise RequestError(message, "continue_final_message")
        return self

    @model_validator(mode="after")
    def _bound_counts(self) -> Self:
        if len(self.images) > MOST_IMAGES:
            raise RequestError(f"A request may have at most {MOST_IMAGES} images.", "messages")
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise RequestError(f"The number of prompts times n may be at most {MOST_CHOICES}.", "n")
        texts = [key for key in self.logit_bias if isinstance(key, str)]
        if len(texts) > MAX_BIASED_TEXTS or any(len(text) > LONGEST_STOP for text in texts):
            message = f"logit_bias may have at most {MAX_BIASED_TEXTS} texts, of {LONGEST_STOP} characters each."
            raise RequestError(message, "logit_bias")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens may be at most max_tokens, which is {self.max_tokens}.", "min_tokens")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.allowed_token_ids and (self.constraint or (self.tools and self.tool_choice != "none")):
            message = "allowed_token_ids cannot be combined with tools or a response format."
            raise RequestError(message, "allowed_token_ids")
        if self.prompt and self.thinking_token_budget is not None:
            message = "A completion takes no thinking_token_budget. Send messages instead."
            raise RequestError(message, "thinking_token_budget")
        if self.suffix is None:
            if self.input_extra:
                raise RequestError("input_extra needs a suffix.", "input_extra")
        elif self.messages or self.echo or not all(isinstance(prompt, str) for prompt in self.prompt):
            raise RequestError("A suffix needs a completion whose prompt is text, and is not echoed.", "suffix")
        return self

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names, choice = {tool.name for tool in self.tools}, self.tool_choice
        if len(names) < len(self.tools):
            raise RequestError("Each of the tools needs a name of its own.", "tools")
        if isinstance(choice, NamedTool) and choice.name not in names:
            raise RequestError(f"tool_choice names {choice.name[:200]!r}, which is not among the tools.", "tool_choice")
        if choice == "required" and not names:
            raise RequestError("A tool_choice of required needs tools.", "tool_choice")
        if names and isinstance(self.constraint, StructuralTags):
            raise RequestError("Structural tags cannot be combined with tools.", "tools")
        for name in ("tools", "reasoning_effort") if self.prompt else ():
            if getattr(self, name):
                raise RequestError(f"A completion takes no {name}. Send messages instead.", name)
        return self
