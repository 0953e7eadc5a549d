"""The formats that we know. A model's are found from its chat template."""

# DeepSeek spells its markers with full-width bars.
# ruff: noqa: RUF001

import re
from enum import Enum
from typing import NamedTuple

SPACE = r"[ \t\r\n]{0,128}"
"""Bounded, so that a parser never has to look far ahead."""
NAME = r"[\w.:/-]{1,256}"
"""A tool's name."""

QUOTE = '<|"|>'
PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"
OWN_LINES_END, INLINE_END = r"<\/parameter>\n{1,2}", r"<\/parameter>[ \n]{0,8}"
"""Patterns for the end of a value that began on a line of its own, and of one that did not. A tag must follow."""
START, CHANNEL, MESSAGE, END, CONSTRAIN = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
"""The parts of a message in Harmony, the format of gpt-oss."""


class Notation(Enum):
    """How arguments are written. Each value is the text that opens them."""

    JSON = '{"'
    XML = PARAMETER
    """`<parameter=key>`, the value on lines of its own, `</parameter>`. Strings are bare, and other values JSON."""
    GLM = "<arg_key>"
    """A tag around each key and each value. Strings are bare, and other values JSON."""
    DSML = '<｜DSML｜parameter name="'
    """A tag around each value, whose attributes give the key and say whether it is a bare string or JSON."""
    QUOTED = "{"
    """JSON with bare keys, and with unescaped strings between QUOTEs."""
    PYTHON = "("
    """Keyword arguments, whose values are Python or JSON literals."""


class Tags(NamedTuple):
    """The text around one argument, in the notations that give each its own tags."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str


TAGS = {
    Notation.XML: Tags(PARAMETER, ">\n", ">\n", "\n</parameter>"),
    Notation.GLM: Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_key>\n<arg_value>", "</arg_value>"),
    Notation.DSML: Tags(Notation.DSML.value, '" string="true">', '" string="false">', "</｜DSML｜parameter>"),
}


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
    id_after_name: bool = False
    """The id comes straight after the name instead, with no quote."""
    ends_thought: bool = False
    """The model may begin a call without closing its thought."""
    text_after: bool = False
    """The model may write text after its calls."""
    variants: tuple[tuple[str, str], ...] = ()
    """Other ways in which models write a field, as (field, text). Another marker counts only before a tool's name."""

    def head(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def forms(self, field: str) -> list[str]:
        """Every way to write a field, the template's first."""
        return [getattr(self, field), *(text for varied, text in self.variants if varied == field)]

    @property
    def heads(self) -> list[tuple[str, str]]:
        """Every way to write what comes before and after a name. White space after that belongs to the arguments."""
        return [(before, after.rstrip()) for before in self.forms("before_name") for after in self.forms("after_name")]

    @property
    def opening(self) -> str:
        return "" if self.bare else self.marker + self.start

    @property
    def spellings(self) -> str:
        texts = [field for field in self if isinstance(field, str)] + [text for _, text in self.variants]
        return " ".join([*texts, *TAGS.get(self.notation, ()), QUOTE if self.notation is Notation.QUOTED else ""])


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str = ""
    """Between `close` and the answer."""
    label: str = ""
    """Between `open` and the reasoning."""
    before_answer: str = ""
    """The model may put this before its answer. It is no part of the answer."""
    after_answer: tuple[str, ...] = ()
    """The model may end its reply with these. They are no part of the answer."""

    @property
    def opening(self) -> str:
        """All that a model writes before its reasoning."""
        return self.open + (self.label or "\n" * (self.open == "<think>"))

    def left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.open, self.open + self.label.rstrip()))

    @property
    def spellings(self) -> str:
        return " ".join([self.open, self.close, self.gap, self.before_answer, *self.after_answer])


def json_list(marker: str, end: str = "") -> Calls:
    return Calls(marker, '{"name": "', '", "arguments": ', Notation.JSON, "}", ", ", "[", "]" + end)


HERMES = Calls(
    "<tool_call>",
    '\n{"name": "',
    '", "arguments": ',
    Notation.JSON,
    "}\n</tool_call>",
    "\n<tool_call>",
    ends_thought=True,
)
"""Qwen2.5, QwQ, Qwen3, SmolLM3 and Granite 4."""
QWEN_XML = Calls(
    "<tool_call>",
    "\n<function=",
    ">\n",
    Notation.XML,
    "</function>\n</tool_call>",
    "\n<tool_call>",
    ends_thought=True,
    variants=(("marker", ""), ("close", END_FUNCTION)),
)
"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3."""
GEMMA = Calls("<|tool_call>", "call:", "", Notation.QUOTED, "<tool_call|>", "<|tool_call>", ends_thought=True)
LLAMA = Calls(
    "<|python_tag|>",
    '{"name": "',
    '", "parameters": ',
    Notation.JSON,
    "}",
    "; ",
    bare=True,
    variants=(("before_name", '{"type": "function", "name": "'), ("after_name", '", "arguments": '), ("between", "\n")),
)
MISTRAL = json_list("[TOOL_CALLS]")._replace(before_id=', "id": "')
"""Mistral 7B and Nemo."""
MISTRAL_ARGS = Calls("[TOOL_CALLS]", "", "[ARGS]", Notation.JSON, "", "[TOOL_CALLS]", ends_thought=True)
"""Devstral, Ministral 3 and Magistral."""
MISTRAL_CALL_ID = MISTRAL_ARGS._replace(before_id="[CALL_ID]", id_after_name=True)
"""Mistral Small 3.2."""
HARMONY = Calls(" to=", "functions.", f"{CHANNEL}commentary json{MESSAGE}", Notation.JSON, "", f"<|call|>{START}")
"""gpt-oss. Its replies are sequences of messages, which harmony.py reads."""
GRANITE = json_list("<|tool_call|>")._replace(variants=(("marker", "<tool_call>"),))
"""Granite 3."""
PHI = json_list("<|tool_call|>", "<|/tool_call|>")._replace(
    variants=(("marker", "functools"), ("marker", ""), ("after_name", '", "parameters": '), ("end", "]"))
)
"""Phi-4-mini."""
NEMOTRON = json_list("<TOOLCALL>", "</TOOLCALL>")
"""Nemotron Nano v2."""
LFM = Calls("<|tool_call_start|>", "", "", Notation.PYTHON, "", ", ", "[", "]<|tool_call_end|>", text_after=True)
OLMO = Calls("<function_calls>", "", "", Notation.PYTHON, "", "\n", end="</function_calls>")
GLM = Calls("<tool_call>", "", "\n", Notation.GLM, "</tool_call>", "\n<tool_call>", ends_thought=True)
"""GLM-4.5 and later. From 4.7 on they leave out the line breaks."""
DEEPSEEK_V3_1 = Calls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    Notation.JSON,
    "<｜tool▁call▁end｜>",
    "",
    end="<｜tool▁calls▁end｜>",
    ends_thought=True,
)
DEEPSEEK_V3 = DEEPSEEK_V3_1._replace(
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    close="\n```<｜tool▁call▁end｜>",
    between="\n",
)
"""DeepSeek V3, R1 and R1's distills."""
DEEPSEEK_V3_2 = Calls(
    "<｜DSML｜function_calls>",
    '\n<｜DSML｜invoke name="',
    '">\n',
    Notation.DSML,
    "</｜DSML｜invoke>",
    "",
    end="\n</｜DSML｜function_calls>",
    ends_thought=True,
)
DEEPSEEK_V4 = DEEPSEEK_V3_2._replace(marker="<｜DSML｜tool_calls>", end="\n</｜DSML｜tool_calls>")
CALLS = (
    *(HERMES, QWEN_XML, GEMMA, LLAMA, MISTRAL, MISTRAL_ARGS, MISTRAL_CALL_ID, HARMONY, PHI, GRANITE, NEMOTRON),
    *(LFM, OLMO, GLM, DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, DEEPSEEK_V4),
)

DESCRIPTIONS = (
    (("<tool_call>", "<function=", PARAMETER), QWEN_XML),
    (("<tool_call>", "<arg_key>"), GLM),
    (("<tool_call>", "</tool_call>", "arguments"), HERMES),
    (("<|tool_call|>", "JSON list"), GRANITE),
    (("<|tool|>", "<|/tool|>"), PHI),
    (("<TOOLCALL>",), NEMOTRON),
    ((LFM.marker,), LFM),
    (("<|im_start|>", "List of tools: "), LFM),
    (("<functions>", "<function_calls>"), OLMO),
    ((DEEPSEEK_V3.marker, "```json"), DEEPSEEK_V3),
    ((DEEPSEEK_V3_1.marker,), DEEPSEEK_V3_1),
)
"""The words by which a template gives its format away without rendering a call. The first entry that fits wins."""

CHANNELS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END, f"{START}{CHANNEL}final{MESSAGE}")
"""gpt-oss thinks in Harmony's analysis channel, and answers in its final one."""
THINK = Thinking("<think>", "</think>", "\n\n")
THINKING = (
    Thinking("<think>", "</think>", before_answer="<response>", after_answer=("</response>",)),
    *(THINK._replace(gap=gap) for gap in ("\n\n", "\n", "")),
    Thinking("<|channel>", "<channel|>", label="thought\n", after_answer=("<|channel>thought\n", "<channel|>")),
    Thinking("[THINK]", "[/THINK]"),
)


def thinking_of(template: str) -> Thinking | None:
    text = template.replace("\\n", "\n")
    if CHANNELS.open in text:
        return CHANNELS
    for each in THINKING:
        if each.open in text and each.close + each.gap in text and each.before_answer in text:
            return each
    # OLMo 3's template only opens a thought, and DeepSeek R1's first one only cuts past thoughts off.
    return THINK if THINK.open in text or THINK.close in text else None


def calls_of(text: str, name: str, key: str) -> Calls | None:
    """The format of a call in `text` to the tool `name`, whose first argument is `key`."""
    for calls in CALLS:
        own_id = loosely(calls.before_id) + r"\w+" if calls.id_after_name else ""
        before, after = calls.opening + calls.before_name + name, calls.after_name + calls.notation.value + key
        found = re.search(loosely(before) + own_id + loosely(after), text)
        if found and re.search(loosely(calls.end), text[found.end() :]):
            return calls
    return None


def calls_described_in(text: str) -> Calls | None:
    """The format that a template's source, or the tool instructions that it renders, ask for."""
    return next((calls for words, calls in DESCRIPTIONS if all(word in text for word in words)), None)


def exactly(text: str) -> str:
    """A regular expression for `text`, which Python and llguidance read alike."""
    return re.sub(r"[\0-/:-@\[-`{-~]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def loosely(text: str) -> str:
    """The same, with any white space before each word and sign. None may follow, so a match is never extended."""
    return "".join(SPACE + exactly(word) for word in re.findall(r"\w+|\S", text))


def head_pattern(before: str, name: str, after: str) -> str:
    """What the parser takes for a call's head, around the pattern `name`. A grammar keeps it out of plain text."""
    return loosely(before) + SPACE + name + loosely(after)
