"""Bundles and locks whose models are GGUF files."""

import json

import pytest

from runtime_host.documents import DocumentError, check_bundle, model_manifest
from runtime_host.routing import resolve
from runtime_host.routing.bundles import select
from support.documents import PATHS, save_eliza, sha256
from support.gguf_files import converted, vocabulary, write
from support.servers import command, serving
from support.text_models import user
from support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The keys and tensors of a file."""
    keys = vocabulary()
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=len(keys["tokenizer.ggml.tokens"]))
    settings, tensors = converted(folder)
    return keys | settings, tensors


def test_an_eliza_bundle_is_served_with_what_can_run(model, tmp_path):
    content = write(tmp_path / "model.gguf", *model).read_bytes()
    gguf = {"path": PATHS["text"], "sha256": sha256(content), "ctx": 131072}
    litert = {"path": "text/absent.litertlm", "sha256": sha256(b""), "ctx": 262144, "runtimeClass": "litert-lm"}
    manifest = save_eliza(tmp_path / "whole", {"files.text": [litert, gguf]}, text=content, mtp=content)
    with serving(manifest) as server:
        assert "drafts draft_model" in server.log and "drafter are served: voice (voice.gguf), asr" in server.log
        reply = server.client.chat.completions.create(model=str(manifest), messages=user("Hi"), seed=1, max_tokens=8)
    as_over_http = "--temperature", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1, "--max-tokens", 8
    done = command("run", save_eliza(tmp_path / "odd", text=content), "Hi", *as_over_http)
    assert done.returncode == 0 and "drafter is not loaded" in done.stderr and "is not a GGUF file" in done.stderr
    assert done.stdout.split() == reply.choices[0].message.content.split()


def test_a_named_backend_gets_the_variant_that_it_reads(tmp_path):
    def variant(path, ctx, runtime_class):
        return {"path": path, "sha256": sha256(path.encode()), "ctx": ctx, "runtimeClass": runtime_class}

    variants = [variant(PATHS["text"], 131072, "llama-cpp"), variant(PATHS["asr"], 262144, "llama-cpp")]
    manifest = save_eliza(tmp_path, {"files.text": [*variants, variant(PATHS["vad"], 524288, "litert-lm")]})
    assert select(str(manifest), "cpu_amx").artifact.path == tmp_path / PATHS["asr"]


def test_every_part_of_a_split_file_is_listed(model, tmp_path):
    first = write(tmp_path / "model.gguf", *model, split_max_tensors=8)
    parts = sorted(file.name for file in tmp_path.iterdir())
    assert len(parts) > 1 and [file.path for file in model_manifest(resolve(str(first)), None).files] == parts
    assert command("bundle", "create", tmp_path).returncode == 0
    text = json.loads((manifest := tmp_path / "runtime-host.manifest.json").read_bytes())["components"]["text"]
    assert (text["path"], text["runtimeClass"], text["weightFormat"]) == (first.name, "llama-cpp", "f32")
    check_bundle(manifest)
    (tmp_path / parts[-1]).write_bytes(b"another")
    with pytest.raises(DocumentError, match=f"does not match {parts[-1]}"):
        check_bundle(manifest)


def test_a_file_keeps_its_id_when_it_is_renamed(model, tmp_path):
    file = write(tmp_path / "model.gguf", *model)
    before = model_manifest(resolve(str(file)), None)
    assert model_manifest(resolve(str(file.rename(tmp_path / "other.gguf"))), None) == before
