"""Full queues, timeouts and clients that leave."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from runtime_host.api.openai_requests import completion_request
from runtime_host.api.translating import passed_on
from runtime_host.chat import Request
from runtime_host.chat.grammars import CACHED
from runtime_host.serving import Limits, Unavailable
from support.scripted import journal, script
from support.servers import eventually, serving
from support.text_models import save_text_model, spell
from support.workers import connected, scripted_plugin  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


async def refusal(request):
    with pytest.raises(Unavailable) as caught:
        await request
    return caught.value.status, caught.value.code, caught.value.retry_after


async def queued(ask, salt, **fields):
    before, task = len(ask.worker.jobs), asyncio.create_task(ask(salt, **fields))
    while len(ask.worker.jobs) == before and not task.done():
        await asyncio.sleep(0.001)
    return task


def test_a_full_queue_refuses_all_but_higher_priorities_and_loses_nothing(folder):
    async def main():
        async with connected(folder, Limits(queue=2), max_lanes=1) as ask:
            blocker, said = await queued(ask, script(then="wait")), spell(folder, "x")
            waiting = [await queued(ask, script(said)) for _ in range(2)]
            assert (await refusal(ask(script())))[:2] == (429, "queue_full")
            waiting += [await queued(ask, script(said), priority="interactive") for _ in range(3)]
            assert (await refusal(ask(script(), priority=1000)))[:2] == (429, "queue_full")
            blocker.cancel()
            assert await asyncio.gather(*waiting) == ["x"] * 5

    asyncio.run(main())


def test_the_queue_and_the_request_each_have_a_timeout(folder):
    async def main():
        async with connected(folder, Limits(queue_seconds=1, request_seconds=2), max_lanes=1) as ask:
            blocker = await queued(ask, running := script(then="wait"))
            assert await refusal(ask(late := script())) == (503, "queue_timeout", 1)
            assert await refusal(blocker) == (504, "request_timeout", None)
            assert await ask(script(spell(folder, "x"))) == "x"
            assert journal(folder, "retire", running) and not journal(folder, "admit", late)

    asyncio.run(main())


def test_a_thousand_disconnects_leak_nothing(folder):
    """Each has a grammar of its own, which the worker is told to free only once nothing refers to its request."""

    def leave(number):
        body = {"prompt": [9] * (1 + number % 60), "cache_salt": script([50], "repeat"), "stream": number % 4 > 0}
        with closing(server.send("/v1/completions", body | {"guided_regex": f"[a-z]*{number}"})) as connection:
            if number % 4 == 3:
                connection.getresponse().readline()
            else:
                time.sleep(number % 4 / 200)

    def unmatched(begun, ended):
        return len(journal(folder, begun)) - len(journal(folder, ended))

    (folder / "journal").unlink(missing_ok=True)
    with serving(folder, "--max-lanes", 4) as server:
        host = psutil.Process(server.process.pid)
        reply_id = server.call("/v1/completions", {"prompt": "a", "guided_regex": "a*"})[1]["id"]
        assert server.call(f"/v1/receipts/{reply_id}")[0] == 200
        files = host.num_fds()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(leave, range(1000)))
        eventually(lambda: unmatched("admit", "retire") == 0 and unmatched("compile", "free") <= CACHED, 30)
        eventually(lambda: host.num_fds() <= files, 30)
        assert len(journal(folder, "compile")) > 250 > CACHED
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 200


@pytest.mark.parametrize(
    ("fields", "priority"),
    [
        ({}, 0),
        ({"priority": 7}, 7),
        ({"priority": "background"}, -100),
        ({"service_tier": "auto"}, 0),
        ({"service_tier": "priority"}, 100),
        ({"service_tier": "flex", "priority": 3}, 3),
    ],
)
def test_every_protocol_takes_a_priority(fields, priority):
    assert completion_request({"prompt": "a"} | fields)[0].priority == priority
    assert Request.parse({"prompt": "a"} | passed_on(fields)[0]).priority == priority
