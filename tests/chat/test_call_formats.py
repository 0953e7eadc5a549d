"""Each format's calls, as its templates render them and as its models vary them, pass the grammar and the parser."""

# DeepSeek spells its markers with full-width bars.
# ruff: noqa: RUF001

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from runtime_host.chat import RequestError
from runtime_host.chat.formats.catalogue import (
    CHANNELS,
    THINK,
    THINKING,
    calls_described_in,
    calls_of,
    thinking_of,
)
from runtime_host.chat.formats.taught import TAUGHT_LIST
from runtime_host.chat.formats.writing import write_calls
from support.formats import WEATHER
from support.replies import FORMATS, Replies
from support.servers import SHARED_DATA
from support.text_models import user

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "number"},
    "b": {"type": "boolean"},
    "o": {},
    "z": {"type": "null"},
}
TOOLS = [WEATHER, {"name": "weather.all", "parameters": {"properties": PROPERTIES}}, {"name": "now"}]
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
RICH = ("weather.all", {"z": None, "s": "1 </b>\n\"é\" \\n 'x', y)", "o": {"k": [1.5, None, "]"]}, "n": -2, "b": True})
GRANITE_THINKING, GEMMA_THINKING, MISTRAL_THINKING = THINKING[0], *THINKING[-2:]
ANSWER = {"type": "json_schema", "strict": True, "json_schema": {"type": "object", "required": ["city"]}}

each_format = pytest.mark.parametrize("name", [*FORMATS, pytest.param(TAUGHT_LIST, id="taught-list")])
both_ways = pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])


def check(replies, text, *calls, reasoning="", content=""):
    assert replies.read(text) == (reasoning, content, list(calls))
    assert replies.accepts(text)


@each_format
@both_ways
@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"constraint": ANSWER}], ids=["auto", "must", "schema"]
)
def test_written_calls_are_accepted_and_read_back(name, tokens, fields):
    replies = Replies(name, tokens=tokens, tools=TOOLS, **fields)
    for calls in ([OSLO], [NOW], [RICH], *([[OSLO, NOW, RICH]] if name != "HARMONY" else [])):
        check(replies, replies.write(*calls), *calls)
    assert not replies.accepts(replies.write(("weather", {})))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"HARMONY", "LLAMA"}))
@both_ways
def test_a_thought_and_text_may_come_first(name, tokens):
    replies = Replies(name, THINK, tokens=tokens, tools=TOOLS, parallel_tool_calls=False)
    check(
        replies,
        f"<think>\nHm.\n</think>\n\nSo <b>[1]:\n{replies.write(OSLO)}",
        OSLO,
        reasoning="Hm.",
        content="So <b>[1]:",
    )
    check(replies, "\n<think>Hm.</think>Sunny.", reasoning="Hm.", content="Sunny.")
    assert not replies.accepts(replies.write(OSLO, OSLO))


@pytest.mark.parametrize("name", [name for name, calls in FORMATS.items() if calls.ends_thought])
@both_ways
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_may_end_a_thought_that_was_not_closed(name, tokens, choice):
    replies = Replies(name, THINK, "<think>\n", tokens, tools=TOOLS, tool_choice=choice)
    check(replies, f"I need it.\n{replies.write(OSLO, NOW)}", OSLO, NOW, reasoning="I need it.")
    assert not replies.accepts(f"I need it.\n{replies.write(('weather', {}))}</think>{replies.write(OSLO)}")


@each_format
@both_ways
def test_a_random_reply_that_must_call_is_read_as_calls(name, tokens):
    schema = {"properties": {"a": {"enum": ["x", 1]}, "b": {"type": "boolean"}}, "required": ["b"]}
    replies, chance = (
        Replies(name, tokens=tokens, tools=[{"name": "f", "parameters": schema}], tool_choice="required"),
        random.Random(0),
    )
    for text in filter(None, (replies.walk(chance) for _ in range(6))):
        _, content, calls = replies.read(text)
        assert calls and not content, text
        assert all(each["b"] in (True, False) and each.get("a") in ("x", 1, None) for _, each in calls), text


XML_CALL = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TO_WEATHER, ARGUMENTS = " to=functions.weather", '<|message|>{"city":"Oslo"}'
VARIATIONS = [
    ("QWEN_XML", XML_CALL + "\n</tool_call>"),
    ("QWEN_XML", XML_CALL),
    ("QWEN_XML", f"\n<tool_call>{XML_CALL}</tool_call>\n"),
    ("QWEN_XML", "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"),
    ("QWEN_XML", "<tool_call>\n<function=weather>\n  <parameter=city>Oslo</parameter>\n</function>\n</tool_call>"),
    ("QWEN_XML", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n\n</function>\n</tool_call>"),
    ("HERMES", f"<tool_call>{JSON_CALL}</tool_call>"),
    ("HERMES", '<tool_call> {"name":"weather","arguments":{"city":"Oslo"}} </tool_call>\n'),
    ("HERMES", f"<tool_call>\n{json.dumps(json.loads(JSON_CALL), indent=4)}\n</tool_call>"),
    ("LLAMA", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
    (
        "LLAMA",
        '<|python_tag|>{\n    "type": "function",\n    "name": "weather",\n    "parameters": {"city": "Oslo"}\n}',
    ),
    ("LLAMA", '{"name":"weather","parameters":{"city":"Oslo"}}'),
    ("LLAMA", JSON_CALL),
    ("MISTRAL", f'[TOOL_CALLS] [{JSON_CALL[:-1]}, "id": "a1b2c3d4e"}}]'),
    ("MISTRAL_ARGS", '[TOOL_CALLS]weather[ARGS]{"city":"Oslo"}'),
    ("MISTRAL_CALL_ID", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}'),
    ("GRANITE", f"<|tool_call|>{json.dumps([json.loads(JSON_CALL)], indent=2)}"),
    ("GRANITE", f"<tool_call>[{JSON_CALL}]"),
    ("PHI", f"<|tool_call|>[{JSON_CALL}]<|/tool_call|>"),
    ("PHI", f"functools[{JSON_CALL}]"),
    ("PHI", f"[{JSON_CALL.replace('arguments', 'parameters')}]"),
    ("NEMOTRON", f"\n\n<TOOLCALL>[{JSON_CALL}]</TOOLCALL>\n"),
    ("GEMMA", '<|tool_call>call:weather{city: <|"|>Oslo<|"|>}<tool_call|>'),
    ("GLM", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"),
    ("LFM", "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>"),
    ("LFM", '<|tool_call_start|>[\n  weather(city = "\\x4f\\u0073lo")\n]<|tool_call_end|>'),
    ("OLMO", '<function_calls>weather(city="Oslo")</function_calls>'),
    (
        "DEEPSEEK_V3",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{"city": "Oslo"}```'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "DEEPSEEK_V3_2",
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">'
        "Oslo</｜DSML｜parameter>\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    ("HARMONY", f"<|channel|>commentary{TO_WEATHER} <|constrain|>json{ARGUMENTS}"),
    ("HARMONY", f"<|channel|>analysis{TO_WEATHER}{ARGUMENTS}"),
    ("HARMONY", f"{TO_WEATHER}<|channel|>analysis <|constrain|>json{ARGUMENTS}"),
    ("HARMONY", f"<|channel|>commentary{TO_WEATHER}<|channel|>commentary{ARGUMENTS}"),
]


@pytest.mark.parametrize(("name", "text"), VARIATIONS, ids=[f"{name}-{n}" for n, (name, _) in enumerate(VARIATIONS)])
@both_ways
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_as_models_really_write_them(name, text, tokens, choice):
    check(Replies(name, tokens=tokens, tools=TOOLS, tool_choice=choice), text, OSLO)


@both_ways
def test_without_its_marker_a_call_is_known_by_a_tools_name(tokens):
    replies = Replies("QWEN_XML", tokens=tokens, tools=TOOLS)
    check(replies, f"Wait.\n{XML_CALL}\n</tool_call>\n{replies.write(NOW)}", OSLO, NOW, content="Wait.")
    check(replies, text := "#include <functional>\n<function=other>\n<function=now", content=text)
    assert not replies.accepts(XML_CALL.replace("city", "town"))


@both_ways
@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("HERMES", "Use <tool_call></tool_call> tags, or <tool_call> alone."),
        ("QWEN_XML", "A <tool_call>\n<function=other> is wrong."),
        ("LFM", "Maybe <|tool_call_start|>[now()]<|tool_call_end|> would do."),
        ("TAUGHT", f"I would write <tool_call>{JSON_CALL}</tool_call> here."),
    ],
)
def test_a_thought_may_mention_a_call(name, thought, tokens):
    replies = Replies(name, THINK, "<think>", tokens, tools=TOOLS)
    check(replies, f"{thought}</think>{replies.write(OSLO)}", OSLO, reasoning=thought)


@both_ways
def test_llamas_variations_stand_beside_a_json_answer(tokens):
    replies = Replies("LLAMA", tokens=tokens, tools=TOOLS, constraint=ANSWER)
    check(replies, '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', OSLO)
    check(replies, text := '{\n  "city": "Oslo",\n  "type": "function"\n}', content=text)


def test_pythons_literals_become_json():
    replies = Replies("LFM", tools=TOOLS)
    text = r"""[weather.all(o={'a': [True, None, 'it\'s'], "b": false}, s='\d\ud83e\udda9\ud83e""" + "\n')]"
    arguments = {"o": {"a": [True, None, "it's"], "b": False}, "s": "\\d🦩\\ud83e\n"}
    check(replies, f"<|tool_call_start|>{text}<|tool_call_end|>Asking.", ("weather.all", arguments), content="Asking.")
    assert replies.read("<|tool_call_start|>[weather.all(n=1, o=[2,],)]")[2] == [("weather.all", {"n": 1, "o": [2]})]


@pytest.mark.parametrize(("name", "key"), [("QWEN_XML", "a>b"), ("GLM", "a<b"), ("LFM", "a=b")])
def test_a_key_that_a_notation_cannot_write_is_refused_by_name(name, key):
    with pytest.raises(RequestError, match=f"lookup.*{key}"):
        Replies(name, tools=[{"name": "lookup", "parameters": {"properties": {key: {}}}}])


def test_gemma_may_quote_an_undeclared_key():
    text = """<|tool_call>call:weather.all{o:{'a-b':1,"c":2,<|"|>d:e<|"|>:3}}<tool_call|>"""
    check(Replies("GEMMA", tools=TOOLS), text, ("weather.all", {"o": {"a-b": 1, "c": 2, "d:e": 3}}))


@both_ways
@pytest.mark.parametrize(
    ("thinking", "text", "content"),
    [
        (MISTRAL_THINKING, "[THINK]Hm.[/THINK]Yes.", "Yes."),
        (GRANITE_THINKING, "<think>Hm.</think><response>Yes.</response>", "Yes."),
        (GRANITE_THINKING, "<think>Hm.</think>\n<response>A </response> b </resp", "A </response> b </resp"),
        (GEMMA_THINKING, "<|channel>thought\nHm.<channel|>Yes.<|channel>thought\n<channel|><channel|>", "Yes."),
    ],
)
def test_a_thought_and_its_answer_come_without_their_markers(thinking, text, content, tokens):
    check(Replies("HERMES", thinking, tokens=tokens, tools=TOOLS), text, reasoning="Hm.", content=content)


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"


@both_ways
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        (FINAL, ""),
        (ANALYSIS + FINAL, "Hm."),
        (ANALYSIS * 2 + "<|channel|>final <|constrain|>json<|message|>", "Hm.\nHm."),
        (f"<|channel|>commentary to=assistant{ANALYSIS}<|channel|>commentary{FINAL}", "Hm."),
        ("<|channel|>commentary<|message|>", ""),
    ],
)
def test_harmonys_channels_part_reasoning_from_the_answer(text, reasoning, tools, tokens):
    check(Replies("HARMONY", tokens=tokens, tools=tools), text + "Yes.", reasoning=reasoning, content="Yes.")


def test_harmony_may_speak_before_a_call_unless_it_must_call():
    text = f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary{TO_WEATHER}{ARGUMENTS}"
    check(Replies("HARMONY", tools=TOOLS), text, OSLO, reasoning="Hm.", content="Wait.")
    must = Replies("HARMONY", tools=TOOLS, tool_choice="required")
    assert not must.accepts(text) and not must.accepts(FINAL + "Yes.")


def test_harmony_holds_only_its_final_channel_to_a_schema():
    replies = Replies("HARMONY", constraint=ANSWER)
    check(replies, ANALYSIS + FINAL + '{"city": 1}', reasoning="Hm.", content='{"city": 1}')
    assert not replies.accepts(ANALYSIS + FINAL + "{}")
    assert replies.read('{"city": 1}') == ("", '{"city": 1}', [])


def test_harmony_goes_on_from_a_continued_thought_or_answer():
    def continuing(**turn):
        return Replies(
            "HARMONY", tools=TOOLS, messages=[*user("hi"), {"role": "assistant", **turn}], continue_final_message=True
        )

    check(continuing(content="", reasoning_content="Let"), f"me.{NEXT}{FINAL}Yes.", reasoning="me.", content="Yes.")
    check(continuing(content="One,"), " two.", content=" two.")
    check(continuing(content="One,"), f" two.{NEXT}{TO_WEATHER}{ARGUMENTS}", OSLO, content=" two.")


@pytest.mark.parametrize("thinking", [*THINKING, CHANNELS], ids=lambda thinking: repr(thinking.close + thinking.gap))
def test_a_thought_can_be_closed_for_the_model(thinking):
    """A thinking budget does this."""
    name = "HARMONY" if thinking == CHANNELS else "HERMES"
    for fields, answer in (({"constraint": ANSWER}, '{"city": 1}'), ({"tools": TOOLS, "tool_choice": "required"}, "")):
        replies = Replies(name, thinking, **fields)
        planned = replies.layout.thinking
        thought = f"{planned.open}{planned.label}Hm.{planned.close}{planned.gap}"
        calls = [] if answer else [OSLO]
        check(replies, thought + answer + replies.write(*calls), *calls, reasoning="Hm.", content=answer)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(VARIATIONS), st.booleans(), st.lists(st.tuples(st.integers(0, 150), st.integers(1, 60)), max_size=5)
)
def test_a_garbled_call_is_read_alike_whole_and_a_letter_at_a_time(variation, tokens, cuts):
    name, text = variation
    garbled = "".join(text[:start] + text[start + length :] for start, length in cuts)
    reasoning, content, calls = Replies(name, THINK, tokens=tokens, tools=TOOLS).read(garbled)
    assert len(reasoning + content) <= len(garbled) and all(name for name, _ in calls)


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"TAUGHT", "MISTRAL_CALL_ID"}))
def test_a_format_is_recognised_from_a_call(name):
    text = write_calls(FORMATS[name], [{"name": "probe", "arguments": {"key": "value"}}])
    assert calls_of(f"Hi\n{text}\nResult", "probe", "key") == FORMATS[name]


RENDERED = {
    "Qwen-Qwen2.5-7B-Instruct": ("HERMES", None),
    "Qwen-QwQ-32B": ("HERMES", "<think>"),
    "Qwen3-Coder": ("QWEN_XML", None),
    "Qwen3.5-4B": ("QWEN_XML", "<think>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("LLAMA", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("MISTRAL_CALL_ID", None),
    "unsloth-mistral-Devstral-Small-2507": ("MISTRAL_ARGS", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("MISTRAL_ARGS", "[THINK]"),
    "openai-gpt-oss-120b": ("HARMONY", CHANNELS.open),
    "ibm-granite-granite-4.0": ("HERMES", None),
    "LFM2.5-8B-A1B": ("LFM", "<think>"),
    "GLM-4.6": ("GLM", "<think>"),
    "GLM-4.7-Flash": ("GLM", "<think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("DEEPSEEK_V3", "<think>"),
    "deepseek-ai-DeepSeek-V3.1": ("DEEPSEEK_V3_1", "<think>"),
    "deepseek-ai-DeepSeek-V3.2": ("DEEPSEEK_V3_2", "<think>"),
    "deepseek-ai-DeepSeek-V4": ("DEEPSEEK_V4", "<think>"),
    "NVIDIA-Nemotron-Nano-v2": ("NEMOTRON", "<think>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("QWEN_XML", "<think>"),
    "olmo3_instruct": ("OLMO", None),
}
DESCRIBED = {
    "smollm3": ("HERMES", "<think>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("GRANITE", "<think>"),
    "LFM2-8B-A1B": ("LFM", None),
    "LFM2.5-Instruct": ("LFM", "<think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("DEEPSEEK_V3", "<think>"),
    "phi4_mini": ("PHI", None),
    "olmo3_think": ("OLMO", "<think>"),
}


def published(name):
    file = SHARED_DATA / "templates" / "formats" / f"{name}.jinja"
    if not file.exists():
        pytest.skip("the published templates are not beside the repository")
    return file.read_text("utf-8")


@pytest.mark.parametrize("template", RENDERED)
@both_ways
def test_a_published_template_renders_a_call_that_is_recognised_accepted_and_read(template, tokens):
    source, (name, opening) = published(template), RENDERED[template]
    arguments = {"s": "1 </b> é", "o": {"k": [1.5, None, "]"]}, "n": -2, "b": True}
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather.all", "arguments": arguments}}
    turns = [*user("ASKED"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "RESULT", "tool_call_id": call["id"]})
    tools = [{"type": "function", "function": WEATHER}]
    [text], _ = render_jinja_template([turns], tools, chat_template=source, bos_token="<s>", eos_token="</s>")
    calls = calls_of(text, "weather.all", "s")
    assert (calls, getattr(thinking_of(source), "open", None)) == (FORMATS[name], opening)
    text = text.partition("ASKED")[2].partition("RESULT")[0]
    last = (calls.end or calls.close or "}").strip().splitlines()[-1]
    text = text[text.index(calls.opening or "{") : text.index(last, text.lower().index("true")) + len(last)]
    check(Replies(calls, tokens=tokens, tools=TOOLS), text + "}" * calls.bare, ("weather.all", arguments))


@pytest.mark.parametrize("template", DESCRIBED)
def test_a_template_that_renders_no_call_is_recognised_from_its_source(template):
    source, (name, opening) = published(template), DESCRIBED[template]
    assert (calls_described_in(source), getattr(thinking_of(source), "open", None)) == (FORMATS[name], opening)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Put the name and arguments between <tool_call> and </tool_call>.", "HERMES"),
        ("Write <tool_call><function=f><parameter=arguments></tool_call>.", "QWEN_XML"),
        ("Give <|tool_call|> and a JSON list.", "GRANITE"),
        ("<|tool|>[]<|/tool|>", "PHI"),
        ("<|im_start|>system\nList of tools: []", "LFM"),
        ("<|im_start|>system\nYou have no tools.", None),
    ],
)
def test_a_format_is_recognised_from_its_instructions(text, name):
    assert calls_described_in(text) == FORMATS.get(name)


def test_a_later_turn_compiles_none_of_many_tools_again(monkeypatch):
    tools = [{"name": f"t{index}", "parameters": {"properties": {f"p{index}": {}}}} for index in range(300)]
    first = Replies("HERMES", tools=tools)
    monkeypatch.delattr("runtime_host.chat.schemas._rewrite")
    assert Replies("HERMES", tools=tools).grammar == first.grammar
