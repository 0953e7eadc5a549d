from contextlib import closing

import pytest

from runtime_host.scheduler import Job
from runtime_host.serving import loop
from runtime_host.spec import Generation
from support.engines import Driver, cpu_engine
from support.running import random_tokens
from support.tiny_models import save_tiny_model


@pytest.mark.parametrize(("free", "pages"), [(0, 32), (2 * loop.LOW_MEMORY, 80)])
def test_the_cache_stops_growing_while_memory_is_low(tmp_path, monkeypatch, free, pages):
    monkeypatch.setattr(loop, "available_bytes", lambda: free)
    with closing(Driver(cpu_engine(save_tiny_model(tmp_path), kv_tokens=4096))) as engine:
        brake = loop.Brake(engine)
        for seed in range(10):  # Each takes 8 pages.
            if seed >= 4:
                brake.apply()
            engine.schedule([Job(0, random_tokens(256, seed), Generation(1))])
        assert engine.memory().cached == pages
