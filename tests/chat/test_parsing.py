import json
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_host.chat import Choice
from runtime_host.chat.draft import Draft
from runtime_host.chat.formats.parser import Parser
from support.formats import OWN, WEATHER, said

OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": 'Li"ma \\ 🦩'})
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": ["integer", "null"]},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "zip": {"$ref": "#/$defs/Zip"},
}
RICH = {"name": "a.b-c", "parameters": {"properties": PROPERTIES, "$defs": {"Zip": {"type": "string"}, "Item": {}}}}
TAGS = '}\n</tool_call> </parameter> </function><tool_call|>"}] <tool_call> </think>'
VALUES = [
    {},
    {"code": "\tpass\n", "count": 5, "flag": True, "note": "true", "zip": "00501"},
    {"code": "", "count": None, "flag": False, "items": [], "note": None},
    {"code": TAGS, "items": [{"a": [1.5, None, TAGS], "b": {}}, "x"], "note": "None of it"},
]


def joined(choices):
    """A stream's Choices as one, which checks what each piece of a call may hold."""
    whole = Choice(0)
    for choice in choices:
        whole.reasoning += choice.reasoning
        whole.text += choice.text
        for call in choice.calls:
            if call.index == len(whole.calls):
                assert call.id and call.name
                whole.calls.append(call)
            else:
                assert (call.index, call.id, call.name) == (len(whole.calls) - 1, None, None)
                whole.calls[-1].arguments += call.arguments
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


def streamed(layout, pieces):
    draft, choices = Draft(0), []
    parser = Parser(layout, draft)
    for piece in pieces:
        parser.feed(piece)
        choices += draft.take()
    parser.finish()
    return joined([*choices, *draft.take()])


def test_streamed_equals_whole_wherever_the_reply_is_split(family):
    fields = {"tools": [WEATHER, RICH], "reasoning_effort": "low"}
    layout = family.layout(**fields)
    calls = [("a.b-c", VALUES[3])] if family.name == "llama3" else [LIMA, ("a.b-c", VALUES[3])]
    content = "" if layout.calls.bare else "Let me <look>."
    reply = family.reply(*calls, content=content, reasoning="A <tool_call>\n\nmay help.", **fields)
    whole = family.read(reply, **fields)
    assert said(whole) == ("A <tool_call>\n\nmay help." if layout.thinking else "", content, calls)
    assert whole.finish_reason == "tool_calls"
    assert len({call.id for call in whole.calls}) == len(calls)
    text, expected = layout.markers.mark(reply), joined([whole])
    assert streamed(layout, text) == expected
    for split in range(len(text) + 1):
        assert streamed(layout, [text[:split], text[split:]]) == expected


@pytest.mark.parametrize("arguments", VALUES, ids=range(len(VALUES)))
def test_arguments_come_back_as_the_template_was_given_them(family, arguments):
    call = ("a.b-c", arguments)
    assert said(family.read(family.reply(call, tools=[RICH]), tools=[RICH])) == ("", "", [call])


def test_a_cut_off_call_has_no_markup_and_is_not_finished(family):
    fields = {"tool_choice": "required"}
    layout = family.layout(**fields)
    text = layout.markers.mark(family.reply(OSLO, **fields))
    for end in range(text.index("weather") - 3, len(text)):
        _, content, calls = streamed(layout, [text[:end]])
        assert content == ""
        assert all(json.dumps(OSLO[1]).startswith(arguments) for _, arguments in calls)
    cut = family.reply(OSLO).partition("lo")[0]
    for finish in ("length", "stop"):
        choice = family.read(cut, finish)
        assert (choice.finish_reason, choice.calls[0].arguments) == (finish, '{"city": "Os')
    assert family.read(family.reply(OSLO), "length").finish_reason == "length"


def test_a_long_argument_streams_and_is_never_held(family):
    layout, draft = family.layout(), Draft(0)
    parser = Parser(layout, draft)
    parser.feed(layout.markers.mark(family.reply(OSLO).partition("lo")[0]))
    draft.take()
    for _ in range(200):
        parser.feed("  word  .")
        assert [call.arguments for call in draft.take()[0].calls] == ["  word  ."]


@pytest.mark.parametrize("text", ["Plain.\n", " a < b <tool [x] ", '{"name": "Bob", "parameters": {}}', "<th", "{"])
def test_text_that_only_resembles_a_marker_is_kept(family, text):
    choice = family.read(family.reply(content=text))
    assert (said(choice), choice.finish_reason) == (("", text, []), "stop")


FRAGMENTS = st.sampled_from(
    [
        *("<think>", "</think>", "<|channel>", "<channel|>", "\n", " ", "x", "{", "}", "[", "]", ",", ":", '"', "\\"),
        *('<tool_call>\n{"name": "weather", "arguments": {', "}\n</tool_call>", '{"name": "weather", "parameters": {'),
        *("<tool_call>\n<function=weather>\n", "<parameter=city>", "</parameter>\n", "</function>\n</tool_call>"),
        *("<|tool_call>call:weather{", '<|"|>', "<tool_call|>", '[TOOL_CALLS][{"name": "weather", "arguments": {'),
    ]
)


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.sampled_from(list(OWN)), st.booleans(), st.lists(FRAGMENTS, max_size=14))
def test_any_output_parses_alike_whole_and_a_letter_at_a_time(families, name, tokens, fragments):
    layout = families(name, tokens).layout()
    text = layout.markers.mark("".join(fragments))
    assert streamed(layout, [text]) == streamed(layout, text)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("other", "7", 7),
        ("items", "3", "3"),
    ],
)
def test_a_value_that_will_not_convert_stays_a_string(families, key, text, value):
    xml = families("xml")
    assert said(xml.read(xml.reply(("a.b-c", {key: text})), tools=[RICH]))[2] == [("a.b-c", {key: value})]


def test_text_after_a_call_comes_in_a_choice_of_its_own(families):
    hermes = families("hermes")
    writer = hermes.writer(hermes.layout())
    tokens = hermes.vocabulary.encode(hermes.reply(OSLO, content="A") + "\nB" + hermes.reply(LIMA))
    writer.write([(token, None, ()) for token in tokens], "stop")
    first, second = writer.take()
    assert (said(first), first.finish_reason) == (("", "A", [OSLO]), None)
    assert (said(second), second.calls[0].index, second.finish_reason) == (("", "B", [LIMA]), 1, "tool_calls")


def test_a_marker_spelt_in_pieces_is_text_where_it_has_a_token(families):
    quoted = families("quoted")
    before, after = quoted.reply(OSLO).split("sl")
    tokens = [token for part in (before, "<|", '"|>', after) for token in quoted.vocabulary.encode(part)]
    assert said(quoted.read(tokens))[2] == [("weather", {"city": 'O<|"|>o'})]


def test_a_call_inside_a_constrained_answer_is_a_part_of_it(family):
    fields = {"constraint": {"type": "regex", "pattern": "(?s).*"}}
    answer = "\n x " + family.reply(OSLO).rpartition("</think>")[2]
    assert said(family.read(family.reply(content=answer, **fields), **fields)) == ("", answer, [])


def test_reasoning_tokens_count_the_thought_with_its_markers(families):
    hermes = families("hermes")
    writer = hermes.writer(hermes.layout(tools=[]))
    tokens = hermes.vocabulary.encode("<think>\nhm\n</think>\n\nok")
    counts = []
    for token in tokens:
        writer.write([(token, None, ())], None)
        counts.append(writer.reasoning_tokens)
    thought = len(hermes.vocabulary.encode("<think>\nhm\n</think>"))
    assert counts == list(accumulate(index < thought for index in range(len(tokens))))


def test_a_thought_that_never_closes_is_all_reasoning(families):
    assert said(families("xml").read("Let me </thi", "length")) == ("Let me </thi", "", [])


def test_a_stop_string_may_be_a_marker(families):
    choice = families("hermes").read("<think>hm</think>ok", stop=["</think>"])
    assert (said(choice), choice.finish_reason, choice.stop_sequence) == (("hm", "", []), "stop", "</think>")


def test_plain_requests_get_no_parser(families):
    assert families("generic").layout(tools=[], reasoning_effort="high") is None
    assert families("xml").layout(tools=[], reasoning_effort="none") is None
