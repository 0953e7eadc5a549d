"""The catalogue under seeded storms of requests, cancellations and commands, with stand-ins for the workers."""

import asyncio
import random
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from runtime_host.chat import Catalogue, Recipe, resident
from runtime_host.routing.budget import Footprint
from runtime_host.serving import Limits, Unavailable, memory
from runtime_host.serving.memory import PROCESS_BYTES, Budget
from runtime_host.spec import LoadError

MIB = 1 << 20


class Worker:
    def __init__(self, pools):
        self.failure, self.users, self.ended, self._pools = None, 0, False, pools

    def wait(self):
        return SimpleNamespace(footprint=Footprint(0, self._pools))

    async def connect(self):
        pass

    def disconnect(self):
        pass


class World:
    def __init__(self, pools, limit, limits=Limits(), idle=None, failing=0.0):  # noqa: B008
        self.workers, self.faults, self._failing, self._rng = [], [], failing, random.Random(0)
        recipes = [Recipe(name, self._opener(size * MIB), [name]) for name, size in pools.items()]
        self.models = Catalogue(recipes, Budget(limit), limits, idle)

    def _opener(self, pools):
        def end(worker):
            worker.ended = True
            if worker.users:
                self.faults.append("a busy model was unloaded")

        def open_model(stack, allowance):
            self.workers.append(worker := Worker(pools))
            stack.callback(end, worker)
            time.sleep(0.002)
            if self._rng.random() < self._failing:
                raise LoadError("It broke.")
            return SimpleNamespace(worker=worker, info=SimpleNamespace(context=1))

        return open_model

    async def ask(self, name, seconds):
        _, found = await self.models.find(name)
        await found.wait()
        with ExitStack() as stack:
            worker = self.models.held(name, found, stack).worker
            assert not worker.ended and self.models.budget.used <= self.models.budget.limit
            worker.users += 1
            try:
                await asyncio.sleep(seconds)
            finally:
                worker.users -= 1


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(resident, "RETRY_SECONDS", 0.005)
    monkeypatch.setattr(resident, "return_memory", lambda collect: None)


@pytest.mark.parametrize("seed", range(4))
def test_no_request_is_stranded_and_no_busy_model_goes(seed):
    async def storm():
        rng, requests = random.Random(seed), []
        world = World({"a": 10, "b": 60, "c": 200}, 2 * PROCESS_BYTES + 100 * MIB, idle=0.003, failing=0.1)
        for _ in range(400):
            name, luck = rng.choice("abc"), rng.random()
            if luck < 0.7:
                requests.append(asyncio.create_task(world.ask(name, rng.random() / 200)))
            elif luck < 0.85 and requests:
                rng.choice(requests[-5:]).cancel()
            elif luck < 0.88:
                world.models.residents[name].stop("explicit_stop")
            else:
                world.models.residents[name].activate()
            await asyncio.sleep(rng.choice([0, 0, 0.001, 0.003]))
        outcomes = await asyncio.wait_for(asyncio.gather(*requests, return_exceptions=True), 60)
        assert {type(each) for each in outcomes} == {type(None), Unavailable, asyncio.CancelledError}
        assert not any(each.active or each.waiters for each in world.models.named)
        await world.models.close()
        assert not world.faults and not world.models.budget.used and all(each.ended for each in world.workers)

    asyncio.run(storm())


def test_a_model_that_is_never_idle_does_not_starve_another():
    async def contest():
        world, done = World({"a": 0, "b": 0}, PROCESS_BYTES), asyncio.Event()

        async def pester(seconds):
            while not done.is_set():
                await world.ask("a", seconds)

        await world.ask("a", 0)
        pesterers = asyncio.gather(pester(0.003), pester(0.005))
        await asyncio.wait_for(world.ask("b", 0), 60)
        done.set()
        await pesterers
        await world.models.close()
        assert not world.faults

    asyncio.run(contest())


def test_the_wait_for_memory_is_bounded_in_time_and_number_and_harms_nobody():
    async def crowd():
        world = World({"a": 0, "b": 0}, PROCESS_BYTES, Limits(queue=40, queue_seconds=0.5))
        await world.models.residents["a"].wait(patient=True)
        refusals = await asyncio.gather(*(world.ask("b", 0) for _ in range(41)), return_exceptions=True)
        assert [each.code for each in refusals] == ["queue_timeout"] * 40 + ["queue_full"]
        assert "waiting for memory" in str(refusals[0])
        await world.ask("a", 0)
        assert len(world.workers) == 1
        await world.models.close()

    asyncio.run(crowd())
