"""Downloads, from a hub that the test serves itself."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.adapters import save_adapter
from support.chat_models import chat_model
from support.embedders import save_embedder
from support.gguf_files import converted, vocabulary, write
from support.servers import command, serving
from support.terminals import terminal
from support.text_models import save_text_model
from support.tiny_models import save_tiny_model

UNWANTED = ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path, files = self.path.partition("?")[0], self.server.files
        status, headers = 200, {"x-repo-commit": self.server.commit}
        if "/org/model" not in path:
            status, body, headers = 404, b"{}", {"x-error-code": "RepoNotFound"}
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": oid(files[name])} for name in files
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "org/model", "sha": self.server.commit}).encode()
        else:
            body = files[path.partition(f"{self.server.commit}/")[2]]
            time.sleep(self.server.pause)
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body), "etag": oid(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in save_text_model(tmp_path / "source").iterdir()}
        server.files |= {name: name.encode() for name in [*UNWANTED, "model.safetensors"]}
        server.requests, server.commit, server.pause = [], "a" * 40, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def using(port, tmp_path):
    home = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    return home | {"HF_ENDPOINT": f"http://127.0.0.1:{port}"}


def pull(model, port, tmp_path, *options):
    return command("pull", model, *options, **using(port, tmp_path))


def run(model, port, tmp_path, *options):
    return command("run", model, "hi", *options, **using(port, tmp_path))


def test_only_needed_files_are_fetched_and_only_while_some_are_missing(hub, tmp_path):
    pulled = pull("org/model", hub.server_port, tmp_path)
    assert pulled.stderr.startswith("Downloading org/model\norg/model is here (")
    assert Path(pulled.stdout.strip(), "config.json").read_bytes() == hub.files["config.json"]
    assert not [path for path in hub.requests if path.endswith(tuple(UNWANTED))]
    hub.requests.clear()
    assert run("org/model", hub.server_port, tmp_path).returncode == 0
    assert hub.requests == []
    [weights] = tmp_path.glob("cache/*/snapshots/*/model.safetensors")
    weights.unlink()
    weights.with_name("journal").unlink()
    [row] = json.loads(pull("org/model", hub.server_port, tmp_path, "--json").stdout)
    assert weights.exists()
    assert row["bytes"] == sum(len(data) for name, data in hub.files.items() if name not in UNWANTED)


def test_an_update_takes_the_newest_revision_with_a_bar_or_fails(hub, tmp_path):
    old = pull("org/model", hub.server_port, tmp_path).stdout
    hub.commit, hub.files["model.safetensors"], hub.pause = "b" * 40, b"newer", 0.4
    assert pull("org/model", hub.server_port, tmp_path).stdout == old
    with terminal("pull", "org/model", "--update", **using(hub.server_port, tmp_path)) as shown:
        assert "Downloading org/model: 100%" in shown.expect("is here")
        shown.expect(hub.commit)
    offline = using(hub.server_port, tmp_path) | {"HF_HUB_OFFLINE": "1"}
    assert command("pull", "org/model", "--update", **offline).returncode == 1


def test_an_unknown_id_and_a_model_of_pickles_are_refused(hub, tmp_path):
    assert "neither a folder nor a model" in pull("org/typo", hub.server_port, tmp_path).stderr
    del hub.files["model.safetensors"]
    assert "no safetensors weights" in pull("org/model", hub.server_port, tmp_path).stderr


def test_an_unreachable_hub_is_reported_in_a_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run("org/model", deaf.getsockname()[1], tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "cannot be downloaded" in line


def test_a_gguf_is_chosen_by_its_label_and_fetched_with_all_its_parts(hub, tmp_path):
    keys = vocabulary()
    settings, tensors = converted(save_tiny_model(tmp_path / "tiny", vocab_size=len(keys["tokenizer.ggml.tokens"])))
    write(tmp_path / "m-F32.gguf", keys | settings, tensors, split_max_tensors=12)
    parts = {f"F32/{file.name}": file.read_bytes() for file in tmp_path.glob("*.gguf")}
    others = ["m-BF32.gguf", "m-F32_M.gguf", "mmproj-F32.gguf", "a-Q4_0.gguf", "b-Q4_0.gguf"]
    hub.files = parts | {name: name.encode() for name in others}

    def fetched(model="org/model:f32"):
        hub.requests.clear()
        result = run(model, hub.server_port, tmp_path, "--backend", "reference", "--max-tokens", 2)
        return result.stderr if result.returncode else {name for name in hub.files if name in str(hub.requests)}

    assert len(parts) == 2 and fetched() == set(parts)
    assert fetched() == set() and hub.requests == []
    [second] = tmp_path.glob("cache/*/snapshots/*/F32/*-00002-of-*")
    second.unlink()
    assert isinstance(fetched(), set) and second.exists()
    assert "has several GGUF models named Q4_0. It has: a-Q4_0, b-Q4_0." in fetched("org/model:Q4_0")
    assert "has no GGUF models named Q4_K. It has: F32/m-F32, a-Q4_0" in fetched("org/model:Q4_K")
    assert "Choose one as org/model:NAME" in fetched("org/model:Q4_0")


def test_an_adapter_is_fetched_by_its_id_and_is_the_same_as_its_folder(hub, tmp_path):
    base = chat_model(tmp_path / "base", "llama")
    adapter = save_adapter(tmp_path / "adapter", base, size=3)
    hub.files = {file.name: file.read_bytes() for file in adapter.iterdir()} | {"adapter_model.bin": b"a pickle"}
    options = "--backend", "cpu_amx", "--draft", "off", "--temperature", 0, "--max-tokens", 12, "--lora"
    fetched, local = (run(base, hub.server_port, tmp_path, *options, source) for source in ("org/model", adapter))
    assert (fetched.returncode, fetched.stdout) == (0, local.stdout)
    assert {file.name for file in tmp_path.glob("cache/*/snapshots/*/*")} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }


def gguf_files(*names):
    return {"config.json": b"{}"} | {f"{name}.gguf": name.encode() for name in names}


def pulled_text(model, hub, tmp_path):
    hub.requests.clear()
    result = pull(model, hub.server_port, tmp_path)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip()).read_text()


def test_no_quant_means_q4_k_m_whatever_else_was_pulled(hub, tmp_path):
    hub.files = gguf_files("m-Q8_0", "m-UD-Q4_K_M", "m-Q4_K_M", "eagle3-m-Q4_K_M", "dflash-m-Q4_K_M")
    assert pulled_text("org/model:UD-Q4_K_M", hub, tmp_path) == "m-UD-Q4_K_M"
    assert pulled_text("org/model", hub, tmp_path) == "m-Q4_K_M"
    for model in ("org/model", "org/model:q4_k_m"):
        assert (pulled_text(model, hub, tmp_path), hub.requests) == ("m-Q4_K_M", [])
    assert len([*tmp_path.glob("cache/*/snapshots/*/*.gguf")]) == 2


def test_quants_that_were_pulled_at_different_revisions_are_both_found(hub, tmp_path):
    hub.files = gguf_files("m-Q4_0", "m-Q8_0", "m-Q4_K_M")
    pulled_text("org/model:Q4_0", hub, tmp_path)
    hub.commit = "b" * 40
    pulled_text("org/model:Q8_0", hub, tmp_path)
    assert (pulled_text("org/model:Q4_0", hub, tmp_path), hub.requests) == ("m-Q4_0", [])
    script = "from runtime_host.routing.pulled import pulled_models; print(*sorted(pulled_models()))"
    env = os.environ | using(hub.server_port, tmp_path)
    listed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert (listed.split(), hub.requests) == (["org/model:Q4_0", "org/model:Q8_0"], [])


def test_safetensors_win_over_a_gguf_file_that_was_pulled_from_beside_them(hub, tmp_path):
    hub.files["m-Q4_K_M.gguf"] = b"m-Q4_K_M"
    pulled_text("org/model:Q4_K_M", hub, tmp_path)
    assert Path(pull("org/model", hub.server_port, tmp_path).stdout.strip(), "model.safetensors").exists()


def test_a_pulled_encoder_with_no_files_of_sentence_transformers_is_served_by_name(hub, tmp_path, monkeypatch):
    hub.files = {
        file.name: file.read_bytes() for file in save_embedder(tmp_path / "plain", "distilbert", None).iterdir()
    }
    assert pull("org/model", hub.server_port, tmp_path).returncode == 0
    hub.requests.clear()
    for name, value in using(hub.server_port, tmp_path).items():
        monkeypatch.setenv(name, value)
    with serving(save_embedder(tmp_path / "other", "bert"), "--backend", "reference") as server:
        assert len(server.client.embeddings.create(model="org/model", input="tea").data[0].embedding) == 64
    assert hub.requests == []
