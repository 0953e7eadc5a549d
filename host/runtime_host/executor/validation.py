"""Checks a whole plan before any of it runs. Nothing here changes anything."""

import math
from collections import Counter
from collections.abc import Container, Mapping

from runtime_host.spec import (
    ENCODINGS,
    MOST_ALTERNATIVES,
    Admit,
    EngineInfo,
    PlanRefused,
    Refusal,
    Sampling,
    TickPlan,
    pages_for,
)

from .lane import Lane, Lease
from .programs import Programs
from .spaces import Spaces
from .state import State


def validate(
    plan: TickPlan,
    last_sequence: int,
    lanes: Mapping[int, Lane],
    leases: Mapping[int, Lease],
    info: EngineInfo,
    spaces: Spaces,
    strategies: int,
    grammars: Container[int],
    programs: Programs,
) -> None:
    """Raise PlanRefused unless all of `plan` can run."""
    if plan.sequence <= last_sequence:
        raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"plan {plan.sequence} does not follow plan {last_sequence}")
    _check_names(plan, lanes, info)
    needed, room, vacancies = 0, spaces.pool.room, spaces.vacancies + len(plan.retires)
    admitted: dict[int, tuple[int, int]] = {}
    unused = dict(leases) if plan.admits else {}
    for admit in plan.admits:
        _check_admit(admit, info)
        if admit.strategy is not None and not 0 <= admit.strategy < strategies:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"no strategy has slot {admit.strategy}")
        if admit.generation.grammar is not None and admit.generation.grammar not in grammars:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"no grammar has handle {admit.generation.grammar}")
        if need := programs.problem(admit.generation):
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {admit.lane} needs {need}")
        state = None if admit.seed is None else _check_seed(admit, unused.pop(admit.seed, None))
        start, vacancies = (state.position, vacancies) if state else (0, vacancies - 1)
        admitted[admit.lane] = start, len(admit.tokens)
        needed += pages_for(len(admit.tokens)) - pages_for(start)
    for tag, position, rows, _ in plan.prefills:
        at, end = admitted.get(tag) or (lanes[tag].position, lanes[tag].prefill_end)
        if position != at or (tag in lanes and lanes[tag].finished):
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {tag} cannot prefill from {position}")
        if not 0 < rows <= end - at:
            raise PlanRefused(Refusal.BOUNDS, f"lane {tag} has {max(end - at, 0)} tokens to prefill, not {rows}")
    for tag, steps in plan.decodes:
        lane = lanes.get(tag)
        if lane is None or lane.finished or lane.position < lane.prefill_end:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {tag} is still in prefill, or has finished")
        if steps < 1:
            raise PlanRefused(Refusal.BOUNDS, f"lane {tag} cannot take {steps} steps")
        needed += pages_for(min(lane.position + steps, lane.end - 1)) - len(lane.state.pages)
    rows = len(plan.decodes) + sum(prefill.rows for prefill in plan.prefills)
    if rows > info.tick_rows:
        raise PlanRefused(Refusal.BUDGET, f"{rows} rows are over the {info.tick_rows} of a tick")
    if vacancies < 0:
        raise PlanRefused(Refusal.NEEDS_REPLAN, "too many seeds and sequences hold rings or recurrent state")
    if needed > room:
        released = Counter(page for retire in plan.retires for page in lanes[retire.lane].state.pages)
        room += sum(page.holders == count for page, count in released.items())
        if needed > room:
            raise PlanRefused(Refusal.NEEDS_REPLAN, f"the plan needs {needed} pages, and {room} can be had")


def _check_names(plan: TickPlan, lanes: Mapping[int, Lane], info: EngineInfo) -> None:
    lists = (plan.retires, plan.admits, plan.prefills, plan.decodes)
    retired, admitted, prefilled, decoded = tags = [{item.lane for item in items} for items in lists]
    if list(map(len, tags)) != list(map(len, lists)):
        raise PlanRefused(Refusal.DUPLICATE_LANE, "a lane is named twice in one list")
    if unknown := (retired | (prefilled | decoded) - admitted) - lanes.keys():
        raise PlanRefused(Refusal.UNKNOWN_LANE, f"there is no lane {min(unknown)}")
    if clash := admitted & lanes.keys():
        raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {min(clash)} is open already")
    if clash := retired & (prefilled | decoded):
        raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {min(clash)} is both retired and run")
    if len(lanes) - len(retired) + len(admitted) > info.max_lanes:
        raise PlanRefused(Refusal.BUDGET, f"more than {info.max_lanes} lanes would be open")


def _check_admit(admit: Admit, info: EngineInfo) -> None:
    generation, prompt = admit.generation, len(admit.tokens) - admit.generated
    ids = [*admit.tokens, *(token for token, _ in generation.sampling.logit_bias)]
    rules = {
        "a prompt": prompt > 0,
        "a reply shorter than max_tokens": 0 <= admit.generated < max(generation.max_tokens, 1),
        f"a prompt and max_tokens within {info.context} tokens": prompt
        <= prompt + generation.max_tokens
        <= info.context,
        f"token ids below {info.vocabulary}": min(ids, default=0) >= 0 and max(ids, default=0) < info.vocabulary,
        f"at most {MOST_ALTERNATIVES} alternatives": 0 <= (generation.alternatives or 0) <= MOST_ALTERNATIVES,
        "scores from a position after 0": admit.score_from is None or admit.score_from > 0,
        "a known cache_precision": generation.cache_precision in ENCODINGS,
        "sampling settings within their ranges": _in_range(generation.sampling),
    }
    for need, met in rules.items():
        if not met:
            raise PlanRefused(Refusal.BOUNDS, f"lane {admit.lane} needs {need}")


def _in_range(sampling: Sampling) -> bool:
    amounts = [amount for _, amount in sampling.logit_bias]
    amounts += sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty, sampling.temperature
    return (
        all(map(math.isfinite, amounts))
        and sampling.repetition_penalty > 0
        and min(sampling.temperature, sampling.top_k) >= 0
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
    )


def _check_seed(admit: Admit, lease: Lease | None) -> State | None:
    if lease is None:
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} has lapsed or been used")
    state = lease.state
    length = state.position if state else 0
    if state and ENCODINGS.index(state.scope.taint) > ENCODINGS.index(admit.generation.cache_precision):
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} is tainted by rounding to {state.scope.taint}")
    if lease.namespace != admit.generation.namespace or (state and state.tokens[:length] != [*admit.tokens[:length]]):
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} is no prefix of lane {admit.lane}")
    if length >= min(admit.score_from or len(admit.tokens), len(admit.tokens)):
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} covers a token whose logits lane {admit.lane} needs")
    return state
