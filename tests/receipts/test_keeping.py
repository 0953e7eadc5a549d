"""Which replies have receipts, what those hold, and who can read them for how long."""

import json
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from runtime_host.chat import Model
from runtime_host.chat.evidence import setup_facts
from runtime_host.serving import Worker, vault
from runtime_host.spec import Options
from support.agents import CHAT, CITY, MESSAGES, RESPONSES, WEATHER, call, save_agent_model, thought
from support.chat_models import chat_model
from support.receipts import answered, digest, fetch, id_in, sealed
from support.scripted import journal, script
from support.servers import serving
from support.text_models import spell, user
from support.tiny_models import edit_config

SCHEMA = json.loads((Path(__file__).parents[2] / "schemas/receipt.schema.json").read_bytes())
KEY = "open-sesame"
ASKING = {
    CHAT: {"messages": user("pepper")},
    "/v1/completions": {"prompt": "pepper"},
    RESPONSES: {"input": "pepper"},
    MESSAGES: {"messages": user("pepper"), "max_tokens": 400},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--context", 4096, key=KEY) as running:
        yield running


@pytest.fixture
def saying(folder):
    return lambda text, *then, **pace: {"cache_salt": script(spell(folder, text), *then, **pace)}


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ASKING)
def test_every_reply_has_a_receipt_that_a_client_can_check(server, folder, saying, path, stream):
    body = ASKING[path] | saying("the hat") | {"stream": stream, "temperature": 1.0}
    receipt = answered(server, path, body)
    Draft202012Validator(SCHEMA, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(receipt)
    admit = journal(folder, "admit")[-1]
    assert receipt == sealed(receipt) and (receipt["endpoint"], receipt["status"]) == (path, "completed")
    assert receipt["requestHash"] == digest(body) and receipt["promptHash"] == digest([admit["tokens"]])
    assert receipt["outputHash"] == digest([{"reasoning": "", "text": "the hat", "calls": []}])
    assert receipt["choices"][0]["tokensHash"] == digest([*spell(folder, "the hat"), min(admit["stop_tokens"])])
    assert receipt["samplingSeed"] == str(admit["sampling_seed"])
    assert (receipt["modelHash"], receipt["runtimeHash"]) == (digest(receipt["model"]), digest(receipt["runtime"]))
    assert "pepper" not in json.dumps(receipt) and "the hat" not in json.dumps(receipt)


@pytest.mark.parametrize("stream", [False, True])
def test_the_output_covers_reasoning_calls_and_every_choice(server, saying, stream):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    text = thought("Hm.") + "On it." + call("weather", city="Oslo") + call("weather", city="Rome")
    body = ASKING[CHAT] | saying(text) | {"tools": tools, "n": 2}
    _, reply = server.call(CHAT, body)
    said = [
        {"reasoning": message["reasoning_content"], "text": message["content"]}
        | {"calls": [each["function"] for each in message["tool_calls"]]}
        for message in (choice["message"] for choice in reply["choices"])
    ]
    assert len(said) == len(said[0]["calls"]) == 2
    assert answered(server, CHAT, body | {"stream": stream})["outputHash"] == digest(said)


@pytest.mark.parametrize("path", ASKING)
def test_a_cancelled_reply_says_so(server, saying, path):
    body = ASKING[path] | saying("the hat", "wait") | {"stream": True}
    with closing(server.send(path, body)) as connection, closing(connection.getresponse()) as response:
        reply_id = id_in(next(line for line in response if line.startswith(b"data: ")))
        status, answer = server.call(f"/v1/receipts/{reply_id}")
        assert (status, answer["error"]["code"]) == (409, "reply_in_progress")
    receipt = fetch(server, reply_id)
    assert (receipt["status"], receipt["choices"][0]["finishReason"]) == ("cancelled", None)


def test_a_failed_reply_says_so(server, folder, saying):
    receipt = answered(server, CHAT, ASKING[CHAT] | saying("the hat", "fail") | {"stream": True})
    assert (receipt["status"], receipt["choices"][0]["tokensHash"]) == ("failed", digest(spell(folder, "the hat")))


def test_odd_bodies_and_ids_are_no_trouble(server, saying):
    text = json.dumps(ASKING[CHAT] | saying("ok") | {"seed": -2, "occasion": 1, "unread": [float("nan"), 10**400]})
    assert answered(server, CHAT, text)["samplingSeed"] == str(2**64 - 2)
    for reply_id in ("x", "%00%ff", "a" * 5000):
        assert server.call(f"/v1/receipts/{reply_id}")[1]["error"]["code"] == "receipt_not_found"


def test_a_receipt_outlives_its_server_and_is_for_one_key_only(folder, saying, own_home):
    with serving(folder, key=KEY) as first:
        receipt = answered(first, CHAT, ASKING[CHAT] | saying("the hat"))
        path = f"/v1/receipts/{receipt['id']}"
        assert first.call(path, headers={})[0] == first.call(path, headers={"x-api-key": "other"})[0] == 401
    files = list(vault.vault_file().parent.iterdir())
    stored = b"".join(file.read_bytes() for file in files)
    for secret in (KEY, *(receipt[name] for name in ("id", "requestHash", "promptHash", "outputHash", "samplingSeed"))):
        assert secret.encode() not in stored
    assert {stat.S_IMODE(file.stat().st_mode) & 0o077 for file in [files[0].parent, *files]} == {0}
    with serving(folder, key="other") as other:
        assert other.call(path) == other.call("/v1/receipts/chatcmpl-0") and other.call(path)[0] == 404
    with serving(folder, "--receipts", 2, key=KEY) as again:
        assert again.call(path, headers={"x-api-key": KEY}) == (200, receipt)
        later = [answered(again, CHAT, ASKING[CHAT] | saying("ok")) for _ in range(2)]
        assert [again.call(f"/v1/receipts/{each['id']}")[0] for each in (receipt, *later)] == [404, 200, 200]
        assert (receipt["engineGeneration"], later[0]["engineGeneration"]) == (1, 3)


def test_a_reply_that_shutdown_ends_keeps_its_receipt(folder, saying, own_home):
    with serving(folder, "--drain-timeout", 0) as server:
        body = ASKING[CHAT] | saying("the hat", "wait") | {"stream": True}
        with closing(server.send(CHAT, body)) as connection:
            reply_id = id_in(connection.getresponse().readline())
            server.process.terminate()
            assert server.process.wait() == 0
    with closing(vault.Vault(vault.vault_file(), 10, 60)) as kept:
        assert json.loads(kept.get("", reply_id))["status"] == "failed"


def test_old_receipts_are_deleted(tmp_path, monkeypatch):
    with closing(vault.Vault(file := tmp_path / "v.sqlite3", 10, 60)) as kept:
        for now, name in ((1000, "old"), (1030, "new")):
            monkeypatch.setattr(vault.time, "time", lambda now=now: now)
            kept.put(KEY, name, name.encode())
        monkeypatch.setattr(vault.time, "time", lambda: 1060)
        assert [kept.get(KEY, "old"), kept.get(KEY, "new"), kept.get("", "new")] == [None, b"new", None]
    vault.Vault(file, 10, 60).close()
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("SELECT count(*) FROM receipts").fetchone() == (1,)


def test_a_damaged_store_is_named_and_stops_no_reply(folder, saying, own_home):
    vault.vault_file().parent.mkdir(parents=True)
    vault.vault_file().write_text("not a database " * 100)
    with serving(folder) as server:
        replies = [server.call(CHAT, ASKING[CHAT] | saying("ok")) for _ in range(3)]
        status, answer = server.call(f"/v1/receipts/{replies[0][1]['id']}")
        assert status == 503 and str(vault.vault_file()) in answer["error"]["message"]
        assert [status for status, _ in replies] == [200] * 3 and server.log.count("Receipts cannot be kept") == 1
        vault.vault_file().unlink()
        assert answered(server, CHAT, ASKING[CHAT] | saying("ok"))["status"] == "completed"


def test_files_that_changed_after_loading_are_not_vouched_for(tmp_path):
    folder = chat_model(tmp_path, "llama")
    with closing(Worker(str(folder), Options(), "reference", "off")) as worker:
        model = Model(worker)
        edit_config(folder, rms_norm_eps=0.5)
        assert setup_facts(model)["modelHash"] is None


def test_receipts_can_be_turned_off(folder, saying, own_home):
    with serving(folder, "--receipts", 0) as server:
        _, reply = server.call(CHAT, ASKING[CHAT] | saying("ok"))
        assert server.call(f"/v1/receipts/{reply['id']}")[1]["error"]["code"] == "receipts_off"
    assert not vault.vault_file().parent.exists()
