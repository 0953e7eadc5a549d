"""The words that teach tool use to a model whose chat template says nothing about it.

They were tuned on SmolLM2-1.7B-Instruct with benchmarks/agents. A small model's choice between a call and an answer
moves a long way with small changes to them, so measure any edit.
"""

import json
from typing import Any

from ..constraints import JsonSchema
from ..request import NamedTool, Request
from .catalogue import Calls, json_list
from .writing import write_calls

TAUGHT_LIST = json_list("<tool_call>", "</tool_call>")
"""For a model that has no format. SmolLM2 was trained on this one, and larger models follow any."""

INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

If one of the tools does what the user asks, call it, in this format and with no other text:
{format}
If none of the tools is relevant, do not call any: answer the user yourself.

Examples where no tool is relevant:
User: Hi there!
Assistant: Hello! How can I help?
User: Who painted the Mona Lisa?
Assistant: Leonardo da Vinci painted it.
User: I baked bread today.
Assistant: That sounds lovely!
User: What is the largest ocean?
Assistant: The Pacific is the largest ocean.
User: What is the capital of Peru?
Assistant: The capital of Peru is Lima.
User: Who wrote Don Quixote?
Assistant: Don Quixote was written by Cervantes.
User: Thank you, bye.
Assistant: You're welcome!
User: How many days are in a week?
Assistant: There are seven.

There are no other tools. Answer questions of general knowledge yourself."""
"""The examples are not turns of the conversation, or the model would take them for what this user had said."""


def instructions(tools: list[dict[str, Any]], calls: Calls) -> str:
    return INSTRUCTIONS.format(
        tools=json.dumps(tools, ensure_ascii=False),
        format=write_calls(calls, [{"name": "tool_name", "arguments": {"parameter": "value"}}]),
    )


def result_text(name: str | None, content: str) -> str:
    """There are no tags around it, because a small model would begin its answer by copying them."""
    return f"{f'The tool {name}' if name else 'A tool'} returned:\n{content}"


def after_results(request: Request) -> str:
    """What to do next. Without this, a small model repeats its call until the client gives up."""
    if isinstance(request.tool_choice, NamedTool):
        return "Use this result in your call."
    if request.tool_choice == "required":  # So agent frameworks ask for a typed answer, as the arguments of a tool.
        return "Unless a step remains, call the tool that gives the final response, with this result."
    if isinstance(request.constraint, JsonSchema):
        is_object = request.constraint.json_schema.get("type") == "object"
        return (
            f"Unless a step remains, {_json_answer(request.constraint)}" + '\nYour reply must begin with {"' * is_object
        )
    if request.constraint:
        return "Give me the answer, unless my request has a further step."
    return "Tell me the answer in a sentence or more, unless my request has a further step."


def answer_format(request: Request) -> str | None:
    """For a request that has both tools and a response schema.

    The grammar then allows only a call or JSON. A model that was about to answer in prose would call a tool instead.
    """
    if isinstance(request.constraint, JsonSchema) and request.tool_choice == "auto":
        return f"When no tool call is needed, {_json_answer(request.constraint)}"
    return None


def _json_answer(constraint: JsonSchema) -> str:
    kind = "a JSON object" if constraint.json_schema.get("type") == "object" else "JSON"
    return f"write the answer as {kind} with this schema: {json.dumps(constraint.json_schema, ensure_ascii=False)}"
