"""Read, make and check locks of either format."""

import platform
import socket
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runtime_host.spec import Artifact, EngineInfo, KVSpace, LoadError, Options

from .files import described, model_files
from .hitch import HitchLock, HitchRuntime
from .hitch_model import HitchModel, identify
from .ids import content_id, text_id
from .locking import NodeBinding, Profile, cache_mode, running_requests
from .own_lock import OPTIONS, Lock, ModelManifest, RuntimeManifest
from .reader import Document, DocumentError, Json, Problem, Problems, checked, read_json, shaped, shown

AnyLock = Lock | HitchLock
CONTEXT = 8192
TIMEOUTS = {
    "startup_timeout_ms": 600_000,
    "queue_timeout_ms": 60_000,
    "request_timeout_ms": 600_000,
    "idle_ttl_ms": 60_000,
}
GREEDY: Json = {
    **dict.fromkeys(("temperature", "top_k", "min_p", "frequency_penalty", "presence_penalty", "seed"), 0),
    **dict.fromkeys(("top_p", "repetition_penalty"), 1),
    "stop": [],
    "reasoning_effort": None,
}
PACKAGES = ("jinja2", "llguidance", "ml_dtypes", "numpy", "regex", "tokenizers", "transformers")


def read_lock_document(file: Path) -> Document:
    """A lock, or one of the documents that agent-hitch keeps beside its locks. Raises DocumentError."""
    data = read_json(file)
    kind: type[Document]
    if not {"inference_id", "execution"}.isdisjoint(data):
        kind = Lock if data.get("engine") == "runtime-host" or "runtime" in data else HitchLock
    elif not {"sglang_version", "package"}.isdisjoint(data):
        kind = HitchRuntime
    elif not {"tokenizer_digest", "template_digest"}.isdisjoint(data):
        kind = HitchModel
    elif not {"node_id", "launcher"}.isdisjoint(data):
        kind = NodeBinding
    else:
        raise DocumentError(file, [Problem("", "is not a lock: it has neither inference_id nor execution")])
    return checked(kind, data, file)


def read_lock(file: Path) -> AnyLock:
    if not isinstance(document := read_lock_document(file), AnyLock):
        raise DocumentError(file, [Problem("", "is a manifest or a binding, and not the lock that refers to it")])
    return document


def model_manifest(artifact: Artifact, template: str | None) -> ModelManifest:
    root = artifact.path
    if (files := model_files(root)) != [root] and not root.is_dir():
        root = root.parent
    return ModelManifest(
        runtime_class=artifact.runtime_class,
        files=described(root, files),
        chat_template=None if template is None else text_id(template),
    )


def runtime_manifest(backend: str, info: EngineInfo) -> RuntimeManifest:
    """An arithmetic id starts with the backend's name, and then its instruction set or kind of device."""
    host = Path(__file__).parents[1]
    sources = {file.relative_to(host).as_posix(): text_id(file.read_text("utf-8")) for file in host.rglob("*.py")}
    return RuntimeManifest(
        version=version("runtime-host"),
        backend=backend,
        instruction_set=info.arithmetic_id.partition("/")[2].partition("/")[0] or platform.machine(),
        weight_format=info.precision,
        kv_formats=sorted({space.format for space in info.spaces if isinstance(space, KVSpace)}),
        arithmetic_id=info.arithmetic_id,
        source_digest=content_id(sources),
        packages={"python": ".".join(platform.python_version_tuple()[:2])} | {name: version(name) for name in PACKAGES},
    )


def create_lock(
    file: Path,
    model: ModelManifest,
    backend: str,
    info: EngineInfo,
    options: Options,
    profile: Profile,
    chosen: Mapping[str, Any],
    node: str | None = None,
) -> Lock:
    """The lock for a model that has loaded with `options`. `chosen` holds settings, by their names in the lock."""
    given = {name: value for name, value in asdict(options).items() if value is not None}
    if unknown := given.keys() - OPTIONS.keys():
        raise LoadError(f"A lock cannot have --{min(unknown).replace('_', '-')}.")
    context = options.context or min(CONTEXT, info.context)
    running = options.max_lanes or min(running_requests(profile, backend), info.max_lanes)
    exact = info.capability("exact") is True
    execution = {field: given.get(option) for option, field in OPTIONS.items()} | {
        "context_tokens_per_request": context,
        "max_running_requests": running,
        "max_queued_requests": running,
        "max_total_tokens": options.kv_tokens or (context * (running + 1) if info.spaces else None),
        "prefix_cache": {"mode": cache_mode(profile), "scope": "eval", "initial_state": "empty"},
        "deterministic_inference": exact,
        "speculative_decoding": exact and profile == "throughput",
        **TIMEOUTS,
    }
    generation = GREEDY | {"max_output_tokens": min(2048, max(1, context // 4)), "override_policy": "reject-conflicts"}
    # Only a grammar can hold a reply to one call.
    protocol: Json = {"tool_calls": True, "parallel_tool_calls": info.capability("grammars") is not True}
    sections: dict[str, Json] = {
        "execution": execution,
        "generation": generation,
        "protocol": protocol | {"template_date": None},
    }
    runtime = runtime_manifest(backend, info).as_json()
    data: Json = {
        "schema_version": "1",
        "engine": "runtime-host",
        "model_id": content_id(model.as_json()),
        "runtime_id": content_id(runtime),
        "profile": profile,
        **{part: {name: chosen.get(name, value) for name, value in each.items()} for part, each in sections.items()},
        "runtime": runtime,
        "model": model.as_json(),
    }
    if node is not None:
        binding = dict(zip(("node_id", "generation"), _node(node), strict=True))
        data["model_node"] = {
            "schema_version": "2",
            "launcher": "process",
            "runtime_digest": data["runtime_id"],
        } | binding
    shaped(Lock, data | {"inference_id": data["model_id"]}, file)  # So that a bad value is named by its place.
    try:
        return checked(Lock, data | {"inference_id": content_id(data)}, file)
    except ValueError as error:
        raise LoadError(f"A lock cannot hold this value: {error}.") from error


def model_drift(lock: AnyLock, file: Path, artifact: Artifact, template: str | None) -> Problems:
    """`template` is the text of a chat template that takes the place of the model's."""
    if isinstance(lock, Lock):
        yield from model_manifest(artifact, template).differences(lock.model)
        return
    yield from identify(artifact.path, ignored=[file.resolve()]).differences(lock)
    if template is not None:
        yield Problem("model_id", "covers the model's own template, so --chat-template cannot replace it")


def runtime_drift(lock: AnyLock, backend: str, info: EngineInfo) -> Problems:
    """A lock for SGLang names a runtime that this one never is, so only its limits are held."""
    if isinstance(lock, Lock):
        yield from runtime_manifest(backend, info).differences(lock.runtime)
    if info.context != lock.execution.context_tokens_per_request:
        yield Problem("execution.context_tokens_per_request", f"is not what the backend gives, {info.context}")


def runtime_mismatch(lock: AnyLock, file: Path) -> Problems:
    """Where one of agent-hitch's locks does not describe the runtime manifest in `file`."""
    if isinstance(lock, Lock):
        raise LoadError("--runtime is for agent-hitch's locks. This one holds its own runtime manifest.")
    return checked(HitchRuntime, read_json(file), file).differences(lock)


def node_drift(lock: AnyLock, node: str | None) -> Problems:
    here = _node(node or socket.gethostname())
    if (bound := lock.model_node) and here != (bound.node_id, bound.generation):
        wanted = f"{bound.node_id}:{bound.generation}"
        cause = f"the node has drifted: the lock is for {wanted}, and this is {shown(':'.join(here))}"
        yield Problem("model_node", f"{cause}. On that node, give --node {wanted}")


def _node(name: str) -> tuple[str, str]:
    node, _, generation = name.partition(":")
    return node, generation or "1"
