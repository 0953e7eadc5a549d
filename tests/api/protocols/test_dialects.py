"""Every request field of OpenAI, Anthropic, vLLM, llama.cpp and LM Studio is honoured, refused, or changes no reply.

The lists come from the SDKs, vLLM 0.36's protocol.py files, llama.cpp's server-schema.cpp and LM Studio's API docs.
"""

import json
from typing import get_type_hints

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from runtime_host.chat.checked import parse_json
from support.agents import CHAT, CITY, MESSAGES, RESPONSES, WEATHER, anthropic_client, call, thought
from support.receipts import answered, digest
from support.scripted import script
from support.text_models import BOS, START, spell, user

COMPLETIONS = "/v1/completions"
ASK = {
    CHAT: {"messages": user("hi")},
    COMPLETIONS: {"prompt": "hi"},
    "/completion": {"prompt": "hi"},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": user("hi")},
}
TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}, {"function": {"name": "time"}}]
PENALTY = {"repetition_penalty": 2}

SAME = [
    ({"repeat_penalty": 2}, PENALTY),
    ({"repeat_penalty": 2, "repetition_penalty": 2.0, "repeat_last_n": -1}, PENALTY),
    ({"repeat_penalty": 2, "repeat_last_n": 0}, {}),
    ({"repeat_last_n": 64}, {}),
    *[({name: 7}, {"max_tokens": 7}) for name in ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens")],
    ({"max_completion_tokens": 7, "n_predict": -1}, {"max_tokens": 7}),
    ({"max_completion_tokens": 7, "max_tokens": 9}, {"max_tokens": 7}),
    ({"stop_sequences": ["<s>"]}, {"stop_token_ids": [BOS]}),
    ({"stop": "<s>", "stop_sequences": ["<s>"]}, {"stop_token_ids": [BOS]}),
    ({"stop": [], "stop_sequences": ["<s>"]}, {"stop_token_ids": [BOS]}),
    ({"stop": ["<s>"], "stop_sequences": []}, {"stop_token_ids": [BOS]}),
    ({"random_seed": 9}, {"seed": 9}),
    ({"logit_bias": [[50, 2.5], [60, 0]]}, {"logit_bias": {"50": 2.5, "60": 0}}),
    ({"logit_bias": [["<s>", -3], [BOS, 1]]}, {"logit_bias": {str(BOS): -2}}),
    ({"logit_bias": {"<s>": False}}, {"logit_bias": [[BOS, False]]}),
    ({"samplers": ["top_k", "top_p"], "top_k": 4, "temperature": 0.3, "repeat_penalty": 2}, {"top_k": 4}),
    ({"samplers": ["dry", "top_k", "temperature"], "top_k": 4, "temperature": 0.3}, {"top_k": 4, "temperature": 0.3}),
]
"""Other servers' spellings, and ours."""
SAME_THINKING = [
    *[({name: False}, {"reasoning_effort": "none"}) for name in ("think", "thinking", "enable_thinking")],
    *[({"reasoning": value}, {"reasoning_effort": "none"}) for value in ("off", {"enabled": False})],
    ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
    ({"think": True, "reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
    ({"think": "high"}, {"reasoning_effort": "high"}),
    ({"think": "high", "reasoning": "high", "reasoning_effort": "high"}, {"reasoning_effort": "high"}),
    ({"thinking": {"type": "auto"}}, {}),
    ({"thinking": {"budget_tokens": -1}, "reasoning": {"max_tokens": -1}}, {}),
    ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}),
    *[
        (fields, {"thinking_token_budget": 5})
        for fields in (
            {"reasoning_budget_tokens": 5},
            {"thinking_budget_tokens": 5},
            {"thinking_budget": 5},
            {"reasoning": {"max_tokens": 5}},
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
        )
    ],
    ({"reasoning_budget_tokens": -1, "thinking_token_budget": -1, "max_tokens": -1}, {}),
]
APPLIED = [
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_p": 0.5},
    {"min_p": 0.5},
    {"frequency_penalty": 1},
    {"presence_penalty": 1},
    {"repetition_penalty": 2},
    {"seed": 2},
    {"max_tokens": 9},
    {"min_tokens": 1},
    {"stop_token_ids": [9]},
    {"allowed_token_ids": [9]},
    {"bad_words": ["cat"]},
    {"logit_bias": {"9": False}},
]
"""Each changes what the Engine is given."""
REFUSED = {
    "audio": {"voice": "a"},
    "modalities": ["audio"],
    "moderation": {"model": "m"},
    "verbosity": "low",
    "web_search_options": {},
    "best_of": 3,
    "prompt_cache_options": {"prewarm": True},
    "use_beam_search": True,
    "length_penalty": 2,
    "watermarking": True,
    "truncate_prompt_tokens": 5,
    "prompt_logprobs": 1,
    "logprob_token_ids": [1],
    "documents": [{"text": "a"}],
    "chat_template": "a",
    "media_io_kwargs": {"image": {}},
    "mm_processor_kwargs": {"a": 1},
    "vllm_xargs": {"a": 1},
    "kv_transfer_params": {"a": 1},
    "ec_transfer_params": {"a": 1},
    "repetition_detection": {"min_count": 2},
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "return_token_offsets"], True),
    **dict.fromkeys(["return_prompt_text", "return_mm_kwargs", "return_weight_versions"], True),
    "prompt_embeds": "AA==",
    "enable_response_messages": True,
    "previous_input_messages": [{}],
    "top_n_sigma": 1,
    "xtc_probability": 0.5,
    "typical_p": 0.9,
    "dynatemp_range": 0.5,
    "dry_multiplier": 0.8,
    "mirostat": 2,
    "adaptive_target": 0.5,
    "min_keep": 5,
    "post_sampling_probs": True,
    "return_tokens": True,
    "lora": [{"id": 0, "scale": 1}],
    "grammar_lazy": True,
    "grammar_triggers": [{}],
    "preserved_tokens": ["a"],
    "reasoning_format": "none",
    "reasoning_budget_start_tag": "a",
    "reasoning_budget_end_tags": ["a"],
    "samplers": ["min_p", "penalties"],
}
NEUTRAL = {
    "top_n_sigma": -1,
    "xtc_probability": 0.0,
    "typical_p": 1.0,
    "dynatemp_range": 0,
    "dry_multiplier": 0,
    "mirostat": 0,
    "adaptive_target": -1.0,
    "min_keep": 0,
    "lora": [],
    "n_probs": 0,
    "n_indent": 0,
    "n_cmpl": 1,
    "n_predict": -1,
    "t_max_predict_ms": -1,
    "reasoning_format": "auto",
    "logit_bias": [],
    "length_penalty": 1.0,
    "min_tokens": 0,
    "stop_token_ids": [],
    "bad_words": [],
    "best_of": 1,
    "suffix": "",
    "functions": [],
}
NO_EFFECT = {
    # They tune an option that is refused unless it is off.
    "xtc_threshold": 0.1,
    "dynatemp_exponent": 1,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "mirostat_tau": 5,
    "dry_penalty_last_n": 9,
    "dry_sequence_breakers": ["\n"],
    "mirostat_eta": 0.1,
    "adaptive_decay": 0.9,
    "truncation_side": "left",
    "n_keep": 4,
    "n_discard": 4,
    "max_tool_calls": 1,
    "background_options": {},
    # They are about speed, storage, billing or diagnostics.
    "cache_prompt": False,
    "n_cache_reuse": 8,
    "id_slot": 0,
    "backend_sampling": True,
    "draft_model": "d",
    "ttl": 9,
    "prediction": {"type": "content", "content": "a"},
    "stream_interval": 2,
    "sse_ping_interval": 1,
    "store": True,
    "timings_per_token": True,
    "return_progress": True,
    "verbose": True,
    "reasoning_control": True,
    "speed": "fast",
    **dict.fromkeys(["user", "safety_identifier", "request_id", "session_id", "inference_geo", "workspace_id"], "a"),
    **{name: {} for name in ["metadata", "cache_control", "diagnostics", "billing_policy", "storage_routing", "image"]},
    "prompt_cache_retention": "24h",
    "user_profile_id": "a",
    "betas": [],
    "server_timeout_minutes": 1,
    "access_programs": {},
    "fallbacks": [],
    "fallback_credit_token": "a",
    "spaces_between_special_tokens": False,
}
TESTED_ELSEWHERE = """
    model messages prompt input instructions system stream stream_options n stop echo logprobs top_logprobs tools
    tool_choice parallel_tool_calls function_call response_format text output_config service_tier prompt_cache_key
    include truncation background conversation previous_response_id context_management compaction container mcp_servers
    resumption thread reasoning_effort
"""


@pytest.fixture
def given_to_engine(admitted):
    def send(path, fields):
        seed = {} if "random_seed" in fields else {"seed": 1}
        entry = admitted(path, ASK[path] | seed | fields)
        return {name: value for name, value in entry.items() if name not in ("salt", "namespace")}

    return send


def refusal(server, path, fields):
    status, reply = server.call(path, ASK[path] | fields)
    assert status == 400, (fields, reply)
    return reply["error"]["message"]


@pytest.mark.parametrize("params", [ChatParams, CompletionParams, ResponseCreateParamsBase, MessageCreateParamsBase])
def test_the_lists_cover_the_sdks(params):
    listed = [
        *APPLIED,
        *(theirs for theirs, _ in SAME + SAME_THINKING),
        REFUSED,
        NEUTRAL,
        NO_EFFECT,
        TESTED_ELSEWHERE.split(),
    ]
    assert get_type_hints(params).keys() - {name for fields in listed for name in fields} == set()


@pytest.mark.parametrize("path", ASK)
def test_an_alias_means_what_our_name_does(given_to_engine, path):
    for theirs, ours in SAME + SAME_THINKING * (path == CHAT):
        assert given_to_engine(path, theirs) == given_to_engine(path, ours), theirs


@pytest.mark.parametrize("path", ASK)
def test_options_reach_the_engine(given_to_engine, path):
    plain = given_to_engine(path, {})
    assert [fields for fields in APPLIED if given_to_engine(path, fields) == plain] == []
    assert given_to_engine(path, PENALTY | {"repeat_last_n": 64})["penalty_window"] == 64


@pytest.mark.parametrize("path", ASK)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(server, path):
    assert [name for name, value in REFUSED.items() if name not in refusal(server, path, {name: value})] == []


@pytest.mark.parametrize("path", ASK)
def test_neutral_values_and_fields_with_no_effect_pass(given_to_engine, path):
    assert given_to_engine(path, NEUTRAL | NO_EFFECT) == given_to_engine(path, {})


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.1, "repeat_penalty": 1.2},
        {"n_predict": 3, "max_completion_tokens": 4},
        {"reasoning_effort": "high", "think": False},
        {"think": True, "enable_thinking": False},
        {"thinking_token_budget": 1, "reasoning_budget_tokens": 2},
    ],
)
def test_two_names_that_disagree_are_both_named(server, fields):
    for path in (CHAT, RESPONSES, MESSAGES):
        assert all(name in refusal(server, path, fields) for name in fields)


@pytest.mark.parametrize(("name", "value"), [("repeat_penalty", 0), ("n_predict", "a"), ("n_cmpl", 500), ("think", 3)])
def test_an_error_uses_the_callers_spelling(server, name, value):
    for path in ASK:
        assert name in refusal(server, path, {name: value})


@pytest.mark.parametrize("path", [COMPLETIONS, "/completion"])
def test_a_thinking_switch_changes_no_completion(given_to_engine, path):
    for fields in ({"think": False}, {"enable_thinking": True}, {"thinking": {"type": "disabled"}}):
        assert given_to_engine(path, fields) == given_to_engine(path, {})


@pytest.mark.parametrize("bias", [101, True, "a"])
def test_an_invalid_bias_is_named_by_its_token(server, bias):
    assert server.call(CHAT, ASK[CHAT] | {"logit_bias": {"9": bias}})[1]["error"]["param"] == "logit_bias[9]"


@pytest.mark.parametrize("seed", [-1, 4294967295])
def test_the_seeds_that_mean_random_are_fresh_each_time(given_to_engine, seed):
    assert len({given_to_engine(path, {"seed": seed})["sampling_seed"] for path in [*ASK, *ASK]}) == 2 * len(ASK)


def test_n_probs_and_n_cmpl(server, saying):
    fields = saying() | {"n_probs": 3, "n_cmpl": 2}
    chat, completion, native = (server.call(path, ASK[path] | fields)[1] for path in (CHAT, COMPLETIONS, "/completion"))
    assert len(chat["choices"][1]["logprobs"]["content"][0]["top_logprobs"]) == 3
    assert len(completion["choices"][1]["logprobs"]["top_logprobs"][0]) == 3
    assert len(native[1]["completion_probabilities"][0]["top_logprobs"]) == 3
    assert "n_probs" in refusal(server, MESSAGES, {"n_probs": 3})


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "a,b, c"),
        ({"skip_special_tokens": False}, "a,<|start|>b, c"),
        ({"stop": ","}, "a"),
        ({"stop": ",", "include_stop_str_in_output": True}, "a,"),
        ({"stop": ",", "min_tokens": 2}, "a,b"),
        ({"stop_token_ids": [START]}, "a,"),
        ({"stop_token_ids": [START], "include_stop_str_in_output": True, "skip_special_tokens": False}, "a,<|start|>"),
    ],
)
def test_what_is_shown_of_stops_and_special_tokens(server, saying, fields, text):
    chat, completion = (server.call(path, ASK[path] | saying("a,<|start|>b, c") | fields)[1] for path in [*ASK][:2])
    assert chat["choices"][0]["message"]["content"] == completion["choices"][0]["text"] == text


def test_add_special_tokens_decides_the_bos(given_to_engine):
    for path, default in ((COMPLETIONS, True), (CHAT, False)):
        added, bare = (given_to_engine(path, {"add_special_tokens": add})["tokens"] for add in (True, False))
        assert added == [BOS, *bare]
        assert given_to_engine(path, {})["tokens"] == (added if default else bare)


def test_bad_words_are_banned_with_and_without_a_space(given_to_engine, folder):
    banned = given_to_engine(CHAT, {"bad_words": ["cat"]})["banned_sequences"]
    assert banned == sorted([spell(folder, "cat"), spell(folder, " cat")])


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_of_a_reply(server, saying, fields):
    body = ASK[CHAT] | saying(thought("Hm.") + "Yes.") | fields
    assert server.call(CHAT, body)[1]["choices"][0]["message"].keys() == {"role", "content", "refusal"}
    assert answered(server, CHAT, body)["outputHash"] == digest([{"reasoning": "", "text": "Yes.", "calls": []}])


def test_usage_can_come_with_every_chunk(server, saying):
    body = ASK[COMPLETIONS] | saying("abc") | {"stream_options": {"continuous_usage_stats": True}}
    counts = [json.loads(event)["usage"]["completion_tokens"] for event in server.events(COMPLETIONS, body)[:-1]]
    assert counts == sorted(counts) and counts[-1] == 4


def test_the_older_functions_get_a_function_call(server, saying, given_to_engine):
    ask = {"model": "m", "messages": user("Oslo?"), "functions": [TOOLS[0]["function"]]}
    [choice] = server.client.chat.completions.create(**ask, extra_body=saying(call("weather", city="Oslo"))).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    chunks = server.client.chat.completions.create(**ask, stream=True, extra_body=saying(call("weather", city="Oslo")))
    pieces = [piece for chunk in chunks if (piece := chunk.choices[0].delta.function_call)]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("weather", '{"city": "Oslo"}')

    called = choice.message.function_call.to_dict()
    older = [{"role": "assistant", "function_call": called}, {"role": "function", "name": "weather", "content": "Rain"}]
    newer = [{"role": "assistant", "tool_calls": [{"function": called}]}, {"role": "tool", "content": "Rain"}]
    forced = {"tools": TOOLS[:1], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    assert given_to_engine(
        CHAT, ask | {"messages": user("Oslo?") + older, "function_call": {"name": "weather"}}
    ) == given_to_engine(CHAT, forced | {"messages": user("Oslo?") + newer})


def test_allowed_tools_hides_the_others(given_to_engine):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    expected = given_to_engine(CHAT, {"tools": TOOLS[1:], "tool_choice": "required"})
    assert given_to_engine(CHAT, {"tools": TOOLS, "tool_choice": choice}) == expected


def test_responses_can_keep_only_the_current_turns_reasoning(given_to_engine):
    earlier = [{"type": "reasoning", "summary": "Earlier thought."}, {"role": "assistant", "content": "Yes."}]
    for context in ("all_turns", "current_turn"):
        body = {"input": [*user("a"), *earlier, *user("b")], "reasoning": {"context": context}}
        assert ("Earlier thought." in given_to_engine(RESPONSES, body)["text"]) == (context == "all_turns")


DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Grass is green."}}
FOUND = {"type": "search_result", "source": "a.example", "title": "Sky", "content": [{"type": "text", "text": "Blue."}]}


def test_documents_and_search_results_reach_the_prompt(server, given_to_engine):
    parts = {"type": "document", "source": {"type": "content", "content": FOUND["content"]}, "context": "Old."}
    blocks = [DOCUMENT | {"title": "Lawn", "citations": {"enabled": False}}, parts, FOUND]
    expected = (
        "<document>\n<title>Lawn</title>\nGrass is green.\n</document>\n"
        "<document>\n<context>Old.</context>\nBlue.\n</document>\n"
        "<search_result>\n<title>Sky</title>\n<source>a.example</source>\nBlue.\n</search_result>"
    )
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "a", "content": blocks}])
    for messages in (user(blocks), [*user("hi"), use, *result]):
        entry = given_to_engine(MESSAGES, {"messages": messages})
        assert expected in entry["text"]
        with anthropic_client(server) as client:
            assert client.messages.count_tokens(model="m", messages=messages).input_tokens == len(entry["tokens"])


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (MESSAGES, {"messages": user([DOCUMENT | {"source": {"type": "base64"}}])}, "content[0].source.type"),
        (MESSAGES, {"messages": user([FOUND | {"citations": {"enabled": True}}])}, "content[0].citations.enabled"),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        (MESSAGES, {"tools": [{"name": "a", "input_schema": {}, "allowed_callers": ["code"]}]}, "allowed_callers"),
        (MESSAGES, {"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, "disagree"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"tools": [{"type": "function", "name": "a", "allowed_callers": []}]}, "allowed_callers"),
        (CHAT, {"suffix": "a"}, "suffix"),
        (CHAT, {"tools": TOOLS, "allowed_token_ids": [5]}, "allowed_token_ids"),
        (CHAT, {"tools": TOOLS, "functions": [WEATHER]}, "functions"),
        (CHAT, {"samplers": ["top_p", "temperature"], "top_p": 0.9, "temperature": 0.5}, "order of samplers"),
    ],
)
def test_a_nested_option_or_combination_that_cannot_be_honoured_is_named(server, path, fields, words):
    assert words in refusal(server, path, fields)


def test_a_lone_surrogate_is_read_as_the_replacement_character(server, given_to_engine):
    def history(text):
        called = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"log": text})}}
        return {
            "messages": [*user(text), {"role": "assistant", "tool_calls": [called]}, {"role": "tool", "content": text}]
        }

    assert given_to_engine(CHAT, history("build passed \ud83d")) == given_to_engine(
        CHAT, history("build passed \ufffd")
    )
    for path, body in ASK.items():
        cut, whole = (json.loads(json.dumps(body).replace("hi", text)) for text in (r"\ude00 hi", r"\ufffd hi"))
        assert given_to_engine(path, cut) == given_to_engine(path, whole)
    assert answered(server, CHAT, history("\ud83d") | {"cache_salt": script()})["status"] == "completed"


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\uDBFF", r"\\", "ud83d", "ude00", r"\n", "é", r"\u0000"])))
def test_escapes_are_read_as_utf_16_reads_them(pieces):
    text = f'"{"".join(pieces)}"'
    assert parse_json(text.encode()) == json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
