"""Manifests that keep every rule, and the files that they list."""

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
            parent[last] = value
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
