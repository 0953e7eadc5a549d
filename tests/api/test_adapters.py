"""Adapters on a real server."""

import os
import shutil
import stat
import threading
from pathlib import Path

import openai
import pytest
import torch
from huggingface_hub import snapshot_download

import runtime_host
from support.adapters import peft_logits, save_adapter
from support.chat_models import chat_model
from support.control import reload
from support.running import random_tokens
from support.servers import command, eventually, serving
from support.text_models import user

PROMPT = random_tokens(80)


def thought_in(chunk):
    """The template opens a thought, which a random model never closes."""
    return getattr(chunk.choices[0].delta, "reasoning_content", None) or ""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("base"), "llama", dtype="float32")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), base, seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(base, adapters):
    with serving(base, "--backend", "cpu_amx", "--alias", "base", "--lora", f"first={adapters[0]}", key="k") as server:
        file = Path(os.environ["RUNTIME_HOST_HOME"], "data", "admin.key")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        server.admin = {"authorization": f"Bearer {file.read_text().strip()}"}
        yield server


def top(server, model):
    reply = server.client.completions.create(model=model, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[0], reply.usage.prompt_tokens_details.cached_tokens


def load(server, name, path, **fields):
    return server.call("/admin/adapters", {"name": name, "path": str(path), **fields}, server.admin)


def unload(server, name):
    return server.call(f"/admin/adapters/{name}", None, server.admin, "DELETE")


def test_no_state_crosses_adapters_or_versions_of_one(server, base, adapters):
    expected = [
        pytest.approx(peft_logits(base, each, PROMPT)[-1].log_softmax(0).max().item(), abs=1e-3) for each in adapters
    ]
    top(server, "base")
    assert [top(server, "first"), top(server, "first")] == [(expected[0], 0), (expected[0], 79)]
    for adapter, logprob, cached in zip(adapters[::-1], expected[::-1], (0, 79), strict=True):
        assert load(server, "org/name", adapter)[0] == 201
        assert "org/name" in [model.id for model in server.client.models.list()]
        assert top(server, "org/name") == (logprob, cached)
        assert unload(server, "org/name")[0] == 200


def test_unloading_waits_for_running_requests(server, adapters):
    def ask(model):
        return server.client.chat.completions.create(
            model=model, messages=user("hi"), max_tokens=3000, seed=1, stream=True, extra_body={"ignore_eos": True}
        )

    load(server, "brief", adapters[0])
    stream, answers = ask("brief"), []
    unloading = threading.Thread(target=lambda: answers.append(unload(server, "brief")))
    unloading.start()
    eventually(lambda: "brief" not in str(server.call("/admin/adapters", None, server.admin)))
    with pytest.raises(openai.NotFoundError):
        ask("brief")
    texts = ["".join(thought_in(chunk) for chunk in each) for each in (stream, ask("first"))]
    assert all(texts)
    unloading.join()
    assert texts[0] == texts[1] and answers[0][0] == 200


def test_adapters_come_back_with_their_model_unless_they_have_changed(server, adapters, tmp_path):
    changing = shutil.copytree(adapters[0], tmp_path / "changing")
    assert [load(server, *each)[0] for each in (("kept", adapters[1]), ("changed", changing))] == [201, 201]
    before = [top(server, name)[0] for name in ("base", "first", "kept")]
    shutil.copytree(adapters[1], changing, dirs_exist_ok=True)
    reload(server, "base")
    assert [top(server, name)[0] for name in ("base", "first", "kept")] == before and len(set(before)) == 3
    with pytest.raises(openai.InternalServerError, match="has changed on disk"):
        top(server, "changed")
    assert [unload(server, name)[0] for name in ("kept", "changed")] == [200, 200]


def test_admin_needs_its_own_key_and_names_what_is_wrong(server, adapters, tmp_path):
    for headers in ({}, server.headers):
        assert server.call("/admin/adapters", {"name": "x", "path": str(adapters[0])}, headers)[0] == 401
    assert server.call("/v1/models", None, server.admin)[0] == 401
    answers = [
        load(server, "first", adapters[1]),
        load(server, "x", tmp_path),
        load(server, "x", adapters[1], model="first"),
        unload(server, "base"),
        unload(server, "x"),
        load(server, "x", "~nobody at all/x"),
        load(server, "x", "/" + "x" * 300),
    ]
    assert [status for status, _ in answers] == [409, 400, 400, 400, 404, 400, 400]
    assert "adapter_config.json" in answers[1][1]["error"]["message"]


def test_an_adapter_that_cannot_load_stops_the_start(base, tmp_path):
    result = command(
        "serve", base, "--backend", "cpu_amx", "--port", 0, "--lora", f"x={save_adapter(tmp_path, base, use_dora=True)}"
    )
    assert result.returncode == 1 and "use_dora" in result.stderr and "Traceback" not in result.stderr


def test_the_real_model_matches_peft(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    adapter = save_adapter(tmp_path, base, r=16, lora_alpha=32)
    with runtime_host.load(name, lora={"mine": adapter}, draft="off") as model:
        settings = {"echo": True, "logprobs": 0, "max_tokens": 0}
        text = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods."
        plain, adapted = (model.complete(text, model=each, **settings).choices[0].logprobs for each in (None, "mine"))
    tokens = [each.token for each in plain]
    expected = peft_logits(base, adapter, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    off, error = ((torch.tensor([e.logprob for e in each[1:]]) - expected).abs().mean() for each in (plain, adapted))
    assert error < 0.03 and off > 10 * error
