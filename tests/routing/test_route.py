"""What routing weighs, as `runtime-host route` shows it."""

import json
import shutil
from pathlib import Path

import pytest

from runtime_host.routing import budget, discover
from runtime_host.routing.choice import Objection, screen
from runtime_host.routing.plugins import Listing
from runtime_host.spec import Artifact
from runtime_host.spec.machine import total_bytes


@pytest.fixture
def route(cli):
    def run(*arguments):
        result = cli("route", *arguments, "--json")
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["chosen"] else 1)
        return report["chosen"], {other["backend"]: other for other in report["others"]}

    return run


@pytest.fixture
def manifest(tiny, tmp_path, cli):
    """Call it with changes to the manifest of a bundle of the tiny model."""
    cli("bundle", "create", folder := shutil.copytree(tiny, tmp_path / "bundle"))
    [file] = set(folder.iterdir()) - {folder / each.name for each in tiny.iterdir()}

    def changed(ram=None, **kernels):
        data = json.loads(file.read_bytes())
        data["kernels"] |= kernels
        data["ramBudgetMb"] = ram or data["ramBudgetMb"]
        file.write_text(json.dumps(data))
        return file

    return changed


def machine(monkeypatch, mebibytes):
    monkeypatch.setattr(budget, "total_bytes", lambda: mebibytes << 20)


def test_every_other_backend_has_a_reason_and_a_command(tiny, route, cli):
    chosen, others = route(tiny, "--backend", "cpu_amx")
    assert (chosen["backend"], chosen["verification"], chosen["memory"]["fit"]) == ("cpu_amx", "pass", "fits")
    assert {"cpu_amx", *others} == {listing.name for listing in discover()}
    assert others["reference"]["command"] == f"runtime-host serve {tiny} --backend reference"
    text = cli("route", tiny, "--backend", "cpu_amx").stdout
    assert f"cpu_amx ({chosen['target']}) would run it." in text
    assert all(other["reason"] in text for other in others.values())


def test_a_local_record_of_failure_moves_the_choice(tiny, faulty, route):
    chosen, others = route(tiny)
    assert chosen["backend"] == "faulty" and others["cpu_amx"]["reason"] == "faulty has a higher priority."
    faulty("scaled")
    chosen, others = route(tiny)
    assert chosen["backend"] != "faulty"
    assert others["faulty"]["command"] == f"runtime-host verify {tiny} --backend faulty"
    assert route(tiny, "--backend", "faulty")[0] is None


def test_verify_writes_a_manifests_entry_and_routing_heeds_it(manifest, faulty, route, cli):
    def verified(targets):
        faulty(targets)
        cli("verify", manifest(), "--backend", "faulty", "--write")
        assert cli("bundle", "check", manifest()).exit_code == 0
        return json.loads(manifest().read_bytes())["kernels"]["verifiedBackends"]["faulty"]

    assert verified("scaled")["status"] == "fail"
    faulty("sound")
    chosen, others = route(manifest())
    assert chosen["backend"] != "faulty" and others["faulty"]["command"].endswith("--backend faulty --write")
    assert route(manifest(), "--backend", "faulty")[0]["backend"] == "faulty"
    entry = verified("scaled sound")
    assert entry["status"] == "pass" and entry["arithmeticId"].startswith("sound/")
    assert route(manifest())[0]["backend"] == "faulty"


def test_a_backend_with_the_required_kernels_comes_first(manifest, faulty, route, monkeypatch):
    file = manifest(required=["turboquant_q4"])
    chosen, others = route(file)
    assert chosen["backend"] == "cpu_amx" and "lacks turboquant_q4" in others["faulty"]["reason"]
    assert "lacks turboquant_q4" in route(file, "--backend", "faulty")[0]["notices"][0]
    alone = [listing for listing in discover() if listing.name == "faulty"]
    monkeypatch.setattr("runtime_host.routing.discover", lambda: alone)
    chosen, others = route(file)
    assert (chosen["backend"], len(chosen["notices"]), others) == ("faulty", 1, {})


@pytest.mark.parametrize(("total", "fit"), [(3535, None), (3536, "tight"), (4535, "tight"), (4536, "fits")])
def test_a_manifests_budget_leaves_headroom(manifest, route, monkeypatch, total, fit):
    machine(monkeypatch, total)
    file = manifest(ram={"min": 2000, "recommended": 3000})
    chosen, others = route(file, "--backend", "cpu_amx")
    assert (chosen and chosen["memory"]["fit"]) == fit
    if not fit:
        assert "will not fit" in others["cpu_amx"]["reason"]
        monkeypatch.setenv(budget.HEADROOM, "0")
        assert route(file, "--backend", "cpu_amx")[0]["memory"]["fit"] == "fits"


def test_a_bare_models_budget_is_its_weights_and_one_requests_state(tiny, route, monkeypatch):
    """The tiny model's weights take under 1 MiB, and 32768 tokens take 2 layers * 64 values * 4 bytes, or 16 MiB."""
    for spare, flags, fit in (0, [], None), (1, [], "tight"), (17, [], "fits"), (1, ["--context", 64], "fits"):
        machine(monkeypatch, budget.IMPLIED_HEADROOM_MB + spare)
        chosen, _ = route(tiny, "--backend", "reference", *flags)
        assert (chosen and chosen["memory"]["fit"]) == fit


def test_total_memory_is_the_lowest_limit(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "4096",
        "sys/fs/cgroup/a/b/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert total_bytes(tmp_path) == 4096 < total_bytes(tmp_path / "nothing")


def test_a_backend_that_must_be_named_still_runs_a_class_that_only_it_reads():
    def listing(name, priority, verdict, *classes):
        return Listing(name, name, type(name, (), {"probe": lambda _: verdict})(), priority, frozenset(classes))

    listings = [
        listing("gpu", 9, "No torch. Run: pip install 'x[gpu]'", "both"),
        listing("shy", -1, True, "both", "own"),
    ]
    assert list(screen(listings, Artifact(Path(), "own"), None))[1] is listings[1]
    gpu, shy = screen(listings, Artifact(Path(), "both"), None)
    assert gpu.remedy == "pip install 'x[gpu]'" and isinstance(shy, Objection)
