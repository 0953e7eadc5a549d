"""Verification as it stands between a backend and a user."""

import json
import subprocess
from pathlib import Path

import jsonschema
import pytest

from runtime_host.routing import discover
from runtime_host.routing.router import Router
from runtime_host.spec import Artifact, LoadError, Options, Strategy
from runtime_host.verify import gate
from support import starved
from support.scripted import install
from support.servers import COMMAND, PATIENCE

SCHEMA = json.loads((Path(__file__).parents[2] / "schemas" / "verification-record.schema.json").read_bytes())


def opened(folder, name="faulty", strategy=None, **options):
    router = Router(Artifact(folder), Options(**options), name, strategy=strategy)
    route = router.open(discover())
    route.engine.close()
    return route, router.news(route)


@pytest.fixture
def runs(monkeypatch):
    """The names of the checks of each process that is started."""
    found, run_checks = [], gate.run_checks

    def counting(site, work):
        found.append([name for _, names in work for name in names])
        return run_checks(site, work)

    monkeypatch.setattr(gate, "run_checks", counting)
    return found


def test_a_wrong_kernel_and_a_crash_are_routed_around_and_the_user_is_told(tiny, faulty):
    def run(*flags):
        line = [COMMAND, "run", tiny, "hi", "--max-tokens", "8", "--temperature", "0", *flags]
        return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)

    faulty("scaled crashing")
    routed, right, forced = run(), run("--backend", "cpu_amx"), run("--backend", "faulty")
    wrong, crashed, successor, cut = routed.stderr.splitlines()
    assert wrong.startswith("faulty (scaled) is not used. Linear(") and "rounding allows" in wrong
    assert crashed.startswith("faulty (crashing) is not used. Attend(") and "Segmentation fault" in crashed
    assert successor.startswith("cpu_amx (") and successor.endswith("takes over.")
    assert (routed.returncode, routed.stdout, right.stderr) == (0, right.stdout, f"{cut}\n") and "was cut" in cut
    assert (forced.returncode, forced.stdout, forced.stderr.count("\n")) == (1, "", 1)
    assert "Cannot use faulty (scaled)" in forced.stderr


@pytest.mark.parametrize(
    ("fault", "cause"), [("crashing_at_once", "As it was opened, it crashed"), ("raising", "raised ZeroDivisionError")]
)
def test_the_next_target_takes_over(tiny, faulty, fault, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    faulty(f"{fault} sound")
    route, news = opened(tiny)
    assert route.target == "sound" and cause in news[0] and news[1] == "faulty (sound) takes over."


def test_a_backend_that_crashes_as_it_lists_its_targets_is_refused(tiny, faulty, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    faulty("unlistable")
    with pytest.raises(LoadError, match="When asked for its targets, it crashed"):
        opened(tiny)


def test_a_record_is_reused_until_what_it_rests_on_changes(tiny, faulty, runs, monkeypatch):
    route, news = opened(tiny)
    stored = json.loads(route.record.path.read_bytes())
    jsonschema.validate(stored, SCHEMA)
    assert [*stored["checks"]] == runs[0] and not news
    assert all(check["error"] <= check["tolerance"] and check["invariant"] for check in stored["checks"].values())
    opened(tiny, context=100)
    assert len(runs) == 1

    opened(tiny, quantize="q8_0")
    assert {name.partition("(")[0] for name in runs[1]} == {"Embed", "Linear", "Step"}
    for variable in "FAULTY_DRIVER", "FAULTY_VERSION":
        monkeypatch.setenv(variable, "newer")
        route, _ = opened(tiny)
    for damaged in "{", json.dumps(json.loads(route.record.path.read_bytes()) | {"schema_version": 2}):
        route.record.path.write_text(damaged)
        opened(tiny)
    assert runs[2:] == [runs[0]] * 4


@pytest.mark.parametrize(("fault", "tries"), [("crashing", 1), ("killed", 2)])
def test_a_failure_is_remembered_unless_it_came_from_outside(tiny, faulty, runs, fault, tries):
    faulty(fault)
    for _ in range(2):
        with pytest.raises(LoadError, match=r"Attend\(.*it crashed"):
            opened(tiny)
    assert len(runs) == tries


def test_a_machine_that_was_short_of_something_is_tried_again(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, starved=starved.__name__))
    for error in starved.ERRORS:
        monkeypatch.setenv("STARVED", error)
        with pytest.raises(LoadError, match=rf"it raised \S*{error}: no room"):
            opened(tiny, "starved")
    monkeypatch.delenv("STARVED")
    assert opened(tiny, "starved")[0].backend == "starved"


def test_a_drafters_kernels_are_verified_too(tiny, faulty, runs):
    opened(tiny, strategy=Strategy("draft_model", Artifact(tiny)))
    assert any("q8_0" in name for name in runs[1]) and not any("q8_0" in name for name in runs[0])


def test_a_false_claim_to_be_exact_is_withdrawn(tiny, faulty):
    faulty("unsteady")
    for _ in ("verified", "from the record"):
        route, [notice] = opened(tiny)
        assert "depend on the batch" in route.engine.describe().capability("exact")
        assert "does not serve as exact" in notice


def test_an_engine_is_recorded_as_skipped_and_cannot_smuggle_in_a_device(tiny, faulty):
    route, _ = opened(tiny, "whole")
    assert [check["status"] for check in json.loads(route.record.path.read_bytes())["checks"].values()] == ["skipped"]
    with pytest.raises(LoadError, match="must list its Device in `targets`"):
        opened(tiny, "unverified")


def test_a_cache_format_that_a_device_lacks_is_no_failure_and_goes_to_another(tiny, faulty, runs):
    with pytest.raises(LoadError, match=r"^Cannot use faulty: It cannot keep keys and values in turboquant_q4\.$"):
        opened(tiny, kv_cache="turboquant_q4")
    assert not runs
    route, news = opened(tiny, None, kv_cache="turboquant_q4")
    assert route.backend == "cpu_amx" and news[0].startswith("faulty is not used. It cannot keep")


def test_verify_shows_every_check_and_fails_with_one(tiny, faulty, cli):
    faulty("softmax_scale sound raising")
    result = cli("verify", tiny, "--backend", "faulty", "--json")
    wrong, right = json.loads(result.stdout)
    assert (result.exit_code, wrong["status"], right["status"], right["exact"]) == (1, "fail", "pass", True)
    failures = [check for check in wrong["checks"].values() if check["status"] == "fail"]
    assert len(failures) == 2 and all(check["error"] > check["tolerance"] for check in failures)
    assert "faulty (softmax_scale): Attend(" in result.stderr
    faulty("sound")
    result = cli("verify", tiny, "--backend", "faulty")
    assert result.exit_code == 0 and right["record"] in result.stdout
    assert all(name in result.stdout for name in right["checks"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--quantize", "q4_0"], "need a MODEL"),
        (["--write"], "needs a bundle's manifest"),
        (["--backend", "x"], "No backend is named"),
    ],
)
def test_verify_refuses_what_it_cannot_do(cli, arguments, cause):
    result = cli("verify", *arguments)
    assert result.exit_code and cause in result.stderr
