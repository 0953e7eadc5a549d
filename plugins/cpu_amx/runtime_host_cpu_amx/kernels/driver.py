"""Runs a whole step on several threads, in one native call.

A step is a list of *phases*, each of which must end before the next begins. A phase is a number of tasks, and the
kernels to call for each. Every thread has a range of the tasks, and then takes what is left of the others' ranges.
A phase ends when its tasks are done, not when all threads arrive: one that is asleep or late holds up nobody.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from ..jit.code import LINE, Code, Word
from ..jit.values import I32, I64, Value

APART = 2 * LINE
"""The distance between words that different threads write, since processors fetch lines in pairs."""
GATE, INSIDE, DONE, CLAIMS = (APART * n for n in range(1, 5))
"""Words that follow the Crew record.

The gate counts up, and is odd during a step. INSIDE is how many helpers are in the step, and DONE how many of its
tasks have ended. Each thread's claim word is a phase's number, above how many of its range's tasks are taken.
"""
_TACT = 64
"""How long a thread waits before it takes others' tasks, in pauses. Even a look at their claims slows them."""
_SPINS = 256
"""How long a thread waits before it offers its core to others, in pauses."""
_PATIENCE = 2048
"""How many such offers a helper makes between steps before it goes to sleep."""


class Crew(NamedTuple):
    threads: Word
    phases: Word
    count: Word
    scratch: Word
    scratch_bytes: Word
    """For each thread."""
    give_way: Word
    """The address of the system's `sched_yield`."""


class Call(NamedTuple):
    kernel: Word
    arguments: Word


class Phase(NamedTuple):
    count: Word
    """The address of a number that is set once a step, before this phase. The tasks are that times `times`."""
    times: Word
    calls: Word
    call_count: Word


def run_calls(k: Code, calls: Value, count: Value, task: Value, scratch: Value) -> None:
    for index in k.range(0, count):
        call = k.record(Call, calls, index)
        k.call(call.kernel, call.arguments, task, scratch)


@dataclass(frozen=True)
class Leader:
    """Called as thread 0, with the Crew. When it returns, the step is done and no helper is looking at it."""

    def emit(self, k: Code, crew: Value, thread: Value, _: Value) -> None:
        k.store(k.number(0), crew + DONE)
        for other in k.range(0, k.record(Crew, crew).threads):
            k.store(k.number(0), crew + CLAIMS + other * APART)
        k.atomic_add(crew + GATE, 1)
        _run_phases(k, crew, thread)
        k.atomic_add(crew + GATE, 1)
        spins = k.variable(0)
        with k.repeat(lambda: k.atomic_load(crew + INSIDE) > 0):
            spins.set(_pause(k, crew, spins))


@dataclass(frozen=True)
class Helper:
    """Joins every step that it sees open. It returns once none has come for a while."""

    def emit(self, k: Code, crew: Value, thread: Value, _: Value) -> None:
        spins, joined = k.variable(0), k.variable(0)
        with k.repeat(lambda: spins < _SPINS + _PATIENCE):
            gate = k.atomic_load(crew + GATE)
            with k.when((gate & 1).equals(1) & gate.differs(joined)):
                k.atomic_add(crew + INSIDE, 1)
                with k.when(k.atomic_load(crew + GATE).equals(gate)):
                    _run_phases(k, crew, thread)
                k.atomic_add(crew + INSIDE, -1)
                joined.set(gate)
                spins.set(0)
            spins.set(_pause(k, crew, spins))


def _run_phases(k: Code, crew: Value, thread: Value) -> None:
    step, goal = k.record(Crew, crew), k.variable(0)
    scratch = step.scratch + thread * step.scratch_bytes
    for number in k.range(0, step.count):
        phase = k.record(Phase, step.phases, number)
        tasks, spins, owner = k.load(I64, phase.count) * phase.times, k.variable(0), k.variable(0)
        goal.set(goal + tasks)
        _drain(k, crew, phase, number, tasks, thread, step.threads, scratch)
        with k.repeat(lambda: k.atomic_load(crew + DONE) < goal):
            spins.set(_pause(k, crew, spins))
            with k.when((spins > _TACT) & (owner < step.threads - 1)):
                owner.set(owner + 1)
                _drain(k, crew, phase, number, tasks, (thread + owner) % step.threads, step.threads, scratch)


def _drain(
    k: Code, crew: Value, phase: Phase, number: Value, tasks: Value, owner: Value, threads: Value, scratch: Value
) -> None:
    """Do what is left of one thread's range. The first range is never the empty one."""
    first, end = ((tasks * n + threads - 1) // threads for n in (owner, owner + 1))
    claim, start, done = crew + CLAIMS + owner * APART, number << 32, k.variable(0)
    seen = k.variable(k.atomic_load(claim))
    with k.repeat(lambda: seen.at_least(start) < start + end - first):
        mine = seen.at_least(start)
        with k.when(k.atomic_replace(claim, seen, mine + 1)):
            run_calls(k, phase.calls, phase.call_count, first + mine - start, scratch)
            done.set(done + 1)
        seen.set(k.atomic_load(claim))
    with k.when(done > 0):
        k.atomic_add(crew + DONE, done)


def _pause(k: Code, crew: Value, spins: Value) -> Value:
    if k.isa.triple.startswith("x86_64"):
        k.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif k.isa.triple.startswith(("aarch64", "arm64")):
        k.intrinsic("llvm.aarch64.hint", ir.VoidType(), k.number(1, element=I32))
    with k.when(spins >= _SPINS):
        k.call(k.record(Crew, crew).give_way)
    return spins + 1


class Hop(NamedTuple):
    """The addresses of the pages that a row of a recurrence reads and writes. It reads zeros from address 0."""

    before: Word
    after: Word


@dataclass(frozen=True)
class Recurrence:
    """One task that makes a Scan's calls for each row in order, with the state in one buffer."""

    class Arguments(NamedTuple):
        rows: Word
        """The address of their count."""
        hops: Word
        layer: Word
        state: Word
        state_bytes: Word
        calls: Word
        call_count: Word

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a = k.record(self.Arguments, arguments)
        for row in k.range(0, k.load(I64, a.rows)):
            hop = k.record(Hop, a.hops, row)
            source = hop.before.differs(0).where(hop.before, hop.after) + a.layer
            for at in k.range(0, a.state_bytes, 4):
                k.store(hop.before.differs(0).where(k.load(I32, source + at), 0), a.state + at)
            run_calls(k, a.calls, a.call_count, row, scratch)
            for at in k.range(0, a.state_bytes, 4):
                k.store(k.load(I32, a.state + at), hop.after + a.layer + at)
