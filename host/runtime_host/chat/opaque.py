"""Allowances for an Engine over another runtime, which can do less than the executor."""

from collections.abc import Sequence

from runtime_host.spec import COLDEST, EngineInfo, Sampling

from .checked import RequestError
from .constraints import StructuralTags
from .formats.layout import Layout
from .planning import grammar_need
from .request import Request
from .vocabulary import Vocabulary


def schema_suffices(info: EngineInfo, request: Request) -> bool:
    """Whether an Engine with "schemas", and no other grammars, can hold the reply."""
    simple = request.constraint is not None and not isinstance(request.constraint, StructuralTags)
    callable_tools = request.tools and request.tool_choice != "none"
    only = info.capability("schemas") is True and info.capability("grammars") is not True
    return only and simple and not callable_tools


def check_layout(info: EngineInfo, request: Request, layout: Layout) -> None:
    if layout.in_thought:
        reason = f'{info.capability("grammars")} This prompt opens a thought, so set reasoning_effort to "none".'
        raise RequestError(reason, grammar_need(request), "unsupported_parameter")


def namespace(info: EngineInfo, request: Request, sampling: Sampling) -> str:
    """Without "shared_seeds", only plain greedy requests can use the cache, so the others must not find it."""
    if info.capability("shared_seeds") is True:
        return request.cache_salt
    return f"{_plain(request, sampling) and sampling.temperature < COLDEST} {request.cache_salt}"


def check_prompt(
    info: EngineInfo, request: Request, sampling: Sampling, vocabulary: Vocabulary, tokens: Sequence[int]
) -> None:
    """Without "any_tokens", a prompt must be how its own text is read. A plain chat may also quote control tokens."""
    if (reason := info.capability("any_tokens")) is not True:
        text = vocabulary.tokenizer.decode([*tokens], skip_special_tokens=False)
        checked = not _plain(request, sampling) if request.messages else tokens in request.prompt
        checked = checked or request.suffix is not None or request.add_special_tokens is not None
        if "\0" in text or (checked and vocabulary.encode(text) != tokens):
            raise RequestError(reason, "messages" if request.messages else "prompt", "unsupported_parameter")


def _plain(request: Request, sampling: Sampling) -> bool:
    return not (sampling.penalised or request.constraint or request.ignore_eos)
