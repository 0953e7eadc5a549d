"""Harmony, the format of gpt-oss: a reply is a sequence of messages, whose headers name a channel and a recipient."""

import re
from typing import NamedTuple

from .argument_rules import argument_rule
from .catalogue import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, NAME, START, exactly
from .lark import ANY, Lark, either
from .layout import Layout
from .markers import Markers

SPELLINGS = " ".join([START, CHANNEL, MESSAGE, END, CONSTRAIN])
CHANNEL_NAME, RECIPIENT = re.compile(rf"{re.escape(CHANNEL)}(\w+)"), re.compile(rf" to=(?!assistant)({NAME})")


class Header(NamedTuple):
    is_reasoning: bool
    function: str | None = None


def header_pattern(markers: Markers) -> str:
    """The prompt has started the first message."""
    start, channel, message = (exactly(markers.mark(part)) for part in (START, CHANNEL, MESSAGE))
    return f"(?:{start})?(?:{channel}| to=).{{1,512}}?{message}"


def read_header(text: str) -> Header:
    """The last channel counts, since the model may name another first.

    A message to a built-in tool, such as python, is reasoning: no such tool is served, and it is no answer.
    """
    if recipient := RECIPIENT.search(text):
        name = recipient[1].removeprefix(HARMONY.before_name)
        return Header(True, name if name != recipient[1] else None)
    return Header(CHANNEL_NAME.findall(text)[-1:] == ["analysis"])


def messages_rule(lark: Lark, layout: Layout, answer: str) -> str:
    """Analysis and commentary, then the rule `answer` in the final channel, or one call."""
    text, may_speak = lark.terminal(ANY), not (layout.must_call or layout.constraint)
    channel, message = lark.text(CHANNEL), lark.text(MESSAGE)
    body = f"{lark.through(END)} {lark.text(START)}"
    aside = f'({channel} ("commentary" | "analysis"))?'
    stray = f'({channel} "commentary" " to=assistant"?)?'
    content_type = f'(" "? {lark.text(CONSTRAIN)}? /json|code/)?'
    bodies = [f'{stray} {channel} "analysis" {message} {body}']
    endings = [] if layout.must_call else [f'{stray} {channel} "final" {content_type} {message} {answer}']
    if may_speak:
        bodies.append(f'{channel} "commentary" {message} {body}')
        endings.append(f'{channel} "commentary" {message} {text}')
    before_arguments = lark.rule(f"{aside} {content_type} {message}")
    calls = [
        f"{lark.text(HARMONY.opening + HARMONY.before_name + tool.name)} {before_arguments} "
        + argument_rule(lark, HARMONY, tool, layout.schemas[tool.name])
        for tool in layout.tools
    ]
    if calls:
        endings.append(f"{aside} {either(calls)}")
    messages = lark.rule(f"{either(bodies)}* {either(endings)}")
    if layout.thinking:
        return f"{body} {messages}" if layout.in_thought else messages
    if layout.must_call:
        return f"{body} {messages}"
    return either([answer, f"{body} {messages}"]) if may_speak else answer
