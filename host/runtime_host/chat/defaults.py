"""What a model's own files say about generating with it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from runtime_host.serving import Worker
from runtime_host.spec import GRAPH_CLASSES, Artifact, LoadError, Sampling

from .checked import Checked, RequestError
from .request import Request
from .tokenizer_files import read_config, read_tokenizer, temporary_folder

GENERATION_CONFIG = "generation_config.json"
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
TAIL_CUTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
INTERACTIVE_SAMPLING = {"temperature": 0.8, **TAIL_CUTS}
"""llama.cpp's defaults."""
SUPPRESSED_BIAS = -100.0
"""The `logit_bias` that bans a token."""

log = logging.getLogger(__name__)


class _Mode(Checked):
    do_sample: bool = True
    suppress_tokens: list[int] = Field([])


class ModelText(NamedTuple):
    tokenizer: Any
    """One of transformers', with the chat template."""
    sampling: Sampling
    end_tokens: frozenset[int]


def read_model_text(artifact: Artifact, embedded: Mapping[str, bytes] | None = None) -> ModelText:
    """`embedded` is what a backend's `text_files` gave."""
    path = artifact.path
    if embedded:
        with temporary_folder(embedded, path) as folder:
            return read_model_text(Artifact(folder))
    if artifact.runtime_class == "llama-cpp":
        from .gguf_text import GgufText

        text = GgufText.of_model(path)
        if keys := text.unsupported_sampling:
            log.warning("%s sets %s, which is not supported. Replies are sampled without it.", path, ", ".join(keys))
        return ModelText(text.tokenizer(), _sampling(text.sampling, path), text.end_tokens)
    if (path / "adapter_config.json").exists():
        log.warning("%s also holds a LoRA adapter, which is applied only if --lora names that folder.", path)
    tokenizer = read_tokenizer(path)
    return ModelText(tokenizer, default_sampling(path), end_tokens(path, tokenizer.eos_token_id))


def default_sampling(folder: Path) -> Sampling:
    file = folder / GENERATION_CONFIG
    return _sampling(read_config(file), file)


def interactive_sampling(worker: Worker) -> dict[str, Any]:
    """The request fields that `run` and the console send, unless the user sets them.

    A model that publishes no way to cut the tail gets llama.cpp's. With none, a small model sooner or later draws an
    unlikely token, and may then ramble until its context is full.
    """
    published = _published_fields(worker)
    if published.keys() & TAIL_CUTS.keys() or published.get("temperature") == 0:
        return {}
    fields = {name: value for name, value in INTERACTIVE_SAMPLING.items() if name not in published}
    if worker.wait().info.capability("min_p") is not True:
        del fields["min_p"]
    return fields


def _published_fields(worker: Worker) -> dict[str, Any]:
    path, runtime_class = worker.artifact.path, worker.artifact.runtime_class
    if runtime_class not in GRAPH_CLASSES and (embedded := worker.wait().text_files):
        with temporary_folder(embedded, path) as folder:
            config = read_config(folder / GENERATION_CONFIG)
    elif runtime_class == "llama-cpp":
        from .gguf_text import GgufText

        config = GgufText.of_model(path).sampling
    else:
        config = read_config(path / GENERATION_CONFIG)
    return _sampling_config(config, path)


def _sampling(config: dict[str, Any], file: Path) -> Sampling:
    return Sampling(**_sampling_config(config, file))


def _sampling_config(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """The fields of Sampling that a generation config sets."""
    try:
        mode = _Mode.parse(config)
        given = {name: config.get(name) for name in SAMPLING_FIELDS} | ({} if mode.do_sample else {"temperature": 0.0})
        fields = sampling_fields(Request.parse(given, strict=False))
    except RequestError as error:
        raise LoadError(f"{file}: {error}") from error
    if suppressed := sorted({token for token in mode.suppress_tokens if token >= 0}):
        fields["logit_bias"] = tuple((token, SUPPRESSED_BIAS) for token in suppressed)
    return fields


def sampling_fields(request: Request) -> dict[str, Any]:
    """Those that the request sets, and that a model may have a default for."""
    return {name: value for name in SAMPLING_FIELDS if (value := getattr(request, name)) is not None}


def end_tokens(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Models name their ends in different files, and no one of them is always complete."""
    tokens = [tokenizer_eos]
    for file in (folder / GENERATION_CONFIG, folder / "config.json"):
        config = read_config(file)
        for section in (config, config.get("text_config") or {}):
            named = section.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        if not all(token is None or type(token) is int for token in tokens):
            raise LoadError(f"{file}: eos_token_id should be a token id or a list of them.")
    return frozenset(token for token in tokens if token is not None)
