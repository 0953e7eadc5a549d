"""Rules for what is drawn: sampling, exactness and grammars."""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace

from runtime_host.routing import certify
from runtime_host.spec import (
    Admit,
    Decode,
    Finish,
    GrammarError,
    LoadError,
    Prefill,
    Refusal,
    Sampling,
    Strategy,
    ThinkingBudget,
)

from .rules import Breach, Inapplicable, Topic, expect, expect_equal, refused
from .subject import NEAR, Driver, Subject, tokens_of

SAMPLING = Topic("sampling", "capabilities")
EXACTNESS = Topic("exactness", "capabilities", "exact")
GRAMMARS = Topic("grammars", "capabilities")
HOT = Sampling(temperature=2)


@SAMPLING.rule("Sampling")
def seeding(subject: Subject) -> None:
    """The sampling seed and the choice decide a reply, and with top_k 1 it is the greedy one."""
    driver, prompt, hot = subject.open(), subject.prompt()[:9], subject.greedy(sampling=HOT, sampling_seed=1)
    first = tokens_of(driver.reply(prompt, hot))
    expect_equal(tokens_of(driver.reply(prompt, hot)), first, "a second reply with the same sampling seed")
    for field in "sampling_seed", "choice":
        others = (tokens_of(driver.reply(prompt, replace(hot, **{field: n}))) for n in range(2, 7))  # type: ignore[arg-type]
        expect(any(other != first for other in others), f"the reply is the same whatever the {field}")
    narrow = driver.reply(prompt, replace(hot, sampling=replace(HOT, top_k=1)))
    driver.expect_same(narrow, driver.reply(prompt, subject.greedy()), "the reply with top_k 1")


@SAMPLING.rule("Drawn", "logprobs")
def logprobs(subject: Subject) -> None:
    """Logprobs are the model's own, whatever the temperature, and alternatives come the likeliest first."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    cold, hot = (
        driver.reply(prompt, subject.greedy(alternatives=5, **how)).tokens[0] for how in ({}, {"sampling": HOT})
    )
    values = [logprob for _, logprob in cold.alternatives]
    expect(len(values) == 5 and values == sorted(values, reverse=True), f"the 5 alternatives are {cold.alternatives}")
    expect(sum(map(math.exp, values)) < 1 + 1e-4, "the alternatives' odds add up to more than 1")
    expect_equal(cold.alternatives[0], cold[:2], "the likeliest alternative to a greedy token")
    expect(abs(hot.alternatives[0][1] - values[0]) < 1e-3, f"at temperature 2 they are {hot.alternatives}")


@SAMPLING.rule("Admit", "prompt_logprobs", "logprobs")
def prompt_logprobs(subject: Subject) -> None:
    """Each prompt token from `score_from` on gets the logprob that it would have had in a reply."""
    driver, prompt = subject.open(), subject.prompt()
    drawn = driver.reply(prompt, subject.greedy(max_tokens=1)).tokens[0]
    scores = driver.reply([*prompt, drawn.token], subject.greedy(max_tokens=1), score_from=2).scores
    expect_equal([score.token for score in scores], [*prompt[2:], drawn.token], "the list of scored tokens")
    expect(abs((scores[-1].logprob or 0) - (drawn.logprob or 0)) < NEAR, f"{drawn} was scored as {scores[-1]}")


@SAMPLING.rule("Sampling", "logit_bias")
def logit_bias(subject: Subject) -> None:
    """A large bias decides the token."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    biased = subject.greedy(max_tokens=3, sampling=Sampling(((prompt[3], 100.0),), temperature=0))
    expect_equal(tokens_of(driver.reply(prompt, biased)), [prompt[3]] * 3, "the reply")


@SAMPLING.rule("Sampling", "penalties")
def penalties(subject: Subject) -> None:
    """A large presence penalty keeps a token from coming twice, and a large negative one brings the first back."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    for penalty, distinct in (100, 5), (-100, 1):
        generation = subject.greedy(max_tokens=5, sampling=Sampling(presence_penalty=penalty, temperature=0))
        tokens = tokens_of(driver.reply(prompt, replace(generation, stop_tokens=frozenset())))
        expect(len(set(tokens)) == distinct, f"with a penalty of {penalty}, the reply is {tokens}")


@SAMPLING.rule("Generation", "min_tokens")
def min_tokens(subject: Subject) -> None:
    """A stop token that would come at once is held back."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    [first] = tokens_of(driver.reply(prompt, subject.greedy(max_tokens=1)))
    generation = replace(subject.greedy(max_tokens=3), stop_tokens=frozenset({first}), min_tokens=3)
    tokens = tokens_of(driver.reply(prompt, generation))
    expect(len(tokens) == 3 and first not in tokens, f"with the stop token {first}, the reply is {tokens}")


@SAMPLING.rule("Generation", "token_filters")
def token_filters(subject: Subject) -> None:
    """Only allowed tokens are drawn, and none completes a banned sequence."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    generation = replace(subject.greedy(max_tokens=4), stop_tokens=frozenset(), allowed_tokens=(5, 6, 7))
    tokens = tokens_of(driver.reply(prompt, replace(generation, banned_sequences=((7,), (5, 5), (6, 6)))))
    expect(tokens in ([5, 6, 5, 6], [6, 5, 6, 5]), f"where 5 and 6 must take turns, the reply is {tokens}")


@SAMPLING.rule("ThinkingBudget", "thinking_budget")
def thinking_budget(subject: Subject) -> None:
    """A thought that the prompt opened is closed when its budget is spent."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    plain = replace(subject.greedy(max_tokens=4), stop_tokens=frozenset())
    budget = ThinkingBudget(2, (5, 6), "", ("</think>",), ())
    expected = [*tokens_of(driver.reply(prompt, plain))[:2], 5, 6]
    expect_equal(tokens_of(driver.reply(prompt, replace(plain, thinking_budget=budget))), expected, "the reply")


@SAMPLING.rule("Generation", "penalty_window", "penalties")
def penalty_window(subject: Subject) -> None:
    """A token that has left the window is no longer penalised."""
    driver, prompt = subject.open(), subject.prompt()[:9]
    sampling = Sampling(((5, 100.0), (6, 50.0)), presence_penalty=100, temperature=0)
    generation = replace(subject.greedy(max_tokens=4, sampling=sampling), stop_tokens=frozenset(), penalty_window=1)
    expect_equal(tokens_of(driver.reply(prompt, generation)), [5, 6, 5, 6], "the reply")


@EXACTNESS.rule("Device.exact")
def batches(subject: Subject) -> None:
    """A reply has the same bits alone and beside others, in any prefill chunks, and when it resumes."""
    driver, hot = subject.open(), subject.greedy(sampling=HOT, stop_tokens=frozenset())
    prompts = [subject.prompt(each)[: 70 - 23 * each] for each in range(min(3, driver.info.max_lanes))]
    alone = [driver.reply(prompt, hot) for prompt in prompts]
    driver.expect_same(driver.reply(prompts[0], hot, chunk=17), alone[0], "the reply after prefill in chunks of 17")
    lanes, chunk = [driver.admit(prompt, hot) for prompt in prompts], max(1, min(16, driver.info.tick_rows // 3))
    for at in range(0, len(prompts[0]), chunk):
        left = {lane: len(prompt) - at for lane, prompt in zip(lanes, prompts, strict=True)}
        driver.tick(
            prefills=[Prefill(lane, at, min(chunk, rows)) for lane, rows in left.items() if rows > 0],
            decodes=[Decode(lane) for lane, rows in left.items() if rows <= 0 and not driver.emits[lane].finish],
        )
    for lane, wanted in zip(lanes, alone, strict=True):
        driver.expect_same(driver.finish(lane), wanted, "a reply in a batch")
    resumed = driver.reply(prompts[0] + tokens_of(alone[0])[:2], hot, generated=2)
    expect_equal(resumed.tokens, alone[0].tokens[2:], "the rest of a reply that resumed")


@EXACTNESS.rule("Options")
def threads(subject: Subject) -> None:
    """A reply has the same bits on any number of threads."""
    try:
        one, three = subject.open(threads=1), subject.open(threads=3)
    except LoadError as error:
        raise Inapplicable("It does not let its threads be chosen.") from error
    request = subject.prompt(), subject.greedy(sampling=HOT)
    one.expect_same(three.reply(*request), one.reply(*request), "the reply on 3 threads")


@SAMPLING.rule("Certificate", "strategies")
def drafts(subject: Subject) -> None:
    """A strategy that is certified does not change a greedy reply."""
    driver = subject.open()
    if not (certificate := certify(driver.engine, Strategy("auto"))):
        raise Inapplicable("It certifies no strategy that keeps its promises.")
    request = subject.prompt(), subject.greedy(max_tokens=16)
    driver.expect_same(driver.reply(*request, strategy=certificate.slot), driver.reply(*request), "the drafted reply")


def _taught(subject: Subject) -> Driver:
    if not (driver := subject.open()).can("grammars") and not driver.can("schemas"):
        raise Inapplicable(str(driver.info.capability("grammars")))
    driver.engine.grammar_tokenizer(subject.text.tokenizer.backend_tokenizer.to_str(), subject.text.end_tokens)
    return driver


@GRAMMARS.rule("Generation")
def obedience(subject: Subject) -> None:
    """A reply keeps to its grammar, and stops when that is complete."""
    driver, words = _taught(subject), ["low tide", "spring tide"]
    grammars = {
        "start: /[0-9]{3}-[a-f]{2}/": "[0-9]{3}-[a-f]{2}",
        f"start: %json {json.dumps({'enum': words})}": '"(low|spring) tide"',
    }
    for source, pattern in grammars.items():
        handle = driver.engine.grammar_create(source)
        for sampling in Sampling(temperature=0), HOT:
            reply = driver.reply(subject.prompt()[:9], subject.greedy(max_tokens=20, grammar=handle, sampling=sampling))
            text = subject.text.tokenizer.decode(
                [token for token in tokens_of(reply) if token not in subject.text.end_tokens]
            )
            expect(re.fullmatch(pattern, text.strip()), f"under `{source}`, the reply is {text!r}")
            expect_equal(reply.finish, Finish.STOP, "the finish of a complete reply")


@GRAMMARS.rule("Engine.grammar_free")
def handles(subject: Subject) -> None:
    """A bad grammar raises GrammarError. A freed one admits no lane, and its open lanes go on."""
    driver, prompt = _taught(subject), subject.prompt()[:9]
    with suppress(GrammarError):
        driver.engine.grammar_create("start: /[/")
        raise Breach("a grammar with a broken pattern was compiled")
    generation = subject.greedy(grammar=(handle := driver.engine.grammar_create("start: /[0-9]{2}/")))
    lane = driver.admit(prompt, generation)
    driver.engine.grammar_free(handle)
    driver.prefill(lane, 0, len(prompt))
    expect_equal(driver.finish(lane).finish, Finish.STOP, "the finish of a lane whose grammar was freed")
    with refused(Refusal.ILLEGAL_COMBINATION, "a lane with a freed grammar"):
        driver.tick(admits=[Admit(lane, prompt, generation)])
