"""What the protocols share on the way in: refusals, turns made from parts, and errors in the caller's own terms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from runtime_host.chat import Checked, RequestError
from runtime_host.chat.images import Image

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
    "logit_bias",
    "seed",
    "ignore_eos",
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
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
    # Other servers' extensions.
    "chat_template": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "truncate_prompt_tokens": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "use_beam_search": (False,),
    "typical_p": (1,),
}
"""Options that would change the reply and cannot be honoured, each with its values that ask for nothing."""
TIERS = {"flex": "background", "priority": "interactive"}
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")

Part = TypeVar("Part", bound=str | Image)


class Typed(Checked):
    type: str


class Text(Checked):
    text: str


class Conversation:
    """Chat messages. Reasoning, text and calls that follow each other make one assistant turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, parts: Sequence[str | Image]) -> None:
        if role == "assistant":
            self._assistant()["content"] += _parts(parts)
        else:
            self.messages.append({"role": role, "content": _parts(parts)})

    def think(self, text: str) -> None:
        if text:
            turn = self._assistant()
            turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), text]))

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._assistant()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, parts: Sequence[str | Image]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(parts)})

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]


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


def passed_on(body: Json) -> Json:
    refuse(body, UNSUPPORTED | {"n": (1,)})
    if other := constraint_of(body):
        message = f"This route does not take {other.param}. Use its own format field, or /v1/chat/completions."
        raise RequestError(message, other.param, "unsupported_parameter")
    return {name: body[name] for name in PASSED_ON if name in body} | tiered(body)


def tiered(body: Json) -> Json:
    """The priority that `service_tier` asks for, unless the body has its own."""
    level = TIERS.get(str(body.get("service_tier")))
    return {"priority": level} if level and body.get("priority") is None else {}


def refuse(body: Json, options: Mapping[str, tuple[object, ...]], advice: str = "Leave it out.") -> None:
    """`options` cannot be honoured. Each is given with its values that ask for nothing."""
    for name, harmless in options.items():
        if body.get(name) not in (None, *harmless):
            raise RequestError(f"This server does not support {name}. {advice}", name, "unsupported_parameter")


def unsupported(what: str, kind: str) -> RequestError:
    return RequestError(f"Invalid type: {what} of type {kind[:40]!r} is not supported.", "type", "unsupported_value")


def listed(content: object, param: str) -> list[Any]:
    """A string stands for one part of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"Invalid {param}: it should be a string or a list.", param)
    return content


def texts_of(content: object, param: str, **readers: Callable[[Json], Part]) -> list[str | Part]:
    """`readers` give the text or image for parts of further types."""
    texts: list[str | Part] = []
    for index, part in enumerate(listed(content, param)):
        with within(f"{param}[{index}]"):
            if (kind := Typed.parse(part).type) in TEXT_TYPES:
                texts.append(Text.parse(part).text)
            elif kind in readers:
                texts.append(readers[kind](part))
            else:
                raise unsupported("content", kind)
    return texts


def _rename(error: RequestError, param: str) -> None:
    error.args = (str(error).replace(f"Invalid {error.param}:", f"Invalid {param}:", 1),)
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
