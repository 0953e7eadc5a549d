"""Rules for plans, cancellation and leaks."""

import threading
from dataclasses import replace
from typing import Any

from runtime_host.spec import Admit, Decode, Finish, Prefill, Refusal, Retire, Sampling, TickPlan

from .rules import Topic, expect, expect_equal, refused
from .subject import REPLY_TOKENS, Driver, Subject, tokens_of

PLANS = Topic("plans", "plans")
STRANGER = 999
THREAD_SECONDS = 5


@PLANS.rule("EngineInfo")
def description(subject: Subject) -> None:
    """It has the hooks for its capabilities, each of which is True or a sentence, and one full lane fits its pages."""
    driver = subject.open()
    info = driver.info
    for name, value in info.capabilities.items():
        expect(value is True or (isinstance(value, str) and value), f"the capability {name} is {value!r}")
    expect(min(info.vocabulary, info.context, info.max_lanes, info.tick_rows) > 0, f"a limit is not positive in {info}")
    expect(info.context <= info.pages * info.page_tokens, f"{info.pages} pages cannot hold {info.context} tokens")
    driver.expect_idle("at the start")
    driver.reply(subject.prompt(), subject.greedy())
    expect_equal(driver.engine.describe(), info, "the description after a reply")


@PLANS.rule("Emit")
def finishes(subject: Subject) -> None:
    """A reply ends with `length` after max_tokens, or with `stop` at a stop token, which is its last."""
    driver, prompt, endless = subject.open(), subject.prompt(), subject.greedy(stop_tokens=frozenset())
    lane = driver.admit(prompt, endless)
    driver.prefill(lane, 0, len(prompt))
    expect_equal(len(driver.emits[lane].tokens), 1, "the number of tokens drawn by the end of prefill")
    whole = driver.finish(lane, steps=4)
    expect_equal((len(whole.tokens), whole.finish), (REPLY_TOKENS, Finish.LENGTH), "the length and finish")
    first = tokens_of(whole)[0]
    stopped = driver.reply(prompt, replace(endless, stop_tokens=frozenset({first})))
    expect_equal((tokens_of(stopped), stopped.finish), ([first], Finish.STOP), "the reply that draws a stop token")


@PLANS.rule("Refusal")
def refusals(subject: Subject) -> None:
    """A plan that breaks a rule is refused whole, for the right cause, and changes nothing."""
    driver, prompt, greedy = subject.open(), subject.prompt(), subject.greedy()
    info, wanted = driver.info, driver.reply(prompt, greedy, chunk=3)
    lane = driver.admit(prompt, greedy)
    driver.prefill(lane, 0, 3)
    step, leave = Prefill(lane, 3, 1), [Retire(lane)]

    def admitting(tokens: list[int] = prompt, **changes: Any) -> dict[str, Any]:
        return {"retires": leave, "admits": [Admit(STRANGER, tokens, replace(greedy, **changes))]}

    crowd = [Admit(STRANGER + each, prompt[:1], greedy) for each in range(info.max_lanes)]
    cases: dict[str, tuple[Refusal, dict[str, Any]]] = {
        "retiring an unknown lane": (Refusal.UNKNOWN_LANE, {"retires": [*leave, Retire(STRANGER)]}),
        "decoding an unknown lane": (Refusal.UNKNOWN_LANE, {"prefills": [step], "decodes": [Decode(STRANGER)]}),
        "a lane twice in a list": (Refusal.DUPLICATE_LANE, {"prefills": [step, step]}),
        "admitting an open lane": (Refusal.ILLEGAL_COMBINATION, {"admits": [Admit(lane, prompt, greedy)]}),
        "running a lane that is retired": (Refusal.ILLEGAL_COMBINATION, {"retires": leave, "prefills": [step]}),
        "prefill from another position": (Refusal.ILLEGAL_COMBINATION, {"prefills": [Prefill(lane, 4, 1)]}),
        "decoding before prefill ends": (Refusal.ILLEGAL_COMBINATION, {"decodes": [Decode(lane)]}),
        "prefill past the prompt": (Refusal.BOUNDS, {"prefills": [Prefill(lane, 3, len(prompt) - 2)]}),
        "an empty prompt": (Refusal.BOUNDS, admitting([])),
        "a token past the vocabulary": (Refusal.BOUNDS, admitting([info.vocabulary])),
        "a reply past the context": (Refusal.BOUNDS, admitting(max_tokens=info.context)),
        "a negative temperature": (Refusal.BOUNDS, admitting(sampling=Sampling(temperature=-1))),
        "more lanes than max_lanes": (Refusal.BUDGET, {"admits": crowd}),
    }
    before = driver.engine.memory()
    for what, (cause, lists) in cases.items():
        with refused(cause, what):
            driver.tick(**lists)
        expect_equal(driver.engine.memory(), before, f"the memory after refusing {what}")
    with refused(Refusal.ILLEGAL_COMBINATION, "a plan whose number does not rise"):
        driver.engine.tick(TickPlan(driver.sequence, prefills=[step]))
    driver.prefill(lane, 3, len(prompt), chunk=3 * len(prompt))
    driver.expect_same(driver.finish(lane), wanted, "the reply of the lane that the refused plans named")


@PLANS.rule("Retire")
def cancellation(subject: Subject) -> None:
    """A lane can be retired at any point. Its pages are let go, its number can be used again, and no other changes."""
    driver, prompt, greedy = subject.open(), subject.prompt(), subject.greedy(stop_tokens=frozenset())
    wanted = driver.reply(prompt, greedy)
    if roomy := driver.info.max_lanes > 1:
        driver.prefill(neighbour := driver.admit(prompt, greedy), 0, len(prompt))
    other = subject.prompt(1)
    for rows, steps in (0, 0), (5, 0), (len(other), 0), (len(other), 2):
        driver.tick(admits=[Admit(STRANGER, other, greedy)])
        driver.prefill(STRANGER, 0, rows)
        driver.tick(decodes=[Decode(STRANGER, steps)] if steps else [])
        driver.tick(retires=[Retire(STRANGER, publish=bool(steps))])
        driver.emits.pop(STRANGER, None)
        driver.tick()
        expect(STRANGER not in driver.emits, "a lane went on after it was retired")
    found = driver.finish(neighbour) if roomy else driver.reply(prompt, greedy)
    driver.expect_same(found, wanted, "the reply of a lane beside or after the cancelled ones")
    driver.expect_idle("once every lane is retired")


@PLANS.rule("Engine.close")
def leaks(subject: Subject) -> None:
    """No page stays held once its lane is retired, and no thread outlives `close`, even with a lane open."""
    greedy, before = subject.greedy(max_tokens=2), set(threading.enumerate())
    driver = Driver(subject.engine())
    try:
        for variant in range(5):
            driver.reply(subject.prompt(variant)[: 33 + variant], greedy)
            driver.expect_idle(f"after reply {variant + 1}")
        driver.prefill(driver.admit(subject.prompt(), greedy), 0, 9)
        expect(driver.engine.memory().held > 0, "an open lane holds no pages")
    finally:
        driver.engine.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(THREAD_SECONDS)
        expect(not thread.is_alive(), f"the thread {thread.name} is still running")
