"""Turn MODEL, a path or a hub id, into files on this machine."""

import json
import re
from contextlib import suppress
from pathlib import Path

from runtime_host.spec import Artifact, LoadError

from .plugins import explain

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
SINGLE_FILES = {".gguf": "llama-cpp", ".litertlm": "litert-lm"}
"""The runtime class of each."""
INDEX = "model.safetensors.index.json"
NEEDED = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
]
"""All that is ever downloaded: no code, no pickles, and no second copy of the weights."""


def resolve(model: str) -> Artifact:
    path = Path(model).expanduser()
    if path.is_file() and path.suffix in SINGLE_FILES:
        return Artifact(path.absolute(), SINGLE_FILES[path.suffix])
    if path.is_file():
        raise LoadError(f"{model} is not a model. Name the folder that holds config.json and the weights.")
    if not path.is_dir():
        if not HUB_ID.fullmatch(model) or path.suffix in SINGLE_FILES:
            raise LoadError(f"There is no model folder or file at {model}.")
        path = _fetch(model)
    if not (path / "config.json").is_file():
        raise LoadError(f"{model} is not a model: it has no config.json.")
    return Artifact(path.absolute())


def _fetch(model: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(model, allow_patterns=NEEDED, local_files_only=True))
        if _has_weights(folder) and (folder / "config.json").exists() and any(folder.glob("tokenizer*")):
            return folder
    try:
        folder = Path(snapshot_download(model, allow_patterns=NEEDED))
    except errors.GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LoadError(f"{model} is neither a folder nor a model that you can read on the hub.") from error
    except Exception as error:
        cause = explain(error.__cause__ or error)
        raise LoadError(f"{model} is not a folder, is not fully cached, and cannot be downloaded: {cause}") from error
    if not _has_weights(folder):
        raise LoadError(f"{model} has no safetensors weights. Pickled weights are never loaded.")
    return folder


def _has_weights(folder: Path) -> bool:
    """Other programs share the cache, and may have fetched only a part of a model."""
    index = folder / INDEX
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return all((folder / shard).exists() for shard in shards)
