"""The facts for a receipt, as hashes. Its imports are slow, so a server loads it only once it is running."""

import hashlib
import json
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from runtime_host.documents.files import changed_since, model_files, sha256_of
from runtime_host.documents.locks import runtime_manifest
from runtime_host.documents.openpond import value_hash
from runtime_host.serving import Worker
from runtime_host.spec import LoadError

from .events import Choice
from .model import Model
from .request import Request
from .writer import Output, Writer

Json = dict[str, Any]

WEIGHTS = (".safetensors", ".safetensors.index.json", ".gguf", ".litertlm")
CONFIGS = ("config.json", "generation_config.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json")
SHAPING = {"tools", "tool_choice", "parallel_tool_calls", "constraint", "max_tokens", "stop", "echo", "candidates"}
SHAPING |= {"min_tokens", "allowed_token_ids", "repeat_last_n", "thinking_token_budget", "reasoning_budget_message"}
SHAPING |= set(Output._fields)
"""The fields of a request that shape its reply, besides its prompt and its sampling."""

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""For integers, this is the canonical form, and far quicker."""
_known: WeakKeyDictionary[Worker, Json] = WeakKeyDictionary()
_finding = threading.Lock()


def setup_facts(model: Model) -> Json:
    """What all the replies of one worker share. The first call reads the model's files."""
    with _finding:
        if model.worker not in _known:
            _known[model.worker] = _setup_facts(model)
        return _known[model.worker]


def reply_facts(model: Model, request: Request, writers: Sequence[Writer]) -> Json:
    first, steerer = writers[0].generation, model.steerer(request)
    # Bans are hashed only if there are any, so that a request with none has the hash that its older receipts have.
    settings = [vars(first.sampling), sorted(first.stop_tokens), *first.banned_sequences]
    shaping = request.model_dump_json(include=SHAPING, exclude_defaults=True)
    return {
        "renderedAt": request.occasion.time.isoformat(),
        "promptHash": prompt_hash([each.prompt.tokens for each in writers if each.generation.choice == 0]),
        "settingsHash": _sha256(_compact(settings) + shaping),
        "samplingSeed": str(first.sampling_seed),
        "choices": [*map(_choice, writers)],
        "adapterHash": model.adapter and model.adapter.digest,
        "profileHash": steerer and steerer.profile.contentHash,
        "cacheNamespace": value_hash(first.namespace),
        "exact": model.info.capability("exact") is True and first.cache_precision == "lossless",
    }


def request_hash(body: Json) -> str:
    try:
        return value_hash(body)
    except ValueError:  # A field that nothing reads may hold a number that has no canonical form.
        return _sha256(json.dumps(body, sort_keys=True))


def prompt_hash(prompts: Sequence[object]) -> str:
    return _sha256(_compact(prompts))


def said(choice: Choice) -> Json:
    """What a client can put together from a reply. Calls' ids are left out, since they are random."""
    names = [call.name for call in choice.calls if call.name is not None]
    arguments = ["".join(call.arguments for call in choice.calls if call.index == at) for at in range(len(names))]
    calls = [{"name": name, "arguments": text} for name, text in zip(names, arguments, strict=True)]
    return {"reasoning": choice.reasoning, "text": choice.text, "calls": calls}


def _choice(writer: Writer) -> Json:
    reported = [*writer.scores, *writer.drawn] if writer.drawn or writer.finish_reason else []
    values = [logprob for _, logprob, _ in reported if logprob is not None]
    values += [value for _, _, others in reported for pair in others for value in pair]
    return {
        "finishReason": None if writer.timed_out else writer.finish_reason,
        "tokens": writer.tokens,
        "tokensHash": _sha256(_compact([token for token, _, _ in writer.drawn])),
        "logprobsHash": hashlib.sha256(struct.pack(f"<{len(values)}d", *values)).hexdigest() if values else None,
    }


def _setup_facts(model: Model) -> Json:
    options, identity, manifest = model.worker.options, _identity(model), runtime_manifest(model.backend, model.info)
    runtime = {
        "version": manifest.version,
        "backend": manifest.backend,
        "arithmeticId": manifest.arithmetic_id,
        "sourceHash": manifest.source_digest.removeprefix("sha256:"),
        "packagesHash": value_hash(manifest.packages),
    }
    return {
        "model": identity,
        "modelHash": identity and value_hash(identity),
        "options": {
            "quantize": options.quantize,
            "kvCache": options.kv_cache,
            "context": model.info.context,
            "delegate": options.delegate,
        },
        "runtime": runtime,
        "runtimeHash": value_hash(runtime),
        "kernelRecordHash": value_hash(model.worker.wait().record),
    }


def _identity(model: Model) -> Json | None:
    """None if the files may no longer be those that were loaded."""
    artifact = model.worker.artifact
    with suppress(OSError, LoadError):
        files = [file for file in model_files(artifact.path) if file.name not in TEMPLATES]
        groups: dict[str, list[str]] = {"weightsHash": [], "configHash": [], "tokenizerHash": []}
        for file, digest in zip(files, sha256_of(files), strict=True):
            kind = "weights" if file.name.endswith(WEIGHTS) else "config" if file.name in CONFIGS else "tokenizer"
            groups[f"{kind}Hash"].append(digest)
        if not changed_since(files, model.worker.began):
            hashes = {name: value_hash(digests) for name, digests in groups.items()}
            template = value_hash(model.template_source) if model.template_source else None
            return {"runtimeClass": artifact.runtime_class, **hashes, "templateHash": template}
    return None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
