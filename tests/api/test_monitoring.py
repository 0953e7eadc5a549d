import asyncio
import json
import logging
import subprocess
from contextlib import closing
from unittest.mock import Mock

import anthropic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime_host import api
from runtime_host.api.logs import _Lines
from runtime_host.api.metrics import Latency, Meter
from runtime_host.chat import Catalogue
from runtime_host.serving import Gauges
from support.keys import admin_headers
from support.scripted import script
from support.servers import COMMAND, Server, environment, eventually
from support.text_models import save_text_model, user

COMPLETIONS = "/v1/completions"


def scrape(server):
    with closing(server.send("/metrics")) as connection:
        text = connection.getresponse().read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {
        (name.removeprefix("runtime_host_"), *sorted(labels.values())): value for name, labels, value, *_ in samples
    }


def stats(server, folder):
    return server.call("/admin/stats", headers=admin_headers())[1]["models"][str(folder)]


def line_of(server, request_id):
    lines = eventually(lambda: [line for line in server.log.split("\n")[:-1] if f'"{request_id}"' in line])
    return json.loads(lines[-1])


def test_a_reply_is_counted_under_its_model_and_its_route(server, folder):
    before, model = scrape(server), str(folder)
    body = {"model": "m", "prompt": [9] * 7, "n": 2, "cache_salt": script([50, 60, 70], pause=0.02)}
    usage = server.call(COMPLETIONS, body)[1]["usage"]
    grown = {key: value - before.get(key, 0) for key, value in scrape(server).items()}
    assert grown["prompt_tokens_total", model] == usage["prompt_tokens"] == 7
    assert grown["completion_tokens_total", model] == usage["completion_tokens"] == 8
    assert grown["replies_total", model, "completed"] == grown["requests_total", COMPLETIONS, "200"] == 1
    for latency in ("first_token_seconds", "per_token_seconds"):
        assert grown[f"{latency}_count", model] == grown[f"{latency}_bucket", "+Inf", model] == 1
    assert grown["first_token_seconds_sum", model] >= 0.02 and grown["first_token_seconds_bucket", model, "0.01"] == 0


def test_an_open_reply_is_counted_so_far_and_only_once(server, folder):
    before = stats(server, folder)
    body = {"model": "m", "prompt": "a", "cache_salt": script([50, 60, 70], then="wait")}
    with closing(server.send(COMPLETIONS, body, server.headers | {"x-request-id": "leaver"})):
        eventually(lambda: stats(server, folder)["completion_tokens"] == before["completion_tokens"] + 3)
        assert stats(server, folder)["open_replies"] == 1
    line, after = line_of(server, "leaver"), stats(server, folder)
    assert (line["status"], line["outcome"], line["completion_tokens"]) == (499, "cancelled", 3)
    assert (after["completion_tokens"], after["open_replies"]) == (before["completion_tokens"] + 3, 0)
    assert after["first_token_seconds"]["count"] == before["first_token_seconds"]["count"] + 1
    assert after["replies"]["cancelled"] == before["replies"]["cancelled"] + 1


def test_lanes_and_the_queue_follow_the_worker(server, folder):
    def load():
        return [stats(server, folder)[name] for name in ("lanes", "max_lanes", "queue")]

    body = {"model": "m", "prompt": "a", "n": 5, "cache_salt": script([50], then="wait")}
    with closing(server.send(COMPLETIONS, body)):
        eventually(lambda: load() == [2, 2, 3])
    eventually(lambda: load() == [0, 2, 0])


def test_a_workers_counts_outlast_it():
    loaded = {}
    meter = Meter(Mock(loaded=lambda: loaded))
    for _ in range(2):
        loaded["m"] = Mock(worker=Mock(restarts=1, gauges=Gauges(preempted=2)))
        for loaded["m"].worker.gauges.drafted in (3, 7):
            meter.figures()
        loaded.clear()
    figures = meter.figures()["models"]["m"]
    assert [figures[name] for name in ("drafted_tokens", "preemptions", "restarts", "loaded")] == [14, 4, 2, 0]


def test_the_json_has_the_figures_of_the_metrics(server, folder):
    server.call(COMPLETIONS, {"model": "m", "prompt": "a", "cache_salt": script([50])})
    figures, samples = stats(server, folder), scrape(server)
    numbers = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    assert numbers == {
        name: samples.get((name, str(folder)), samples.get((f"{name}_total", str(folder)))) for name in numbers
    }
    assert figures["first_token_seconds"]["sum"] == samples["first_token_seconds_sum", str(folder)] > 0


def test_no_request_adds_a_label_of_its_own(server):
    for word in ("aardvark", "abacus"):
        server.call(f"/{word}?{word}=1")
        server.call(f"/v1/models/{word}")
        server.call(f"/v1/receipts/{word}", headers={"authorization": f"Bearer {word}"})
        server.call(COMPLETIONS, {"model": word, "prompt": word, "logit_bias": {word: 1}})
    samples = scrape(server)
    assert samples["requests_total", "404", "none"] >= 2 and samples["requests_total", "401", "none"] >= 2
    assert not any(word in text for word in ("aardvark", "abacus") for text in (str(samples), server.log))


def test_quantiles_are_those_of_the_times_to_within_a_bucket():
    latency = Latency()
    assert latency.figures()["p50"] is None
    for step in range(1, 1001):
        latency.observe(step / 1000)
    assert [latency.figures()[rank] for rank in ("p50", "p95", "p99")] == pytest.approx([0.5, 0.95, 0.99])
    for _ in range(1000):
        latency.observe(1e6)
    assert latency.figures()["p99"] == 500


def test_both_sdks_see_the_id_that_names_the_line(server, client, folder):
    reply = client.chat.completions.create(model="m", messages=user("hi"), extra_body={"cache_salt": script([50])})
    line = line_of(server, reply._request_id)
    expected = {"route": "/v1/chat/completions", "status": 200, "model": str(folder), "reply_id": reply.id, "key": 1}
    assert line | expected == line and line["prompt_tokens"] == reply.usage.prompt_tokens
    theirs = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="wrong", max_retries=0)
    with pytest.raises(anthropic.AuthenticationError) as caught:
        theirs.messages.create(model="m", max_tokens=1, messages=user("hi"))
    assert line_of(server, caught.value.request_id)["error"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("given", "kept"), [("trace-7:a.b", True), ("two words", False), ("a" * 129, False), ("é", False)]
)
def test_a_callers_id_is_kept_if_it_is_plain(server, given, kept):
    with closing(server.send("/health", headers={"x-request-id": given})) as connection:
        answered = connection.getresponse().getheader("x-request-id")
    assert answered == given if kept else answered.startswith("req_")


def test_a_stream_that_fails_after_its_start_says_so_in_its_line(server):
    body = {"model": "m", "prompt": "a", "stream": True, "cache_salt": script([50], then="fail")}
    with closing(server.send(COMPLETIONS, body, server.headers | {"x-request-id": "failer"})) as connection:
        connection.getresponse().read()
    line = line_of(server, "failer")
    assert (line["status"], line["outcome"], line["error"]) == (200, "failed", "model_unavailable")


def test_a_bug_gets_a_typed_500_and_a_trace_that_quotes_nothing(capfd, monkeypatch):
    app, sent, prompt = api.create_app(Catalogue(), api.Access(), api.Clerk()), [], "my secret"

    @app.get("/bug")
    async def bug():
        raise KeyError(prompt)

    async def send(message):
        sent.append(message)

    monkeypatch.setattr(logging.getLogger("runtime_host"), "handlers", [_Lines()])
    scope = {"type": "http", "method": "GET", "path": "/bug", "query_string": b"", "headers": []}
    asyncio.run(app(scope, None, send))
    line = json.loads((log := capfd.readouterr().err).splitlines()[0])
    error = json.loads(sent[1]["body"])["error"]
    assert (sent[0]["status"], error["code"]) == (500, "internal_error") and line["request_id"] in error["message"]
    assert "in bug" in line["trace"] and line["trace"].endswith("KeyError") and prompt not in log


def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(tmp_path):
    folder = save_text_model(tmp_path)
    with (
        environment() as env,
        subprocess.Popen([COMMAND, "serve", folder, "--port=0"], env=env, stderr=subprocess.PIPE) as process,
    ):
        try:
            server = Server(process, None, None)
            server.port = int(next(line for line in process.stderr if b"Serving on" in line).split(b":")[-1][:-4])
            asked = {"x-request-id": "a" * 128}
            assert {server.call("/nowhere", headers=asked)[0] for _ in range(400)} == {404}
            process.stderr.read1(1 << 20)
            server.call("/nowhere")
            assert next(json.loads(line) for line in process.stderr if b"lines_dropped" in line)["lines_dropped"] > 0
        finally:
            process.kill()
