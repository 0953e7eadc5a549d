"""The admission port of a real server."""

import http.client
import json
import random
import re
import sqlite3
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import pytest

from runtime_host.serving.ledger import Ledger
from support.admission import Agent, admission_door
from support.keys import admin_headers, bearing
from support.scripted import script
from support.servers import command, eventually, serving
from support.text_models import save_text_model, user

UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
SLOTS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model") / "a model")


@contextmanager
def admitting(folder, ledger, *flags):
    flags = "--alias=m", "--alias=same", "--admission-port=0", "--admission-ledger", ledger, *flags
    with serving(folder, "--max-lanes", SLOTS, *flags, key="api-key") as server:
        server.ledger = ledger
        yield server


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with closing(Ledger(file := tmp_path_factory.mktemp("ledger") / "ledger")) as ledger, ledger.transaction():
        ledger.set_capacity("a model that was once served", 9)
    with admitting(folder, file) as server:
        yield server


@pytest.fixture
def agents(server):
    """Three, whose slots come back after the test."""
    made = [Agent(server) for _ in range(3)]
    yield made
    for agent in made:
        revoke(server, agent)


def revoke(server, agent):
    return server.call(f"/admin/admission/tokens/{agent.grant['id']}", headers=admin_headers(), method="DELETE")[0]


def survey(server):
    (only,) = server.call("/admin/admission", headers=admin_headers())[1]["data"]
    return only


def refusal(answer):
    status, body = answer
    assert body.keys() == {"kind", "code", "message"} and body["kind"] == "error", body
    return status, body["code"]


def test_a_lease_from_its_request_to_its_release(server, agents):
    agent, before = agents[0], time.time() * 1000
    assert agent.door.call("/v1/health") == (200, {"ok": True, "protocolVersion": 1})
    assert re.fullmatch(f"sched_{UUID}", agent.grant["token"])
    assert agent.grant["expiresAtMs"] == pytest.approx(before + 600_000, abs=60_000)
    extras = {"missionId": "x", "assignmentId": "y", "estimatedInputTokens": 9, "maxOutputTokens": 9}
    outcome = agent.request(None, **extras)
    admitted, lease = outcome["admitted"], outcome["admitted"]["lease"]
    assert re.fullmatch(f"inference_{UUID}", name := admitted["inferenceRequestId"])
    assert re.fullmatch(f"inflease_{UUID}", lease["leaseId"]) and re.fullmatch(r"[\w.-]+", admitted["resourceId"])
    assert admitted.keys() == {"inferenceRequestId", "resourceId", "logicalAgentId", "slot", "lease"}
    assert lease.keys() == {"ownerId", "leaseId", "slot", "acquiredAtMs", "expiresAtMs"}
    assert lease["expiresAtMs"] - 600_000 == lease["acquiredAtMs"] >= int(before)
    assert agent.status(name) == agent.request(name) == outcome == {"status": "admitted", "admitted": admitted}
    assert agent.outcome("cancel", inferenceRequestId=name) == {"status": "running", "inferenceRequestId": name}
    renewed = agent.outcome("renew", admitted=admitted)
    later = lease | {"expiresAtMs": renewed["expiresAtMs"]}
    assert renewed == {
        "status": "renewed",
        "admitted": admitted | {"lease": later},
        "expiresAtMs": later["expiresAtMs"],
    }
    assert later["expiresAtMs"] > lease["expiresAtMs"]
    assert agent.release(admitted, "FAILED") == {"status": "released", "inferenceRequestId": name}
    assert agent.release(admitted) == {"status": "not_found"}
    assert agent.outcome("renew", admitted=admitted) == {"status": "not_found", "inferenceRequestId": name}
    assert agent.status(name) == {"status": "terminal", "inferenceRequestId": name, "state": "FAILED"}


def test_aliases_share_the_lanes_and_the_queue_goes_by_the_protocols_points(server, agents):
    agent = agents[0]
    held = [agent.request(name, model=name)["admitted"] for name in ("m", "same")]
    asked = {
        "plain": {},
        "interactive": {"priority": {"base": 0, "interactive": True}},
        "unblocking": {"dependency": {"unblocksCount": 3}},
        "verifying": {"priority": {"base": 0.5, "verification": True}},
        "capped": {"priority": {"base": -100}, "dependency": {"unblocksCount": 99}},
    }
    for name, fields in asked.items():
        assert agent.request(name, **fields) == {"status": "queued", "inferenceRequestId": name, "position": 1}
    assert [entry["priority"] for entry in survey(server)["queue"]] == [400, 200.5, 150, 100, 0]
    with closing(server.send("/metrics")) as connection:
        gauges = re.findall(
            r"^runtime_host_admission_(\w+)\{.*\} (\d+)", connection.getresponse().read().decode(), re.M
        )
    assert gauges == [("slots", "2"), ("leases", "2"), ("queue", "5")]
    assert agent.outcome("cancel", inferenceRequestId="capped")["status"] == "cancelled"
    agent.release(held[0])
    assert agent.status("verifying")["admitted"]["slot"] == 0 and agent.status("plain")["position"] == 3


def test_a_token_reaches_only_its_own_requests(agents):
    owner, other, _ = agents
    admitted = [owner.request(name).get("admitted") for name in "abc"][0]  # noqa: RUF015
    assert other.status("a") == {"status": "unknown", "inferenceRequestId": "a"}
    assert other.outcome("cancel", inferenceRequestId="c")["status"] == "not_found"
    assert other.outcome("renew", admitted=admitted)["status"] == other.release(admitted)["status"] == "not_found"
    assert other.request("a") == {"status": "queued", "inferenceRequestId": "a", "position": 2}
    assert refusal(other.post("cancel", executionId=owner.execution, inferenceRequestId="c")) == (403, "UNAUTHORIZED")
    path = f"/v1/status?executionId={owner.execution}&inferenceRequestId=a"
    assert refusal(other.door.call(path, headers=other.headers)) == (403, "UNAUTHORIZED")
    for forged in (
        {"resourceId": "x"},
        *({"lease": admitted["lease"] | {name: "x"}} for name in ("leaseId", "ownerId")),
    ):
        assert owner.release(admitted | forged) == {"status": "not_found"}
    assert owner.status("a")["admitted"] == admitted and owner.status("c")["position"] == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(({"protocolVersion": version}, (400, "PROTOCOL_MISMATCH")) for version in ("1", 2, True, None)),
        ({"model": "absent"}, (404, "RESOURCE_NOT_REGISTERED")),
        ({"missionId": " " * 1_000_000}, (413, "MALFORMED_REQUEST")),
        *(
            (fields, (400, "MALFORMED_REQUEST"))
            for fields in (
                {"executionId": ""},
                {"logicalAgentId": None},
                {"provider": 1},
                *({"priority": bad} for bad in (5, {}, {"base": "1"}, {"base": float("nan")}, {"base": 10**400})),
                {"dependency": {"unblocksCount": -1}},
            )
        ),
    ],
)
def test_a_bad_request_gets_the_protocols_error(server, fields, expected):
    agent = Agent(server)
    assert refusal(agent.post("request", **agent.asking("a") | fields)) == expected


def test_bad_bodies_routes_and_sources_get_the_protocols_errors(agents):
    agent, malformed = agents[0], (400, "MALFORMED_REQUEST")
    for body in ("", "{", "[]"):
        assert refusal(agent.door.call("/v1/request", body, agent.headers)) == malformed
    assert refusal(agent.door.call("/v1/status?inferenceRequestId=a", headers=agent.headers)) == malformed
    assert (
        refusal(agent.post("renew", admitted={"inferenceRequestId": "a", "resourceId": "r", "lease": {}})) == malformed
    )
    for path in ("/v1/request", "/v1/models", "/admin/stats", "/v1/health/"):
        assert refusal(agent.door.call(path, headers=agent.headers)) == (404, "MALFORMED_REQUEST")
        assert refusal(agent.door.call(path)) == (401, "UNAUTHORIZED")
    for header in ({"origin": "https://page.example"}, {"host": "rebound.example"}):
        assert refusal(agent.door.call("/v1/health", headers=header)) == (403, "UNAUTHORIZED")


def test_only_a_live_token_opens_the_port_and_it_opens_nothing_else(server, agents):
    live, revoked, brief = *agents[:2], Agent(server, ttlMs=1)
    assert (revoke(server, revoked), revoke(server, revoked)) == (200, 404)
    eventually(lambda: time.time() * 1000 > brief.grant["expiresAtMs"])
    for headers in (revoked.headers, brief.headers, server.headers, admin_headers(), bearing("sched_é"), {}):
        assert refusal(live.door.call("/v1/request", "{}", headers)) == (401, "UNAUTHORIZED")
    for headers in (live.headers, server.headers):
        assert server.call("/admin/admission/tokens", {"executionId": "e"}, headers)[0] == 401
    assert server.call("/v1/models", headers=live.headers)[0] == 401


def test_a_token_is_shown_once_and_stored_hashed(server, agents):
    secret = agents[0].grant["token"].removeprefix("sched_")
    agents[0].request("a")
    listed = server.call("/admin/admission/tokens", headers=admin_headers())[1]["data"]
    assert agents[0].grant["id"] in [each["id"] for each in listed] and secret not in json.dumps(listed) + server.log
    for file in server.ledger.parent.iterdir():
        assert secret.encode() not in file.read_bytes()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 or file.suffix == ".lock"


def test_with_every_slot_leased_no_inference_request_waits_or_writes(server, agents):
    """The test holds the ledger's write lock, and keeps the service's thread waiting for it."""
    assert [agent.request("a")["status"] for agent in agents] == ["admitted", "admitted", "queued"]

    def infer(_):
        body = {"model": "m", "messages": user("hi"), "max_tokens": 9, "cache_salt": script([50, 60])}
        return [server.call(path, body)[0] for path in ("/v1/chat/completions", "/v1/messages")]

    with closing(sqlite3.connect(server.ledger)) as database, ThreadPoolExecutor(8) as pool:
        version = database.execute("PRAGMA data_version").fetchone()
        assert [*pool.map(infer, range(8))] == [[200, 200]] * 8
        assert agents[2].status("a")["position"] == 1
        assert database.execute("PRAGMA data_version").fetchone() == version
        database.execute("BEGIN IMMEDIATE")
        blocked = pool.submit(agents[2].post, "request", **agents[2].asking("b"))
        assert [*pool.map(infer, range(SLOTS))] == [[200, 200]] * SLOTS
        assert refusal(blocked.result()) == (503, "SCHEDULER_UNAVAILABLE")
        database.rollback()
    assert agents[2].status("b")["status"] == "unknown" and agents[2].request("b")["position"] == 2


def test_a_generating_holder_outlasts_its_lease_and_a_dead_one_does_not(folder, tmp_path):
    with admitting(folder, tmp_path / "ledger", "--admission-lease=3") as server:
        live, dead, waiter = (Agent(server) for _ in range(3))
        held = live.request("a")["admitted"]
        body = {"model": "m", "prompt": "a", "stream": True, "cache_salt": script([50], then="wait")}
        with closing(server.send("/v1/completions", body)) as connection:
            connection.getresponse()
            lost = dead.request("a")["admitted"]
            assert waiter.request("a")["status"] == waiter.request("b")["status"] == "queued"
            taken = waiter.wait("a")
            assert taken["slot"] == lost["slot"] and taken["lease"]["acquiredAtMs"] >= lost["lease"]["expiresAtMs"]
            assert dead.status("a")["state"] == "INTERRUPTED" and waiter.status("b")["position"] == 1
            assert live.release(held)["status"] == "released"


class Crowd:
    """Agents that take turns, and repeat any call that got no answer."""

    def __init__(self, server):
        self.agents, self.ending = [Agent(server, ttlMs=10**7) for _ in range(6)], False
        self.holders, self.turns, self.lock = {}, 0, threading.Lock()

    def insist(self, call, *arguments):
        def attempt():
            try:
                return call(*arguments)
            except (OSError, http.client.HTTPException, json.JSONDecodeError):
                time.sleep(0.05)

        return eventually(attempt)

    def run(self, agent):
        for name in map(str, count()):
            if self.ending:
                return
            outcome = self.insist(agent.request, name)
            while outcome["status"] == "queued":
                time.sleep(0.01)
                outcome = self.insist(agent.status, name)
            assert outcome["status"] == "admitted", "a queued entry was lost"
            admitted = outcome["admitted"]
            with self.lock:
                assert admitted["slot"] in range(SLOTS) and self.holders.setdefault(admitted["slot"], agent) is agent
            assert self.insist(agent.status, name) == outcome, "a lease was lost"
            with self.lock:
                del self.holders[admitted["slot"]]
                self.turns += 1
            self.insist(agent.release, admitted)
            assert self.insist(agent.status, name)["state"] == "COMPLETED"


def test_repeated_kills_never_exceed_the_capacity_or_lose_a_queued_entry(folder, tmp_path):
    chance, kills, crowd = random.Random(0), 4, None
    with ThreadPoolExecutor(6) as pool, ExitStack() as cleanup:
        for life in range(kills + 1):
            with admitting(folder, tmp_path / "ledger") as server:
                if not crowd:
                    crowd = Crowd(server)
                    cleanup.callback(setattr, crowd, "ending", True)
                    runs = [pool.submit(crowd.run, agent) for agent in crowd.agents]
                goal = crowd.turns + chance.randint(8, 16)
                for agent in crowd.agents:
                    agent.door = admission_door(server)
                eventually(lambda: crowd.turns >= goal or any(run.done() for run in runs))  # noqa: B023
                if life == kills:
                    crowd.ending = True
                    assert [run.result() for run in runs] == [None] * 6
                    assert (survey(server)["running"], survey(server)["queue"]) == ([], [])
            with closing(sqlite3.connect(f"file:{server.ledger}?mode=ro", uri=True)) as database:
                states = dict(database.execute("SELECT state, count(*) FROM entries GROUP BY state").fetchall())
            assert states.get("RUNNING", 0) <= SLOTS and states.keys() <= {"QUEUED", "RUNNING", "COMPLETED"}
    assert states == {"COMPLETED": crowd.turns}


def test_flags_that_cannot_work_are_refused_before_any_model_loads(server):
    for flags, cause in (
        (["--admission-slots=2"], "need --admission-port"),
        ([f"--admission-port={server.port}"], "Change --admission-port"),
        (["--admission-port=0", f"--admission-ledger={server.ledger}"], "another server has it"),
    ):
        result = command("serve", "absent", "--port=0", *flags)
        assert result.returncode and cause in result.stderr
