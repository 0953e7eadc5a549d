"""A thinking budget closes each format's thought in a way that its grammar allows and its parser reads."""

from itertools import product

import pytest

from runtime_host.chat import Request
from runtime_host.chat.formats.catalogue import CHANNELS, THINK
from runtime_host.chat.token_rules import thinking_budget
from runtime_host.executor.grammars import Grammar, Lexicon
from runtime_host.executor.masks import ThinkingTracker
from support.replies import Replies
from support.text_models import END


@pytest.mark.parametrize("name", ["hermes", "xml", "quoted"])
@pytest.mark.parametrize("marker_tokens", [True, False])
def test_a_long_thought_is_closed_and_a_short_one_is_left_alone(families, name, marker_tokens):
    family = families(name, marker_tokens)
    vocabulary, layout = family.vocabulary, family.layout()
    budget = thinking_budget(family.request(thinking_token_budget=12), layout, vocabulary)
    tracker, reply = ThinkingTracker(budget), []
    wanted = iter(vocabulary.encode(family.reply(reasoning="x" * 99)))
    while tracker.state:
        forced = tracker.forced_after(())
        reply.append(next(wanted) if forced is None else forced)
        tracker.accept(reply[-1])
    reply += vocabulary.encode("ok")

    choice = family.read(reply)
    assert (choice.reasoning, choice.text) in [("x" * 11, "ok"), ("x" * 12, "ok")]  # A line break may count as one.
    lexicon = Lexicon(vocabulary.tokenizer.to_str(), {END}, vocabulary.tokenizer.get_vocab_size())
    assert Grammar(lexicon, family.grammar()).matcher().consume_tokens(reply)

    short = vocabulary.encode(family.reply(reasoning="x", content="y" * 99))
    assert ThinkingTracker(budget).forced_after(short) is None


def test_a_call_that_ends_a_thought_is_not_interrupted(families):
    family = families("xml")
    budget = thinking_budget(family.request(thinking_token_budget=5), family.layout(), family.vocabulary)
    forced = ThinkingTracker(budget).forced_after
    assert forced(family.vocabulary.encode("xx<tool_call>\n<function=weather>\n")) is None
    assert forced(family.vocabulary.encode("x" * 5)) == family.vocabulary.tags["</think>"]


@pytest.mark.parametrize("marker_tokens", [True, False])
def test_harmonys_analysis_is_followed_by_its_final_channel(marker_tokens):
    replies = Replies("HARMONY", CHANNELS, tokens=marker_tokens)
    vocabulary, request = replies.vocabulary, Request.parse({"thinking_token_budget": 3})
    budget = thinking_budget(request, replies.layout, vocabulary)
    assert ThinkingTracker(budget).forced_after(vocabulary.encode(f"{CHANNELS.open}xxx")) == budget.closing[0]
    assert b"".join(map(vocabulary.piece, budget.closing)).decode() == CHANNELS.close + CHANNELS.gap


@pytest.mark.parametrize(
    ("name", "marker_tokens"),
    [*product(["HERMES", "QWEN_XML", "GEMMA"], [True, False]), ("DEEPSEEK_V3_1", True), ("DEEPSEEK_V3_2", True)],
)
def test_a_thought_that_only_mentions_the_marker_of_a_call_keeps_its_budget(name, marker_tokens):
    replies = Replies(name, THINK, "<think>", marker_tokens, tools=[{"name": "now"}])
    encode, marker = replies.vocabulary.encode, replies.calls.marker
    budget = thinking_budget(Request.parse({"thinking_token_budget": 150}), replies.layout, replies.vocabulary)
    forced = ThinkingTracker(budget).forced_after
    for mention in (f"Use {marker} tags.", f"Use {marker}</tool_call>."):
        assert forced(encode(mention + "x" * 150)[:150]) == budget.closing[0]
    call = replies.write(("now", {}))
    for written in (call, call.replace(f"{marker}\n", marker), call.replace(f"{marker}\n", f"{marker} ")):
        assert forced(encode(written + "x" * 150)[:150]) is None
