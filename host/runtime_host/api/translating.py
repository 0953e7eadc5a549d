"""What the protocols share on the way in: refusals, turns made from parts, and errors in the caller's own terms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from runtime_host.chat import Checked, Request, RequestError
from runtime_host.chat.images import Image

from .dialects import in_our_names
from .field_aliases import Options, refuse
from .http import Json
from .openai_constraints import constraint_of

PASSED_ON = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "repeat_last_n",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "seed",
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "n_indent",
    "t_max_predict_ms",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "add_special_tokens",
    "reasoning_effort",
    "thinking_token_budget",
    "reasoning_budget_message",
    "include_reasoning",
    "parallel_tool_calls",
    "cache_salt",
    "prompt_cache_key",
    "cache_precision",
    "priority",
    "steering",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
)
"""The fields that mean the same in every protocol."""
CHAT_ONLY: Options = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "input_extra": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
}
"""What only chat and completions can honour."""
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")

Part = TypeVar("Part", bound=str | Image)
Translated = tuple[Request, dict[str, str]]
"""A request, and the body's own names for its fields."""


class Typed(Checked):
    type: str


class Text(Checked):
    text: str


class Conversation:
    """Chat messages. Reasoning, text and calls that follow each other make one assistant turn."""

    def __init__(self) -> None:
        self._turns: list[Json] = []

    @property
    def messages(self) -> list[Json]:
        return [
            turn | {"reasoning_content": "\n".join(turn["thoughts"])} if "thoughts" in turn else turn
            for turn in self._turns
        ]

    def say(self, role: str, parts: Sequence[str | Image]) -> None:
        if role == "assistant":
            self._assistant()["content"] += _parts(parts)
        else:
            self._turns.append({"role": role, "content": _parts(parts)})

    def think(self, text: str) -> None:
        if text:
            self._assistant().setdefault("thoughts", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._assistant()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, parts: Sequence[str | Image]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": _parts(parts)})

    def forget_earlier_reasoning(self) -> None:
        """Drop the reasoning that comes before the user's last message."""
        last_user = max((at for at, message in enumerate(self._turns) if message["role"] == "user"), default=0)
        for message in self._turns[:last_user]:
            message.pop("thoughts", None)

    def _assistant(self) -> Json:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._turns.append({"role": "assistant", "content": [], "tool_calls": []})
        return self._turns[-1]


def _parts(parts: Sequence[str | Image]) -> list[Json]:
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    return [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True) if part]


@contextmanager
def as_image(param: str) -> Iterator[None]:
    """Around the making of an Image."""
    try:
        yield
    except ValueError as error:
        raise RequestError(f"Invalid {param}: {error}.", param, "invalid_image") from None


def passed_on(body: Json) -> tuple[Json, dict[str, str]]:
    """The fields that Responses and Messages take as chat does, and the caller's names for them."""
    fields, names = in_our_names(body)
    with renamed(names):
        refuse(fields, CHAT_ONLY, "Ask /v1/chat/completions or /v1/completions for it.")
    if other := constraint_of(body):
        message = f"This route does not take {other.param}. Use its own format field, or /v1/chat/completions."
        raise RequestError(message, other.param, "unsupported_parameter")
    return {name: fields[name] for name in PASSED_ON if name in fields}, names


def check_direct(tool: Json) -> None:
    """The hosted APIs can keep a tool for code that the model runs, and no code runs here."""
    if isinstance(callers := tool.get("allowed_callers"), list) and "direct" not in callers:
        raise RequestError("Invalid allowed_callers: it must include 'direct'.", "allowed_callers", "unsupported_value")


def unsupported(what: str, kind: str, advice: str = "") -> RequestError:
    message = f"Invalid type: {what} of type {kind[:40]!r} is not supported. {advice}".rstrip()
    return RequestError(message, "type", "unsupported_value")


def listed(content: object, param: str) -> list[Any]:
    """A string stands for one part of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"Invalid {param}: it should be a string or a list.", param)
    return content


def texts_of(content: object, param: str, **readers: Callable[[Json], Part | list[Part]]) -> list[str | Part]:
    """`readers` give the texts or images for parts of further types."""
    texts: list[str | Part] = []
    for index, part in enumerate(listed(content, param)):
        with within(f"{param}[{index}]"):
            if (kind := Typed.parse(part).type) in TEXT_TYPES:
                texts.append(Text.parse(part).text)
            elif kind in readers:
                texts += read if isinstance(read := readers[kind](part), list) else [read]
            else:
                raise unsupported("content", kind)
    return texts


def _rename(error: RequestError, param: str) -> None:
    message = str(error).replace(f"Invalid {error.param}:", f"Invalid {param}:", 1)
    error.args = (message.replace(f"does not support {error.param}.", f"does not support {param}.", 1),)
    error.param = param


@contextmanager
def within(path: str) -> Iterator[None]:
    """Errors are about the part of the body at `path`."""
    try:
        yield
    except RequestError as error:
        _rename(error, f"{path}.{error.param}" if error.param else path)
        raise


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Errors name the internal request's fields, and `names` has the protocol's own paths for them."""
    try:
        yield
    except RequestError as error:
        param = error.param or ""
        if known := [name for name in names if f"{param}.".startswith((f"{name}.", f"{name}["))]:
            name = max(known, key=len)
            _rename(error, names[name] + param.removeprefix(name))
        raise
