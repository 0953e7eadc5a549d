"""The tutorial works as written, and the reference leaves nothing out."""

import inspect
import os
import re
import shlex
import site
import subprocess
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

from runtime_host import spec
from runtime_host.cli import main
from runtime_host.kit.conformance import RULES
from runtime_host.kit.tiny import save_tiny_model

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "plugins.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("protocol", [spec.Plugin, spec.DeviceBackend, spec.EngineBackend, spec.Device, spec.Engine])
def test_every_hook_is_documented(protocol):
    for name, member in inspect.getmembers(protocol):
        if not name.startswith("_"):
            assert member.__doc__, f"{name} has no docstring"
            assert f"`{name}`" in REFERENCE, f"docs/plugins.md does not mention {name}"


def test_every_op_and_refusal_is_documented():
    ops = [name for name, kind in vars(spec).items() if isinstance(kind, type) and spec.Op in kind.__bases__]
    assert not [name for name in (*ops, *spec.Refusal) if f"`{name}`" not in REFERENCE]


def test_what_a_rule_says_to_read_exists():
    sections = {heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", REFERENCE, re.MULTILINE)}
    for rule in RULES:
        section, name = re.fullmatch(r"docs/plugins.md#(\S+), .* runtime_host\.(\S+)`", rule.reading).groups()
        assert rule.expectation and section in sections and eval(name).__doc__


def environment(folder):
    """A new one to install into, which borrows this one's packages, but for torch, and needs no network."""
    venv.create(folder)
    [packages] = folder.glob("lib/*/site-packages")
    borrowed = "".join(f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages())
    (packages / "borrowed.pth").write_text(borrowed + "import sys; sys.modules['torch'] = None\n")
    starts = {"pip": "-m pip", "pytest": "-m pytest", "runtime-host": "-c 'from runtime_host.cli import main; main()'"}
    for name, start in starts.items():
        (script := folder / "bin" / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(str(folder))}/bin/python {start} "$@"\n'
        )
        script.chmod(0o755)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "HF_HUB_OFFLINE": "1"}
    return os.environ | offline | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def test_the_tutorial_leads_from_an_empty_folder_to_a_served_model(tmp_path):
    from openai import OpenAI

    (work := tmp_path / "work").mkdir()
    place = {"cwd": work, "env": environment(tmp_path / "venv"), "text": True}
    model = save_tiny_model(tmp_path / "model")
    text = (DOCS / "tutorial.md").read_text().replace(MODEL, str(model))
    *blocks, (_, serve) = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    output = ""

    def shell(script):
        return subprocess.run(["sh", "-ec", script], capture_output=True, **place)

    for language, code in blocks:
        if language == "python":
            (work / code.partition("\n")[0].removeprefix("# ")).write_text(code)
            continue
        result = shell(code)
        assert result.returncode == 0, result.stdout + result.stderr
        output += result.stdout
        if "plugins new" in code:  # It works before any edit.
            assert "pass     kernels.model" in shell("runtime-host plugins check mine --only kernels.model").stdout
    assert " 0 failed" in output and "2 passed" in output and "mine (blas): pass." in output

    with subprocess.Popen([*shlex.split(serve), "--port", "0"], stderr=subprocess.PIPE, **place) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            with OpenAI(base_url=address, api_key="none") as client:
                reply = client.completions.create(model=str(model), prompt="The", max_tokens=3, temperature=0)
            assert reply.system_fingerprint.startswith("mine/") and reply.usage.completion_tokens == 3
        finally:
            server.terminate()

    kernel = work / "mine" / "runtime_host_mine" / "blas.py"
    kernel.write_text(kernel.read_text().replace(".mean(", ".sum("))
    result = shell("runtime-host plugins check mine --only kernels.ops")
    assert result.returncode == 1 and re.search(r"Found: RMSNorm\(.*rounding allows", result.stdout)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("My-NPU", "lower-case"), ("../up", "lower-case"), ("cpu_amx", "installed already"), ("taken", "exists")],
)
def test_new_refuses_a_name_that_would_not_work(tmp_path, monkeypatch, name, cause):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").write_text("mine")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["plugins", "new", name])
    assert result.exit_code == 1 and cause in result.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "notes"]
