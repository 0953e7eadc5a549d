"""Every route of /openapi.json, on real kernels: its guards, and schemathesis.

FUZZ_EXAMPLES=200 makes a long run, with a model of each kind. FUZZ_SEED makes another.
"""

import os
import re
import shutil
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runtime_host.kit.speech import save_tiny_whisper
from support.admission import Agent
from support.chat_models import chat_model
from support.decisions import ASKED
from support.embedders import save_embedder
from support.fuzzing import fuzz, operations
from support.keys import admin_headers, bearing
from support.servers import serving
from support.sounds import encoded, tone
from support.text_models import user
from support.vision import asking, picture, vision_model

LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))
EXAMPLES, SEED = LONG or 6, int(os.environ.get("FUZZ_SEED", 0))
KEY, SECRET = "open-sesame", "my secret"
OPEN = {"GET /", "HEAD /", "GET /console/{name}", "GET /health", "HEAD /health"}
BODILESS = {"POST /admin/console/links", "POST /admin/console/session"}
OTHER_KINDS = {
    "eyes": vision_model,
    "ears": save_tiny_whisper,
    "vectors": lambda folder: save_embedder(folder, "bert"),
    "scores": lambda folder: save_embedder(folder, "bert", "score"),
}
CHAT = {"model": "m", "messages": user(SECRET), "max_tokens": 4}
SOUND = {"model": "ears", "file": encoded(tone(1))}
GOOD = {
    "POST /v1/chat/completions": [CHAT, CHAT | {"model": "eyes", "messages": asking(SECRET, picture())}],
    "POST /v1/completions": [{"model": "m", "prompt": SECRET, "max_tokens": 4}],
    "POST /completion": [{"model": "m", "prompt": SECRET, "n_predict": 4}],
    "POST /v1/responses": [{"model": "m", "input": SECRET, "max_output_tokens": 4}],
    "POST /v1/messages": [CHAT],
    "POST /v1/messages/count_tokens": [CHAT],
    "POST /v1/audio/transcriptions": [SOUND],
    "POST /v1/audio/translations": [SOUND],
    "POST /v1/embeddings": [{"model": "vectors", "input": SECRET}],
    "POST /v1/rerank": [{"model": "scores", "query": SECRET, "documents": [SECRET]}],
    "POST /v1/decisions": [{"model": "m", "state": {"note": SECRET}, "questions": ASKED["questions"][:1]}],
    "POST /tokenize": [{"model": "m", "prompt": SECRET}],
    "POST /detokenize": [{"model": "m", "tokens": [9]}],
    "POST /admin/admission/tokens": [{"executionId": "e"}],
}
"""Requests that succeed, where their model is served."""


@pytest.fixture(scope="module")
def hub():
    """It stands in for Hugging Face, has nothing, and notes what it is asked."""

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        do_HEAD = do_GET

        def log_message(self, *_):
            hub.asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as hub:
        hub.asked = []
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    root = tmp_path_factory.mktemp("kinds")
    folders = {"m": chat_model(root / "m", "llama", dtype="float32")}
    if LONG:
        folders |= {name: make(root / name) for name, make in OTHER_KINDS.items()}
    flags = [f"--alias={name}={folder}" for name, folder in folders.items()]
    flags += ["--backend=cpu_amx", f"--draft={'auto' if LONG else 'off'}", "--log-level=debug", "--admission-port=0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_CACHE", str(root / "hub"))
        patch.setenv("HF_HUB_OFFLINE", "0")
        with serving(*folders.values(), *flags, "--admission-ledger", root / "ledger", key=KEY) as server:
            server.names, server.operations = folders, operations(server.port, server.headers)
            yield server
            assert not any(secret in server.log for secret in (KEY, SECRET, admin_headers()["authorization"][7:]))


def answer(server, label, headers):
    method, path = label.split()
    with closing(server.send(re.sub(r"\{.*\}", "x", path), None, headers, method)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_document_is_valid_and_says_what_each_post_takes(server):
    next(iter(server.operations.values())).schema.validate()
    bodiless = {label for label, each in server.operations.items() if label.startswith("POST") and not each.body}
    assert bodiless <= BODILESS and GOOD.keys() <= server.operations.keys()


def test_each_route_needs_the_credential_that_the_document_names(server):
    wrong = {"apiKey": admin_headers(), "adminKey": server.headers}
    for label, operation in server.operations.items():
        needed = [name for each in operation.definition.raw["security"] for name in each]
        assert needed == ([] if label in OPEN else ["adminKey" if " /admin/" in label else "apiKey"])
        for headers in ({}, bearing("guess"), *map(wrong.get, needed)):
            assert (answer(server, label, headers)[0] == 401) == bool(needed), label


def test_no_route_answers_a_web_page(server):
    for label in server.operations:
        key = admin_headers() if " /admin/" in label else server.headers
        for name, value in (("host", "rebound.example"), ("origin", "https://page.example"), ("origin", "null")):
            status, text = answer(server, label, key | {name: value})
            assert status == 403 and (f"--allow-{name}" in text or label.startswith("HEAD")), label


def test_only_an_administrator_can_start_a_download_or_name_a_path(server, hub, tmp_path):
    for name in ("org/model", "org/model:Q4_0", str(shutil.copytree(server.names["m"], tmp_path / "copy"))):
        assert server.call(f"/v1/models/{name}")[0] == 404
        assert server.call("/v1/chat/completions", CHAT | {"steering": name})[0] in (400, 404)
        for label, (good, *_) in GOOD.items():
            if "model" in good and "file" not in good:
                assert server.call(label.split()[1], good | {"model": name})[0] == 404, label
    assert not hub.asked
    adapter = {"model": "m", "name": "a", "path": "org/adapter"}
    assert server.call("/admin/adapters", adapter, admin_headers())[0] == 400 and hub.asked


def test_headers_are_limited_but_not_across_requests(server):
    with closing(server.send("/health")) as connection:
        for _ in range(4):
            assert connection.getresponse().read() == b'{"status":"ok"}'
            connection.request("GET", "/health", headers={"x-long": "a" * 2**19})
        connection.getresponse().read()
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nx-long: ".ljust(2**20 + 1, b"a"))
        assert b"at most 1048576 bytes" in connection.sock.makefile("rb").read()


def test_the_deepest_body_that_is_read_breaks_no_route(server):
    deep = {"type": "string"}
    for _ in range(190):
        deep = {"type": "array", "items": deep}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": deep}}}
    extras = {
        "chat_template_kwargs": deep,
        "state": deep,
        "guided_json": deep,
        "tools": [{"type": "function", "function": tool, **tool}],
        "text": {"format": {"type": "json_schema", "schema": deep}},
        "output_format": {"type": "json_schema", "schema": deep},
    }
    for label, (good, *_) in GOOD.items():
        for name in extras if good.get("model") == "m" else ():
            status, reply = server.call(label.split()[1], good | {name: extras[name]})
            assert status in (200, 400), (label, name, reply)


def test_schemathesis_finds_no_500_on_the_api_or_under_admin(server, subtests):
    for label, operation in server.operations.items():
        headers = admin_headers() if " /admin/" in label else server.headers
        goods = [good for good in GOOD.get(label, ()) if good.get("model", "m") in server.names]
        for good in goods or [None]:
            with subtests.test(label):
                print(label, statuses := dict(fuzz(operation, headers, good and good.copy, EXAMPLES, SEED)))
                assert not good or statuses.keys() & {200, 201}
    assert server.call("/v1/chat/completions", CHAT)[0] == 200


def test_schemathesis_finds_no_500_on_the_admission_port(server):
    agent = Agent(server, ttlMs=10**8)
    call = {"protocolVersion": 1, "executionId": agent.execution}
    held = call | {"admitted": agent.request("held")["admitted"]}
    goods = {
        "POST /v1/request": call | agent.asking("asked"),
        "POST /v1/renew": held,
        "POST /v1/release": held | {"outcome": {"state": "COMPLETED"}},
        "POST /v1/cancel": call | {"inferenceRequestId": "asked"},
    }
    for label, operation in operations(agent.door.port, agent.headers).items():
        good = goods.pop(label, None)
        statuses = fuzz(operation, agent.headers, good and good.copy, EXAMPLES, SEED)
        print(label, dict(statuses))
        assert not good or statuses[200], label
    assert not goods


def test_schemathesis_finds_no_500_in_commands_that_take_effect(server):
    """It comes last, since it may leave the model stopped."""

    def command():
        revision = server.call("/admin/models", headers=admin_headers())[1]["data"][0]["revision"]
        return {"model": "m", "action": "activate", "operationId": f"after {revision}", "expectedRevision": revision}

    assert fuzz(server.operations["POST /admin/models"], admin_headers(), command, EXAMPLES, SEED)[200] > 1
