import pytest

from runtime_host.routing import discover
from runtime_host.routing.router import Router
from runtime_host.spec import Artifact, LoadError, Options
from runtime_host.verify.plugin import runtime_host_backends
from support.tiny_models import save_tiny_model


@pytest.mark.parametrize("threads", [None, 1])
def test_it_opens_an_exact_engine(tmp_path, threads):
    engine = (
        Router(Artifact(save_tiny_model(tmp_path)), Options(threads=threads, kv_tokens=512), "reference")
        .open(discover())
        .engine
    )
    info = engine.describe()
    engine.close()
    assert (info.capability("exact"), info.vocabulary) == (True, 131)
    assert info.arithmetic_id.startswith("reference/")


def test_it_refuses_more_threads():
    with pytest.raises(LoadError, match="1 thread, not 2"):
        runtime_host_backends()[0].targets(Options(threads=2))
