import json
from contextlib import closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_host.api.dialects import UNSUPPORTED
from runtime_host.api.http import MOST_BODY_BYTES, MOST_IMAGE_BODY_BYTES
from runtime_host.api.openai_requests import SHARED
from support.scripted import script
from support.text_models import user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {"model": "m", "messages": user("hi"), "prompt": "hi", "tokens": [5], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def refusal(server, *request, status=400, **options):
    answered, body = server.call(*request, **options)
    assert answered == status, body
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


@pytest.mark.parametrize(
    ("path", "param", "value"),
    [
        *[(CHAT, "temperature", value) for value in (-1, 3, "1", True, float("nan"), float("inf"), 10**400)],
        *[(CHAT, "n", value) for value in (0, 129, 1.5, 10**40)],
        *[(CHAT, "stop", value) for value in (5, [5], ["x"] * 33, "x" * 257)],
        *[
            (CHAT, "logit_bias", value)
            for value in ([5], [[5, 1], [5, 2]], {"5": True}, {"5": 101}, {"-1": 1}, {"99999": 1})
        ],
        *[(CHAT, "messages", value) for value in (None, [], "hi", [5], [{"role": "user"}], user(5), user([IMAGE]))],
        *[(COMPLETIONS, "prompt", value) for value in (None, 5, [], [[]], [-1], [10**30], [True], [5, "a"], [[1.0]])],
        (CHAT, "messages", [{"role": "king", "content": "hi"}]),
        (CHAT, "messages", [{"role": "user", "content": "hi", "tool_calls": [TOOL]}]),
        (CHAT, "messages", [{"role": "assistant", "audio": {"id": "a"}}]),
        (CHAT, "model", 5),
        (CHAT, "model", None),
        (CHAT, "top_p", 1.5),
        (CHAT, "top_k", -2),
        (CHAT, "seed", 2**64),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "top_logprobs", 2),
        (CHAT, "repetition_penalty", 0),
        (CHAT, "stream", "yes"),
        (CHAT, "stream_options", {"include_usage": 2}),
        (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        *[(CHAT, "tools", value) for value in (5, [{"type": "custom"}], [TOOL, TOOL], [{"function": {"name": "a b"}}])],
        *[(CHAT, "tool_choice", value) for value in ("any", TOOL, {"type": "allowed_tools"})],
        *[(CHAT, "response_format", value) for value in ("json", {"type": "json_schema"}, {"type": "structural_tag"})],
        *[(CHAT, "structured_outputs", value) for value in (5, {"grammar": "a"}, {"regex": "a", "choice": ["a"]})],
        *[(CHAT, "guided_json", value) for value in ("{", "[]", {"type": "array", "uniqueItems": True})],
        *[(COMPLETIONS, "guided_regex", value) for value in (5, "(")],
        (COMPLETIONS, "guided_choice", []),
        (COMPLETIONS, "tools", [TOOL]),
        (CHAT, "reasoning_effort", 5),
        (CHAT, "tool_choice", "required"),
        *[(CHAT, "priority", value) for value in (1001, -1001, 1.5, "urgent")],
        (CHAT, "steering", {"calm": 1}),
        (COMPLETIONS, "prompt", ["a"] * 129),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "bad_words", ["a"]),
        (COMPLETIONS, "top_logprobs", 21),
        (COMPLETIONS, "max_completion_tokens", -1),
        (COMPLETIONS, "min_tokens", 3),
        (COMPLETIONS, "stop_token_ids", [99999]),
        (COMPLETIONS, "thinking_token_budget", 5),
        ("/tokenize", "prompt", "besides the messages"),
        ("/detokenize", "tokens", [99999]),
        ("/detokenize", "tokens", "abc"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, path, param, value):
    error = refusal(server, path, VALID | {"stream": True, param: value})
    assert error["param"].startswith(param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\\ud80"}', b"[" * 100_000, b'{"n": ' + b"9" * 10_000 + b"}"],
    ids=lambda body: str(body[:16]),
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    assert refusal(server, COMPLETIONS, body)["code"] == "invalid_json"


def test_a_large_body_is_refused_by_its_declared_or_its_real_size(server):
    refusal(server, CHAT, b"", server.headers | {"content-length": str(MOST_IMAGE_BODY_BYTES + 1)}, status=413)
    refusal(server, CHAT, iter([b" " * MOST_BODY_BYTES, b" "]), status=413)


def test_choices_are_limited_across_prompts(server):
    assert refusal(server, COMPLETIONS, VALID | {"prompt": ["a", "b"], "n": 65})["param"] == "n"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [2_000, 500_000])
def test_an_overlong_chat_is_refused_and_never_cut(client, stream, words):
    with pytest.raises(openai.BadRequestError, match=r"has (at least )?\d{4,} tokens.* 512 ") as caught:
        client.chat.completions.create(model="m", messages=user(" cat" * words), stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_a_prompt_must_leave_room_for_a_token_unless_it_is_only_scored(server):
    assert server.call(COMPLETIONS, VALID | {"prompt": [9] * 511})[0] == 200
    assert refusal(server, COMPLETIONS, VALID | {"prompt": [9] * 512})["code"] == "context_length_exceeded"
    assert server.call(COMPLETIONS, VALID | {"prompt": [9] * 512, "max_tokens": 0, "echo": True})[0] == 200


@pytest.mark.parametrize("fields", [{"logprobs": 0}, {"logit_bias": {"5": 1}}, {"presence_penalty": 1}])
def test_a_missing_capability_is_refused_in_the_backends_words(server, fields):
    error = refusal(server, COMPLETIONS, VALID | {"model": "bare"} | fields)
    assert (error["message"], error["param"]) == ("This model was exported without it.", *fields)


def test_a_model_with_no_template_says_how_to_give_one(server):
    assert "--chat-template" in refusal(server, CHAT, VALID | {"model": "bare"})["message"]


def test_a_request_cannot_load_a_model(server, folder):
    for name in (f"{folder}/.", "someone/some-model"):
        assert refusal(server, CHAT, VALID | {"model": name}, status=404)["code"] == "model_not_found"


def test_unknown_routes_and_methods_get_the_error_shape(server):
    assert "/v1/nothing" in refusal(server, "/v1/nothing", status=404)["message"]
    assert "GET" in refusal(server, CHAT, status=405)["message"]


def test_unknown_fields_nulls_and_options_that_ask_for_nothing_are_accepted(server):
    harmless = {name: values[0] for name, values in UNSUPPORTED.items() if values}
    for fields in (harmless, dict.fromkeys([*UNSUPPORTED, *SHARED, "stream"]), {"novelty": {"a": 1}, "store": False}):
        assert server.call(CHAT + "?beta=true", VALID | fields)[0] == 200


FIELDS = [*SHARED - {"cache_salt"}, "messages", "prompt", "tokens", "echo", "logprobs", "chat_template_kwargs"]
FIELDS += ["tools", "tool_choice", "response_format", "structured_outputs", "guided_json", "guided_choice"]
KEYS = st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "5", "self"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["user", "assistant"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from([CHAT, COMPLETIONS, "/tokenize", "/detokenize"]),
    st.dictionaries(st.sampled_from(sorted(FIELDS)), VALUES, min_size=1, max_size=2),
)
def test_no_body_is_a_server_error(server, path, fields):
    assert server.call(path, VALID | {"cache_salt": script([50, 60], "repeat", 64)} | fields)[0] in (200, 400)


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer é"}, {"authorization": "Basic open-sesame"}])
def test_every_route_but_health_needs_the_key(server, headers):
    assert refusal(server, "/v1/models", headers=headers, status=401)["code"] == "invalid_api_key"
    refusal(server, "/tokenize", VALID, headers, status=401)
    assert server.call("/health", headers=headers) == (200, {"status": "ok"})


def test_the_key_may_come_as_x_api_key(server):
    assert server.call("/v1/models", headers={"x-api-key": server.key})[0] == 200


@pytest.mark.parametrize(
    ("header", "value", "flag"),
    [
        ("host", "rebound.example:8000", "--allow-host"),
        ("host", "localhost.rebound.example", "--allow-host"),
        ("origin", "https://page.example", "--allow-origin"),
        ("origin", "http://127.0.0.1:1", "--allow-origin"),
        ("origin", "null", "--allow-origin"),
    ],
)
def test_a_web_page_cannot_drive_the_server(server, header, value, flag):
    assert flag in refusal(server, CHAT, VALID, server.headers | {header: value}, status=403)["message"]


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:1", "[::1]", "box.example:8000"])
def test_local_and_allowed_hosts_are_answered_from_their_own_origin(server, host):
    assert server.call(CHAT, VALID, server.headers | {"host": host, "origin": f"http://{host}"})[0] == 200


def test_an_allowed_origin_passes_its_preflight_and_can_read_the_reply(server):
    origin = {"origin": "https://app.example"}
    asking = origin | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for request in ((None, asking, "OPTIONS"), (json.dumps(VALID), server.headers | origin, "POST")):
        with closing(server.send(CHAT, *request)) as connection:
            response = connection.getresponse()
            assert (response.status, response.getheader("access-control-allow-origin")) == (200, origin["origin"])


def test_the_log_holds_no_prompt_or_key(server):
    for fields in ({}, {"n": 0}, {"cache_salt": script(then="fail")}):
        server.call(CHAT, VALID | {"messages": user("my secret")} | fields)
    assert "secret" not in server.log
    assert server.key not in server.log
