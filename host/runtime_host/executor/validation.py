"""What the executor checks of a whole plan before any of it runs, beyond the contract's rules. It changes nothing."""

from collections import Counter
from collections.abc import Mapping

from runtime_host.spec import LEAST_STAND_IN, PlanRefused, Refusal, TickPlan, pages_for, taints_within

from .lane import Lane, Lease
from .programs import Programs
from .spaces import Spaces


def check_means(
    plan: TickPlan, lanes: Mapping[int, Lane], leases: Mapping[int, Lease], spaces: Spaces, programs: Programs
) -> None:
    """Raise PlanRefused unless there are the state, variants, tiles and pages for a plan that keeps the rules."""
    needed, room, vacancies = 0, spaces.pool.room, spaces.vacancies + len(plan.retires)
    for admit in plan.admits:
        if need := programs.problem(admit.generation):
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {admit.lane} needs {need}")
        state = None if admit.seed is None else leases[admit.seed].state
        if state and state.scope.taint not in taints_within(admit.generation.cache_precision):
            raise PlanRefused(Refusal.STALE_SEED, f"seed {admit.seed} is tainted by rounding to {state.scope.taint}")
        vacancies -= not state
        needed += pages_for(len(admit.tokens)) - pages_for(state.position if state else 0)
    admitted = {admit.lane: admit.tokens for admit in plan.admits}
    for tag, position, rows, _ in plan.prefills:
        tokens, bound = (admitted[tag], {}) if tag in admitted else (lanes[tag].state.tokens, lanes[tag].bound)
        if any(token >= LEAST_STAND_IN and token not in bound for token in tokens[position : position + rows]):
            raise PlanRefused(Refusal.ILLEGAL_COMBINATION, f"lane {tag} needs a tile that is not bound to it")
    for tag, steps in plan.decodes:
        lane = lanes[tag]
        needed += pages_for(min(lane.position + steps, lane.end - 1)) - len(lane.state.pages)
    if vacancies < 0:
        raise PlanRefused(Refusal.NEEDS_REPLAN, "too many seeds and sequences hold rings or recurrent state")
    if needed > room:
        released = Counter(page for retire in plan.retires for page in lanes[retire.lane].state.pages)
        room += sum(page.holders == count for page, count in released.items())
        if needed > room:
            raise PlanRefused(Refusal.NEEDS_REPLAN, f"the plan needs {needed} pages, and {room} can be had")
