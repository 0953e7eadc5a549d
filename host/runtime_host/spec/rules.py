"""The rules that a plan must keep in any Engine, whatever its memory is like."""

import math
from collections.abc import Container, Mapping, Sequence
from itertools import chain
from typing import Protocol

from .engine import EngineInfo
from .errors import PlanRefused, Refusal
from .media import LEAST_STAND_IN
from .plan import Admit, TickPlan
from .sampling import MOST_ALTERNATIVES, Sampling
from .state import ENCODINGS


class OpenLane(Protocol):
    @property
    def position(self) -> int:
        """How many of its tokens have been run."""

    @property
    def prefill_end(self) -> int:
        """How many it was admitted with."""

    @property
    def finished(self) -> bool:
        """Whether it has emitted a finish."""


class Leased(Protocol):
    @property
    def tokens(self) -> Sequence[int]:
        """The prefix that the seed pins."""

    @property
    def namespace(self) -> str:
        """The one that it was acquired in."""


def check_plan(
    plan: TickPlan,
    last_sequence: int,
    info: EngineInfo,
    lanes: Mapping[int, OpenLane],
    seeds: Mapping[int, Leased],
    strategies: Container[int] = (),
    grammars: Container[int] = (),
    errands: Container[int] = (),
) -> None:
    """Raise PlanRefused for a plan that breaks a rule. Whether there are pages for it is left to the caller."""
    if plan.sequence <= last_sequence:
        raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"plan {plan.sequence} does not follow plan {last_sequence}")
    _check_names(plan, lanes, info)
    _check_errands([*plan.cancels, *plan.errands], errands)
    if plan.admits and (reason := info.capability("replies")) is not True:
        raise PlanRefused(Refusal.ILLEGAL_COMBINATION, reason)
    admitted: dict[int, tuple[int, int]] = {}
    unused = dict(seeds) if plan.admits else {}
    for admit in plan.admits:
        _check_admit(admit, info)
        if admit.strategy is not None and admit.strategy not in strategies:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"no strategy has slot {admit.strategy}")
        if admit.generation.grammar is not None and admit.generation.grammar not in grammars:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"no grammar has handle {admit.generation.grammar}")
        varied = admit.generation.adapter is not None or admit.generation.steering or admit.generation.probe
        if varied and (reason := info.capability("variants")) is not True:
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, reason)
        for capability in admit.generation.needs:
            if (reason := info.capability(capability)) is not True:
                raise PlanRefused(Refusal.ILLEGAL_COMBINATION, reason)
        start = 0 if admit.seed is None else _check_seed(admit, unused.pop(admit.seed, None))
        admitted[admit.lane] = start, len(admit.tokens)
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
    rows = len(plan.decodes) + sum(prefill.rows for prefill in plan.prefills)
    if rows > info.tick_rows:
        raise PlanRefused(Refusal.BUDGET, f"{rows} rows are over the {info.tick_rows} of a tick")


def _check_names(plan: TickPlan, lanes: Mapping[int, OpenLane], info: EngineInfo) -> None:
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


def _check_errands(named: Sequence[int], errands: Container[int]) -> None:
    if len(set(named)) < len(named):
        raise PlanRefused(Refusal.DUPLICATE_LANE, "an errand is named twice")
    if unknown := [errand for errand in named if errand not in errands]:
        raise PlanRefused(Refusal.UNKNOWN_LANE, f"there is no errand {unknown[0]}")


def _check_admit(admit: Admit, info: EngineInfo) -> None:
    generation, prompt = admit.generation, len(admit.tokens) - admit.generated
    sees = info.capability("images") is True
    ids = [token for token in admit.tokens if token < LEAST_STAND_IN] if sees else [*admit.tokens]
    ids += (token for token, _ in generation.sampling.logit_bias)
    budget = generation.thinking_budget
    token_lists = [*generation.banned_sequences, *([budget.closing] if budget else [])]
    token_lists += [] if generation.allowed_tokens is None else [generation.allowed_tokens]
    ids += chain.from_iterable(token_lists)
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
        "a token in each list of allowed, banned or closing tokens": all(token_lists),
        "a text that ends its thought": not budget or bool(budget.ends),
        "a penalty_window of 1 or more": generation.penalty_window is None or generation.penalty_window > 0,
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


def _check_seed(admit: Admit, lease: Leased | None) -> int:
    if lease is None:
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} has lapsed or been used")
    length = len(lease.tokens)
    if lease.namespace != admit.generation.namespace or [*lease.tokens] != [*admit.tokens[:length]]:
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} is no prefix of lane {admit.lane}")
    if length >= min(admit.score_from or len(admit.tokens), len(admit.tokens)):
        raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} covers a token whose logits lane {admit.lane} needs")
    return length
