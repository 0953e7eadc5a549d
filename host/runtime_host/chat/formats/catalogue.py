"""The formats that we know. A model's are found from its chat template."""

import re
from enum import Enum
from typing import NamedTuple

SPACE = r"[ \t\r\n]{0,32}"
"""Bounded, so that a parser never has to look far ahead."""

QUOTE = '<|"|>'
PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>\n", "</function>"


class Notation(Enum):
    """How arguments are written. Each value is the text that opens them."""

    JSON = '{"'
    XML = PARAMETER
    """`<parameter=key>`, the value on lines of its own, `</parameter>`. Strings are bare, and other values JSON."""
    QUOTED = "{"
    """JSON with bare keys, and with unescaped strings between QUOTEs."""


class Calls(NamedTuple):
    """A reply's calls are `marker + start`, then each call with `between` after all but the last, then `end`."""

    marker: str
    before_name: str
    after_name: str
    notation: Notation
    close: str
    between: str
    start: str = ""
    end: str = ""
    bare: bool = False
    """The marker may be left out, so a call is known only by opening the answer with a tool's name."""
    before_id: str = ""
    """If not empty, this, an id of nine letters and digits, and a quote may come before `close`."""

    def head(self, name: str) -> str:
        return self.before_name + name + self.after_name

    @property
    def opening(self) -> str:
        return "" if self.bare else self.marker + self.start

    @property
    def spellings(self) -> str:
        return " ".join([self.marker, self.after_name, self.close, QUOTE if self.notation is Notation.QUOTED else ""])


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str = ""
    """Between `close` and the answer."""
    label: str = ""
    """Between `open` and the reasoning."""

    def left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.open, self.open + self.label.rstrip()))


HERMES = Calls("<tool_call>", '\n{"name": "', '", "arguments": ', Notation.JSON, "}\n</tool_call>", "\n<tool_call>")
"""Qwen3 and SmolLM3."""
TAUGHT = HERMES._replace(between=HERMES.marker)
"""For a model that has no format. Were a line break to promise another call, a small one would call without end."""
QWEN_XML = Calls("<tool_call>", "\n<function=", ">\n", Notation.XML, "</function>\n</tool_call>", "\n<tool_call>")
GEMMA = Calls("<|tool_call>", "call:", "", Notation.QUOTED, "<tool_call|>", "<|tool_call>")
LLAMA = Calls("<|python_tag|>", '{"name": "', '", "parameters": ', Notation.JSON, "}", "; ", bare=True)
MISTRAL = Calls(
    "[TOOL_CALLS]", '{"name": "', '", "arguments": ', Notation.JSON, "}", ", ", "[", "]", before_id=', "id": "'
)
CALLS = (HERMES, QWEN_XML, GEMMA, LLAMA, MISTRAL)

THINKING = (
    *(Thinking("<think>", "</think>", gap) for gap in ("\n\n", "\n", "")),
    Thinking("<|channel>", "<channel|>", label="thought\n"),
)


def thinking_of(template: str) -> Thinking | None:
    text = template.replace("\\n", "\n")
    return next((each for each in THINKING if each.open in text and each.close + each.gap in text), None)


def calls_of(text: str, name: str, key: str) -> Calls | None:
    """The format of a call in `text` to the tool `name`, whose first argument is `key`."""
    for calls in CALLS:
        if re.search(loosely(calls.opening + calls.head(name) + calls.notation.value + key), text):
            return calls
    return None


def exactly(text: str) -> str:
    """A regular expression for `text`, which Python and llguidance read alike."""
    return re.sub(r"[\0-/:-@\[-`{-~]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def loosely(text: str) -> str:
    """The same, with any white space before each word and sign. None may follow, so a match is never extended."""
    return "".join(SPACE + exactly(word) for word in re.findall(r"\w+|\S", text))
