"""Work out what a request's reply may hold."""

import json
from functools import lru_cache

from .constraints import StructuralTags
from .formats import harmony
from .formats.catalogue import CHANNELS, START, Thinking
from .formats.layout import Layout
from .formats.markers import Markers
from .formats.shapes import arguments_schema
from .keywords import Schema
from .request import Message, NamedTool, Request, Tool
from .template import Template
from .vocabulary import Vocabulary


def plan_reply(request: Request, template: Template | None, prompt: str, vocabulary: Vocabulary) -> Layout | None:
    """None for plain text, which needs no parser and no grammar. A completion has no `template`."""
    thinking = template.thinking if template else None
    channels = thinking == CHANNELS
    resumed = thinking and request.continues and _stops_in_thought(request.messages[-1], thinking)
    answering = request.continues and request.messages[-1].content and not resumed
    if thinking and (answering or prompt.rstrip().endswith((thinking.close, thinking.close + thinking.gap))):
        thinking = None
    calls = template.calls if template and request.tools else None
    constraint, choice = request.constraint, request.tool_choice
    if not (thinking or calls or constraint):
        return None
    spellings = [calls.spellings] if calls else []
    spellings += [harmony.SPELLINGS] if channels else [thinking.spellings] if thinking else []
    if isinstance(constraint, StructuralTags):
        spellings += [structure.begin + structure.end for structure in constraint.structures]
    named = choice.name if isinstance(choice, NamedTool) else None
    tools = [tool for tool in request.tools if choice != "none" and named in (None, tool.name)]
    if thinking and channels and tools:  # The next message may be a call, so its channel is left to the model.
        thinking = thinking._replace(gap=START)
    return Layout(
        Markers(vocabulary.tags, " ".join(spellings)),
        thinking,
        in_thought=bool(thinking and (resumed or thinking.left_open(prompt))),
        resumed=bool(resumed),
        calls=calls,
        tools=tools,
        must_call=choice not in ("auto", "none"),
        many_calls=request.parallel_tool_calls and not named,
        constraint=constraint,
        schemas=_schemas(json.dumps([*map(vars, tools)])),
        channels=channels,
    )


@lru_cache(maxsize=32)
def _schemas(tools_json: str) -> dict[str, Schema]:
    """An agent sends the same tools with every turn, and may send more than the cache of single schemas holds."""
    return {tool["name"]: arguments_schema(Tool.model_construct(**tool)) for tool in json.loads(tools_json)}


def _stops_in_thought(message: Message, thinking: Thinking) -> bool:
    """A client may send the start of a thought as reasoning, or as content that spells the marker."""
    if not message.content:
        return bool(message.reasoning_content)
    return message.content.lstrip().startswith(thinking.open) and thinking.close not in message.content


def grammar_need(request: Request) -> str | None:
    """The field that cannot be honoured without a grammar, if there is one."""
    if request.constraint:
        return request.constraint.param
    if not request.tools or request.tool_choice == "none":
        return None
    if request.tool_choice != "auto":
        return "tool_choice"
    if not request.parallel_tool_calls:
        return "parallel_tool_calls"
    return "tools" if any(tool.strict for tool in request.tools) else None
