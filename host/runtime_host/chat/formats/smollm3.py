"""What SmolLM3 needs besides its template's tool section. The words were tuned on it with benchmarks/agents.

Given that section alone, it makes a call on every turn: for small talk, and again after each result.
"""

from ..request import Request
from ..turns import Turn
from .catalogue import THINK

THINKING = THINK
"""Its template has one line break after an empty thought, but the model writes two after a real one.

Held to one by a grammar, it makes a call where it meant to answer.
"""
TOOLS_ARE_OPTIONAL = (
    "Tools are optional. If none of them is needed, as for greetings, conversation and general knowledge, "
    "make no tool call and answer the user yourself in plain text."
)


def is_its_template(source: str) -> bool:
    """No other family's template has this variable, and fine-tunes keep it when they change the model's name."""
    return "xml_tools" in source and THINK.open in source


def after_results(request: Request) -> str:
    if request.tool_choice not in ("auto", "none"):
        otherwise = "call the tool that gives the final response"
    elif request.constraint and request.constraint.type.startswith("json"):
        otherwise = "give the answer as JSON"
    else:
        otherwise = "tell me the answer"
    return f"If part of my request is still to do, make the next tool call. Otherwise, {otherwise}."


def with_thought(turn: Turn) -> Turn:
    """The template leaves out past reasoning, so it is written into the text of a turn that makes calls.

    After a call that has no thought, the model writes its answer inside the next thought and never closes that. So a
    short thought stands in where the client has sent none back.
    """
    if "tool_calls" not in turn or "</think>" in turn["content"]:
        return turn
    name = turn["tool_calls"][0]["function"]["name"]
    reasoning = turn.get("reasoning_content") or f"Okay, let's see. I need to call {name} first."
    return turn | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{turn['content']}"}
