"""The sampling kernel against the host's sampler, which is itself tested against transformers."""

import numpy as np
import pytest

from runtime_host.executor.lowering import compile_graph
from runtime_host.executor.sampling import draw
from runtime_host.spec import Batch, Draw, Graph, Input, Pick, Sample, Sampling, Segment
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.jit.isa import available

NO_HISTORY = np.zeros(0, np.int32)


@pytest.fixture(scope="module", params=available(), ids=lambda isa: isa.name)
def sample(request):
    device = CpuDevice(2, request.param)

    def run(logits, draws):
        rows, width = logits.shape
        program = compile_graph(Graph({}, (Sample(Pick(Input("x", width))),)), device, rows, rows)
        return program(Batch([Segment(0, rows, {})], (), range(rows), draws, {"x": logits})).drawn

    yield run
    device.close()


def random_draw(rng, vocabulary):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    sampling = Sampling(
        one_of((), ((0, 5.0), (vocabulary - 1, -100.0))),
        one_of(1.0, 1.0, 1.4, 0.6),
        one_of(0.0, 0.0, 0.7),
        one_of(0.0, 0.0, -1.0),
        one_of(0.0, 1e-7, 0.01, 0.7, 1.0, 2.0),
        one_of(0, 0, 1, 2, 40, 1500, 10**6),
        one_of(1.0, 1.0, 0.0, 0.3, 0.95),
        one_of(0.0, 0.0, 0.1, 1.0),
    )
    history = rng.integers(0, min(vocabulary, 50), 80 * sampling.penalised, np.int32)
    key = int(rng.integers(2**64, dtype=np.uint64))
    allowed = rng.random(-(-vocabulary // 32) * 32) < one_of(0.0, 0.001, 0.1, 0.9)
    mask = one_of(None, np.packbits(allowed, bitorder="little").view(np.int32))
    return Draw(sampling, key, history, 30, one_of(None, 0, 1, 20), one_of(None, None, None, 2), mask)


@pytest.mark.parametrize("vocabulary", [7, 5003])
@pytest.mark.parametrize("ties", [False, True])
def test_it_draws_and_reports_as_the_host_does(sample, vocabulary, ties):
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 3, (800, vocabulary)).astype(np.float32)
    logits[:, :50] += 4
    logits = logits.round() if ties else logits
    draws = [random_draw(rng, vocabulary) for _ in logits]

    for row, request, ours in zip(logits, draws, sample(logits, draws), strict=True):
        theirs = draw(row, request)
        assert ours.token == theirs.token, request
        if request.mask is not None and request.token is None and ours.token >= 0:
            assert request.mask[ours.token // 32] >> ours.token % 32 & 1
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert [token for token, _ in ours.alternatives] == [token for token, _ in theirs.alternatives]
        assert dict(ours.alternatives) == pytest.approx(dict(theirs.alternatives), abs=1e-5)


def test_a_row_that_is_not_finite_gives_no_token(sample):
    logits = np.zeros((4, 5003), np.float32)
    logits[0, 0], logits[1, 5002], logits[2, 77] = np.nan, np.inf, -np.inf
    drawn = sample(logits, [Draw(Sampling(temperature=0), 0, NO_HISTORY, 0, 1)] * 4)
    assert [result.token for result in drawn] == [-1, -1, -1, 0]


@pytest.mark.parametrize("extreme", [1e-300, 1e300])
def test_extreme_settings_still_give_a_token(sample, extreme):
    settings = [Sampling(temperature=extreme, top_p=0.5), Sampling(repetition_penalty=extreme, top_k=3, top_p=0.5)]
    settings += [Sampling(((1, extreme), (2, -extreme)), extreme, extreme, -extreme, 1e-5, 0, 0.9, 1e-300)]
    logits = np.random.default_rng(0).normal(size=(3, 5003)).astype(np.float32)
    drawn = sample(logits, [Draw(sampling, 1, np.arange(40, dtype=np.int32), 10) for sampling in settings])
    assert all(0 <= result.token < 5003 for result in drawn)
