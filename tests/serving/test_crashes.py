"""A worker dies or hangs under real kernels, or under a script."""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from runtime_host.serving import Limits, Unavailable
from support.scripted import journal, script
from support.servers import eventually, serving
from support.streams import CHATS, listen, varied_model, whole
from support.text_models import save_text_model, spell
from support.workers import connected, scripted_plugin  # noqa: F401


def test_sixteen_streams_are_the_same_after_kill_9(tmp_path):
    calm, struck = [[] for _ in CHATS], [[] for _ in CHATS]
    with serving(*varied_model(tmp_path)) as server, ThreadPoolExecutor(16) as pool:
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
