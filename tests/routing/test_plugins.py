import sys
from pathlib import Path

import pytest

from runtime_host.routing import Listing, check_engine, choose_backend, discover
from runtime_host.spec import Artifact, LoadError, Options, hookimpl
from support.scripted import ScriptedBackend, ScriptedEngine, install
from support.text_models import save_text_model

PLUGIN = """
from runtime_host.spec import hookimpl
from support.scripted import ScriptedBackend

@hookimpl
def {hook}():
    return [type("Backend", (ScriptedBackend,), {fields})()]
"""
MODEL = Artifact(Path("model"))


def plugin(hook="runtime_host_backends", **fields):
    return PLUGIN.format(hook=hook, fields=fields)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import a_missing_library", "a_missing_library"),
        ("raise SystemExit('no licence')", "no licence"),
        ("", "no runtime_host_backends hook"),
        (plugin("runtime_host_backend"), "unknown hook 'runtime_host_backend'"),
        (plugin(name="old", spec_version=0), "spec version 0"),
        (plugin(name="reference"), "is taken"),
        (plugin(name="odd", priority=None), "TypeError"),
    ],
    ids=["import", "exit", "empty", "misspelt", "version", "clash", "malformed"],
)
def test_a_broken_plugin_is_listed_with_its_error_and_stops_nothing(tmp_path, monkeypatch, source, error):
    (tmp_path / "broken_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(install(tmp_path, broken="broken_plugin", scripted="support.scripted"))
    listings = discover()
    sys.modules.pop("broken_plugin", None)
    [broken] = [listing for listing in listings if listing.plugin == "broken_plugin"]
    assert error in broken.probe()
    assert choose_backend(listings, MODEL).name == "scripted"
    assert choose_backend(listings, MODEL, "reference").priority < 0


def listing(name, priority, probe=lambda self: True, reads="safetensors"):
    backend = type("Backend", (ScriptedBackend,), {"name": name, "probe": probe})()
    return Listing(name, name, backend, priority, frozenset({reads}))


LISTINGS = [
    listing("other", 9, reads="litertlm"),
    listing("gpu", 8, lambda self: "No GPU was found."),
    listing("crashing", 7, lambda self: 1 / 0),
    listing("cpu", 1),
    listing("slow", -1),
]


def test_the_first_backend_that_can_run_the_model_is_chosen():
    assert choose_backend(LISTINGS, MODEL).name == "cpu"
    assert choose_backend(LISTINGS, MODEL, "slow").name == "slow"
    with pytest.raises(LoadError, match=r"gpu: No GPU was found.*slow: It runs only when named"):
        choose_backend([each for each in LISTINGS if each.name != "cpu"], MODEL)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpu", "No GPU"), ("other", "does not read safetensors"), ("crashing", "ZeroDivision"), ("cpy", "Installed")],
)
def test_a_named_backend_never_falls_back(name, cause):
    with pytest.raises(LoadError, match=cause):
        choose_backend(LISTINGS, MODEL, name)


@pytest.mark.parametrize(
    ("methods", "capabilities", "cause"),
    [
        ({"tik": hookimpl(lambda self, plan: None)}, {}, "unknown hook 'tik'"),
        ({"tick": hookimpl(lambda self, work: None)}, {}, "work"),
        ({"tick": hookimpl(lambda self: None)}, {}, r"tick\(self, plan\)"),
        ({"seed_acquire": hookimpl(lambda self, namespace, tokens: None)}, {}, "self, tokens, namespace, precision"),
        ({"memory": lambda self: None}, {}, "no memory hook"),
        ({"describe": None}, {}, "no describe hook"),
        ({}, {"seeds": True}, "no s[a-z_]+ hook"),
    ],
)
def test_an_engine_that_breaks_the_contract_is_refused(tmp_path, methods, capabilities, cause):
    engine = type("Engine", (ScriptedEngine,), methods)(save_text_model(tmp_path, capabilities=capabilities), Options())
    with pytest.raises(LoadError, match=cause):
        check_engine(engine, "scripted")
