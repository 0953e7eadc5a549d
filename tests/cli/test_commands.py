import json
import socket

import pytest

from support.scripted import journal
from support.servers import command
from support.text_models import save_text_model, spell


@pytest.fixture
def folder(tmp_path):
    folder = save_text_model(tmp_path / "model")
    return save_text_model(folder, reply=spell(folder, "Hello 🦩"))


def failure(*arguments):
    result = command(*arguments)
    [line] = result.stderr.splitlines()
    assert result.returncode != 0
    return line


def test_plugins_lists_the_backends():
    rows = {row["name"]: row for row in json.loads(command("plugins", "--json").stdout)}
    assert rows["scripted"]["usable"] and "safetensors" in rows["reference"]["runtime_classes"]
    assert "reference" in command("plugins").stdout


def test_a_busy_port_is_reported_before_the_model_loads(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in failure("serve", folder, "--port", taken.getsockname()[1])
    assert not journal(folder, "open")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "--api-key"),
        (["--threads", "0"], "--threads"),
        (["--alias", "a=other"], "NAME=MODEL"),
        (["--backend", "missing"], "No backend is named missing"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
    ],
)
def test_a_bad_flag_is_reported_in_a_line(folder, flags, cause):
    assert cause in failure("serve", folder, "--port", 0, *flags)


def test_a_path_that_is_no_model_is_reported_in_a_line(tmp_path):
    (tmp_path / "model.gguf").touch()
    assert "no model folder" in failure("run", tmp_path / "missing", "hi")
    assert "no config.json" in failure("run", tmp_path, "hi")
    assert "is truncated or damaged" in failure("run", tmp_path / "model.gguf", "hi")
    (tmp_path / "model.litertlm").touch()
    assert "does not read litert-lm" in failure("run", tmp_path / "model.litertlm", "hi", "--backend", "scripted")


def test_bench_reports_speeds_and_the_share_of_bandwidth():
    sizes = ["--prompt-tokens", 40, "--reply-tokens", 4, "--batch", 2, "--rounds", 1, "--backend", "cpu_amx"]
    report = json.loads(command("bench", "HuggingFaceTB/SmolLM2-135M-Instruct", *sizes, "--json").stdout)
    weight_bytes = report["bandwidth_share"] * report["bandwidth_bytes_per_second"] / report["decode_tokens_per_second"]
    assert weight_bytes == pytest.approx(2 * 134.5e6, rel=0.01)
    assert report["drafts"] is None
    assert report["prefill_tokens_per_second"] > 0 < report["batch_tokens_per_second"]


def test_a_draft_that_the_backend_cannot_run_is_refused(folder):
    assert "Cannot use --draft" in command("run", folder, "hi", "--draft", "lookup").stderr
