"""What a model's own files say about generating with it."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from runtime_host.routing import explain
from runtime_host.spec import Artifact, LoadError, Sampling

from .checked import Checked, RequestError
from .request import Request
from .vocabulary import load_tokenizer

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class _Mode(Checked):
    do_sample: bool = True


class ModelText(NamedTuple):
    tokenizer: Any
    """One of transformers', with the chat template."""
    sampling: Sampling
    end_tokens: frozenset[int]


def read_model_text(artifact: Artifact, embedded: Mapping[str, bytes] | None = None) -> ModelText:
    """`embedded` is what a backend's `text_files` gave."""
    path = artifact.path
    if embedded:
        with TemporaryDirectory() as folder:
            for name, content in embedded.items():
                Path(folder, Path(name).name).write_bytes(content)
            try:
                return read_model_text(Artifact(Path(folder)))
            except LoadError as error:
                raise LoadError(str(error).replace(folder, str(path))) from error
    if artifact.runtime_class == "llama-cpp":
        from .gguf_text import GgufText

        text = GgufText.of_model(path)
        return ModelText(text.tokenizer(), _sampling(text.sampling, path), text.end_tokens)
    tokenizer = load_tokenizer(path)
    # A vision model may keep its template only with its processor.
    tokenizer.chat_template = tokenizer.chat_template or _read(path / "chat_template.json").get("chat_template")
    return ModelText(tokenizer, default_sampling(path), end_tokens(path, tokenizer.eos_token_id))


def default_sampling(folder: Path) -> Sampling:
    file = folder / "generation_config.json"
    return _sampling(_read(file), file)


def _sampling(config: dict[str, Any], file: Path) -> Sampling:
    try:
        if not _Mode.parse(config).do_sample:
            config["temperature"] = 0.0
        return Sampling(**sampling_fields(Request.parse({name: config.get(name) for name in SAMPLING_FIELDS})))
    except RequestError as error:
        raise LoadError(f"{file}: {error}") from error


def sampling_fields(request: Request) -> dict[str, Any]:
    """Those that the request sets, and that a model may have a default for."""
    return {name: value for name in SAMPLING_FIELDS if (value := getattr(request, name)) is not None}


def end_tokens(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Models name their ends in different files, and no one of them is always complete."""
    tokens = [tokenizer_eos]
    for file in (folder / "generation_config.json", folder / "config.json"):
        config = _read(file)
        for section in (config, config.get("text_config") or {}):
            named = section.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        if not all(token is None or type(token) is int for token in tokens):
            raise LoadError(f"{file}: eos_token_id should be a token id or a list of them.")
    return frozenset(token for token in tokens if token is not None)


def _read(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {file}: {explain(error)}") from error
    if not isinstance(config, dict):
        raise LoadError(f"{file} should hold a JSON object.")
    return config
