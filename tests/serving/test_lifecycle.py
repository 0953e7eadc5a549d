"""Many models behind one real server, whose memory holds one at a time."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import psutil
import pytest

from support.control import card, control, reaches
from support.keys import admin_headers
from support.scripted import journal, script
from support.servers import command, eventually, gone, serving
from support.text_models import save_text_model

COMPLETIONS = "/v1/completions"


def pull(cache, name, **config):
    """As the hub's library lays a model out."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    folder = save_text_model(repository / "snapshots" / commit, **{"model_type": "llama"} | config)
    (folder / "model.safetensors").write_bytes(b"\0")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("lifecycle")
    folders = {name: save_text_model(root / name) for name in "ab"} | {"org/c": pull(root / "hub", "org/c")}
    settings = [
        f"models = {json.dumps([str(folders[name]) for name in 'ab'])}",
        'memory = "200MiB"\nmax-lanes = 4\nmax-queue = 1\nport = 1',
        f"[alias]\na = '{folders['a']}'\nb = '{folders['b']}'",
    ]
    (root / "serve.toml").write_text("\n".join(settings))
    with socket.create_server(("127.0.0.1", 0)) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(root / "hub"))
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        with serving("--config", root / "serve.toml") as server:
            server.folders, server.cache = folders, root / "hub"
            yield server
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()  # Nothing ever asked the hub.


def ask(server, name):
    return server.call(COMPLETIONS, {"model": name, "prompt": "a", "cache_salt": script([50])})


def refusal(answer):
    return answer[0], answer[1]["error"]["code"]


def holding(server, name):
    """A connection whose reply has begun, and never ends."""
    salt = script([50], "wait")
    connection = server.send(COMPLETIONS, {"model": name, "prompt": "a", "cache_salt": salt})
    eventually(lambda: journal(server.folders[name], "admit", salt))
    return closing(connection)


def listed(server):
    return {each.id: each for each in server.client.models.list()}


def test_those_that_fit_load_at_the_start_and_listing_loads_nothing(server):
    assert "loads on demand" in server.log and server.call("/health")[0] == 200
    assert server.client.models.retrieve("org/c").max_model_len is None
    assert [listed(server)[name].loaded for name in ("a", "b", "org/c")] == [True, False, False]
    assert [card(server, name)["state"] for name in ("a", "b", "org/c")] == ["active", "inactive", "inactive"]


def test_a_busy_model_stays_and_every_waiter_is_answered_after_one_load(server):
    with ThreadPoolExecutor(5) as clients:
        with holding(server, "a"):
            worker = card(server, "a")["pid"]
            answers = [clients.submit(ask, server, name) for name in ("b", "b", "b", "b", "org/c")]
            with closing(server.send(COMPLETIONS, {"model": "b", "prompt": "a"})):
                reaches(server, "b", waitingRequests=5, phase="starting")
            reaches(server, "b", waitingRequests=4)
            reaches(server, "org/c", waitingRequests=1)
            assert not gone(worker) and not journal(server.folders["b"], "open")
        assert [answer.result()[0] for answer in answers] == [200] * 5
    assert [len(journal(server.folders[name], "open")) for name in ("b", "org/c")] == [1, 1]
    assert gone(worker) and card(server, "a")["usage"]["stopReason"] == "evicted"
    assert len(psutil.Process(server.process.pid).children()) == 1


def test_the_limits_reach_a_worker_that_is_loaded_later(server):
    body = {"model": "b", "prompt": "a", "n": 5, "stream": True, "cache_salt": script([50], "wait")}
    with closing(server.send(COMPLETIONS, body)) as connection:
        assert connection.getresponse().status == 200
        assert refusal(ask(server, "b")) == (429, "queue_full")


def test_stop_lets_open_requests_end_and_refuses_new_ones_until_activate(server):
    reaches(server, "b", activeRequests=0)
    with holding(server, "b"):
        status, answer = control(server, "b", "stop")
        assert (status, answer["control"]["phase"], answer["control"]["state"]) == (200, "stopping", "retiring")
        assert refusal(ask(server, "b")) == (503, "model_stopped")
        assert not gone(worker := answer["control"]["pid"])
    assert reaches(server, "b", phase="stopped", memoryBytes=0)["usage"]["stopReason"] == "explicit_stop"
    assert gone(worker) and "b" not in listed(server) and server.call("/health")[0] == 503
    assert control(server, "b", "activate")[1]["control"]["phase"] == "starting"
    reaches(server, "b", state="active")
    assert "b" in listed(server) and server.call("/health")[0] == 200


def test_a_command_takes_effect_once_and_only_on_the_revision_that_it_expects(server):
    revision = card(server, "b")["revision"]
    same = {"operationId": "once", "expectedRevision": revision}
    first = control(server, "b", "activate", **same)
    assert first[1]["control"]["revision"] == revision + 1
    assert control(server, "b", "activate", **same) == first
    assert refusal(control(server, "b", "stop", **same)) == (409, "operation_conflict")
    assert refusal(control(server, "b", "stop", expectedRevision=revision)) == (409, "revision_conflict")
    assert control(server, "b", "stop", idleTimeoutSeconds=1)[0] == 400
    assert control(server, "b", "activate", usageApproval={"hourlyUsd": "-1"})[0] == 400
    assert control(server, "b", "activate", model="org/absent")[0] == 404
    assert server.call("/admin/models", {"model": "b", "action": "stop"})[0] == 401
    assert card(server, "b").items() >= {"revision": revision + 1, "phase": "active"}.items()


def test_active_time_is_priced_and_an_idle_model_unloads(server):
    began = time.monotonic()
    with holding(server, "b"):
        control(server, "b", "activate", idleTimeoutSeconds=0.1, usageApproval={"hourlyUsd": "3600"})
        time.sleep(0.3)
        assert card(server, "b")["phase"] == "active"
    usage = reaches(server, "b", phase="stopped")["usage"]
    assert 400 <= usage["quantityMillis"] <= 1000 * (time.monotonic() - began)
    assert Decimal(usage["chargedUsd"]) == Decimal(usage["quantityMillis"]) / 1000
    assert (usage["stopReason"], usage["fundingState"]) == ("idle_timeout", "closed")
    assert server.call("/health")[0] == 200 and card(server, "b")["usage"]["chargedUsd"] == usage["chargedUsd"]
    assert ask(server, "b")[0] == 200


def test_a_cap_stops_the_model_until_it_is_approved_again(server):
    approval = {"hourlyUsd": "3600", "customerCapUsd": "0.05"}
    control(server, "b", "activate", idleTimeoutSeconds=0, usageApproval=approval)
    usage = reaches(server, "b", phase="stopped")["usage"]
    assert (usage["stopReason"], usage["fundingState"], usage["chargedUsd"]) == ("cap_reached", "exhausted", "0.05")
    assert refusal(ask(server, "b")) == (503, "cap_reached")
    assert refusal(control(server, "b", "activate")) == (409, "cap_reached")
    shown = command("ps", "--port", server.port).stdout
    assert "$0.0500 of $0.05" in shown and "its cap is reached" in shown and "org/c" in shown
    assert control(server, "b", "activate", usageApproval={"hourlyUsd": "0"})[0] == 200
    assert ask(server, "b")[0] == 200


def test_a_model_that_cannot_be_had_says_why(server):
    pull(server.cache, "org/broken", on_open="raise")
    pull(server.cache, "org/alien", model_type="alien")
    with (pull(server.cache, "org/huge") / "model.safetensors").open("wb") as weights:
        weights.truncate(1 << 30)
    (pull(server.cache, "org/part") / "model.safetensors").unlink()
    shutil.rmtree(server.folders["org/c"])
    reasons = {
        "org/huge": "insufficient_memory",
        "org/c": "artifact_unavailable",
        "org/alien": "runtime_unavailable",
        "org/broken": "runtime_unavailable",
    }
    for name, reason in reasons.items():
        assert refusal(ask(server, name)) == (503, reason)
        assert card(server, name)["availability"].items() >= {"state": "unavailable", "reason": reason}.items()
    assert "no room" in card(server, "org/broken")["availability"]["message"]
    assert not {"org/c", "org/alien", "org/huge", "org/part"} & listed(server).keys()
    for name in ("org/part", "org/absent", str(server.cache), f"{server.folders['a']}/."):
        assert refusal(ask(server, name)) == (404, "model_not_found")
    assert server.call("/health")[0] == 200


def test_a_worker_that_cannot_be_restarted_fails_the_health_check_until_it_is_activated(server):
    assert ask(server, "a")[0] == 200
    config = server.folders["a"] / "config.json"
    sound = config.read_text()
    config.write_text(json.dumps(json.loads(sound) | {"on_open": "die"}))
    psutil.Process(card(server, "a")["pid"]).kill()
    assert reaches(server, "a", phase="failed", memoryBytes=0)["usage"]["stopReason"] == "native_unavailable"
    assert server.call("/health")[0] == 503 and refusal(ask(server, "a")) == (503, "runtime_unavailable")
    config.write_text(sound)
    control(server, "a", "activate")
    assert ask(server, "a")[0] == 200 and server.call("/health")[0] == 200


def test_stop_ends_a_load_that_hangs_and_answers_its_waiters(server):
    folder = pull(server.cache, "org/stuck", on_open="hang")
    with ThreadPoolExecutor(1) as clients:
        answer = clients.submit(ask, server, "org/stuck")
        [worker] = eventually(lambda: journal(folder, "open"))
        control(server, "org/stuck", "stop")
        assert refusal(answer.result()) == (503, "model_stopped")
    reaches(server, "org/stuck", phase="stopped")
    assert gone(worker["pid"])


def test_sigterm_refuses_new_requests_and_lets_the_open_ones_finish(server):
    salt = script([50] * 20, pause=0.02)
    with (
        holding(server, "a") as endless,
        closing(server.send(COMPLETIONS, {"model": "a", "prompt": "a", "cache_salt": salt})) as slow,
    ):
        eventually(lambda: journal(server.folders["a"], "admit", salt))
        workers = psutil.Process(server.process.pid).children()
        server.process.terminate()
        eventually(lambda: server.call("/health")[0] == 503)
        assert refusal(ask(server, "a")) == (503, "shutting_down")
        assert json.load(slow.getresponse())["usage"]["completion_tokens"] == 21
        assert server.call("/admin/models", None, admin_headers())[1]["draining"]
        endless.close()
    assert server.process.wait(15) == 0, "it ends with its last request, well before --drain-timeout"
    assert all(gone(worker.pid) for worker in workers)
