"""Locks and bundles over real weights and kernels."""

import json
import shutil

import pytest

import runtime_host
from runtime_host.spec import LoadError
from support.documents import hitch_lock, hitch_model, save, sealed
from support.servers import command, serving
from support.text_models import byte_level, save_text_model, user
from support.tiny_models import edit_config, save_tiny_model

HELLO = user("Salt and pepper, the cat and the hat. " * 8)
VOCABULARY = byte_level().get_vocab_size()


def save_model(folder, seed=0, vocab_size=VOCABULARY):
    save_tiny_model(save_text_model(folder), dtype="bfloat16", seed=seed, vocab_size=vocab_size)
    edit_config(folder, torch_dtype="bfloat16")
    return folder


def flip_last_byte(file):
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)


def ask(server, **fields):
    status, reply = server.call("/v1/chat/completions", {"messages": HELLO, "logprobs": True} | fields)
    assert status == 200, reply
    return json.dumps(reply["choices"]), reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def lock(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("lock") / "lock.json"
    flags = ["--profile", "throughput", "--temperature", 1, "--max-output-tokens", 16, "--quantize", "q8_0"]
    done = command("lock", "create", folder, "-o", file, "--backend", "cpu_amx", *flags)
    assert done.returncode == 0, done.stderr
    return file


def test_a_lock_records_the_real_instruction_set_and_formats(lock):
    from runtime_host_cpu_amx.jit.isa import available

    runtime = json.loads(lock.read_bytes())["runtime"]
    assert runtime["instruction_set"].endswith(f"-{available()[0].name}")
    assert (runtime["weight_format"], runtime["kv_formats"]) == ("q8_0", ["bf16"])


def test_two_starts_give_the_same_bytes_and_each_starts_with_an_empty_cache(folder, lock, tmp_path):
    with serving(folder, "--lock", lock) as server:
        reply, cached = ask(server)
        assert not cached and len(json.loads(reply)[0]["logprobs"]["content"]) > 4
        assert ask(server) == (reply, True)
        assert ask(server, prompt_cache_key="mine") == (reply, False)
        assert ask(server, cache_salt="mine") == (reply, True)
    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "README.md").write_text("This decides nothing.")
    with serving(moved, "--lock", lock, "--threads", 1, fresh=True) as server:
        assert ask(server) == (reply, False)


def test_the_cache_is_empty_after_the_idle_time(folder, lock, tmp_path):
    file = save(tmp_path / "lock.json", sealed(json.loads(lock.read_bytes()), {"execution.idle_ttl_ms": 0}))
    with serving(folder, "--lock", file) as server:
        assert [ask(server)[1], ask(server)[1]] == [False, False]


def test_a_change_of_one_byte_is_refused(folder, lock, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    foreign = save(tmp_path / "sglang.json", hitch_lock("cpu", hitch_model(copy)))
    flip_last_byte(copy / "model.safetensors")
    for file, cause in ((lock, "model.safetensors has changed"), (foreign, "its 5 files")):
        done = command("serve", copy, "--lock", file, "--port", 0)
        assert done.returncode == 1 and f"the model has drifted: {cause}" in done.stderr
    (template := tmp_path / "other.jinja").write_text("{{ messages }}")
    done = command("lock", "check", lock, "--model", copy, "--chat-template", template, "--json")
    assert [error["path"] for error in json.loads(done.stdout)["errors"]] == ["model.files", "model.chat_template"]


def test_a_cpu_lock_for_sglang_runs_with_no_cache(folder, tmp_path):
    with serving(folder, "--lock", save(tmp_path / "lock.json", hitch_lock("cpu", hitch_model(folder)))) as server:
        assert all(word in server.log for word in ("SGLang", "CPU feature", "of the lock's 64 threads", "drafts off"))
        reply, cached = ask(server)
        assert not cached and ask(server) == (reply, False)


def test_a_bundle_of_ours_runs_with_its_drafter(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "bundle")
    save_model(root / "small", seed=1)
    assert command("bundle", "create", root, "--drafter", "small").returncode == 0
    manifest = root / "runtime-host.manifest.json"
    assert json.loads(manifest.read_bytes())["components"]["drafter"]["weightFormat"] == "bf16"
    assert json.loads(command("bundle", "check", manifest, "--json").stdout)["files_checked"] == 10
    settings = {"max_tokens": 12, "seed": 1}
    with runtime_host.load(folder, draft="off") as bare, runtime_host.load(manifest) as bundled:
        assert bundled.strategy == "draft_model"
        assert bundled.chat(HELLO, **settings).text == bare.chat(HELLO, **settings).text
    flip_last_byte(root / "small" / "model.safetensors")
    with pytest.raises(LoadError, match=r"components\.drafter\.files\[2\]\.sha256: does not match"):
        runtime_host.load(manifest)


def test_our_bundle_does_not_start_without_its_drafter(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "bundle")
    assert command("bundle", "create", root, "--drafter", save_model(root / "small", vocab_size=64)).returncode == 0
    with pytest.raises(LoadError, match="The draft model has 64 tokens"):
        runtime_host.load(root / "runtime-host.manifest.json")


def test_bundle_create_refuses_a_model_outside_the_folder(folder, tmp_path):
    done = command("bundle", "create", tmp_path, "--text", folder)
    assert done.returncode == 1 and "leaves the bundle" in done.stderr and not list(tmp_path.iterdir())
