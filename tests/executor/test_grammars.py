"""Lanes under grammars: how they end, what they cost in steps, and whom a failure reaches."""

import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import llguidance
import numpy as np
import pytest

from runtime_host.executor import open_engine
from runtime_host.executor.grammars import Grammar, Lexicon
from runtime_host.executor.guide import Guide
from runtime_host.scheduler import Job
from runtime_host.spec import Admit, Artifact, Decode, Finish, Generation, GrammarError, Options, Prefill, Sampling
from support.engines import END, GRAMMARS, Driver, compile_grammars, cpu_engine, tiny_tokenizer
from support.tiny_models import save_tiny_model

TOKENIZER = tiny_tokenizer()
PROMPT = list(range(20))
PLAIN = Generation(60, stop_tokens=frozenset({END}), alternatives=2)
SENTENCE = 'start: /[a-e]{3}/ " and then the end"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(folder):
    driver = Driver(cpu_engine(folder, kv_tokens=1024))
    yield driver
    driver.close()


def job(grammar, lane=0, **fields):
    return Job(lane, PROMPT, replace(PLAIN, grammar=grammar, **fields))


def text(emit):
    return TOKENIZER.decode([drawn.token for drawn in emit.tokens], skip_special_tokens=False)


def test_the_mask_comes_first_and_logprobs_stay_the_models_own(folder, device):
    engine = Driver(open_engine(device, Artifact(folder), Options(kv_tokens=512)))
    [grammar] = compile_grammars(engine, [SENTENCE])
    sampling = Sampling(((TOKENIZER.token_to_id("z"), 100.0),), repetition_penalty=1.3, top_k=1)

    emit = engine.alone(job(grammar, sampling=sampling))

    assert re.fullmatch("[a-e]{3} and then the end", text(emit))
    assert emit.finish == Finish.STOP
    scored = engine.alone(Job(1, PROMPT + [drawn.token for drawn in emit.tokens], replace(PLAIN, max_tokens=0), True))
    assert scored.scores[len(PROMPT) - 1 :] == emit.tokens


def test_forced_tokens_take_one_step_even_with_no_strategy(engine):
    [grammar] = compile_grammars(engine, ['start: /[a-e]/ "0 the end"'])
    engine.run(admits=[Admit(0, PROMPT, job(grammar).generation)], prefills=[Prefill(0, 0, len(PROMPT))])
    engine.grammar_free(grammar)

    [emit] = engine.run(decodes=[Decode(0)])

    assert (text(emit), emit.finish) == ("0 the end", Finish.STOP)


@pytest.mark.parametrize(
    ("source", "fields", "expected", "finish"),
    [
        ("start: /x{2,5}/", {}, "xx<|130|>", Finish.STOP),
        ("start: /x{2,5}/", {"stop_tokens": frozenset()}, "xxxxx", Finish.STOP),
        ("start: /x{5}/", {"max_tokens": 5}, "xxxxx", Finish.STOP),
        ("start: /x{5}/", {"max_tokens": 4}, "xxxx", Finish.LENGTH),
        ('start: ""', {}, "<|130|>", Finish.STOP),
        ('start: ""', {"stop_tokens": frozenset()}, "<|130|>", Finish.STOP),
    ],
)
def test_how_a_reply_ends_when_the_model_wants_to_stop(engine, source, fields, expected, finish):
    [grammar] = compile_grammars(engine, [source])
    emit = engine.alone(job(grammar, sampling=Sampling(((END, 100.0),)), **fields))
    assert (text(emit), emit.finish) == (expected, finish)


@pytest.mark.parametrize("vocabulary", [159, 160, 161])
def test_ignore_eos_works_whatever_the_vocabularys_size(tmp_path, vocabulary):
    with closing(Driver(cpu_engine(save_tiny_model(tmp_path, vocab_size=vocabulary)))) as engine:
        [grammar] = compile_grammars(engine, ["start: /[0-9]+/"])
        assert re.fullmatch("[0-9]+", text(engine.alone(job(grammar, stop_tokens=frozenset(), max_tokens=30))))


def test_a_grammar_or_tokenizer_that_cannot_be_used_is_an_error(engine):
    with pytest.raises(GrammarError, match="missing"):
        compile_grammars(engine, ["start: missing"])
    with pytest.raises(GrammarError, match="No token"):
        engine.grammar_create('start: %json {"$ref": "#"}')
    with pytest.raises(GrammarError, match="tokenizer"):
        engine.grammar_tokenizer("{}", {END})


def test_a_lane_that_exhausts_its_matcher_fails_alone(engine, monkeypatch):
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=100))
    [grammar] = compile_grammars(engine, ["start: /x[ab]*a[ab]{12}!|y[cd]*!/"])
    x, y, bang = map(TOKENIZER.token_to_id, "xy!")
    doomed, sibling = (
        job(grammar, lane, max_tokens=200, sampling=Sampling(((first, 100.0), (bang, -100.0)), temperature=5))
        for lane, first in enumerate((x, y))
    )
    others = {each.id: engine.alone(each) for each in (sibling, job(None, 2))}

    emits = engine.schedule([doomed, sibling, job(None, 2)])

    failed = emits.pop(doomed.id)
    assert failed.finish == Finish.ERROR
    assert failed.error.startswith("The grammar failed")
    assert emits == others
    assert engine.alone(sibling) == others[sibling.id]
    assert engine.memory().held == 0


@pytest.mark.parametrize("source", GRAMMARS)
def test_a_mask_is_the_same_after_wrong_drafts_and_after_resuming(source):
    grammar, rng = Grammar(Lexicon(TOKENIZER.to_str(), {END}, END + 1), source), np.random.default_rng(0)

    def pick(mask):
        return int(rng.choice(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]))

    for _ in range(10):
        guide, reply = Guide(grammar, PLAIN, ()), []
        while not guide.complete and len(reply) < 100:
            drafts = []
            while len(drafts) < 4 and (mask := guide.mask_after(drafts)) is not None:
                assert (mask == Guide(grammar, PLAIN, reply + drafts).mask_after(())).all()
                if not guide.worth_drafting([*drafts, token := pick(mask)]):
                    break
                drafts.append(token)
            reply.append(pick(guide.mask_after(())))
            guide.accept(reply[-1])
            assert guide.error is None
