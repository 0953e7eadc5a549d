import json
import re

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from runtime_host.chat import Request, RequestError
from runtime_host.chat.controls import Controls
from runtime_host.chat.template import Template, read_template
from runtime_host.chat.vocabulary import load_tokenizer
from runtime_host.spec import LoadError
from support.formats import CONTROL, TAG
from support.servers import SHARED_DATA
from support.text_models import SPECIAL, TEMPLATE, byte_level, save_text_model, sentencepiece, user

PUBLISHED = sorted((SHARED_DATA / "templates").glob("*.jinja"))
OWN = {
    "plain": TEMPLATE,
    "trim": TEMPLATE.replace("message.content", "message.content | trim"),
    "json": TEMPLATE.replace("message.content", "message.content | tojson"),
    "ascii": TEMPLATE.replace("message.content", "message.content | tojson(ensure_ascii=True)"),
    "tags": TEMPLATE.replace("{{ message.content }}", '<tool_call><|"|>{{ message.content | tojson }}</tool_call>'),
}
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="the published templates are not beside the repository"))
SOURCES = [
    *(pytest.param(source, id=name) for name, source in OWN.items()),
    *([pytest.param(file.read_text("utf-8"), id=file.stem) for file in PUBLISHED] or [ABSENT]),
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Größe <5 & 'x'"}}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversation(said="hi", result="sunny"):
    return [
        turn("system", "Be brief.</s>"),
        *user(said),
        turn("assistant", "", tool_calls=[CALL]),
        turn("tool", result, tool_call_id=CALL["id"]),
        turn("assistant", "<think>\nhm\n</think>\n\nSunny."),
        *user(" and now? \n"),
    ]


def in_words(message, has_tags):
    """A message as a template that knows no tools is given it."""
    if "tool_calls" in message:
        call = json.dumps(CALL["function"], ensure_ascii=False)
        return turn(
            "assistant", f"<tool_call>\n{call}\n</tool_call>" if has_tags else f"<tool_call>[{call}]</tool_call>"
        )
    if message["role"] == "tool":
        reminder = "Tell me the answer in a sentence or more, unless my request has a further step."
        return turn("user", f"The tool weather returned:\n{message['content']}\n\n{reminder}")
    return message


class Chat:
    """A template, with a tokenizer that has the control tokens which it writes."""

    def __init__(self, folder, source, build=byte_level):
        special, tags = sorted(set(CONTROL.findall(source))), sorted(set(TAG.findall(source)))
        self.spellings = sorted({*SPECIAL, *special, *tags})
        save_text_model(folder, build, template=source, special=special, added=[*tags, "<table>"])
        self.tokenizer = load_tokenizer(folder)
        self.template = Template(self.tokenizer, source)

    def ids(self, messages, **variables):
        request = Request.parse({"messages": messages, "chat_template_kwargs": variables})
        return self.template.controls.encode(self.template.render(request))

    def text(self, messages, **variables):
        return self.tokenizer.decode(self.ids(messages, **variables))

    def reference(self, messages, **variables):
        if not re.search(r"\btool_calls\b", self.tokenizer.chat_template):
            messages = [in_words(message, "<tool_call>" in self.spellings) for message in messages]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]

    def controls(self, ids):
        return [token for token in self.tokenizer.convert_ids_to_tokens(ids) if token in self.spellings]


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def build(request):
    return request.param


@pytest.fixture(scope="module", params=SOURCES)
def chat(request, build, tmp_path_factory):
    return Chat(tmp_path_factory.mktemp("chat"), request.param, build)


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_ordinary_prompts_get_the_ids_of_transformers(chat, variables):
    for messages in (user("hi"), user(""), conversation(" <table> <|almost| \ue000🦩 ", '{"a": "<b>"}\n')):
        assert chat.ids(messages, **variables) == chat.reference(messages, **variables)


def test_a_user_or_tool_cannot_spell_a_control_token(chat):
    spelt = f"{''.join(chat.spellings)} é <<s>> <table> {' '.join(chat.spellings)}\n"
    ids = chat.ids(conversation(spelt, spelt))
    assert chat.controls(ids) == chat.controls(chat.reference(conversation()))
    assert chat.tokenizer.decode(ids) == chat.tokenizer.decode(chat.reference(conversation(spelt, spelt)))
    assert chat.tokenizer.convert_tokens_to_ids("<table>") in ids


def test_a_spelt_control_token_is_split_like_any_other_text(tmp_path, build):
    unaware = Chat(tmp_path / "unaware", TEMPLATE, build)
    aware = Chat(tmp_path / "aware", TEMPLATE + "{# <|and|> #}", build)
    messages = user("Salt <|and|> pepper<|and|>")
    assert "<|and|>" in aware.controls(aware.reference(messages))
    assert aware.ids(messages) == unaware.reference(messages)


def test_a_vocabulary_that_reaches_a_control_token_from_text_spells_it_out():
    tokenizer = Tokenizer(models.Unigram([("<s>", 0), *((letter, -5) for letter in "<s> a")], None, False))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    tokenizer.add_special_tokens([AddedToken("<s>", rstrip=True)])
    controls = Controls(tokenizer, "")
    ids = controls.encode("<s> " + controls.defuse("a<s> a"))
    assert list(map(tokenizer.id_to_token, ids)) == ["<s>", *"a<s> a"]


def test_parts_nulls_and_argument_strings_render_as_their_plain_forms(chat):
    plain = conversation()
    call = CALL | {"function": {"name": "weather", "arguments": '{"city": "Größe <5 & \'x\'"}'}}
    for calling in ({"content": None}, {}):
        parts = [each | {"content": [{"type": "text", "text": each["content"]}], "name": None} for each in plain]
        parts[2] = {"role": "assistant", "tool_calls": [call], **calling}
        assert chat.ids(parts) == chat.reference(plain)


def test_leading_system_and_developer_messages_are_merged(chat):
    merged = chat.reference([turn("system", "AAA\n\nBBB"), *user("hi")])
    assert chat.ids([turn("system", "AAA"), turn("developer", "BBB"), *user("hi")]) == merged


def test_a_later_system_message_stays_where_it_is(chat):
    text = chat.text([*user("AAA"), turn("assistant", "BBB"), turn("system", "CCC"), *user("DDD")])
    assert re.findall("AAA|BBB|CCC|DDD", text) == ["AAA", "BBB", "CCC", "DDD"]


@pytest.mark.parametrize("system", ["{{ raise_exception('no') }}", ""], ids=["refusing", "dropping"])
def test_a_template_with_no_system_role_gets_that_text_from_the_user(tmp_path, system):
    loop = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{system}{{% else %}}[{{{{ m.content }}}}]{{% endif %}}"
    )
    chat = Chat(tmp_path, loop + "{% endfor %}")
    assert chat.text([turn("system", "A"), *user("b"), turn("assistant", "c"), turn("system", "D")]) == "[A\n\nb][c][D]"


def test_two_user_turns_in_a_row_reach_every_template(chat):
    for before in ([], conversation()[:-1], conversation()[:-2]):
        assert re.findall("AAA|BBB", chat.text([*before, *user("AAA"), *user("BBB")])) == ["AAA", "BBB"]


@pytest.mark.parametrize(
    ("repeated", "expected"),
    [("[{{ m.content }}]", "[a][b]"), ("{{ raise_exception('no') }}", "[a\n\nb]"), ("", "[a\n\nb]")],
    ids=["taking", "refusing", "dropping"],
)
def test_user_turns_are_joined_only_for_a_template_that_needs_it(tmp_path, repeated, expected):
    loop = "{% for m in messages %}{% if loop.first or loop.previtem.role != m.role %}[{{ m.content }}]{% else %}"
    assert Chat(tmp_path, loop + repeated + "{% endif %}{% endfor %}").text([*user("a"), *user("b")]) == expected


def test_a_past_refusal_is_the_assistants_text(tmp_path):
    chat = Chat(tmp_path, TEMPLATE)
    assert chat.ids([turn("assistant", None, refusal="No.")]) == chat.ids([turn("assistant", "No.")])


def test_a_billing_header_does_not_reach_the_prompt(tmp_path):
    chat = Chat(tmp_path, TEMPLATE)
    parts = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: n=1;", "Be brief.")]
    assert chat.ids([turn("system", parts), *user("hi")]) == chat.ids([turn("system", "Be brief."), *user("hi")])


def test_templates_speak_the_dialect_of_transformers(tmp_path):
    chat = Chat(tmp_path, "{% for m in messages %}{{ data | tojson }}{% break %}{% endfor %}{{ strftime_now('%%') }}")
    assert chat.text(user("hi"), data={"z": "Größe <5 & 'x'", "a": 1}) == '{"z": "Größe <5 & \'x\'", "a": 1}%'


def test_a_templates_refusal_is_the_requests_error(tmp_path):
    chat = Chat(tmp_path, "{{ raise_exception('I dislike ' + messages[0].content) }}")
    with pytest.raises(RequestError, match="I dislike <s>"):
        chat.ids(user("<s>"))


def test_a_template_that_does_not_compile_fails_the_load(tmp_path):
    with pytest.raises(LoadError, match="Line 2"):
        Chat(tmp_path, "\n{% for messages %}")


def test_a_template_file_may_come_from_windows(tmp_path):
    file = tmp_path / "chat.jinja"
    file.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert read_template(file) == TEMPLATE
    for encoding in ("utf-16", "utf-16-le"):
        file.write_text(TEMPLATE, encoding)
        with pytest.raises(LoadError, match="UTF-8"):
            read_template(file)
