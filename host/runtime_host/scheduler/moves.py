"""Ways to a task's state besides prefill. Each may fail, at the cost only of computing it again."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Protocol

from runtime_host.spec import Engine, Generation, Held, OpState, Seed, StateError, taints_within

ARRIVAL_BYTES = 32 << 20
"""How much state is brought in before each tick: some milliseconds' worth, where prefill would take a whole tick."""

Move = Generator[None, None, None]
"""Work that pauses for ticks to run. Closing it lets go of all that it holds."""


class Tier(Protocol):
    """Keeps cached prefixes somewhere that outlasts the pool."""

    def keep(self, tokens: Sequence[int], generation: Generation) -> None:
        """Save the state of these tokens, which is in the cache now, when there is time."""

    def spare(self, pages: int) -> None:
        """The cache is about to shrink to this many pages: save now what it could lose, and pin nothing."""

    def fetch(self, tokens: Sequence[int], generation: Generation, cached: int) -> Move | None:
        """A way to cache more than `cached` of the tokens, if it has one."""


def run_op(engine: Engine, op: int, pace: int) -> Generator[None, None, bytes | None]:
    """Pump an op to its end, `pace` bytes at a time. Returns its snapshot, or raises its error."""
    ended = False
    try:
        while True:
            engine.pump(pace)
            status = engine.op_poll(op)
            if ended := status.state not in (OpState.PENDING, OpState.RUNNING):
                break
            yield
    finally:
        if not ended:
            engine.op_cancel(op)
            engine.op_poll(op)
    if status.error:
        raise status.error
    return status.snapshot


def hold(engine: Engine, tokens: Sequence[int], generation: Generation) -> Held | None:
    """A complete sequence of just these tokens, if the cache has one that the generation accepts."""
    for taint in taints_within(generation.cache_precision):
        with suppress(StateError):
            held = engine.sequence_create(tokens, generation.namespace, taint)
            if held.complete and held.length == len(tokens):
                return held
            engine.sequence_free(held.sequence)
    return None


def fork(engine: Engine, lane: int, length: int) -> Seed | None:
    """A lease on the start of a running lane."""
    with suppress(StateError):
        sequence = engine.sequence_fork(lane).sequence
        try:
            engine.space_trim(sequence, length)
            return engine.seed_adopt(sequence)
        finally:
            engine.sequence_free(sequence)
    return None


def demote(engine: Engine, tokens: Sequence[int], generation: Generation) -> Held | None:
    """Move a cached sequence to the host's memory, without a pause, since its pages are wanted now."""
    if held := hold(engine, tokens, generation):
        with suppress(StateError):
            for _ in run_op(engine, engine.space_demote(held.sequence, generation.cache_precision), ARRIVAL_BYTES):
                pass
            return held
        engine.sequence_free(held.sequence)
    return None


def promote(engine: Engine, sequence: int) -> Move:
    """Move a demoted sequence into the cache."""
    with suppress(StateError):
        yield from run_op(engine, engine.space_promote(sequence), ARRIVAL_BYTES)
        engine.sequence_publish(sequence)
    engine.sequence_free(sequence)
