"""Several keys on one server, with real kernels and a real cache."""

import json

import psutil
import pytest
from click.testing import CliRunner

from runtime_host.api.metrics import COUNTERS
from runtime_host.cli.serve import serve
from support.chat_models import chat_model
from support.decisions import ASKED
from support.keys import admin_headers, bearing
from support.servers import serving
from support.text_models import user

TEXT = "the cat sat on the mat and " * 12
ROUTES = {
    "/v1/completions": ({"prompt": TEXT, "max_tokens": 1}, "prompt_tokens_details"),
    "/v1/chat/completions": ({"messages": user(TEXT), "max_tokens": 1}, "prompt_tokens_details"),
    "/v1/responses": ({"input": TEXT, "max_output_tokens": 1}, "input_tokens_details"),
    "/v1/messages": ({"messages": user(TEXT), "max_tokens": 1}, None),
    "/v1/decisions": (ASKED | {"questions": ASKED["questions"][:1]}, "prompt_tokens_details"),
}
ANN, BOB = bearing("ann's key"), {"x-api-key": "bob"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("base"), "llama", dtype="float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNTIME_HOST_API_KEY", "\ufeffann's key\r\n\r\nbob\r\n")
        with serving(folder, "--backend", "cpu_amx", "--draft", "lookup") as server:
            yield server


@pytest.mark.parametrize("route", ROUTES)
def test_each_key_has_its_own_cache_and_its_own_receipts(server, route):
    body, details = ROUTES[route]

    def ask(headers, **fields):
        status, reply = server.call(route, body | {"cache_salt": route} | fields, headers)
        assert status == 200, reply
        return reply["id"], reply["usage"][details]["cached_tokens"] if details else reply["usage"][
            "cache_read_input_tokens"
        ]

    (anns, cold), (_, warm), (bobs, other) = ask(ANN), ask(ANN), ask(BOB)
    assert (cold, other) == (0, 0) and ask(BOB)[1] == warm > 0
    statuses = [server.call(f"/v1/receipts/{reply}", headers=key)[0] for reply in (anns, bobs) for key in (ANN, BOB)]
    assert statuses == [200, 404, 404, 200]


def test_cache_hits_drafts_and_restarts_reach_the_figures(server):
    def figures():
        return next(iter(server.call("/admin/stats", headers=admin_headers())[1]["models"].values()))

    body, before = {"prompt": TEXT, "max_tokens": 40, "logit_bias": {"50": 100}, "cache_salt": "drafts"}, figures()
    usage = [server.call("/v1/completions", body, BOB)[1]["usage"] for _ in range(2)][1]
    after = figures()
    grown = {name: after[name] - before[name] for name in COUNTERS}
    assert grown["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert grown["drafted_tokens"] >= grown["accepted_tokens"] > 0 and after["kv_pages_cached"] > 0
    for worker in psutil.Process(server.process.pid).children():
        worker.kill()
    assert server.call("/v1/completions", body, BOB)[0] == 200
    assert (after["restarts"], figures()["restarts"]) == (0, 1)


def test_a_body_cannot_choose_its_tenant(server):
    body = {"prompt": TEXT, "max_tokens": 1, "tenant": "shared"}
    usages = [server.call("/v1/completions", body, key)[1]["usage"] for key in (ANN, BOB)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]


def test_only_a_whole_key_of_the_right_kind_is_taken(server):
    for wrong in ("ann's", "key", "", "bob2"):
        assert server.call("/v1/models", headers=bearing(wrong))[0] == 401
    assert server.call("/v1/models", headers=bearing("unused") | BOB)[0] == 200
    assert [server.call("/admin/stats", headers=key)[0] for key in (ANN, BOB, admin_headers())] == [401, 401, 200]


@pytest.mark.parametrize(("key", "cause"), [(" ", "is empty"), ("a\nb", "no header can carry")])
def test_a_key_that_nobody_could_send_is_refused(key, cause):
    result = CliRunner().invoke(serve, ["model", "--api-key", "good", "--api-key", key])
    assert result.exit_code == 2 and cause in result.output


def test_a_body_saved_with_a_bom_is_read(server):
    body = json.dumps({"prompt": "a"}, indent=1).replace("\n", "\r\n")
    assert server.call("/tokenize", body.encode("utf-8-sig"), BOB) == server.call("/tokenize", body, BOB)


def test_nesting_is_limited_where_the_refusal_says(server):
    def nested(depth):
        return server.call("/tokenize", f'{{"prompt": "a", "x": {"[" * (depth - 1)}1{"]" * (depth - 1)}}}', BOB)

    assert nested(200)[0] == 200
    for depth in (201, 1_000_000):
        status, reply = nested(depth)
        assert status == 400 and "at most 200 deep" in reply["error"]["message"]
