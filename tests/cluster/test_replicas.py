"""`serve --ray` on a real cluster of one node."""

import io
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from runtime_host.kit.speech import save_tiny_whisper, warble
from support.cluster import PRIVATE, cluster
from support.keys import admin_headers
from support.receipts import fetch
from support.servers import command, environment, eventually, gone, serving
from support.sounds import encoded
from support.streams import CHATS, listen, varied_model, whole
from support.text_models import save_text_model, user


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, environment() as env, cluster(env, cpus=4) as started:
        for name, value in PRIVATE.items():
            patch.setenv(name, value)
        yield started


@contextmanager
def replicated(ray, *arguments, replicas=2):
    with serving(*arguments, "--ray", ray.address, "--replicas", replicas, "--threads", 1) as server:
        yield server
        server.process.terminate()
        assert server.process.wait() == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return varied_model(tmp_path_factory.mktemp("varied"))


@pytest.fixture(scope="module")
def server(ray, model):
    with replicated(ray, *model) as server:
        yield server


def workers(ray, folder=None):
    """All the replicas' workers, the oldest first, or those of a scripted model."""
    found = [each for each in ray.processes() if "runtime_host.serving" in each.info["cmdline"]]
    if folder:
        found = [each for each in found if f'"pid": {each.pid},' in (folder / "journal").read_text()]
    return sorted(found, key=psutil.Process.create_time)


def figures(server):
    [only] = server.call("/admin/stats", None, admin_headers())[1]["models"].values()
    return only


def chat(server, messages, **fields):
    body = {"model": "base", "messages": messages, "max_tokens": 20, "seed": 0} | fields
    status, reply = server.call("/v1/chat/completions", body)
    assert status == 200, reply
    usage = reply["usage"]
    return reply["choices"][0]["message"], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def test_conversations_share_the_replicas_and_their_later_turns_hit_the_cache(server):
    system = {"role": "system", "content": "the cat sat on a mat. " * 30}
    chats = [[system, *user(f"{number} " * 60)] for number in range(8)]
    firsts = [chat(server, each) for each in chats]
    assert [cached < 64 for _, _, cached in firsts].count(True) == 2  # Each replica has read the system prompt once.
    with ThreadPoolExecutor(4) as pool:
        for turn in range(2):
            chats = [[*each, first[0], *user(f"and {turn} " * 20)] for each, first in zip(chats, firsts, strict=True)]
            thens = [*pool.map(chat, [server] * 8, chats[::-1])][::-1]
            assert all(then[2] >= first[1] - 16 for first, then in zip(firsts, thens, strict=True))
            firsts = thens


def test_sixteen_streams_are_the_same_after_the_loss_of_a_replica(ray, server, model):
    def heard_from(server):
        heard = [[] for _ in CHATS]
        return heard, pool.map(listen, [server] * 16, CHATS, heard)

    with ThreadPoolExecutor(16) as pool:
        with serving(*model) as plain:
            calm, running = heard_from(plain)
            list(running)
            receipt = fetch(plain, calm[0][0]["id"])
        assert {whole(chunks)[2] for chunks in calm} == {"length"}
        list(pool.map(listen, [server] * 16, [each | {"max_tokens": 1} for each in CHATS], [[]] * 16))  # For grammars.
        for losses in (1, 2):  # The second time, all is left to the first one's replacement.
            pair = workers(ray)
            for worker in pair:
                worker.suspend()
            struck, running = heard_from(server)
            eventually(lambda: figures(server)["open_replies"] >= 14)  # Steering may need a worker first.
            while not all(len(chunks) > 1 for chunks in struck):
                for worker in pair:  # In a shell, where no listening thread can make the step a long one.
                    subprocess.run(f"kill -CONT {worker.pid}; sleep 0.002; kill -STOP {worker.pid}", shell=True)
                time.sleep(0.1)
            assert not any(whole(chunks)[2] for chunks in struck) and figures(server)["replicas"] == 2
            pair[0].parent().kill()
            for worker in pair:
                worker.resume()
            list(running)
            assert [*map(whole, struck)] == [*map(whole, calm)]
            assert server.call("/health")[0] == 200 and gone(pair[0].pid) and not gone(pair[1].pid)
            eventually(lambda: figures(server)["replicas"] == 2)
            assert figures(server)["restarts"] == losses
    theirs = fetch(server, struck[0][0]["id"])
    assert all(theirs[name] == receipt[name] for name in ("outputHash", "modelHash", "runtimeHash"))
    assert [figures(server)[name] for name in ("lanes", "queue", "kv_pages_held")] == [0, 0, 0]


def test_an_adapter_is_loaded_on_every_replica_or_on_none(server, model, tmp_path):
    folder = model[model.index("--lora") + 1].partition("=")[2]
    new = {"model": "base", "name": "again", "path": folder}
    assert server.call("/admin/adapters", new | {"path": str(tmp_path)}, admin_headers())[0] == 400
    assert server.call("/admin/adapters", new, admin_headers())[0] == 201
    for salt in "ab":  # New conversations take the replicas in turn.
        said = chat(server, user("the cat"), model="again", cache_salt=salt)[0]
        assert all(chat(server, user("the cat"), model="tuned", cache_salt=salt + "x")[0] == said for _ in "ab")
        assert chat(server, user("the cat"), cache_salt=salt)[0] != said
    assert server.call("/admin/adapters/again", None, admin_headers(), "DELETE")[0] == 200


def test_nothing_listens_beyond_loopback(ray, server):
    sockets = [each for process in ray.processes() for each in process.info["net_connections"]]
    sockets += psutil.Process(server.process.pid).net_connections()
    ends = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert ends and ends <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in word for process in ray.processes() for word in process.info["cmdline"])


def test_errands_run_on_a_replica_which_does_not_outlive_its_host(ray, tmp_path):
    def heard(server):
        audio = io.BytesIO(encoded(warble(2)))
        return server.client.audio.transcriptions.create(model=str(tmp_path), file=audio, language="en").text

    flags, before = (save_tiny_whisper(tmp_path), "--backend", "cpu_amx"), {*workers(ray)}
    with serving(*flags) as plain, serving(*flags, "--ray", ray.address, "--threads", 1) as server:
        assert heard(server) == heard(plain) != ""
        [worker] = {*workers(ray)} - before
        actor = worker.parent()
        server.process.kill()
        eventually(lambda: gone(worker.pid) and gone(actor.pid))


def test_a_frozen_replica_is_left_and_one_with_other_arithmetic_is_kept_out(ray, tmp_path):
    with replicated(ray, folder := save_text_model(tmp_path), "--hang-timeout", 3) as server:
        (folder / "drifting").touch()
        (actor := workers(ray, folder)[0].parent()).suspend()
        assert [server.call("/v1/completions", {"prompt": prompt})[0] for prompt in "xy"] == [200, 200]
        assert "silent for 3 seconds" in server.log
        actor.kill()
        eventually(lambda: "is kept out" in server.log and "as its arithmetic id, where scripted is" in server.log)
        assert figures(server)["replicas"] == 1
        for prompt in "abc":
            assert server.call("/v1/completions", {"prompt": prompt})[1]["system_fingerprint"] == "scripted"
    done = command("serve", folder, "--port", 0, "--ray", ray.address, "--replicas", 2, "--threads", 1)
    assert done.returncode and "as its arithmetic id" in done.stderr and "Traceback" not in done.stderr


def test_a_cluster_that_is_too_small_is_refused(ray, tmp_path):
    done = command("serve", save_text_model(tmp_path), "--port", 0, "--ray", ray.address, "--replicas", 5)
    assert done.returncode and "room for 4 replicas" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "2"], "need --ray"),
        (["--ray", "auto", "--lock", os.devnull], "cannot go with --ray"),
        (["--ray", "auto", "--memory", "1GiB"], "cannot go with --ray"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, words, tmp_path):
    done = command("serve", tmp_path, "--port", 0, *flags)
    assert done.returncode and words in done.stderr
