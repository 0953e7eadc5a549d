"""Manifests and locks that keep every rule, and the files that they list."""

import hashlib
import json
from copy import deepcopy
from pathlib import Path

FORMATS = Path(__file__).parents[3] / "shared" / "formats"
GONE = object()
"""In `changed`, it removes the field."""
PATHS = {
    "text": "text/eliza-1-4b-128k.gguf",
    "mtp": "mtp/drafter-4b.gguf",
    "cache": "cache/voice-preset-default.bin",
} | {
    role: f"{role}/{role}.gguf"
    for role in ("voice", "asr", "vision", "embedding", "imagegen", "vad", "wakeword", "turn", "emotion")
}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def eliza():
    """A release with every optional field. Each file's content is its own path."""
    roles = [role.replace("mtp", "drafter") for role in PATHS if role != "cache"]
    files = {role: [{"path": path, "sha256": sha256(path.encode())}] for role, path in PATHS.items()}
    files["text"][0] |= {"ctx": 131072, "runtimeClass": "llama-cpp"}
    status = {"status": "pass", "atCommit": "abc1234", "report": "evals/verify.json", "device": "A", "caveat": "B"}
    drafting = {"enabled": True, "capability": "a", "specType": "b", "model": "c", "maxDraftTokens": 4, "failure": "d"}
    measured = {"acceptanceRate": 0.7, "speedup": 1.5, "passed": True}
    source = {"repo": "some/model", "file": "a.safetensors", "convertedVia": "a script", "note": "café"}
    recipe = {"blockLayoutVersion": "block_turbo4_0:v1", "codebookHash": "c0de", "perBlockTolerance": 0.01}
    manifest = {
        "$schema": "https://elizaos.ai/schemas/eliza-1.manifest.v1.json",
        "schemaVersion": "2",
        "id": "eliza-1-4b",
        "tier": "4b",
        "version": "1.0.0",
        "publishedAt": "2026-03-04T05:06:07Z",
        "lineage": {role: {"base": f"some/{role}", "license": "mit"} for role in roles},
        "files": files,
        "kernels": {
            "required": ["turboquant_q4"],
            "optional": ["qjl"],
            "verifiedBackends": dict.fromkeys(("metal", "vulkan", "cuda", "rocm", "cpu"), status),
            "recipeManifest": {"turbo4": recipe},
            "specDecode": drafting,
            "eagle3": drafting,
        },
        "evals": {
            "textEval": {"score": 0.8, "passed": True},
            "voiceRtf": {"rtf": 0.3, "passed": True},
            "e2eLoopOk": True,
            "thirtyTurnOk": True,
            "asrWer": {"wer": 0.05, "passed": True},
            "embedMteb": {"score": 0.6, "passed": True},
            "vadLatencyMs": {"median": 9, "boundaryMs": 20, "endpointMs": 80, "falseBargeInRate": 0, "passed": True},
            "expressive": {"tagFaithfulness": 0.9, "mosExpressive": 4, "tagLeakage": 0, "passed": True},
            "mtp": measured,
            "specDecode": measured | {"pass": True, "failure": "none"},
            "eagle3": measured | {"pass": True, "failure": "none"},
            "turnDetector": {"f1": 0.85, "meanLatencyMs": 30, "passed": True},
            "emotionClassifier": {"macroF1Meld": 0.35, "macroF1Iemocap": 0.6, "meanLatencyMs": 30, "passed": True},
        },
        "ramBudgetMb": {"min": 64, "recommended": 128},
        "voice": {
            "version": "1",
            "frozen": True,
            "cache": {"speakerPreset": PATHS["cache"], "phraseCacheSeed": "cache/phrases.bin"},
            "capabilities": ["tts", "singing"],
        },
        "provenance": {
            "releaseState": "base-v1",
            "finetuned": False,
            "sourceModels": {role: source for role in roles if role not in ("wakeword", "turn", "emotion")},
        },
        "releaseChannel": "recommended",
        "defaultEligible": False,
        "tokenizer": {"family": "gemma4", "vocabSize": 262144},
        "kv": "stock-q8_0",
        "mtp": "separate-drafter",
    }
    return json.loads(json.dumps(manifest))


def own_manifest():
    model = {"path": ".", "runtimeClass": "safetensors", "weightFormat": "bf16"}
    model["files"] = [{"path": "config.json", "sha256": sha256(b"{}")}]
    kernels = eliza()["kernels"]
    status = kernels["verifiedBackends"]["cpu"] | {"arithmeticId": "cpu_amx/x86_64-avx2/0"}
    return {
        "format": "runtime-host-bundle",
        "schemaVersion": 1,
        "id": "tiny",
        "components": {"text": model, "drafter": deepcopy(model)},
        "kernels": {
            "required": [],
            "verifiedBackends": {"cpu_amx": status},
            "recipeManifest": kernels["recipeManifest"],
        },
        "ramBudgetMb": {"min": 1, "recommended": 2},
    }


def content_id(value):
    """Canonical JSON for ASCII keys and short decimals, made without the library that the host uses."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return f"sha256:{sha256(json.dumps(whole, sort_keys=True, separators=(',', ':'), ensure_ascii=False).encode())}"


def sealed(document, changes=(), field="inference_id"):
    """A changed copy, whose id is right."""
    document = {name: value for name, value in changed(document, dict(changes)).items() if name != field}
    return document | {field: content_id(document)}


def hitch_model(folder=None):
    """The manifest of a flat folder whose template is in tokenizer_config.json, or of an imagined one."""
    contents = {"config.json": b"{}", "model.safetensors": b"0", "tokenizer_config.json": b'{"chat_template": "x"}'}
    if folder:
        contents = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    files = [{"path": name, "size": len(data), "sha256": f"sha256:{sha256(data)}"} for name, data in contents.items()]
    config, template = json.loads(contents["config.json"]), json.loads(contents["tokenizer_config.json"])
    tokenizer = [changed(file, {"size": GONE}) for file in files if file["path"].startswith("tokenizer")]
    identity = {
        "format": "hf-safetensors",
        "files": files,
        "architecture": config.get("architectures", ["unknown"])[0],
        "model_type": config.get("model_type", "unknown"),
        "dtype": config.get("torch_dtype", "unknown"),
        "quantization": None,
        "context_tokens": config.get("max_position_embeddings"),
        "tokenizer_digest": content_id(tokenizer),
        "template_digest": f"sha256:{sha256(template['chat_template'].encode())}",
    }
    source = {"kind": "local-directory", "label": "tiny", "license": None}
    rest = {"schema_version": "1", "source": source, "created_at": "2026-01-01T00:00:00.000Z"}
    return sealed(identity, field="model_id") | rest


def hitch_runtime(backend):
    """For "cpu", "cuda", "metal", or "node", which is cuda in version 2."""
    image = {"kind": "oci", "image": "sglang", "image_digest": content_id(1), "platform": "linux/amd64"}
    python = {"kind": "python-env", "python_version": "3.12.1"}
    python |= {"environment_digest": content_id(2), "packages_digest": content_id(3)}
    runtime = {
        "schema_version": "2" if backend == "node" else "1",
        "engine": "sglang",
        "sglang_version": "0.5.0",
        "sglang_commit": None if backend == "node" else "ab" * 20,
        "backend": backend.replace("node", "cuda"),
        "package": image if backend in ("cpu", "cuda") else python,
        "compatibility_profile": "gear-model-node-v2",
    }
    return sealed(runtime, field="runtime_id")


LIMITS = {
    "context_tokens_per_request": 256,
    "max_running_requests": 1,
    "max_queued_requests": 1,
    "max_total_tokens": 512,
    "deterministic_inference": False,
    "prefix_cache": {"mode": "disabled", "scope": "eval", "initial_state": "empty"},
    "speculative_decoding": False,
    "startup_timeout_ms": 600000,
    "queue_timeout_ms": 60000,
    "request_timeout_ms": 600000,
    "idle_ttl_ms": 60000,
}
GENERATION = {"temperature": 0.7, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "seed": 5}
GENERATION |= {"max_output_tokens": 12, "override_policy": "reject-conflicts"}


def hitch_lock(backend, model=None):
    model, runtime = model or hitch_model(), hitch_runtime(backend)
    cuda = {"mem_fraction_static": 0.8, "cuda_graph": "disabled"}
    platform = {
        "cpu": {"cpu_threads": 64, "numa_policy": "single-node", "cpu_feature_requirement": "amx"},
        "cuda": cuda,
        "metal": {"mlx_quantization": "none"},
        "node": cuda | {"device_constraint": "GPU-1"},
    }[backend]
    execution = LIMITS | {
        "platform": platform | {"backend": runtime["backend"], "overlap_schedule": False},
        "load_format": "safetensors",
        "dtype": model["dtype"],
        "quantization": None,
        **{f"{kind}_parallel_size": 1 for kind in ("tensor", "data", "pipeline")},
        "chunked_prefill_size": -1,
        "max_prefill_tokens": 256,
        "kv_cache_dtype": "bfloat16",
        "attention_backend": "some",
        "sampling_backend": "other",
        "hicache": False,
        "cpu_offload_gb": 0,
    }
    api = {"api": "responses", "tool_call_parser": None}
    profile = {"engine": "sglang", "runtime_id": runtime["runtime_id"], **api}
    profile |= {name: model[name] for name in ("model_type", "template_digest")}
    protocol = api | {"streaming": True, "tool_calls": False, "parallel_tool_calls": False, "reasoning_parser": None}
    resources = {"cpu_millis": 1000, "memory_bytes": 2**31, "container_slots": int(backend != "node"), "build_slots": 0}
    lock = {
        "schema_version": runtime["schema_version"],
        "engine": "sglang",
        "model_id": model["model_id"],
        "runtime_id": runtime["runtime_id"],
        "profile": "baseline",
        "execution": execution,
        "generation": GENERATION,
        "protocol": protocol | {"input_modalities": ["text"], "compatibility_profile_id": content_id(profile)},
        "resources": resources | {"gpu_count": int(runtime["backend"] == "cuda"), "ephemeral_disk_bytes": 1},
    }
    if backend == "node":
        node = {"schema_version": "2", "node_id": "rack-1", "generation": "g7", "launcher": "process"}
        lock["model_node"] = node | {"runtime_digest": runtime["package"]["environment_digest"]}
    return sealed(lock)


def own_lock():
    model = {"runtime_class": "safetensors", "files": hitch_model()["files"][:1], "chat_template": None}
    runtime = {"version": "1", "backend": "some", "instruction_set": "avx2", "weight_format": "bf16"}
    runtime |= {"kv_formats": ["f16"], "arithmetic_id": "a", "source_digest": content_id(1), "packages": {"b": "1"}}
    unset = ("quantize", "kv_cache", "cpu_threads", "mem_fraction_static", "cuda_graph", "overlap_schedule")
    penalties = {"frequency_penalty": 0, "presence_penalty": 0.5}
    lock = {
        "schema_version": "1",
        "engine": "runtime-host",
        "model_id": content_id(model),
        "runtime_id": content_id(runtime),
        "profile": "baseline",
        "execution": LIMITS | dict.fromkeys((*unset, "device_constraint", "delegate")),
        "generation": GENERATION | penalties | {"stop": ["é"], "reasoning_effort": None},
        "protocol": {"tool_calls": True, "parallel_tool_calls": False, "template_date": "2026-01-01T00:00:00Z"},
        "runtime": runtime,
        "model": model,
    }
    return sealed(lock)


def changed(document, changes):
    """A copy, with a new value at each dotted path."""
    document = deepcopy(document)
    for path, value in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
        parent = document
        for step in steps:
            parent = parent[step]
        if value is GONE:
            del parent[last]
        else:
            parent[last] = deepcopy(value)
    return document


def save(file, document):
    file.write_text(json.dumps(document, indent=2))
    return file


def save_eliza(folder, changes=(), **contents):
    """A whole bundle. `contents` are the bytes of some roles' files."""
    manifest = eliza()
    for role, path in PATHS.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content := contents.get(role, path.encode()))
        manifest["files"][role][0]["sha256"] = sha256(content)
    return save(folder / "eliza-1.manifest.json", changed(manifest, dict(changes)))
