"""Each rule of a lock, the published vectors, and `lock check`."""

import json
from datetime import datetime

import pytest

from runtime_host.chat import Request
from runtime_host.chat.template import Template
from runtime_host.chat.vocabulary import load_tokenizer
from runtime_host.documents import DocumentError, model_manifest, read_lock, read_lock_document, runtime_mismatch
from runtime_host.documents.hitch_model import identify
from runtime_host.documents.ids import content_id
from runtime_host.spec import Artifact
from support.documents import FORMATS, GONE, changed, hitch_lock, hitch_model, hitch_runtime, own_lock, save, sealed
from support.embedders import save_embedder, write
from support.servers import command
from support.text_models import TEMPLATE, save_text_model, user

VECTORS = FORMATS / "hitch" / "derived-vectors.json"
THROUGHPUT = {"profile": "throughput", "execution.prefix_cache.mode": "radix"}
LOCKS = {backend: hitch_lock(backend) for backend in ("cpu", "cuda", "metal", "node")} | {"own": own_lock()}


def places(file):
    try:
        read_lock_document(file)
    except DocumentError as error:
        return [place for place, _ in error.problems]
    return []


@pytest.mark.skipif(not VECTORS.exists(), reason="agent-hitch's vectors are not here")
def test_the_vectors_reproduce(tmp_path):
    vectors = json.loads(VECTORS.read_bytes())
    (folder := tmp_path / "model").mkdir()
    for name, content in vectors["model_files_hex"].items():
        (folder / name).write_bytes(bytes.fromhex(content))
    model = identify(folder)
    assert content_id(model.identity()) == vectors["model"]["model_id"]
    assert places(save(tmp_path / "model.json", vectors["model"])) == []
    runtimes = {runtime["runtime_id"]: runtime for runtime in vectors["runtimes"].values()}
    assert len(vectors["locks"]) == 4 and len(runtimes) == 3
    for vector in vectors["locks"].values():
        lock = read_lock(save(tmp_path / "lock.json", vector))
        assert not list(runtime_mismatch(lock, save(tmp_path / "runtime.json", runtimes[lock.runtime_id])))
        assert not list(model.differences(lock))


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        *((kind, {}, []) for kind in LOCKS),
        ("cpu", {"execution.max_queued_requests": 0}, ["execution.max_queued_requests"]),
        ("cpu", THROUGHPUT | {"execution.max_running_requests": 2}, ["execution.max_queued_requests"]),
        ("cuda", THROUGHPUT | {"execution.max_queued_requests": 8}, ["execution.max_running_requests"]),
        ("cpu", {"execution.prefix_cache.mode": "radix"}, ["execution.prefix_cache.mode"]),
        ("cpu", {"execution.prefix_cache.scope": "run"}, ["execution.prefix_cache.scope"]),
        ("cpu", {"execution.max_total_tokens": 255}, ["execution.max_total_tokens"]),
        ("cpu", {"execution.max_prefill_tokens": 257}, ["execution.max_prefill_tokens"]),
        ("cpu", {"protocol.parallel_tool_calls": True}, ["protocol.parallel_tool_calls"]),
        (
            "cpu",
            {"resources.cpu_millis": 0, "resources.build_slots": 1},
            ["resources.cpu_millis", "resources.build_slots"],
        ),
        ("cpu", {"resources.gpu_count": 1}, ["resources.gpu_count"]),
        ("cuda", {"resources.gpu_count": GONE}, ["resources.gpu_count"]),
        ("cpu", {"resources.gpu_count": GONE, "generation.temperature": 1.5}, []),
        ("cpu", {"schema_version": "2"}, ["model_node", "resources.container_slots", "execution.platform"]),
        ("node", {"schema_version": "3"}, ["schema_version"]),
        ("own", {"model.files.0.size": 3}, ["model_id"]),
        ("own", {"runtime.instruction_set": "amx"}, ["runtime_id"]),
        ("own", {"model_node": LOCKS["node"]["model_node"]}, ["model_node.runtime_digest"]),
        ("own", {"execution.max_running_requests": 5, "execution.max_total_tokens": None}, []),
    ],
)
def test_the_rules_of_a_lock(kind, changes, expected, tmp_path):
    assert places(save(tmp_path / "lock.json", sealed(LOCKS[kind], changes))) == expected


@pytest.mark.parametrize(
    ("document", "changes", "expected"),
    [
        *((lock, {"execution.idle_ttl_ms": 1}, ["inference_id"]) for lock in LOCKS.values()),
        (hitch_runtime("node"), {"sglang_version": "0.5.1"}, ["runtime_id"]),
        (hitch_model(), {"source.label": "other", "created_at": "2020-01-01T00:00:00Z"}, []),
        (hitch_model(), {"files.1.path": "a"}, ["files[1].path", "model_id"]),
        (hitch_model(), {"files.2.path": "vocab.json"}, ["tokenizer_digest", "model_id"]),
    ],
)
def test_an_edit_changes_the_id(document, changes, expected, tmp_path):
    assert places(save(tmp_path / "document.json", changed(document, changes))) == expected


def test_lock_check_as_a_user_runs_it(tmp_path):
    lock = save(tmp_path / "lock.json", LOCKS["node"])
    right, wrong = (save(tmp_path / f"{backend}.json", hitch_runtime(backend)) for backend in ("node", "cpu"))
    done = command("lock", "check", lock, "--runtime", right, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["inference_id"] == LOCKS["node"]["inference_id"]
    done = command("lock", "check", lock, "--runtime", wrong)
    assert done.returncode == 1 and done.stderr.startswith(f"Error: {lock} has 3 errors. The first: runtime_id: ")
    found = [line.split(": ")[1] for line in done.stdout.splitlines()]
    assert found == ["runtime_id", "execution.platform.backend", "model_node.runtime_digest"]


def test_a_pinned_date_changes_nothing_else_in_a_prompt(tmp_path):
    form, date = "%A %-d %B %Y, 100%%d %H:%M", datetime(2020, 2, 3)
    tokenizer = load_tokenizer(save_text_model(tmp_path))
    for start in ("", "\n", "  "):
        source = start + "{% if strftime_now is defined %}{{ DATE + '!' }}{% endif %}" + TEMPLATE
        pinned = Template(tokenizer, source.replace("DATE", f"strftime_now({form!r})"))
        pinned.pin_date(date)
        literal = Template(tokenizer, source.replace("DATE", repr(date.strftime(form))))
        request = Request.parse({"messages": user("Hi")})
        assert pinned.render(request) == literal.render(request)


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "modules.json", "config_sentence_transformers.json"])
def test_what_decides_an_embedding_is_part_of_its_model(tmp_path, name):
    artifact = Artifact(save_embedder(tmp_path, "bert"))
    locked = model_manifest(artifact, None)
    write(tmp_path / name, {})
    assert any(name in problem.cause for problem in model_manifest(artifact, None).differences(locked))
