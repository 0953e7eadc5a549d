"""Steps that overlap, on a Device that runs each only when its result is asked for."""

import pytest

from runtime_host.executor import open_engine
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Generation, Options, Sampling, Strategy
from support.engines import Driver
from support.overlapping import LazyDevice
from support.running import random_tokens
from support.tiny_models import save_tiny_model


def replies(folder, overlap, drafts, sampling):
    """Replies that stop at different times, and then what follows on from the state that they left in the cache."""
    device = LazyDevice()
    driver = Driver(open_engine(device, Artifact(folder), Options(overlap_schedule=overlap, kv_tokens=2048)))
    slot = driver.strategy_register(Strategy("prompt_lookup")).slot if drafts else None
    generations = [Generation(9 + 11 * n, sampling, n, 0, frozenset(range(n, 131, 30)), 1) for n in range(7)]
    jobs = [Job(n, random_tokens(20 + 3 * n, n), generation) for n, generation in enumerate(generations)]
    first = driver.schedule(jobs, slot, steps=12)
    again = [job._replace(prompt=[*job.prompt, *(drawn.token for drawn in first[job.id].tokens), 1]) for job in jobs]
    second = driver.schedule(again, slot, steps=12)
    assert driver.memory().held == 0 and (driver.describe().max_lanes, driver.describe().tick_rows) == (5, 64)
    driver.close()
    return (first, second), max(device.depths, default=0)


@pytest.mark.parametrize(("model_type", "drafts"), [("llama", True), ("gemma3_text", False), ("qwen3_5_text", False)])
def test_overlap_changes_no_reply(tmp_path, model_type, drafts):
    folder = save_tiny_model(tmp_path, model_type)
    (plain, none), (overlapped, depth) = (replies(folder, overlap, drafts, Sampling()) for overlap in (False, None))
    assert overlapped == plain and (none, depth) == (0, 2)
    assert {str(emit.finish) for emit in plain[0].values()} == {"stop", "length"}


def test_penalties_wait_for_each_token(tmp_path):
    assert replies(save_tiny_model(tmp_path), True, False, Sampling(presence_penalty=1))[1] == 0
