"""A worker dies or hangs under real kernels, or under a script."""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from runtime_host.serving import Limits, Unavailable
from support.adapters import save_adapter
from support.chat_models import chat_model
from support.scripted import journal, script
from support.servers import command, eventually, serving
from support.text_models import TEMPLATE, save_text_model, spell, user
from support.workers import connected, scripted_plugin  # noqa: F401

KINDS = [
    {},
    {"temperature": 0},
    {"model": "tuned"},
    {"steering": "calm"},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"guided_regex": "([a-z]{1,5} ){900}", "ignore_eos": False},
    {"model": "tuned", "guided_regex": "([0-9]{2},){900}", "ignore_eos": False},
    {"logprobs": True, "top_logprobs": 2},
]
CHATS = [
    {"model": "base", "messages": user(f"the cat {seed}"), "seed": seed, "max_tokens": 600, "ignore_eos": True} | kind
    for seed, kind in enumerate(KINDS * 2)
]


def listen(server, body, heard):
    with closing(server.send("/v1/chat/completions", body | {"stream": True})) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                heard.append(json.loads(line[6:]))


def whole(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = [each for choice in choices for each in (choice.get("logprobs") or {}).get("content") or []]
    return "".join(each["delta"].get("content") or "" for each in choices), logprobs, choices[-1]["finish_reason"]


def test_sixteen_streams_are_the_same_after_kill_9(tmp_path):
    base, profile = chat_model(tmp_path / "base", "llama"), tmp_path / "profile.json"
    (base / "chat_template.jinja").write_text(TEMPLATE)
    assert command("calibrate", base, "--backend", "cpu_amx", "--steer", "0:3:2", "-o", profile).returncode == 0
    variants = "--lora", f"tuned={save_adapter(tmp_path / 'lora', base)}", "--steering", f"calm={profile}"
    calm, struck = [[] for _ in CHATS], [[] for _ in CHATS]
    with serving(base, "--backend", "cpu_amx", "--alias", "base", *variants) as server, ThreadPoolExecutor(16) as pool:
        list(pool.map(listen, [server] * 16, CHATS, calm))
        [worker] = psutil.Process(server.process.pid).children()
        worker.suspend()
        running = pool.map(listen, [server] * 16, CHATS, struck)
        while not all(len(chunks) > 1 for chunks in struck):
            worker.resume()
            time.sleep(0.001)
            worker.suspend()
            time.sleep(0.02)
        assert not any(whole(chunks)[2] for chunks in struck)
        worker.kill()
        list(running)
        assert server.call("/health")[0] == 200
        before, after = (server.call(f"/v1/receipts/{each[0][0]['id']}")[1] for each in (calm, struck))
    assert [*map(whole, struck)] == [*map(whole, calm)]
    assert {whole(chunks)[2] for chunks in calm} == {"length"}
    assert (after["outputHash"], after["engineGeneration"]) == (before["outputHash"], before["engineGeneration"] + 1)


def test_a_request_that_keeps_killing_the_worker_fails_alone(tmp_path):
    folder, text = save_text_model(tmp_path, capabilities={"exact": True}), "0123456789" * 20

    async def main():
        async with connected(folder) as ask:
            others = [asyncio.create_task(ask(script(spell(folder, text), pause=0.001))) for _ in range(3)]
            with pytest.raises(Unavailable) as caught:
                await ask(script([50], "die"))
            assert (caught.value.status, caught.value.code) == (500, "worker_crashed")
            assert await asyncio.gather(*others) == [text] * 3
            assert ask.worker.restarts == 4

    asyncio.run(main())


def test_a_worker_that_hangs_is_replaced(tmp_path):
    folder = save_text_model(tmp_path, capabilities={"exact": True})

    async def main():
        async with connected(folder, Limits(hang_seconds=1)) as ask:
            hung = ask.worker.pid
            assert await ask(script(spell(folder, "xy"), "hang once")) == "xy"
            assert ask.worker.restarts == 1 and not psutil.pid_exists(hung)

    asyncio.run(main())


def test_without_exactness_a_stream_that_has_begun_ends_with_an_error(tmp_path):
    folder = save_text_model(tmp_path)
    with serving(folder) as server:
        request = {"prompt": "a", "cache_salt": script(spell(folder, "xy"), "die once")}
        *chunks, last = map(json.loads, server.events("/v1/completions", request))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "xy"
        assert last["error"]["code"] == "worker_died"
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 200


def test_a_worker_that_cannot_start_again_fails_its_requests_with_the_cause(tmp_path):
    folder = save_text_model(tmp_path, capabilities={"exact": True})

    async def main():
        async with connected(folder) as ask:
            waiting = asyncio.create_task(ask(salt := script([50], "wait")))
            await asyncio.to_thread(eventually, lambda: journal(folder, "admit", salt))
            save_text_model(folder, capabilities={"exact": True}, note="Other weights would give another text.")
            os.kill(ask.worker.pid, signal.SIGKILL)
            for request in (waiting, ask(script())):
                with pytest.raises(Unavailable, match="its files have changed"):
                    await request

    asyncio.run(main())
