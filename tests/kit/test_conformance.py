from contextlib import closing

import pytest

from runtime_host.kit.conformance import RULES, judge
from runtime_host.kit.subject import Subject
from runtime_host.spec import LoadError
from support.faulty import plant


@pytest.mark.conformance("cpu_amx")
def test_cpu_amx_keeps_every_rule(conformance):
    conformance()


def ruling(backend, name):
    [rule] = [rule for rule in RULES if rule.name == name]
    with closing(Subject(backend)) as subject:
        return judge(subject, rule)


@pytest.mark.parametrize(
    ("fault", "rule", "finding"),
    [
        ("takes_any_number", "plans.refusals", "a plan whose number does not rise was accepted"),
        ("half_applies", "plans.refusals", "the memory after refusing retiring an unknown lane"),
        ("keeps_cancelled", "plans.cancellation", "pages held once every lane is retired"),
        ("overruns", "plans.finishes", "the length and finish is (7,"),
        ("never_stops", "plans.finishes", "the reply that draws a stop token"),
        ("leaves_a_thread", "plans.leaks", "is still running"),
        ("one_seed", "sampling.seeding", "the same whatever the sampling_seed"),
        ("no_bias", "sampling.logit_bias", "the reply is"),
        ("seeds_by_lane", "exactness.batches", "in chunks of 17"),
        ("no_namespaces", "seeds.isolation", "the match in another namespace"),
        ("endless_leases", "seeds.leases", "a lapsed seed was accepted"),
        ("any_snapshot", "state.bad_snapshots", "an op is done, not failed"),
        ("hides_taint", "state.demotion", "the match of rounded state"),
        ("cannot_cancel", "state.ops", "an op is done, not cancelled"),
        ("evicts_all", "state.eviction", "when 1 page is protected"),
        ("no_adapter", "variants.adapters", "unloading an adapter that a lane has was accepted"),
        ("steers_at_once", "variants.steering", "ends before its steering starts"),
        ("keeps_tiles", "images.bindings", "binding a released handle was accepted"),
        ("no_grammar", "grammars.obedience", "under `start: /[0-9]{3}"),
    ],
)
def test_a_fault_in_an_engine_is_caught(tmp_path, monkeypatch, fault, rule, finding):
    monkeypatch.setattr("runtime_host.kit.plans.THREAD_SECONDS", 0.1)
    plant(tmp_path, monkeypatch)
    caught = ruling(fault, rule)
    assert caught.status == "fail" and finding in caught.finding
    assert ruling("whole", rule).status == "pass"


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("no_mask", "wrong token, given a mask"),
        ("unsteady", "it claims to be exact"),
        ("crashing", "Segmentation fault"),
    ],
)
def test_a_fault_in_a_device_is_caught(tmp_path, monkeypatch, fault, finding):
    plant(tmp_path, monkeypatch, fault)
    caught = ruling("faulty", "kernels.ops")
    assert caught.status == "fail" and finding in caught.finding
    expected, found, read = str(caught).splitlines()
    assert "matches the reference" in expected and finding in found and "docs/plugins.md#" in read


def test_a_backend_that_cannot_read_the_kits_model_needs_another(tmp_path, monkeypatch):
    plant(tmp_path, monkeypatch)
    monkeypatch.setattr("support.faulty.Opaque.runtime_classes", {"onnx"})
    with pytest.raises(LoadError, match="Name a small onnx model with --model"):
        Subject("whole")
