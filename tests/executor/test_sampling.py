import math

import numpy as np
import pytest
import torch
import transformers

from runtime_host.executor.sampling import adjusted, draw, gumbel, kept
from runtime_host.spec import GOLDEN, NOISE_BITS, Draw, Drawn, Sampling, noise_key, noise_stream
from runtime_host.spec.sampling import mix

LOGITS = np.random.default_rng(0).standard_normal(200, np.float32) * 2
SCORES = LOGITS.astype(np.float64)


def request(history=(), reply_start=0, key=0, alternatives=None, token=None, **sampling):
    return Draw(Sampling(**sampling), key, np.array(history, np.int32), reply_start, alternatives, token)


def processed(processors, history=()):
    return transformers.LogitsProcessorList(processors)(torch.tensor([history]), torch.tensor(SCORES)[None])[0]


def warpers(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    return [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]


@pytest.mark.parametrize("top_k", [0, 1, 30, 999])
@pytest.mark.parametrize("top_p", [0.0, 0.6, 0.95, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.05, 1.0])
def test_cuts_match_transformers(top_k, top_p, min_p):
    cuts = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    assert kept(SCORES, Sampling(**cuts)).tolist() == np.flatnonzero(processed(warpers(**cuts)).isfinite()).tolist()


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_cuts_keep_equals(cut):
    assert kept(np.array([1.0, 2.0, -1.0, 1.0, 1.0]), Sampling(**cut)).tolist() == [0, 1, 3, 4]


def test_bias_then_repetition_penalty_match_transformers():
    history, bias = [4, 9, 9, 1, 6, 4], ((9, -5.0), (4, 3.5), (50, 1.0))
    processors = [
        transformers.SequenceBiasLogitsProcessor([[[token], amount] for token, amount in bias]),
        transformers.RepetitionPenaltyLogitsProcessor(1.7),
    ]
    actual = adjusted(SCORES, request(history, 3, logit_bias=bias, repetition_penalty=1.7))
    np.testing.assert_allclose(actual, processed(processors, history))


def test_frequency_and_presence_count_only_the_reply():
    actual = adjusted(np.zeros(4), request([0, 1, 1, 2, 2, 2], 2, frequency_penalty=0.5, presence_penalty=0.25))
    assert actual.tolist() == [0, -0.75, -1.75, 0]


def test_a_penalty_that_overflows_still_draws():
    favourite = int(np.flatnonzero(LOGITS > 0)[0])
    assert draw(LOGITS, request([favourite], repetition_penalty=1e-320, top_p=0.5)).token == favourite


@pytest.mark.parametrize("temperature", [0, 1e-7])
def test_greedy_takes_the_lowest_of_the_largest(temperature):
    logits = np.array([1, 3, 3, 2], np.float32)
    assert {draw(logits, request(key=key, temperature=temperature)) for key in range(20)} == {Drawn(1)}
    assert draw(logits, request(temperature=temperature, logit_bias=((3, 2.0),))) == Drawn(3)


def test_noise_is_as_specified():
    key, tokens = 2**64 - 3, [0, 1, 151_935]
    uniform = [((mix(key + token * GOLDEN) >> 64 - NOISE_BITS) + 0.5) / 2**NOISE_BITS for token in tokens]
    np.testing.assert_allclose(gumbel(key, np.array(tokens)), [-math.log(-math.log(u)) for u in uniform], rtol=1e-12)


KEYS = {
    "positions": lambda i: noise_key(noise_stream(0, 0), i),
    "seeds": lambda i: noise_key(noise_stream(i, 0), 5),
    "choices": lambda i: noise_key(noise_stream(0, i), 5),
}


@pytest.mark.parametrize("varied", KEYS)
@pytest.mark.parametrize("sampling", [{"temperature": 3.0}, {"temperature": 1.5, "top_k": 50, "top_p": 0.8}])
def test_draws_follow_the_distribution(varied, sampling):
    count = 4000
    expected = processed(warpers(**sampling)).softmax(0).numpy() * count
    tokens = [draw(LOGITS, request(key=KEYS[varied](i), **sampling)).token for i in range(count)]
    seen, possible = np.bincount(tokens, minlength=len(LOGITS)), expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected)[possible] ** 2 / expected[possible]).sum(), possible.sum() - 1
    assert abs(chi_square - freedom) < 4 * math.sqrt(2 * freedom)


def test_logprobs_are_the_models_own():
    expected = torch.tensor(SCORES).log_softmax(0)
    drawn = draw(LOGITS, request(alternatives=5, temperature=0.3, top_k=1, logit_bias=((7, 100.0),)))
    assert (drawn.token, drawn.logprob) == (7, pytest.approx(expected[7].item()))
    logprobs, tokens = expected.topk(5)
    assert list(drawn.alternatives) == list(zip(tokens.tolist(), map(pytest.approx, logprobs.tolist()), strict=True))


@pytest.mark.parametrize(("count", "tokens"), [(0, []), (2, [2, 0]), (20, [2, 0, 1, 3])])
def test_a_given_token_is_scored_and_equal_alternatives_go_by_id(count, tokens):
    drawn = draw(np.log(np.array([0.2, 0.2, 0.4, 0.2], np.float32)), request(alternatives=count, token=3))
    assert (drawn.token, drawn.logprob) == (3, pytest.approx(math.log(0.2)))
    assert [token for token, _ in drawn.alternatives] == tokens


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("token", [None, 0])
def test_a_row_that_is_not_finite_has_no_token(bad, token):
    assert draw(np.array([1, bad], np.float32), request(alternatives=1, token=token)) == Drawn(-1)
