"""Conversations as clients send them reach every template whole: any order of roles, and a last turn to continue."""

import random
import re
from functools import cache

import pytest

from runtime_host.chat import Request, RequestError
from runtime_host.chat.formats import catalogue
from runtime_host.chat.formats.smollm3 import TOOLS_ARE_OPTIONAL
from runtime_host.chat.planning import plan_reply
from runtime_host.chat.template import Template
from runtime_host.chat.vocabulary import Vocabulary, load_tokenizer
from support.formats import OWN, WEATHER, calling, own_template
from support.servers import SHARED_DATA
from support.text_models import TEMPLATE, save_text_model, user

ALTERNATING = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% if not m.content %}{{ raise_exception('A turn is empty') }}{% endif %}"
    "[{{ m.role }} {{ m.content | trim }}]{% endfor %}{% if add_generation_prompt %}[assistant {% endif %}"
)
LAST_SYSTEM_ONLY = (
    "{{ (messages | selectattr('role', '==', 'system') | list)[-1:] | map(attribute='content') | join }}"
    "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
)
LISTS_TOOLS = "{% if tools %}Call with <tool_call>, a name and arguments, then </tool_call>: {{ tools }}{% endif %}"
RENDERS_CALLS = own_template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}").replace("if tools", "if false")
SOURCES = OWN | {
    "alternating": ALTERNATING,
    "last system only": LAST_SYSTEM_ONLY,
    "lists tools only": LISTS_TOOLS + TEMPLATE,
    "renders calls only": RENDERS_CALLS,
}
PUBLISHED = {file.stem: file for file in sorted((SHARED_DATA / "templates").rglob("*.jinja"))}
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="the published templates are not beside the repository"))
every_template = pytest.mark.parametrize("name", [*SOURCES, *(PUBLISHED or [ABSENT])])
SCHEMA = {"type": "object", "properties": {"degrees": {"type": "integer"}}}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(save_text_model(tmp_path_factory.mktemp("text")))


@pytest.fixture(scope="module")
def templates(tokenizer):
    @cache
    def template(name):
        source = SOURCES.get(name, name) if name not in PUBLISHED else PUBLISHED[name].read_text("utf-8")
        return Template(tokenizer, source)

    return template


@pytest.fixture(scope="module")
def prompt(templates):
    def render(name, messages, **fields):
        template = templates(name)
        return template.controls.mend(template.render(Request.parse({"messages": messages, **fields})))

    return render


def random_conversation(rng):
    """Its texts are numbered in order. It ends as a client's does, with a user's turn."""
    messages, words = [], (f"W{number}W" for number in range(100))
    for kind in rng.choices(["system", "user", "assistant", "empty", "calls", "unanswered", "result"], k=5):
        if kind in ("calls", "unanswered"):
            turn, result = calling(("weather", {"city": next(words)}))
            messages += [turn, result | {"content": next(words)}] if kind == "calls" else [turn]
        elif kind == "empty":
            messages.append({"role": rng.choice(["user", "assistant"]), "content": ""})
        else:
            messages.append({"role": kind.replace("result", "tool"), "content": next(words)})
    messages += user(next(words))
    return messages, re.findall(r"W\d+W", str(messages))


@every_template
def test_roles_in_any_order_reach_the_prompt(prompt, name):
    rng = random.Random(0)
    for _ in range(30):
        messages, words = random_conversation(rng)
        tools = rng.choice([[], [WEATHER]])
        text = prompt(name, messages, tools=tools)
        assert sorted(re.findall(r"W\d+W", text)) == sorted(words), messages
        assert ("Größe" in text or "Gr\\u00f6" in text) == bool(tools), messages


@every_template
def test_a_greeting_and_two_answers_in_a_row_keep_their_order(prompt, name):
    messages = [assistant("AAA"), *user("BBB"), assistant("CCC"), assistant("DDD"), *user("EEE")]
    for tools in ([], [WEATHER]):
        assert re.findall("AAA|BBB|CCC|DDD|EEE", prompt(name, messages, tools=tools)) == [
            m["content"] for m in messages
        ]


def test_turns_are_added_or_joined_only_for_a_template_that_needs_it(prompt, tokenizer):
    messages = [assistant("a"), *user("b"), assistant("c"), assistant("d"), *user("e")]
    assert prompt("generic", messages) == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert prompt("alternating", messages) == "[user ...][assistant a][user b][assistant c\n\nd][user e][assistant "


@every_template
def test_a_final_assistant_turn_is_continued_where_transformers_would(prompt, templates, tokenizer, name):
    messages = [*user("Count."), assistant("One, two, three,")]
    source = SOURCES.get(name) or PUBLISHED[name].read_text("utf-8")
    expected = tokenizer.apply_chat_template(
        messages, chat_template=source, continue_final_message=True, tokenize=False
    )
    assert prompt(name, messages) == expected
    assert prompt(name, [*user("Count."), assistant("One, two, three, \n")]) == expected + " \n"
    assert prompt(name, [*user("Count."), assistant("")]) == prompt(name, user("Count."))


@pytest.mark.parametrize("fields", [{"continue_final_message": False}, {"constraint": {"type": "json_object"}}])
def test_a_final_assistant_turn_is_closed_on_request_or_for_a_constrained_answer(prompt, fields):
    messages = [*user("a"), assistant("b")]
    assert prompt("generic", messages, **fields).endswith("b<|end|>\n<|start|>assistant\n")
    assert prompt("alternating", messages, **fields) == "[user a][assistant b][user ...][assistant "


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("last", "ending", "in_thought"),
    [
        (assistant("", reasoning_content="Hm"), "assistant\n<think>\nHm", True),
        (assistant("<think>\nHm"), "assistant\n<think>\nHm", True),
        (assistant("<think>\nHm</think>\n\nSo"), "assistant\n<think>\nHm</think>\n\nSo", False),
        (assistant("So", reasoning_content="Hm"), "assistant\n<think>\nHm\n</think>\n\nSo", False),
    ],
)
def test_a_thought_is_continued_as_a_thought(templates, tokenizer, name, last, ending, in_thought):
    request = Request.parse({"messages": [*user("a"), last]})
    text = templates(name).render(request)
    layout = plan_reply(request, templates(name), text, Vocabulary(tokenizer.backend_tokenizer))
    assert text.endswith(ending)
    assert (layout.in_thought if layout else False) == in_thought


def test_a_template_that_lists_tools_and_renders_no_calls_keeps_its_own_section(prompt, templates):
    text = prompt("lists tools only", [*user("a"), *calling(("weather", {"city": "Oslo"}))], tools=[WEATHER])
    assert templates("lists tools only").calls == catalogue.HERMES
    assert text.startswith("Call with <tool_call>") and "You have access" not in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|end|>' in text
    assert "<|start|>tool\nresult of call_0<|end|>" in text


@pytest.mark.parametrize("name", ["smollm3", "ibm-granite-granite-3.3-2B-Instruct", "LFM2-8B-A1B"])
def test_a_published_tool_section_is_the_one_that_transformers_writes(prompt, tokenizer, name):
    if name not in PUBLISHED:
        pytest.skip("the published templates are not beside the repository")
    tools, source = [{"type": "function", "function": WEATHER}], PUBLISHED[name].read_text("utf-8")
    added = [{"role": "system", "content": TOOLS_ARE_OPTIONAL}] if name == "smollm3" else []
    expected = tokenizer.apply_chat_template(
        [*added, *user("a")], tools, chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert prompt(name, user("a"), tools=[WEATHER]) == expected


def test_a_template_of_smollm3s_kind_is_told_that_it_may_answer(prompt, templates):
    source = LISTS_TOOLS.replace("tools %}", "xml_tools %}").replace("{{ tools }}", "{{ xml_tools }}") + TEMPLATE
    source += "{# <think>\\n\\n</think>\\n #}"
    assert templates(source).thinking.gap == "\n\n"
    text = prompt(source, [*user("a"), *calling(("weather", {"city": "Oslo"}))], tools=[WEATHER])
    assert text.startswith("Call with <tool_call>") and TOOLS_ARE_OPTIONAL in text
    assert "result of call_0\n\nIf part of my request is still to do" in text
    assert "I need to call weather first.\n</think>\n\n<tool_call>" in text
    thought = [*user("a"), *calling(("weather", {}), reasoning_content="Hm.")]
    assert "assistant\n<think>\nHm.\n</think>\n\n<tool_call>" in prompt(source, thought, tools=[WEATHER])
    assert "Hm." not in prompt(source + "<think></think>", thought, tools=[WEATHER])


def test_a_template_that_renders_calls_and_lists_no_tools_is_taught_its_own_format(prompt):
    assert '[TOOL_CALLS]tool_name[ARGS]{"parameter": "value"}' in prompt(
        "renders calls only", user("a"), tools=[WEATHER]
    )


@pytest.mark.parametrize("name", ["generic", "hermes"])
def test_a_response_schema_is_shown_beside_tools_and_stays_text(templates, prompt, name):
    constraint = {"type": "json_schema", "json_schema": SCHEMA | {"description": "<|end|>"}}
    loop = [*user("a"), *calling(("weather", {"city": "Oslo"}))]
    assert '"degrees"' in prompt(name, loop, tools=[WEATHER], constraint=constraint)
    assert '"degrees"' not in prompt(name, user("a"), constraint=constraint)
    ends = [
        templates(name)
        .render(Request.parse({"messages": loop, "tools": [WEATHER], "constraint": each}))
        .count("<|end|>")
        for each in (constraint, None)
    ]
    assert ends[0] == ends[1]


def effort_template(levels):
    check = f"{{% if reasoning_effort | default('low') not in {levels} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    return check + "{{ reasoning_effort }}:{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("levels", "asked", "given"),
    [
        (["low", "medium", "xhigh"], "high", "xhigh"),
        (["low", "medium", "xhigh"], "medium", "medium"),
        (["low", "medium", "xhigh"], "minimal", "low"),
        (["low", "high"], "max", "high"),
        (["low", "high"], "default", ""),
        (["low", "high"], "none", ""),
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_takes(prompt, levels, asked, given):
    assert prompt(effort_template(levels), user("a"), reasoning_effort=asked) == f"{given}:a"


def test_a_level_that_is_set_as_a_variable_is_not_changed(prompt):
    with pytest.raises(RequestError, match="No"):
        prompt(effort_template(["low"]), user("a"), chat_template_kwargs={"reasoning_effort": "high"})


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_harmony_gets_one_of_its_three_levels(prompt, asked, given):
    source = f"{{# {catalogue.CHANNELS.open} #}}{{{{ reasoning_effort }}}}:{{{{ messages[0].content }}}}"
    assert prompt(source, user("a"), reasoning_effort=asked) == f"{given}:a"


def test_a_switch_that_is_named_thinking_is_set(prompt):
    source = "{{ 'on' if thinking else 'off' }}:{{ messages[0].content }}"
    assert [prompt(source, user("a"), reasoning_effort=each) for each in ("low", "none")] == ["on:a", "off:a"]
