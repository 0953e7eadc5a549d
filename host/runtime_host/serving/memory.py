"""The memory that the loaded models share, and who gives way when it runs out."""

import asyncio
import ctypes
import gc
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from runtime_host.routing.budget import Allowance, file_bytes
from runtime_host.routing.bundles import select
from runtime_host.spec import LoadError
from runtime_host.spec.machine import total_bytes

PROCESS_BYTES = 128 << 20
"""What a model costs beyond its weights and pools: a Python process, its kernels and buffers, and a tokenizer."""
LEAST_POOL = 32 << 20
DEFAULT_SHARE = 0.8
SHRINKAGE = {None: 1, "q8_0": 8.5 / 32, "q4_0": 4.5 / 32}
"""At the most, which is from float32."""
PATIENCE_SECONDS = 5.0
"""How long a model may stay busy in the way of another, before its new requests wait so that its open ones run out."""


class TooLarge(LoadError):
    """For the budget, even alone."""


class Tenant(Protocol):
    active: int
    """Its open requests."""
    loaded_at: float
    used_at: float

    @property
    def leaving(self) -> bool: ...

    @property
    def settled(self) -> bool:
        """False while it loads."""

    def give_way(self, asked: bool) -> None:
        """Take no new requests, and unload once the open ones have ended. Until then it can be called off."""


def estimate(model: str, backend: str | None, quantize: str | None) -> int:
    """All but the pools, from the model's files. It may download them. Raises LoadError."""
    return PROCESS_BYTES + int(file_bytes(select(model, backend).artifact) * SHRINKAGE[quantize])


def return_memory(collect: bool = False) -> None:
    """A tokenizer and its work are small blocks, which glibc keeps once they are freed."""
    if collect:
        gc.unfreeze()  # The models that loaded at the start are among the frozen objects.
        gc.collect()
        gc.freeze()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Budget:
    """Pools count in full, though they take memory only as they fill."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.strict = limit or int(total_bytes() * DEFAULT_SHARE), limit is not None
        """Unless it is strict, a model that is alone may pass the limit, and the machine decides."""
        self.charges: dict[Tenant, int] = {}
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()

    @property
    def used(self) -> int:
        return sum(self.charges.values())

    def check(self, name: str, size: int) -> None:
        if self.strict and size > self.limit:
            raise TooLarge(
                f"{name} needs at least {-(-size >> 20):,} MiB, and --memory allows {self.limit >> 20:,} MiB. "
                "Raise that, or try --quantize q4_0."
            )

    def share_out(self, estimates: Mapping[str, int]) -> dict[str, Allowance]:
        """To the models that fit together, in order: pools of equal parts of the rest, with one part left over."""
        room = self.limit
        fitting: list[str] = []
        for name, size in estimates.items():
            self.check(name, size)
            if not fitting or size + LEAST_POOL * (len(fitting) + 1) <= room:
                room -= size
                fitting.append(name)
        return {name: self.allowance(estimates[name], room // (len(fitting) + 1)) for name in fitting}

    def allowance(self, estimate: int, pool: int | None = None) -> Allowance:
        """By default its pool is a third of what it would leave, whatever else is loaded."""
        pool = max(LEAST_POOL, (self.limit - estimate) // 3 if pool is None else pool)
        left = max(pool, (self.limit if self.strict else total_bytes()) - estimate)
        return Allowance(self.limit - PROCESS_BYTES if self.strict else None, pool / left)

    def follow_accelerator(self, tenant: Tenant, free: int) -> None:
        """By default the limit is the memory where the models run. `free` is what `tenant` found there."""
        if not self.strict:
            self.limit = free + self.used - self.charges.get(tenant, 0)

    async def take(self, tenant: Tenant, size: int) -> None:
        """Wait for room, in order of asking."""
        began = time.monotonic()
        async with self._turn:
            asked: list[Tenant] = []
            try:
                while (short := self._short(tenant, size)) > 0:
                    chosen = self._choose(short, began)
                    for other in {*asked, *chosen}:
                        other.give_way(other in chosen)
                    asked = chosen
                    await self._change()
            finally:
                for other in asked:
                    other.give_way(False)
            self.charges[tenant] = size

    async def grow(self, tenant: Tenant, size: int) -> bool:
        """Put right an estimate, if no busy model is in the way. It never waits for one, which may be waiting too."""
        while (short := self._short(tenant, size)) > 0:
            if not (chosen := self._choose(short, float("inf"))):
                return False
            for other in chosen:
                other.give_way(True)
            await self._change()
        self.charges[tenant] = size
        return True

    def release(self, tenant: Tenant) -> None:
        self.charges.pop(tenant, None)
        self.wake()

    def wake(self) -> None:
        """Call it when a tenant has settled, or has become idle."""
        self._changed.set()

    def _short(self, tenant: Tenant, size: int) -> int:
        return self.used - self.charges.get(tenant, 0) + min(size, self.limit) - self.limit

    def _choose(self, short: int, waiting_since: float) -> list[Tenant]:
        """Enough to free `short` bytes, or none: the idle before the busy, and the longest unused first."""
        now, chosen = time.monotonic(), []
        for each in sorted(self.charges, key=lambda each: (each.active > 0, not each.leaving, each.used_at)):
            overdue = now - max(waiting_since, each.loaded_at) >= PATIENCE_SECONDS
            if short > 0 and each.settled and (overdue or not each.active):
                chosen.append(each)
                short -= self.charges[each]
        for each in chosen[::-1]:
            if short + self.charges[each] <= 0:
                chosen.remove(each)
                short += self.charges[each]
        return chosen if short <= 0 else []

    async def _change(self) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS / 10):
                await self._changed.wait()
