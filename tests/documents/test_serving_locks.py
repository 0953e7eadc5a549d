"""`lock create` and `serve --lock`, as real processes."""

import json
from contextlib import closing

import anthropic
import openai
import pytest

from support.control import control, reaches, reload
from support.documents import content_id, hitch_lock, hitch_model, save, sealed
from support.scripted import journal, script
from support.servers import command, eventually, serving
from support.text_models import TEMPLATE, save_text_model, spell, user

CONFLICT = "inference_parameter_conflict"
HELLO = user("Salt and pepper, the cat and the hat. " * 8)
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "the cat"},
    "/v1/responses": {"input": "the cat"},
    "/v1/messages": {"messages": HELLO},
}
LOCKED = {"temperature": 0.5, "top_k": 7, "seed": 11, "presence_penalty": 0.25}


def create(folder, file, *flags):
    done = command("lock", "create", folder, "-o", file, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(file.read_bytes())


def refusal(*arguments):
    done = command("serve", "--port", "0", *arguments)
    assert done.returncode and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dated = "{{ strftime_now('%d %B %Y') }}" + TEMPLATE
    return save_text_model(tmp_path_factory.mktemp("model"), template=dated, generation={"top_p": 0.3})


@pytest.fixture(scope="module")
def lock(folder):
    flags = [word for name, value in LOCKED.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--stop", "END", "--stop", "FIN", "--max-output-tokens", 40, "--date", "2020-02-03", "--node", "rack:2"]
    return create(folder, folder / "lock.json", *flags)


@pytest.fixture(scope="module")
def server(folder, lock):
    with serving(folder, "--lock", folder / "lock.json", "--node", "rack:2") as server:
        yield server


def test_a_new_lock_has_the_baseline_profile_and_right_ids(lock):
    limits = ("context_tokens_per_request", "max_running_requests", "max_queued_requests", "speculative_decoding")
    assert [lock["execution"][name] for name in limits] == [512, 1, 1, False]
    assert (lock["engine"], lock["execution"]["prefix_cache"]["mode"]) == ("runtime-host", "disabled")
    assert sealed(lock) == lock
    assert (lock["model_id"], lock["runtime_id"]) == (content_id(lock["model"]), content_id(lock["runtime"]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("repeated", [{}, LOCKED | {"top_p": 1, "min_p": None, "logit_bias": {}}])
def test_the_settings_of_the_lock_are_used_and_may_be_repeated(server, folder, route, repeated):
    status, reply = server.call(route, ROUTES[route] | repeated)
    assert status == 200, reply
    admitted = journal(folder, "admit")[-1]
    assert (admitted["sampling_seed"], admitted["max_tokens"]) == (11, 40)
    used = [admitted["sampling"][name] for name in ("temperature", "top_k", "top_p", "presence_penalty")]
    assert used == [0.5, 7, 1, 0.25]


@pytest.mark.parametrize("route", ROUTES)
def test_any_other_setting_conflicts_on_every_protocol(server, folder, route):
    names = {"/v1/responses": {"max_tokens": "max_output_tokens"}, "/v1/messages": {"stop": "stop_sequences"}}
    others = {"temperature": 0, "top_p": 0.3, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1, "seed": 12}
    others |= {"frequency_penalty": 1, "presence_penalty": 0, "stop": ["END"], "max_tokens": 41}
    others |= {"logit_bias": {"5": 1}, "ignore_eos": True, "cache_precision": "q8"}
    if "completions" in route:
        others |= {"n": 2, "parallel_tool_calls": True}
    if route != "/v1/completions":
        others |= {"chat_template_kwargs": {"a": 1}}
    before = journal(folder, "admit")
    for name, value in others.items():
        param = names.get(route, {}).get(name, name)
        status, reply = server.call(route, ROUTES[route] | {param: value, "stream": True})
        assert (status, reply["error"]["code"]) == (400, CONFLICT), name
        assert reply["error"]["message"].startswith(f"Invalid {param}: the lock")
    assert journal(folder, "admit") == before


def test_the_official_clients_see_a_conflict(server, folder):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(model=str(folder), input="Hi", reasoning={"effort": "low"})
    assert (caught.value.code, caught.value.param) == (CONFLICT, "reasoning.effort")
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="unused")
    assert client.messages.create(model=str(folder), messages=HELLO, max_tokens=40).stop_reason == "end_turn"
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(model=str(folder), messages=HELLO, max_tokens=41)
    assert caught.value.body["error"]["code"] == CONFLICT


def test_the_stops_and_the_date_are_those_of_the_lock(server, folder):
    body = {"messages": HELLO, "cache_salt": script(spell(folder, "ok FIN more"))}
    for repeated in ({}, {"stop": ["FIN", "END"]}):
        assert server.call("/v1/chat/completions", body | repeated)[1]["choices"][0]["message"]["content"] == "ok "
    tokens = journal(folder, "admit")[-1]["tokens"]
    assert server.call("/detokenize", {"tokens": tokens})[1]["prompt"].startswith("03 February 2020")
    assert server.call("/tokenize", {"messages": HELLO})[1]["tokens"] == tokens


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(server, folder):
    endless = {"prompt": "the", "stream": True, "cache_salt": script(then="wait")}
    with closing(server.send("/v1/completions", endless)) as first:
        first.getresponse()
        with closing(server.send("/v1/completions", endless)) as second:
            second.getresponse()
            for route, body in ROUTES.items():
                status, reply = server.call(route, body)
                assert (status, reply["error"]["code"]) == (429, "inference_capacity_exceeded")
            assert sum(endless["cache_salt"] in entry["salt"] for entry in journal(folder, "admit")) <= 1
    eventually(lambda: server.call("/v1/completions", {"prompt": "the"})[0] == 200)


def test_a_model_that_has_drifted_while_unloaded_does_not_come_back(server, folder):
    file, name = folder / "generation_config.json", str(folder)
    locked = file.read_text()
    file.write_text(locked + " ")
    try:
        reload(server, name)
        assert reaches(server, name, phase="failed")["availability"]["reason"] == "model_mismatch"
    finally:
        file.write_text(locked)
    control(server, name, "activate")
    assert server.call("/v1/completions", {"prompt": "a", "temperature": 1})[0] == 400
    assert [model.id for model in server.client.models.list()] == [name]


def test_timeouts(folder, lock, tmp_path):
    changes = {"execution.queue_timeout_ms": 100, "execution.request_timeout_ms": 2000}
    with serving(folder, "--lock", save(tmp_path / "lock.json", sealed(lock, changes)), "--node", "rack:2") as server:
        endless = {"prompt": "the", "cache_salt": script(then="wait")}
        with closing(server.send("/v1/completions", endless | {"stream": True})) as first:
            running = first.getresponse()
            status, reply = server.call("/v1/messages", {"messages": HELLO})
            assert (status, reply["error"]["code"]) == (502, "inference_queue_timeout")
            assert "inference_request_timeout" in running.read().decode()
        assert server.call("/v1/completions", {"prompt": "the"})[0] == 200


def test_a_waiting_request_that_gets_its_turn_has_the_whole_request_timeout(folder, lock, tmp_path):
    file = save(tmp_path / "lock.json", sealed(lock, {"execution.request_timeout_ms": 500}))
    with serving(folder, "--lock", file, "--node", "rack:2") as server:
        endless = {"prompt": "the", "cache_salt": script(then="wait")}
        with closing(server.send("/v1/completions", endless | {"stream": True})) as first:
            first.getresponse()
            status, reply = server.call("/v1/completions", endless)
        assert (status, reply["error"]["code"]) == (502, "inference_request_timeout")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--node", "rack:3"], 'the node has drifted: the lock is for rack:2, and this is "rack:3"'),
        ({}, ["--context", "64"], "--context 64 conflicts with the lock, which has 512"),
        ({}, ["--quantize", "q8_0"], "--quantize q8_0 conflicts with the lock, which leaves it unset"),
        ({}, ["--backend", "reference"], "--backend reference conflicts"),
        ({}, ["--cache-disk", "1GB"], "--cache-disk 1000000000 conflicts"),
        ({}, ["--draft", "lookup"], "--draft lookup conflicts"),
        ({"execution.startup_timeout_ms": 1}, [], "did not load within the lock's startup timeout of 1 ms"),
        ({"execution.kv_cache": "fp8"}, [], "The lock asks for --kv-cache fp8, and this host has"),
        ({"generation.temperature": 3}, [], "The lock's settings cannot be served. Invalid temperature"),
    ],
)
def test_a_start_that_the_lock_does_not_allow(folder, lock, changes, flags, message, tmp_path):
    file = save(tmp_path / "lock.json", sealed(lock, changes))
    assert message in refusal(folder, "--lock", file, "--node", "rack:2", *flags)


def test_a_runtime_that_has_drifted_is_refused(folder, lock, tmp_path):
    runtime = lock["runtime"] | {"instruction_set": "other", "packages": lock["runtime"]["packages"] | {"jinja2": "0"}}
    ids = dict.fromkeys(("runtime_id", "model_node.runtime_digest"), content_id(runtime))
    file = save(tmp_path / "lock.json", sealed(lock, {"runtime": runtime, **ids}))
    message = refusal(folder, "--lock", file, "--node", "rack:2")
    assert 'runtime.instruction_set: the runtime has drifted from "other"' in message and "packages.jinja2" in message


def test_a_lock_for_sglang_is_served_with_its_settings_and_a_notice(tmp_path):
    folder = save_text_model(tmp_path / "model", torch_dtype="bfloat16")
    model = hitch_model(folder)
    flags = [folder, "--lock", save(folder / "lock.json", hitch_lock("node", model)), "--backend", "scripted"]
    assert "the node has drifted" in refusal(*flags)
    with serving(*flags, "--node", "rack-1:g7") as server:
        assert "This lock was made for SGLang" in server.log
        options = journal(folder, "open")[-1]["options"]
        expected = {"context": 256, "kv_tokens": 512, "max_lanes": 1, "kv_cache": "bf16", "mem_fraction_static": 0.8}
        assert options | expected | {"device_constraint": "GPU-1", "cuda_graph": False} == options
        status, reply = server.call("/v1/responses", {"input": "the"})
        assert (status, reply["temperature"], reply["max_output_tokens"]) == (200, 0.7, 12)
        for other in ({"stop": "a"}, {"presence_penalty": 1}, {"tools": [{"type": "function", "name": "f"}]}):
            assert server.call("/v1/responses", {"input": "the"} | other)[1]["error"]["code"] == CONFLICT
