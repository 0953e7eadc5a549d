"""That drafts save steps, and are dropped where they do not. `test_exactness` shows that they change no output."""

from contextlib import closing

import numpy as np
import pytest

from runtime_host.executor import open_engine
from runtime_host.executor.speculation import speculator
from runtime_host.executor.speculation.lookup import look_up, spell
from runtime_host.routing import certify
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Exactness, Generation, LoadError, Options, Sampling, Strategy
from runtime_host_cpu_amx.device import CpuDevice
from support.engines import Driver, cpu_engine
from support.running import random_tokens
from support.tiny_models import save_tiny_model

LONG = {"max_position_embeddings": 2048}


class Clocked(CpuDevice):
    """Its steps take made-up times: the model's, then the drafter's, as (for a step, for each row)."""

    def __init__(self, *prices):
        super().__init__(1)
        self.now, self._prices = 0.0, iter(prices)

    def compile(self, *arguments):
        program, (fixed, each) = super().compile(*arguments), next(self._prices)

        def run(batch):
            self.now += fixed + each * len(batch.tokens)
            return program(batch)

        return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **LONG)


@pytest.fixture
def gain(folder, monkeypatch):
    """How many times faster some replies come with a strategy than without, by the made-up clock."""

    def measure(strategy, sampling, *prices, lanes=1, prompt=(1, 2, 3), tokens=1500):
        device = Clocked(*prices)
        monkeypatch.setattr(speculator, "perf_counter", lambda: device.now)
        with closing(Driver(open_engine(device, Artifact(folder), Options()))) as engine:
            slot, times = engine.strategy_register(strategy).slot, [0.0]
            for used in (None, slot):
                generations = [
                    Generation(tokens // lanes, sampling, lane, namespace=str(used)) for lane in range(lanes)
                ]
                engine.schedule([Job(lane, prompt, each) for lane, each in enumerate(generations)], used)
                times.append(device.now)
        plain, drafted = np.diff(times)
        return plain / drafted

    return measure


LOOPING = Sampling(((5, 100.0),), temperature=0)
LOOKUP = Strategy("prompt_lookup")


def test_lookup_pays_on_text_that_repeats(gain):
    assert gain(LOOKUP, LOOPING, (1, 0.02)) > 5


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("row", [0.02, 0.3, 5])
def test_lookup_costs_under_three_percent_on_text_that_does_not(gain, row, lanes):
    assert gain(LOOKUP, Sampling(temperature=2), (1, row), lanes=lanes) > 0.97


@pytest.mark.parametrize("own", [True, False])
def test_a_cheap_drafter_that_agrees_pays(gain, folder, own):
    strategy = Strategy("self_draft") if own else Strategy("draft_model", Artifact(folder))
    assert gain(strategy, Sampling(), (1, 0.02), (0.1, 0.002)) > 1.5


def test_a_draft_model_with_a_shorter_context_drafts_as_far_as_that(gain, tmp_path):
    shorter = Artifact(save_tiny_model(tmp_path, max_position_embeddings=750))
    assert 1.3 < gain(Strategy("draft_model", shorter), Sampling(), (1, 0.02), (0.1, 0.002)) < 2.1


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_reply(gain, folder):
    strategy, prices = Strategy("draft_model", Artifact(folder)), ((1, 0.02), (0.1, 0.02))
    assert gain(strategy, Sampling(), *prices, prompt=random_tokens(1800), tokens=30) > 0.97


def test_a_drafter_as_slow_as_the_model_costs_under_three_percent(gain):
    assert gain(Strategy("self_draft"), Sampling(), (1, 0.1), (1, 0.1)) > 0.97


def test_a_drafter_that_disagrees_costs_under_three_percent(gain, tmp_path):
    stranger = Artifact(save_tiny_model(tmp_path, seed=1, **LONG))
    assert (
        gain(
            Strategy("draft_model", stranger),
            Sampling(temperature=0.3, frequency_penalty=0.01),
            (1, 0.05),
            (0.4, 0.005),
        )
        > 0.97
    )


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([1, 2, 3], None), ([1, 2, 1], 2), ([7, 1, 2, 8, 1, 3, 7, 1], 2), ([1, 2, 1, 3, 1], 3), ([0xD800, 9, 0xD800], 9)],
)
def test_lookup_follows_the_longest_match_and_then_the_latest(tokens, expected):
    guess = look_up(spell(tokens))
    assert (guess and guess.token) == expected


@pytest.mark.parametrize(
    ("quantize", "name"), [(None, "self_draft"), ("q8_0", "self_draft"), ("q4_0", "prompt_lookup")]
)
def test_auto_is_certified_to_change_nothing(folder, quantize, name):
    with closing(cpu_engine(folder, quantize=quantize)) as engine:
        assert certify(engine, Strategy("auto")) == (0, name, Exactness.SEED_PATH_INVARIANT)


def test_strategies_that_cannot_run_are_refused(folder, tmp_path):
    refused = {
        "Unknown strategy 'medusa'": Strategy("medusa"),
        "larger format": Strategy("self_draft"),
        "has 99 tokens": Strategy("draft_model", Artifact(save_tiny_model(tmp_path / "a", vocab_size=99, **LONG))),
    }
    with closing(cpu_engine(folder, quantize="q4_0")) as engine:
        for cause, strategy in refused.items():
            with pytest.raises(LoadError, match=cause):
                engine.strategy_register(strategy)
