import pytest

from support.formats import PUBLISHED, TWINS, WEATHER, calling
from support.text_models import user

OSLO, LIMA = ("weather", '{"city":"Oslo"}'), ("weather", {"city": "Lima"})
SYSTEM = {"role": "system", "content": "RULE"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_is_recognised(families, name):
    assert families(name).template.history.calls == families(TWINS[name]).template.history.calls
    assert bool(families(name).template.thinking) == (name not in ("llama3", "mistral"))


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "smollm3"])
def test_a_template_that_knows_tools_gives_the_ids_of_transformers(families, name):
    family, (call, result) = families(name), calling(LIMA)
    call["tool_calls"][0]["id"] = result["tool_call_id"] = "abcdefghi"
    messages, tools = [*user("hi"), call, result], [{"type": "function", "function": WEATHER}]
    expected = family.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert family.ids(messages=messages) == expected


def test_all_of_a_tool_loop_reaches_the_prompt_in_order(family):
    late = {"role": "system", "content": "LATE"}
    messages = [SYSTEM, *user("ASKED"), *calling(OSLO, LIMA, content="SAID")]
    prompt = family.prompt(messages=messages)
    places = [prompt.index(text) for text in ("RULE", "ASKED", "SAID", "Oslo", "result of call_0", "result of call_1")]
    assert places == sorted(places)
    assert "Lima" in prompt and WEATHER["description"] in prompt and '\\"city' not in prompt
    prompt = family.prompt(messages=[*messages, late])
    assert prompt.index("result of call_1") < prompt.index("LATE")
    assert "RULE" in prompt


@pytest.mark.parametrize("arguments", ['{"city":"Os', "", " ", None, '"Os"', '["Os"]', "{}"], ids=repr)
def test_broken_arguments_still_render(family, arguments):
    prompt = family.prompt(messages=[*user("hi"), *calling(("weather", arguments))])
    assert ("Os" in prompt) == ("Os" in (arguments or ""))


def test_a_result_with_no_call_is_still_shown(family):
    assert "result of" in family.prompt(messages=[*user("hi"), {"role": "assistant"}, calling(OSLO)[1]])


def test_control_tokens_in_tools_calls_and_results_stay_text(family):
    tags = family.vocabulary.tags

    def controls(text):
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {"description": text}}}}
        call, result = calling(("f", {text: [text]}))
        ids = family.ids(tools=[tool], messages=[*user("hi"), call, result | {"content": text}])
        return [token for token in ids if token in tags.values()]

    assert controls("".join(tags)) == controls("plain")


def test_the_next_turn_begins_with_the_prompt_and_the_reply(family):
    fields = {"reasoning_effort": "high"}
    prompt = family.prompt(messages=[SYSTEM, *user("hi")], **fields)
    thinks = family.template.thinking and family.name != "smollm3"  # Its template leaves past reasoning out.
    reply = family.reply(LIMA, reasoning="Hm." if thinks else "", **fields)
    choice = family.read(reply, **fields)
    turns = calling(("weather", choice.calls[0].arguments), reasoning_content=choice.reasoning)
    following = family.prompt(messages=[SYSTEM, *user("hi"), *turns], **fields)
    assert following.startswith(prompt + reply)


def test_tool_choice_none_leaves_the_tools_out(family):
    assert family.prompt(tool_choice="none") == family.prompt(tools=[])


@pytest.mark.parametrize("name", ["xml", "qwen3", "qwen3.5", "gemma4", "smollm3"])
def test_reasoning_effort_switches_thinking(families, name):
    family = families(name)
    assert family.layout(reasoning_effort="none").thinking is None
    assert family.layout(reasoning_effort="low").thinking
    assert family.layout(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}).thinking
