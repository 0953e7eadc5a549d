"""Models of each family of tool-call formats: a template, and a small tokenizer with the control tokens it writes."""

import json
import re

import pytest

from runtime_host.chat import Request
from runtime_host.chat.formats.grammar import reply_grammar
from runtime_host.chat.planning import plan_reply
from runtime_host.chat.template import Template
from runtime_host.chat.vocabulary import Vocabulary, load_tokenizer
from runtime_host.chat.writer import Prompt, Writer
from runtime_host.spec import Generation, Sampling

from .servers import SHARED_DATA
from .text_models import END, TEMPLATE, save_text_model, user

CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
TAG = re.compile(r"</?(?:think|tool_call|tool_response)>")
WEATHER = {
    "name": "weather",
    "description": "Größe <5 & 'x'",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def own_template(call, calls="{}", between="", thought="", opening="", macros=""):
    """`call` renders the function `f`, and `thought` the reasoning `r`."""
    loop = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
    loop += f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    return (
        f"{macros}{{% if tools %}}<|start|>tools {{{{ tools | tojson }}}}<|end|>{{% endif %}}"
        "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}"
        f"{{% set r = m.reasoning_content %}}{{% if r %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls.replace('{}', loop)}{{% endif %}}<|end|>{{% endfor %}}"
        f"<|start|>assistant{{{{ '\\n' }}}}{opening}"
    )


THOUGHT = "<think>\n{{ r }}\n</think>\n\n"
QUOTED = (
    '{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ k }}:{{ q(x) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
OWN = {
    "hermes": own_template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="{{ '\\n' }}", thought=THOUGHT),
    "xml": own_template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between="{{ '\\n' }}",
        thought=THOUGHT,
        opening="<think>{{ '\\n' }}",
    ),
    "quoted": own_template(
        "<|tool_call>call:{{ f.name }}{{ q(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ r }}\n<channel|>",
        macros=QUOTED,
    ),
    "bare": own_template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', between="; "),
    "listed": own_template("{{ f | tojson }}", "[TOOL_CALLS][{}]", ", "),
    "strings": own_template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ "" + f.arguments }}}\n</tool_call>',
        between="{{ '\\n' }}",
    ),
    "generic": TEMPLATE,
}
PUBLISHED = {
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "gemma4": "google-gemma-4-31B-it",
    "llama3": "meta-llama-Llama-3.2-3B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
}
TWINS = dict(zip(PUBLISHED, ["hermes", "xml", "quoted", "bare", "listed", "hermes"], strict=True))
"""Each published template's format, as one of our own writes it."""
NAMES = [*OWN, *PUBLISHED]


def template_source(name):
    if name in OWN:
        return OWN[name]
    file = SHARED_DATA / "templates" / f"{PUBLISHED[name]}.jinja"
    if not file.exists():
        pytest.skip("the published templates are not beside the repository")
    return file.read_text("utf-8")


def calling(*calls, content="", **fields):
    """An assistant's turn with these (name, arguments) calls, and then their results."""
    listed = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"} for call in listed]
    return [{"role": "assistant", "content": content, "tool_calls": listed, **fields}, *results]


def said(choice):
    return choice.reasoning, choice.text, [(call.name, json.loads(call.arguments)) for call in choice.calls]


class Family:
    """The text path of a model, with no worker. Without `tokens`, its markers are plain text."""

    def __init__(self, folder, name, tokens=True):
        self.name, self.source = name, template_source(name)
        known = self.source + "<tool_call></tool_call>" * (name == "smollm3")
        special = sorted({*CONTROL.findall(self.source), "<|python_tag|>"}) if tokens else ()
        added = sorted(set(TAG.findall(known))) if tokens else ()
        self.tokenizer = load_tokenizer(save_text_model(folder, template=self.source, special=special, added=added))
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer)
        self.template = Template(self.tokenizer, self.source)

    def request(self, **fields):
        return Request.parse({"messages": user("hi"), "tools": [WEATHER]} | fields)

    def prompt(self, **fields):
        return self.template.controls.mend(self.template.render(self.request(**fields)))

    def ids(self, **fields):
        return self.template.controls.encode(self.template.render(self.request(**fields)))

    def layout(self, **fields):
        return plan_reply(self.request(**fields), self.template, self.prompt(**fields), self.vocabulary)

    def grammar(self, **fields):
        return reply_grammar(self.layout(**fields))

    def writer(self, layout, stops=()):
        generation = Generation(max_tokens=9999, sampling=Sampling(), sampling_seed=0, stop_tokens=frozenset({END}))
        return Writer(0, Prompt([]), generation, stops, self.vocabulary, layout)

    def read(self, reply, finish="stop", **fields):
        """The whole Choice, for a text or for tokens."""
        writer = self.writer(self.layout(**fields), fields.get("stop", ()))
        tokens = self.vocabulary.encode(reply) if isinstance(reply, str) else reply
        writer.write([(token, None, ()) for token in tokens], finish)
        return writer.take(merged=True)[0]

    def reply(self, *calls, content="", reasoning="", **fields):
        """What the model would write after the prompt for `fields`, taken from how its template renders the past."""
        opened = self.layout(**fields).in_thought
        thought = ""
        if thinking := self.layout(**fields).thinking:
            start = "" if opened else thinking.open + (thinking.label or "\n")
            thought = f"{start}{reasoning}\n{thinking.close}{thinking.gap}" if reasoning or opened else ""
        if not calls:
            return thought + content
        format_ = self.template.history.calls
        turns = calling(*calls)
        text = self.prompt(**fields | {"messages": [*user("ASKED"), *turns]}).partition("ASKED")[2]
        text = text.partition(turns[1]["content"])[0]
        closing = format_.close + format_.end
        end = text.rindex("}]" if format_.end else closing) + len(closing)
        return thought + content + text[text.index(format_.opening + format_.before_name) : end]
